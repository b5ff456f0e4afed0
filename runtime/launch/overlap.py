"""Which launches of a loop's body need not wait for each other, since none touches what another writes."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from axfuse.codegen.program import FAULTS, TEMPORARY, WRITTEN, Launch, Loop, Program


class _Place(NamedTuple):
    memory: Hashable
    start: float = 0
    stop: float = math.inf


def phases(
    program: Program, loop: Loop, launches: Sequence[Launch], gains: Callable[[Launch, Launch], bool]
) -> list[list[Launch]]:
    """The launches in order, in runs that may overlap."""
    # A carry that is updated in place has one memory under all its aliases.
    same = {x: carry.next for carry in loop.carries if not program.buffers[carry.halves].size for x in carry.current}

    def place(number: int) -> _Place:
        buffer = program.buffers[number]
        if buffer.role != TEMPORARY:
            return _Place(same.get(number, number))
        size = buffer.size if isinstance(buffer.size, int) else math.inf
        return _Place((TEMPORARY, buffer.place), buffer.offset, buffer.offset + size)

    def spoils(writer: Launch, other: Launch) -> bool:
        written = [place(x) for x in program.buffers_of(writer, WRITTEN) if program.buffers[x].role != FAULTS]
        touched = [*map(place, program.buffers_of(other))]
        return any(a.memory == b.memory and a.start < b.stop and b.start < a.stop for a in written for b in touched)

    found: list[list[Launch]] = []
    for launch in launches:
        if found and all(gains(x, launch) and not (spoils(x, launch) or spoils(launch, x)) for x in found[-1]):
            found[-1].append(launch)
        else:
            found.append([launch])
    return found
