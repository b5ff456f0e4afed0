"""Arrays that stay on the device from one run to the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from axfuse.codegen.program import TEMPORARY
from axfuse.graph.dtypes import DType
from axfuse.runtime.device import memory
from axfuse.runtime.device.devices import Device, check_process
from axfuse.runtime.launch.quantities import Values
from axfuse.runtime.launch.runnable import FAILURES, Runnable


@dataclass(frozen=True, eq=False)
class Resident:
    """Nothing writes to its buffer again, so any number of values and runs may share it."""

    device: Device
    buffer: cl.Buffer
    shape: tuple[int, ...]
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def view(self, dtype: DType) -> Resident:
        return Resident(self.device, self.buffer, self.shape, np.dtype(dtype))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        check_process()
        return np.asarray(memory.download(self.device, self.buffer, self.shape, self.dtype), dtype)


def call_resident(runnable: Runnable, arrays: Sequence[Any], values: Values) -> list[Any]:
    """As `runnable.call`, but the arrays may be resident, and the results are.

    A program that learns a result's shape only while it runs works through the host.
    """
    from axfuse.runtime.launch.device_arrays import enqueue  # pyopencl's arrays are slow to import

    program, device = runnable.program, runnable.device
    if any(program.buffers[number].role == TEMPORARY for number in program.outputs):
        return runnable.call([np.asarray(array) for array in arrays], values)
    check_process()
    try:
        runnable.build(values)
        given = [cl.array.Array(device.queue, x.shape, x.dtype, data=_buffer_of(x, device)) for x in arrays]
        with device.lock:
            replay = runnable.ready(values).replay
            try:
                results = enqueue(replay, given, [None] * len(program.outputs))
                replay.check_indices()
            except BaseException:
                device.queue.finish()
                replay.forget_faults()
                raise
    except FAILURES as error:
        raise runnable.failure(error, values) from None
    return [Resident(device, x.base_data or memory.allocate(device, 0), x.shape, x.dtype) for x in results]


def _buffer_of(array: np.ndarray | Resident, device: Device) -> cl.Buffer:
    if isinstance(array, Resident) and array.device.context == device.context:
        return array.buffer
    return memory.upload(device, np.asarray(array))
