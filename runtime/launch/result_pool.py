"""Buffers for the results of `enqueue`, used again once the caller has let go. A new one takes 60 µs or more."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from typing import Any

import numpy as np
import pyopencl as cl

from axfuse.codegen.program import TEMPORARY, Program
from axfuse.graph.dtypes import DType
from axfuse.graph.errors import Error
from axfuse.runtime.device.devices import Device
from axfuse.runtime.launch.quantities import Values

_MOST_KEPT = 4  # for each output


class _Pooled(cl.Buffer):
    """Not every driver counts a buffer's sub-buffers, so one that has had any is not used again."""

    is_spent = False

    def get_sub_region(self, *arguments: Any, **named: Any) -> cl.Buffer:
        self.is_spent = True
        return super().get_sub_region(*arguments, **named)

    def __getitem__(self, part: slice) -> cl.Buffer:
        self.is_spent = True
        return super().__getitem__(part)

    def release(self) -> None:
        self.is_spent = True
        super().release()


class ResultPool:
    def __init__(self, program: Program, device: Device) -> None:
        self._outputs, self._device = [program.buffers[number] for number in program.outputs], device
        self._values: Values | None = None
        self._layouts: list[tuple[tuple[int, ...], DType]] = []
        self._kept: dict[int, list[Any]] = defaultdict(lambda: [object()])  # nothing else refers to the first

    def layouts(self, values: Values) -> list[tuple[tuple[int, ...], DType]]:
        """The shape and the type of each output."""
        if values is not self._values:
            if any(buffer.role == TEMPORARY for buffer in self._outputs):
                raise Error(
                    "enqueue needs the outputs' shapes beforehand, but the data decides one. Make an ordinary call."
                )
            self._layouts = [(values.shape(buffer), np.dtype(buffer.dtype)) for buffer in self._outputs]
            self._values = values
        return self._layouts

    def buffer(self, output: int, shape: tuple[int, ...], dtype: DType) -> cl.Buffer | None:
        if not (size := math.prod(shape) * dtype.itemsize):
            return None
        kept = self._kept[output]
        unshared, *references = map(sys.getrefcount, kept)
        for buffer, count in zip(kept[1:], references):
            is_free = count == unshared and not buffer.is_spent and buffer.reference_count == 1
            if is_free and size <= buffer.size <= 2 * size:
                return buffer
        del kept[1 : 1 - _MOST_KEPT]
        kept.append(_Pooled(self._device.context, cl.mem_flags.READ_WRITE, size))
        return kept[-1]
