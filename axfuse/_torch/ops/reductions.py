"""Converters for reductions, running totals and distances."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import axfuse as af
from axfuse._assumptions import fixed
from axfuse._positional import named, reshape, together, with_units
from axfuse._torch.registry import Call, converts, name_at, names_at
from axfuse._torch.tensors import Unsupported
from axfuse.graph.dtypes import INT64, carried, is_float
from axfuse.graph.ops.attention import _softmax_or_zeros
from axfuse.graph.ops.ordering import ranks_of
from axfuse.graph.primitives.accumulation import accumulate, leaders
from axfuse.graph.primitives.elementwise import widen
from axfuse.graph.primitives.scalar import ADD, LOG_ADD, MULTIPLY, ScalarOp
from axfuse.graph.tensor import Operand, Tensor

Dims = int | Sequence[int] | None
Reduction = Callable[[Tensor, Sequence[str]], Tensor]

# These first convert their input to the type of the result.
_TOTALS: dict[str, Reduction] = {
    "sum": af.sum,
    "mean": af.mean,
    "prod": af.prod,
    "prims::sum": af.sum,
    **dict.fromkeys(("amax", "max.default"), af.max),
    **dict.fromkeys(("amin", "min.default"), af.min),
}
_SEARCHES: dict[str, Reduction] = {
    "argmax": af.argmax,
    "argmin": af.argmin,
    "any": af.any,
}


def _kept(result: Tensor, x: Tensor, keepdim: bool) -> Tensor:
    return with_units(result, x.axes) if keepdim else result


def _total(reduction: Reduction) -> Callable[..., Tensor]:
    def converter(call: Call, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        return _kept(reduction(x.astype(call.dtype), names_at(x, dims)), x, keepdim)

    return converter


def _search(reduction: Reduction) -> Callable[..., Tensor]:
    def converter(call: Call, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        return _kept(reduction(x, [] if dims == [] else names_at(x, dims)), x, keepdim)

    return converter


for _name, _reduction in _TOTALS.items():
    converts(_name)(_total(_reduction))
for _name, _reduction in _SEARCHES.items():
    converts(_name)(_search(_reduction))


@converts("max.dim")
def _max_and_place(call: Call, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    return [_kept(reduction(x, names_at(x, dim)), x, keepdim) for reduction in (af.max, af.argmax)]


@converts("min.dim")
def _min_and_place(call: Call, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    return [_kept(reduction(x, names_at(x, dim)), x, keepdim) for reduction in (af.min, af.argmin)]


@converts("var_mean.correction")
def _variance_and_mean(call: Call, x: Tensor, dims: Dims, *, correction: Any, keepdim: bool) -> list[Tensor]:
    mean, variance = af.moments(x, names_at(x, dims), 1 if correction is None else correction)
    return [_kept(variance, x, keepdim), _kept(mean, x, keepdim)]


@converts("var.correction")
def _variance(call: Call, x: Tensor, dims: Dims, *, correction: Any, keepdim: bool) -> Tensor:
    return _variance_and_mean(call, x, dims, correction=correction, keepdim=keepdim)[0]


@converts("_softmax")
def _softmax(call: Call, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return af.softmax(x.astype(call.dtype), names_at(x, dim))


@converts("_log_softmax")
def _log_softmax(call: Call, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return af.log_softmax(x.astype(call.dtype), names_at(x, dim))


@converts("_safe_softmax")
def _safe_softmax(call: Call, x: Tensor, dim: int, dtype: Any) -> Tensor:
    return _softmax_or_zeros(widen(x.astype(call.dtype)), tuple(names_at(x, dim)))


@converts("cumsum")
def _running_sum(call: Call, x: Tensor, dim: int) -> Tensor:
    return _running(ADD, x.astype(call.dtype), dim)


@converts("cumprod")
def _running_product(call: Call, x: Tensor, dim: int) -> Tensor:
    return _running(MULTIPLY, x.astype(call.dtype), dim)


@converts("logcumsumexp")
def _running_log_sum(call: Call, x: Tensor, dim: int) -> Tensor:
    return _running(LOG_ADD, x.astype(call.wide), dim)


def _running(combine: ScalarOp, x: Tensor, dim: int) -> Tensor:
    return accumulate(combine, x, name_at(x, dim)) if x.axes else x


@converts("cummax")
def _running_max(call: Call, x: Tensor, dim: int) -> list[Tensor]:
    return _running_extreme(x, ranks_of(x, False), dim)


@converts("cummin")
def _running_min(call: Call, x: Tensor, dim: int) -> list[Tensor]:
    return _running_extreme(x, ranks_of(-x, False) if is_float(x.dtype) else ranks_of(x, True), dim)  # a NaN leads


def _running_extreme(x: Tensor, ranks: Tensor, dim: int) -> list[Tensor]:
    if not x.axes:
        return [x, af.full((), 0, INT64)]
    places = leaders(ranks, name := name_at(x, dim))
    return [af.take(x, places, name).order(*x.axes.names), places]


def _norm(x: Tensor, over: str, order: Operand) -> Tensor:
    if not isinstance(order, int | float):
        raise Unsupported("its order changes from call to call")
    if order == 0:
        return af.sum(x != 0, over)
    if order == math.inf:
        return af.max(abs(x), over) if x.axes[over].extent != 0 else af.sum(x, over)
    return af.sum(abs(x) ** order, over) ** (1 / order)


def _differences(a: Tensor, b: Tensor) -> Tensor:
    """Each row of `a` less each row of `b`."""
    *batch, rows, features = a.axes.extents
    a, b = together(
        reshape(a, [*batch, rows, 1, features]), reshape(b, [*b.axes.extents[:-2], 1, *b.axes.extents[-2:]])
    )
    return widen(a) - widen(b)


@converts("_cdist_forward")
def _distances(call: Call, a: Tensor, b: Tensor, order: Operand, mode: Any) -> Tensor:
    differences = _differences(a, b)
    return _norm(differences, differences.axes.names[-1], order)


@converts("_pdist_forward")
def _pair_distances(call: Call, x: Tensor, order: Operand) -> Tensor:
    """The distances above the diagonal, row by row. The others go to one spare place."""
    square = named(_distances(call, x, x, order, None), "RC").astype(carried(x.dtype))
    rows, (pairs,) = fixed(square.axes["R"].extent), call.extents()
    row, column = (af.iota(square.axes, name, INT64) for name in "RC")
    place = af.where(column > row, row * (2 * rows - 3 - row) // 2 + column - 1, fixed(pairs))
    return af.scatter(af.full({"P": pairs + 1}, 0, square.dtype), place, square, "P")[{"P": slice(-1)}]
