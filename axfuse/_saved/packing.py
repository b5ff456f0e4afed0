"""Running a program's setup ahead of time, so that its packed weights become plain constants."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from axfuse.codegen.program import (
    CONSTANT,
    PREPARED,
    RESULT,
    TEMPORARY,
    UNUSED,
    VARIABLE,
    Launch,
    Loop,
    Measure,
    Program,
    flat_steps,
)
from axfuse.runtime.device.devices import Device
from axfuse.runtime.launch.quantities import Values
from axfuse.runtime.launch.runnable import Runnable


def setup_results(program: Program, leaves: Sequence[Any], device: Device) -> dict[int, np.ndarray]:
    """The values of the prepared buffers, by their numbers."""
    prepared = [number for number, buffer in enumerate(program.buffers) if buffer.role == PREPARED]
    if not prepared:
        return {}
    buffers = [buffer._replace(role=RESULT) if buffer.role == PREPARED else buffer for buffer in program.buffers]
    alone = program._replace(buffers=buffers, inputs=[], outputs=prepared, updates=[], checks=[])
    alone = pruned(alone._replace(setup=[], steps=program.setup, commit=[]))
    return dict(zip(prepared, Runnable(alone, leaves, device).call([], Values())))


def without_setup(program: Program, places: Mapping[int, int]) -> Program:
    """`places` has, for each prepared buffer, the leaf that holds its values."""
    buffers = list(program.buffers)
    for number, place in places.items():
        buffers[number] = buffers[number]._replace(role=CONSTANT, place=place)
    return pruned(program._replace(buffers=buffers, setup=[]))


def pruned(program: Program) -> Program:
    """Without the kernels, weights and room for temporaries that no step uses. Buffers keep their numbers."""
    launches = [*program.setup, *program.launches()]
    used = {number for launch in launches for number in program.buffers_of(launch)}
    used.update(program.outputs)
    for step in flat_steps(program.steps):
        if isinstance(step, Loop):
            used.update(number for carry in step.carries for number in (carry.first, carry.halves))
            used.update(stack.whole for stack in step.stacks)
        elif isinstance(step, Measure):
            used.update(step.lengths.values())
    buffers = list(program.buffers)
    for number, buffer in enumerate(buffers):
        if number not in used and buffer.role in (CONSTANT, VARIABLE, TEMPORARY):
            buffers[number] = buffer._replace(role=UNUSED, place=0, offset=0)
    ends = [0] * len(program.slots)
    for buffer in buffers:
        if buffer.role == TEMPORARY and isinstance(buffer.size, int):
            ends[buffer.place] = max(ends[buffer.place], buffer.offset + buffer.size)
    kept = {old: new for new, old in enumerate(sorted({launch.kernel for launch in launches}))}

    def renumbered(step: Any) -> Any:
        if isinstance(step, Loop):
            return step._replace(steps=list(map(renumbered, step.steps)))
        return step._replace(kernel=kept[step.kernel]) if isinstance(step, Launch) else step

    return program._replace(
        buffers=buffers,
        slots=[size if isinstance(size, str) else end for size, end in zip(program.slots, ends)],
        kernels=[program.kernels[old] for old in kept],
        setup=list(map(renumbered, program.setup)),
        steps=list(map(renumbered, program.steps)),
        commit=list(map(renumbered, program.commit)),
    )
