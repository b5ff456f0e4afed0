"""Scaled dot-product attention."""

from __future__ import annotations

import math
from dataclasses import dataclass

from axfuse.graph.axes import AxisNames, as_names
from axfuse.graph.dtypes import BOOL, DType, carried, is_float, promote
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.primitives.contraction import dot
from axfuse.graph.primitives.elementwise import cast, exp, rsqrt, where
from axfuse.graph.primitives.reductions import Softmax, peak, size, softmax, sum
from axfuse.graph.primitives.views import order, within
from axfuse.graph.tensor import Op, Operand, Tensor, check_tensors


@dataclass(frozen=True)
class RoundedGradient(Op):
    """Its input, whose gradient is rounded to `dtype`, so that the products which read it can use tensor cores."""

    dtype: DType
    transparent = True

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor:
        return cast(cast(upstream, self.dtype), upstream.dtype)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    over: AxisNames,
    along: AxisNames,
    mask: Tensor | None = None,
    scale: Operand | None = None,
) -> Tensor:
    """The mean of `v` along `along`, weighted by the softmax of `scale * dot(q, k, over)`.

    `over` is the feature axis, and `along` the position axis of the keys and values, which `q` must not have.
    `scale` defaults to one over the root of the feature count. A bool `mask` holds where a query may attend, and a
    float one is added to the scores. A query that may attend nowhere gives zeros.
    """
    check_tensors("attend with", q, k, v)
    over, along = as_names(over), as_names(along)
    for operand in (k, v):
        operand.axes.positions(along, "attend along")
    if shared := [name for name in along if name in q.axes]:
        raise AxisError(
            f'cannot attend along "{shared[0]}": the queries {q.axes} have it too. Give the positions of the keys and '
            f'values another name, as in k.rename({shared[0]}="{shared[0]}k").'
        )
    dtype = promote([q.dtype, k.dtype, v.dtype], [1.0])
    scores = dot(cast(q, carried(dtype)), cast(k, carried(dtype)), over)
    if dtype != scores.dtype:
        scores = Tensor(RoundedGradient(dtype), [scores], scores.axes, scores.dtype)
    scores = scores * (rsqrt(size(q, over, scores.dtype)) if scale is None else scale)
    scores = scores if mask is None else _masked(scores, mask)
    weights = softmax(scores, along) if mask is None else _softmax_or_zeros(scores, along)
    # The gradient reads the rounded weights too, so that no wider ones are kept.
    rounded = cast(cast(weights, dtype), scores.dtype)
    weights = Tensor(Softmax(along, logarithm=False), [rounded, scores], scores.axes, scores.dtype)
    result = dot(cast(weights, dtype), cast(v, dtype), along)
    return order(result, q.axes.names) if set(result.axes.names) == set(q.axes.names) else result


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    mask = within(mask, scores.axes, "the mask")
    if mask.dtype == BOOL:
        return where(mask, scores, -math.inf)
    if not is_float(mask.dtype):
        raise Error(f'a mask is bool (where to attend) or float (added), but got {mask.dtype}. Use .astype("bool").')
    return scores + cast(mask, scores.dtype)


def _softmax_or_zeros(scores: Tensor, over: tuple[str, ...]) -> Tensor:
    top = peak(scores, over)
    powers = exp(scores - where(top == -math.inf, 0, top))
    total = sum(powers, over)
    return powers * where(total == 0, 0, 1 / total)
