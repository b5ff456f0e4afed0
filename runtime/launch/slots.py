"""The memory in which a program's temporaries take turns. It grows with the lengths."""

from __future__ import annotations

from axfuse.codegen.program import TEMPORARY, Loop, Measure, Program, flat_steps
from axfuse.runtime.device import memory
from axfuse.runtime.device.devices import Device
from axfuse.runtime.launch.arguments import Arguments
from axfuse.runtime.launch.quantities import Values


class Slots:
    def __init__(self, program: Program, arguments: Arguments, device: Device) -> None:
        self._program, self._arguments, self._device = program, arguments, device
        self._held: dict[int, memory.Allocation] = {}
        self._tenants: list[list[int]] = [[] for _ in program.slots]
        for number, buffer in enumerate(program.buffers):
            if buffer.role == TEMPORARY:
                self._tenants[buffer.place].append(number)
        watched = (program.buffers[number] for number in _read_by_host(program))
        self._watched = {buffer.place for buffer in watched if buffer.role == TEMPORARY}

    def grow(self, values: Values) -> None:
        """Those whose sizes `values` has."""
        wanted = {}
        for number, size in enumerate(self._program.slots):
            if isinstance(size, str) and size not in values:
                continue
            if number not in self._held:
                wanted[number] = values[size]
            elif values[size] > self._held[number].size:
                wanted[number] = memory.with_headroom(values[size], self._device)
                del self._held[number]
                for tenant in self._tenants[number]:
                    self._arguments.release(tenant)
        if not wanted:
            return
        for number in self._watched.intersection(wanted):
            size = wanted.pop(number)
            self._hold(number, memory.Allocation(memory.allocate_watched(self._device, size), size))
        for number, allocation in zip(wanted, memory.scratch(self._device, wanted.values(), self._held.values())):
            self._hold(number, allocation)

    def _hold(self, number: int, allocation: memory.Allocation) -> None:
        for tenant in self._tenants[number]:
            self._arguments.bind(tenant, allocation.buffer, self._program.buffers[tenant].offset)
        self._held[number] = allocation


def _read_by_host(program: Program) -> list[int]:
    found = list(program.outputs)
    for step in flat_steps(program.steps):
        if isinstance(step, Measure):
            found += step.lengths.values()
        elif isinstance(step, Loop) and step.guarded:
            found += step.carries[0].first, step.carries[0].halves
    return found
