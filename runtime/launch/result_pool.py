"""Buffers for the results of `enqueue`, used again once the caller has let go. A new one takes 60 µs or more."""

from __future__ import annotations

import copy
from collections import defaultdict, deque
from typing import Any

import pyopencl as cl
import pyopencl.array

from axfuse.graph.dtypes import DType
from axfuse.runtime.device import memory
from axfuse.runtime.device.devices import Device

_MOST_KEPT = 4  # for each output
_NOT_YET = object()


class ResultPool:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._kept: dict[int, deque[tuple[cl.Buffer, int]]] = defaultdict(lambda: deque(maxlen=_MOST_KEPT))
        self._models: dict[int, Any] = {}  # copying an array is several times as quick as making one

    def array(self, output: int, shape: tuple[int, ...], dtype: DType) -> Any:
        if output not in self._models or self._models[output].shape != shape:
            self._models[output] = cl.array.Array(self._device.queue, shape, dtype, data=_NOT_YET)
        array = copy.copy(self._models[output])
        array.events, array.base_data = [], self._buffer(output, array.nbytes) if array.size else None
        return array

    def _buffer(self, output: int, size: int) -> cl.Buffer:
        """A reference of its own, so that the driver counts whether any view or sub-buffer of it is left."""
        kept = self._kept[output]
        free = (buffer for buffer, room in kept if size <= room <= 2 * size and buffer.reference_count == 1)
        if (buffer := next(free, None)) is None:
            kept.append((buffer := memory.allocate(self._device, size), size))
        return cl.Buffer.from_int_ptr(buffer.int_ptr, retain=True)
