"""pyopencl takes 10 µs or more to make an array, and a training step may need thousands. Copying one is quicker.

A front end that shows nobody its arrays takes `Span`s, which are lighter still.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import pyopencl as cl
from pyopencl.array import Array

from axfuse.graph.dtypes import DType

_MOST_LAYOUTS = 4096
_NO_BUFFER: Any = object()


class Span(NamedTuple):
    """A row-major array on a device's own queue. The fields are named as in pyopencl's."""

    base_data: cl.Buffer
    shape: tuple[int, ...]
    dtype: DType
    nbytes: int
    offset: int = 0


def array_over(queue: cl.CommandQueue, span: Span) -> Array:
    array, buffer = object.__new__(Array), span.base_data if span.nbytes else None
    vars(array).update(_attributes(queue, span.shape, span.dtype), base_data=buffer, offset=span.offset, events=[])
    return array


@lru_cache(_MOST_LAYOUTS)
def _attributes(queue: cl.CommandQueue, shape: tuple[int, ...], dtype: DType) -> dict[str, Any]:
    model = Array(queue, shape, dtype, data=_NO_BUFFER)
    assert model.flags.c_contiguous  # worked out once
    return vars(model)
