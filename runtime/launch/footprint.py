"""How much device memory a program needs, and what to say when it does not get that."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

from axfuse.codegen.program import ALIAS, FAULTS, RESULT, TEMPORARY, VARIABLE, Buffer, Program
from axfuse.graph.errors import DeviceError
from axfuse.runtime.device.devices import Device
from axfuse.runtime.launch.quantities import Values


class DoesNotFit(DeviceError):
    """Known before the memory is asked for."""

    passes: Sequence[str] = ()  # those that changed the program


def held_buffers(program: Program) -> set[int]:
    """Those that have memory of their own for the whole of a call."""
    held = {number for launch in program.launches() for number in program.buffers_of(launch)}
    held |= {number for number, buffer in enumerate(program.buffers) if buffer.role in (RESULT, VARIABLE)}
    held -= {update.buffer for update in program.updates if update.in_place}
    return {number for number in held if program.buffers[number].role not in (TEMPORARY, FAULTS, ALIAS)}


class Footprint:
    def __init__(self, program: Program) -> None:
        self._program = program
        sizes = [*(program.buffers[number].size for number in held_buffers(program)), *program.slots]
        fixed = [size for size in sizes if isinstance(size, int)]
        self._fixed_total, self._fixed_largest = sum(fixed), max(fixed, default=0)
        self._open = [size for size in sizes if isinstance(size, str)]

    def peak_bytes(self, values: Values) -> int:
        return self._fixed_total + sum(values.get(size, 0) for size in self._open)

    def check(self, values: Values, device: Device) -> None:
        sizes = [values.get(size, 0) for size in self._open]
        if self._fixed_total + sum(sizes) > device.memory or max([self._fixed_largest, *sizes]) > device.largest_buffer:
            limits = f"and the device has {device.memory:,}, at most {device.largest_buffer:,} in one buffer."
            error = DoesNotFit(*self._out_of_memory(values, device, limits).args)
            error.passes = [name for name, count in self._program.rewrites.items() if count]
            raise error

    def failed_allocation(self, values: Values, device: Device) -> DeviceError:
        return self._out_of_memory(
            values,
            device,
            f"which fit the device's {device.memory:,}, but an allocation failed. Other executors or programs may hold "
            "the rest, or this process may have a limit, such as `ulimit -v`.",
        )

    def _out_of_memory(self, values: Values, device: Device, limits: str) -> DeviceError:
        (values := Values(values)).compute(self._program.scalars)  # a call does without the sizes of temporaries
        known = [buffer for buffer in self._program.buffers if isinstance(buffer.size, int) or buffer.size in values]
        largest = heapq.nlargest(3, known, key=lambda buffer: values[buffer.size])
        return DeviceError(
            f"out of memory on {device.name}: this call needs {self.peak_bytes(values):,} bytes, {limits} "
            f"The largest tensors: {'; '.join(self._described(buffer, values) for buffer in largest)}."
        )

    def _described(self, buffer: Buffer, values: Values) -> str:
        axes = ", ".join(f"{name}={length}" for name, length in zip(buffer.axes, values.shape(buffer)))
        origin = self._program.origins[buffer.origin]
        return f"{values[buffer.size]:,} bytes for <{buffer.label} ({axes}) {buffer.dtype}> from {origin}"
