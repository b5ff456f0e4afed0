"""Converters for matrix products and attention."""

from __future__ import annotations

import math
from typing import Any

import axfuse as af
from axfuse._positional import expand, named, reshape
from axfuse._torch.ops.elementwise import scaled
from axfuse._torch.registry import Call, converts, is_number
from axfuse._torch.tensors import Unsupported
from axfuse.graph.axes import Axes
from axfuse.graph.dtypes import BOOL
from axfuse.graph.primitives.elementwise import widen
from axfuse.graph.primitives.reductions import peak
from axfuse.graph.tensor import Operand, Tensor


@converts("mm.default", "bmm.default", "_int_mm")
def _product(call: Call, a: Tensor, b: Tensor) -> Tensor:
    batch = "B" * (len(a.axes) - 2)
    return af.dot(named(a.astype(call.dtype), batch + "NK"), named(b.astype(call.dtype), batch + "KC"), "K")


@converts("addmm.default", "baddbmm.default")
def _product_plus(call: Call, c: Tensor, a: Tensor, b: Tensor, *, beta: Operand, alpha: Operand) -> Tensor:
    return _plus(_product(call, a, b), c, beta, alpha)


@converts("addbmm")
def _summed_products_plus(call: Call, c: Tensor, a: Tensor, b: Tensor, *, beta: Operand, alpha: Operand) -> Tensor:
    return _plus(af.dot(named(a, "BNK"), named(b, "BKC"), ("B", "K")), c, beta, alpha)


def _plus(product: Tensor, c: Tensor, beta: Operand, alpha: Operand) -> Tensor:
    """With a `beta` of zero, not even a NaN in `c` counts."""
    product = scaled(product, alpha)
    return product if is_number(beta, 0) else product + expand(scaled(c, beta), product.axes)


class _Attention:
    """The operands of PyTorch's attention. "G" runs over the query heads that share one head of keys, "H"."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: Any) -> None:
        if len(q.axes) != 4 or k.axes.extents[:2] != v.axes.extents[:2]:
            raise Unsupported("it needs four dimensions, and as many heads of values as of keys")
        self._shared = k.axes.extents[1]
        self.q, self.k, self.v = self.grouped(q, "D"), named(k, "NHSD"), named(v, "NHSE")
        self.scale = af.rsqrt(af.size(self.q, "D", widen(q).dtype)) if scale is None else scale
        plane = Axes([self.q.axes["T"], self.k.axes["S"]])
        if mask is not None:
            mask = self.grouped(expand(mask, Axes([*named(q, "NHTD").axes[:2], *plane])), "S")
        if causal:
            visible = af.iota(plane, "S") <= af.iota(plane, "T")
            mask = visible if mask is None else af.where(visible, mask, -math.inf)
        self.mask = mask

    def grouped(self, x: Tensor, last: str) -> Tensor:
        batch, heads, *rest = x.axes.extents
        return reshape(x, [batch, self._shared, heads // self._shared, *rest], f"NHGT{last}")

    def scores(self) -> Tensor:
        scores = af.dot(widen(self.q), widen(self.k), "D") * self.scale
        if self.mask is None:
            return scores
        return af.where(self.mask, scores, -math.inf) if self.mask.dtype == BOOL else scores + widen(self.mask)


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _attend(
    call: Call, q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool, *, attn_mask: Any, scale: Any
) -> list[Tensor]:
    """The second result, which only the backward pass reads, is the logarithm of each softmax's divisor."""
    if not is_number(dropout, 0):
        raise Unsupported("it has dropout")
    parts = _Attention(q, k, v, attn_mask, causal, scale)
    result = af.attention(parts.q, parts.k, parts.v, "D", "S", parts.mask, parts.scale)
    scores = parts.scores()
    top = peak(scores, "S")
    # Just as `af.attention` has it, so that one kernel gives both results.
    shift = top if parts.mask is None else af.where(top == -math.inf, 0, top)
    total = af.sum(af.exp(scores - shift), "S")
    divisor = af.where(total == 0, 0, shift + af.log(total))
    return [reshape(result, call.extents(0), "NHTE"), reshape(divisor, call.extents(1))]


@converts("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attend_backward(
    call: Call,
    upstream: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: Tensor,
    divisor: Tensor,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Any,
    scale: Any,
) -> list[Tensor]:
    """The weights are computed again, so the forward pass need not keep them."""
    parts = _Attention(q, k, v, attn_mask, causal, scale)
    upstream, result = parts.grouped(upstream, "E"), parts.grouped(result, "E")
    weights = af.exp(parts.scores() - parts.grouped(divisor, ""))
    centred = widen(af.dot(upstream, parts.v, "E")) - af.sum(widen(upstream) * widen(result), "E")
    slopes = weights * centred * parts.scale
    if parts.mask is not None and parts.mask.dtype == BOOL:  # so that a kernel can skip what it hides
        slopes = af.where(parts.mask, slopes, 0)
    slopes = slopes.astype(q.dtype)
    return [
        reshape(af.dot(slopes, parts.k, "S"), q.axes.extents),
        af.dot(slopes, parts.q, ("G", "T")),
        af.dot(weights.astype(v.dtype), upstream, ("G", "T")),
    ]
