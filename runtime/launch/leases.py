"""A call for a front end that keeps track of shapes itself. One like the last sets no argument and makes no object."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import pyopencl as cl

from axfuse.codegen.program import DONATED, Program
from axfuse.runtime.launch.arguments import Arguments
from axfuse.runtime.launch.quantities import Values
from axfuse.runtime.launch.result_pool import UNSHARED, Layout, ResultPool


@dataclass(eq=False, slots=True)
class Lease:
    """While anything refers to this, no later call's result is written to its buffer, on the device's own queue."""

    buffer: cl.Buffer


class Leases:
    """The memory of one program's inputs and outputs."""

    def __init__(self, program: Program, arguments: Arguments, pool: ResultPool) -> None:
        self._program, self._arguments, self._pool = program, arguments, pool
        outputs = [(turn, program.buffers[number]) for turn, number in enumerate(program.outputs)]
        self.donations = {turn: buffer.place for turn, buffer in outputs if buffer.role == DONATED}
        self._own = [turn for turn, _ in outputs if turn not in self.donations]
        sources = {turn: place for place, turn in enumerate(self._own)}
        sources |= {turn: len(self._own) + place for turn, place in self.donations.items()}
        self._sources = [sources[turn] for turn, _ in outputs]  # places in `_latest`, followed by the inputs
        self._latest: list[Lease] = []  # for the outputs that have memory of their own
        self._layouts: list[Layout] | None = None

    def bind(self, given: Sequence[Lease], values: Values) -> list[Lease]:
        """The outputs' leases. That of an output which is written over an input is the input's."""
        layouts, latest = self._pool.layouts(values), self._latest
        if layouts is not self._layouts:
            latest.clear()  # first, so that the pool may give their buffers out again
            latest[:], self._layouts = [self._new(turn, layouts) for turn in self._own], layouts
        for place, holders in enumerate(list(map(sys.getrefcount, latest))):
            if holders != UNSHARED:
                latest[place] = self._new(self._own[place], layouts)
        results = list(map([*latest, *given].__getitem__, self._sources))
        self._arguments.bind_each(self._program.inputs, [lease.buffer for lease in given])
        self._arguments.bind_each(self._program.outputs, [lease.buffer for lease in results])
        return results

    def _new(self, turn: int, layouts: Sequence[Layout]) -> Lease:
        return Lease(self._pool.buffer(self._program.outputs[turn], layouts[turn].size))
