"""Running a loop of a program: the host launches each trip, and moves the aliases between them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from axfuse.codegen.program import Loop, Program
from axfuse.runtime.device.devices import Device
from axfuse.runtime.launch.arguments import Arguments
from axfuse.runtime.launch.quantities import Values

_MOST_QUEUED = 1024  # trips, which bounds the queue's memory and the wait after Ctrl-C


class BoundLoop(NamedTuple):
    loop: Loop
    steps: Sequence[Any]
    set_scalars: Callable[[Values], None]  # those that change with each trip

    def run(
        self,
        program: Program,
        values: Values,
        arguments: Arguments,
        device: Device,
        run: Callable[[Sequence[Any]], None],
        is_true: Callable[[Any, int], bool],
    ) -> None:
        loop, bind, buffers = self.loop, arguments.bind, program.buffers
        limit = None if loop.limit is None else values[loop.limit]
        positions = itertools.count() if limit is None else range(limit)[:: -1 if loop.reverse else 1]
        carries = [(x, arguments.memory(x.halves)[0], values[buffers[x.halves].size] // 2) for x in loop.carries]
        stacks = [(x.row, arguments.memory(x.whole)[0], values[buffers[x.row].size]) for x in loop.stacks]
        places = [arguments.memory(carry.first) for carry in loop.carries]
        for turn, position in enumerate(itertools.chain(positions, [None])):
            for carry, place in zip(loop.carries, places):
                for alias in carry.current:
                    bind(alias, *place)
            if position is None or (loop.guarded and not is_true(*places[0])):
                return
            values[loop.trip] = position
            values.compute(loop.scalars)
            self.set_scalars(values)
            places = [(halves, turn % 2 * half) for _, halves, half in carries]
            for carry, place in zip(loop.carries, places):
                bind(carry.next, *place)
            for row, whole, size in stacks:
                bind(row, whole, position * size)
            run(self.steps)
            if turn % _MOST_QUEUED == _MOST_QUEUED - 1:
                device.queue.finish()
