"""Cutting long launches into parts, where the system resets a GPU that stays busy with one for a second or two.

The first run of each launch is timed, in parts that grow. After that, one that is short is launched whole.
"""

from __future__ import annotations

import time

import pyopencl as cl

from axfuse.codegen.program import Program
from axfuse.runtime.device.devices import Device
from axfuse.runtime.launch.arguments import BoundLaunch
from axfuse.runtime.launch.quantities import Values

_PART_SECONDS = 0.1
_FIRST_GROUPS = 4  # for each compute unit
_GROWTH = 4  # from one timed part to the next
_OUTGROWN = 1.5  # a length that has grown by this factor outdates the timings


class Pacer:
    def __init__(self, program: Program, device: Device) -> None:
        self._device = device
        self._timed_lengths = dict.fromkeys(program.lengths, 0)
        self._groups_in_a_part: dict[BoundLaunch, int] = {}

    def resize(self, values: Values) -> None:
        if any(values.get(name, 0) > _OUTGROWN * length for name, length in self._timed_lengths.items()):
            self._timed_lengths = {name: values.get(name, 0) for name in self._timed_lengths}
            self._groups_in_a_part.clear()

    def launch(self, step: BoundLaunch) -> cl.Event:
        groups = step.work_items[0] // step.group_size[0]
        if step not in self._groups_in_a_part:
            return self._timed(step, groups)
        part = self._groups_in_a_part[step]
        for first in range(0, groups, part):
            if first:
                self._device.queue.flush()  # or the driver may hand both parts to the GPU as one
            event = self._enqueue(step, first, min(part, groups - first))
        return event

    def _timed(self, step: BoundLaunch, groups: int) -> cl.Event:
        self._device.queue.finish()
        units = self._device.target.units
        done, part, start = 0, _FIRST_GROUPS * units, time.perf_counter()
        while done < groups:
            part = min(part, groups - done)
            event = self._enqueue(step, done, part)
            event.wait()
            done += part
            in_time = max(int(done * _PART_SECONDS / (time.perf_counter() - start)), units)
            part = min(in_time, _GROWTH * part)
        self._groups_in_a_part[step] = in_time
        return event

    def _enqueue(self, step: BoundLaunch, first: int, groups: int) -> cl.Event:
        (size,) = step.group_size
        return cl.enqueue_nd_range_kernel(self._device.queue, step.kernel, (groups * size,), (size,), (first * size,))
