"""Converters for ops that put values in order. Among equal values, the earlier position comes first."""

from __future__ import annotations

from functools import partial
from typing import Any

import axfuse as af
from axfuse._positional import reshape
from axfuse._torch.registry import Call, as_tensor, converts, name_at
from axfuse._torch.tensors import Unsupported
from axfuse.graph.dtypes import INT32
from axfuse.graph.lengths import Size, product
from axfuse.graph.ops.ordering import first_in_order
from axfuse.graph.tensor import Tensor


def _along(x: Tensor, dim: int | None) -> tuple[Tensor, str]:
    """With no dimension to work along, all elements count as one vector."""
    if dim is None or not x.axes:
        return reshape(x, [product(x.axes.extents)], "F"), "F"
    return x, name_at(x, dim)


def _values_and_places(call: Call, x: Tensor, places: Tensor, over: str) -> list[Tensor]:
    return [reshape(each, call.extents()) for each in (af.take(x, places, over), places)]


@converts("sort")
def _sort(call: Call, x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> list[Tensor]:
    x, over = _along(x, dim)
    return _values_and_places(call, x, af.argsort(x, over, descending), over)


@converts("topk")
def _top(call: Call, x: Tensor, count: Size, dim: int, largest: bool, ordered: bool) -> list[Tensor]:
    if 0 in call.extents():
        return [call.spread(0)] * 2
    x, over = _along(x, dim)
    return _values_and_places(call, x, first_in_order(x, count, over, largest), over)


@converts("kthvalue")
def _kth(call: Call, x: Tensor, rank: Size, dim: int, keepdim: bool) -> list[Tensor]:
    x, over = _along(x, dim)
    return _values_and_places(call, x, af.take(af.argsort(x, over), as_tensor(rank - 1, INT32), over), over)


def _median(skips_nan: bool, call: Call, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of two middle values. NaN comes last in the order, so the first one follows the numbers."""
    x, over = _along(x, dim)
    if 0 in x.shape:
        raise Unsupported("its input is empty")
    numbers = af.sum(~af.isnan(x), over)
    rank = af.maximum(numbers - 1, 0) // 2
    rank = rank if skips_nan else af.where(numbers < af.size(x, over, INT32), numbers, rank)
    results = _values_and_places(call, x, af.take(af.argsort(x, over), rank, over), over)
    return results[0] if dim is None else results


converts("median")(partial(_median, False))
converts("nanmedian")(partial(_median, True))
