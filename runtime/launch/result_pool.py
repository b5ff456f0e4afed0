"""Buffers for the results of `enqueue`, used again once the caller has let go. A new one takes 60 µs or more."""

from __future__ import annotations

import sys
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from axfuse.codegen.program import TEMPORARY, Program
from axfuse.graph.dtypes import DType
from axfuse.graph.errors import Error
from axfuse.runtime.device.devices import Device
from axfuse.runtime.launch.quantities import Values

_MOST_KEPT = 4  # for each output
(UNSHARED,) = map(sys.getrefcount, [object()])  # of what only a list refers to


class _Pooled(cl.Buffer):
    """Not every driver counts a buffer's sub-buffers, so one that has had any is not used again."""

    capacity = 0  # bytes that it may be used again for

    def serves(self, size: int) -> bool:
        return size <= self.capacity <= 2 * size and self.get_info(cl.mem_info.REFERENCE_COUNT) == 1

    def get_sub_region(self, *arguments: Any, **named: Any) -> cl.Buffer:
        self.capacity = 0
        return super().get_sub_region(*arguments, **named)

    def __getitem__(self, part: slice) -> cl.Buffer:
        self.capacity = 0
        return super().__getitem__(part)

    def release(self) -> None:
        self.capacity = 0
        super().release()


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    size: int  # in bytes


class ResultPool:
    def __init__(self, program: Program, device: Device) -> None:
        self._outputs, self._device = [program.buffers[number] for number in program.outputs], device
        self._values: Values | None = None
        self._layouts: list[Layout] = []
        self._kept: dict[int, list[_Pooled]] = defaultdict(list)

    def layouts(self, values: Values) -> list[Layout]:
        """That of each output."""
        if values is not self._values:
            if any(buffer.role == TEMPORARY for buffer in self._outputs):
                raise Error(
                    "enqueue needs the outputs' shapes beforehand, but the data decides one. Make an ordinary call."
                )
            self._layouts = [Layout(values.shape(x), np.dtype(x.dtype), values[x.size]) for x in self._outputs]
            self._values = values
        return self._layouts

    def buffer(self, output: int, size: int) -> cl.Buffer:
        kept, size = self._kept[output], size or 1  # OpenCL has no empty buffers
        for place, holders in enumerate(map(sys.getrefcount, kept)):
            if holders == UNSHARED and kept[place].serves(size):
                return kept[place]
        del kept[: 1 - _MOST_KEPT]
        kept.append(_Pooled(self._device.context, cl.mem_flags.READ_WRITE, size))
        kept[-1].capacity = size
        return kept[-1]
