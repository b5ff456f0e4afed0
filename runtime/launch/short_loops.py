"""A short loop of fixed sizes runs as plain launches, whose arguments are set once and not in each trip."""

from __future__ import annotations

from axfuse.codegen.program import READ, START, WRITTEN, Buffer, Launch, Loop, Program, Step
from axfuse.runtime.launch.quantities import Values

_MOST_LAUNCHES = 512  # each needs a kernel object of its own


def with_short_loops_written_out(program: Program) -> Program:
    buffers = list(program.buffers)
    steps: list[Step] = []
    for step in program.steps:
        steps += _trips(step, program, buffers) if isinstance(step, Loop) and _is_short(step, program) else [step]
    return program._replace(buffers=buffers, steps=steps)


def _is_short(loop: Loop, program: Program) -> bool:
    if loop.guarded or not isinstance(loop.limit, int) or loop.limit * len(loop.steps) > _MOST_LAUNCHES:
        return False
    own = {loop.trip, *(scalar.name for scalar in loop.scalars)}
    needed = [operand for scalar in loop.scalars for operand in (scalar.left, scalar.right)]
    needed += [program.buffers[x].size for x in (*(c.halves for c in loop.carries), *(s.row for s in loop.stacks))]
    return all(isinstance(x, int) or x in own for x in needed) and all(isinstance(x, Launch) for x in loop.steps)


def _trips(loop: Loop, program: Program, buffers: list[Buffer]) -> list[Step]:
    """Adds to `buffers` a temporary for each place that an alias takes."""

    def placed(alias: int, inside: int, offset: int) -> int:
        host = buffers[inside]
        buffers.append(buffers[alias]._replace(role=host.role, place=host.place, offset=offset))
        return len(buffers) - 1

    launches: list[Step] = []
    latest = [carry.first for carry in loop.carries]
    for turn, position in enumerate(range(int(loop.limit or 0))[:: -1 if loop.reverse else 1]):
        values = Values({loop.trip: position})
        values.compute(loop.scalars)
        moved = {alias: number for carry, number in zip(loop.carries, latest) for alias in carry.current}
        latest = [placed(x.next, x.halves, turn % 2 * int(buffers[x.halves].size) // 2) for x in loop.carries]
        moved |= {carry.next: number for carry, number in zip(loop.carries, latest)}
        moved |= {x.row: placed(x.row, x.whole, position * int(buffers[x.row].size)) for x in loop.stacks}
        for launch in (step for step in loop.steps if isinstance(step, Launch)):
            given = zip(program.kernels[launch.kernel].parameters, launch.arguments)
            arguments = [moved.get(x, x) if kind in (READ, WRITTEN, START) else values.get(x, x) for kind, x in given]
            launches.append(launch._replace(arguments=arguments))
    for carry, number in zip(loop.carries, latest):
        for alias in carry.current:
            buffers[alias] = buffers[number]
    return launches
