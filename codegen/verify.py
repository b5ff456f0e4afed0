"""Checks that kernels run in a valid order, and keep out of each other's memory. Tests run them on every plan.

Each raises AssertionError, with a message that names the fault.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from axfuse.codegen import program as roles
from axfuse.codegen.assembly import Assembly
from axfuse.codegen.compilation import Compilation
from axfuse.codegen.program import READ, WRITTEN, Buffer, Launch, Loop, Program, Receive, Send, Step, flat_steps
from axfuse.graph.primitives.leaves import Leaf
from axfuse.graph.primitives.loops import Carried, Result
from axfuse.graph.tensor import Tensor
from axfuse.passes.fusion.groups import Group

_GIVEN = (roles.INPUT, roles.VARIABLE, roles.CONSTANT, roles.ZEROS)  # kernels only read these


def verify_compilation(compilation: Compilation) -> None:
    """The groups as they were scheduled, then as they share launches, and then the program."""
    verify_schedule([[group] for group in compilation.optimised.groups])
    verify_schedule(list(dict.fromkeys(kernel.groups for kernel in compilation.launches)))
    assembly = Assembly(compilation)
    reuses = (pair for group in compilation.optimised.groups for pair in group.reuses.items())
    verify_program(assembly.program, {assembly.numbers[new]: assembly.numbers[old] for old, new in reuses})


def verify_schedule(launches: Sequence[Sequence[Group]]) -> None:
    """The groups of one launch run at the same time, so none of them may read what another writes."""
    import networkx  # it takes 0.16 s

    turns = {group: turn for turn, launch in enumerate(launches) for group in launch}
    writers: dict[Tensor, Group] = {}
    for launch in launches:
        for group in launch:
            for tensor in group.outputs:
                assert tensor not in writers, f"{tensor!r} has two writers"
                writers[tensor] = group

    flow = networkx.DiGraph()
    for group in turns:
        for tensor in group.inputs:
            if not isinstance(tensor.op, (Leaf, Carried, Result)):
                assert tensor in writers, f"{tensor!r} is read, but has no writer"
                flow.add_edge(writers[tensor], group, tensor=tensor)

    if not networkx.is_directed_acyclic_graph(flow):
        passed = [flow.edges[edge]["tensor"] for edge in networkx.find_cycle(flow)]
        raise AssertionError(f"groups form a cycle through {passed}")
    for writer, reader, tensor in flow.edges(data="tensor"):
        assert turns[writer] < turns[reader], f"{tensor!r} is read before it is written"
        assert writer.hoisted or not reader.hoisted, f"the setup reads {tensor!r}, which each call writes"


def verify_program(program: Program, written_over: Mapping[int, int] | None = None) -> None:
    """`written_over` has the results that take the place of one of their operands, each with that operand."""
    steps = list(flat_steps([*program.setup, *program.steps, *program.commit]))
    _verify_writers(program, steps)
    _verify_messages(program, steps)
    _verify_memory(program, steps, written_over or {})
    _verify_phases(program)


def _named(program: Program, number: int) -> str:
    buffer = program.buffers[number]
    return f"buffer {number} ({buffer.role} {buffer.label})"


def _uses(program: Program, launch: Launch) -> tuple[set[int], set[int]]:
    """The computed buffers that it reads, and those that it writes. Many kernels may write the faults."""
    read, written = (
        {
            number
            for number in program.buffers_of(launch, kind)
            if program.buffers[number].role not in (roles.FAULTS, roles.ALIAS)
        }
        for kind in (READ, WRITTEN)
    )
    return {number for number in read if program.buffers[number].role not in _GIVEN}, written


def _verify_writers(program: Program, steps: Sequence[Step]) -> None:
    done: set[int] = set()
    for launch in steps:
        if isinstance(launch, Loop):
            done.update(stack.whole for stack in launch.stacks)
        if not isinstance(launch, Launch):
            continue
        read, written = _uses(program, launch)
        for number in read:
            assert number in done, f"{_named(program, number)} is read before it is written"
        for number in written:
            assert program.buffers[number].role not in _GIVEN, f"{_named(program, number)} is overwritten"
            assert number not in done, f"{_named(program, number)} has two writers"
        done |= written
    for number in (*program.outputs, *(update.buffer for update in program.updates)):
        assert number in done or program.buffers[number].size == 0, f"{_named(program, number)} has no writer"


def _verify_messages(program: Program, steps: Sequence[Step]) -> None:
    """A buffer that travels between ranks is written, sent, received and then read."""
    unreceived = {number for message in program.messages for number in message.buffers}
    done: set[int] = set()
    sent: set[int] = set()
    for step in steps:
        if isinstance(step, Send):
            assert step.buffer in done, f"{_named(program, step.buffer)} is sent before it is written"
            sent.add(step.buffer)
        elif isinstance(step, Receive):
            for number in program.messages[step.message].buffers:
                assert number in sent, f"{_named(program, number)} is received before it is sent"
                unreceived.discard(number)
        elif isinstance(step, Launch):
            read, written = _uses(program, step)
            assert not read & unreceived, f"{_named(program, min(read & unreceived))} is read before it is received"
            done |= written
    assert not unreceived, f"{_named(program, min(unreceived))} is never received"


def _verify_memory(program: Program, steps: Sequence[Step], written_over: Mapping[int, int]) -> None:
    """A temporary is alive from its write to its last read, both included."""
    used = [set.union(*_uses(program, step)) for step in steps if isinstance(step, Launch)]
    last_turn = {number: turn for turn, numbers in enumerate(used) for number in numbers}
    alive: dict[int, set[int]] = defaultdict(set)  # by slot
    for turn, numbers in enumerate(used):
        temporaries = {n: program.buffers[n] for n in numbers if program.buffers[n].role == roles.TEMPORARY}
        for number, buffer in temporaries.items():
            if number not in alive[buffer.place]:
                given_up = {old for old in [written_over.get(number)] if old is not None and last_turn[old] == turn}
                _verify_place(program, number, alive[buffer.place] - given_up)
                alive[buffer.place].add(number)
        for number, buffer in temporaries.items():
            if last_turn[number] == turn:
                alive[buffer.place].remove(number)


def _verify_place(program: Program, number: int, neighbours: Iterable[int]) -> None:
    buffer = program.buffers[number]
    room = program.slots[buffer.place]
    if isinstance(buffer.size, str):
        assert buffer.offset == 0, f"{_named(program, number)} has an open size, but does not start its slot"
    elif isinstance(room, int):
        assert _end(buffer) <= room, f"{_named(program, number)} reaches past the end of its slot"
    for other in neighbours:
        neighbour = program.buffers[other]
        apart = min(_end(buffer), _end(neighbour)) <= max(buffer.offset, neighbour.offset)
        assert apart, f"{_named(program, number)} overlaps {_named(program, other)} while both are alive"


def _end(buffer: Buffer) -> float:
    return math.inf if isinstance(buffer.size, str) else buffer.offset + buffer.size


def _verify_phases(program: Program) -> None:
    """Only prepared buffers outlast the setup, and a variable's memory changes only once the call has succeeded."""
    from_setup = {number for launch in program.setup for number in _uses(program, launch)[1]}
    for launch in program.launches():
        for number in _uses(program, launch)[0] & from_setup:
            assert program.buffers[number].role == roles.PREPARED, (
                f"{_named(program, number)} does not outlast the setup"
            )
    committed = {number for launch in program.commit for number in _uses(program, launch)[1]}
    for update in program.updates:
        in_time = update.buffer in committed or not update.in_place
        assert in_time, f"{_named(program, update.buffer)} changes a variable before the call has succeeded"
