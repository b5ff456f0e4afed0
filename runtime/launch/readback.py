"""What the host reads of a program's buffers: measured lengths, conditions, late results and bad indices."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pyopencl as cl

from axfuse.codegen.program import Program
from axfuse.graph.dtypes import DType
from axfuse.graph.errors import Error
from axfuse.runtime.device import memory
from axfuse.runtime.device.devices import Device
from axfuse.runtime.launch.arguments import Arguments, Memory
from axfuse.runtime.launch.quantities import Values


class Readback:
    """An array with a `base` is the device's own memory, so it holds only until the next launch."""

    def __init__(self, program: Program, arguments: Arguments, device: Device) -> None:
        self._program, self._arguments, self._device = program, arguments, device
        self._seen: dict[int, tuple[Values, int, np.ndarray]] = {}  # with the count of the arguments' changes
        self._no_faults = bytes(16 * len(program.lookups))

    def buffer(self, number: int, values: Values, wait: Callable[[], None]) -> np.ndarray:
        if (seen := self._seen.get(number)) and seen[0] is values and seen[1] == self._arguments.changes:
            wait()
            return seen[2]
        buffer = self._program.buffers[number]
        shape, dtype = values.shape(buffer), np.dtype(buffer.dtype)
        if 0 in shape:
            return np.empty(shape, dtype)
        source, offset = self._arguments.memory(number)
        array = self.memory(source, offset, shape, dtype, wait)
        if array.base is not None:
            self._seen[number] = values, self._arguments.changes, array
        return array

    def memory(
        self, source: Memory, offset: int, shape: tuple[int, ...], dtype: DType, wait: Callable[[], None]
    ) -> np.ndarray:
        if isinstance(source, cl.Buffer) and not isinstance(source, memory.Visible):
            return memory.download(self._device, source, shape, dtype, offset)
        wait()
        return np.ndarray(shape, dtype, source.host if isinstance(source, memory.Visible) else source.mem, offset)

    def fault(self, values: Values, wait: Callable[[], None]) -> Error | None:
        """The first index that was out of range, in a program that looks any up."""
        if (flags := self.buffer(0, values, wait)).tobytes() == self._no_faults:
            return None
        slot = int(flags[:, 0].argmax())
        lookup, position = self._program.lookups[slot], flags[slot, 1]
        return Error(
            f'index {position} is out of range on "{lookup.axis}", which has length {values[lookup.length]}. '
            f"The op was made at {self._program.origins[lookup.origin]}."
        )

    def forget_faults(self) -> None:
        memory.upload(self._device, np.frombuffer(self._no_faults, np.uint8), self._arguments.memory(0)[0])
