"""pyopencl takes 10 µs or more to make an array, and a training step may need thousands. Copying one is quicker."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import pyopencl as cl
from pyopencl.array import Array

from axfuse.graph.dtypes import DType
from axfuse.runtime.launch.result_pool import Layout

_MOST_LAYOUTS = 4096
_NO_BUFFER: Any = object()


def array_over(queue: cl.CommandQueue, buffer: cl.Buffer, layout: Layout) -> Array:
    array, data = object.__new__(Array), buffer if layout.size else None
    vars(array).update(_attributes(queue, layout.shape, layout.dtype), base_data=data, offset=0, events=[])
    return array


@lru_cache(_MOST_LAYOUTS)
def _attributes(queue: cl.CommandQueue, shape: tuple[int, ...], dtype: DType) -> dict[str, Any]:
    model = Array(queue, shape, dtype, data=_NO_BUFFER)
    assert model.flags.c_contiguous  # worked out once
    return vars(model)
