"""Converters for ONNX Runtime's attention ops. Axes: batch N, heads H, queries T, keys S, features C and V."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import axfuse as af
from axfuse._assumptions import fixed, is_equal
from axfuse._positional import expand, named
from axfuse.graph.lengths import Size
from axfuse.graph.primitives.elementwise import narrow, widen
from axfuse.graph.primitives.leaves import formula
from axfuse.graph.tensor import Tensor
from axfuse.onnx.ops.products import matmul
from axfuse.onnx.ops.quantization import matmul_integer, spread
from axfuse.onnx.ops.shapes import pieces
from axfuse.onnx.registry import Call, converts, refuse

_MASKED = -10000.0  # what is added to the score of a key that a mask hides, unless the node says otherwise
_OPTIONS = ("scale", "mask_filter_value", "unidirectional")


def heads(x: Tensor, count: int, time: str) -> Tensor:
    """(batch, time, features) as (N, H, time, C)."""
    if count < 1:
        raise af.Error(f"it needs at least one head, but has {count}.")
    return af.split(named(x, ["N", time, "C"]), "C", {"H": count, "C": None}).order("N", "H", time, "C")


def scores_of(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """A `scale` of 0 stands for the usual one."""
    return af.dot(widen(q), widen(k), "C") * (scale or fixed(q.axes["C"].extent) ** -0.5)


def weighted(weights: Tensor, v: Tensor, head_axes: Sequence[str] = ("H",)) -> Tensor:
    """The weighted sums of the values, with the heads side by side."""
    result = af.dot(narrow(weights, v), v.rename(C="V"), "S").order("N", "T", *head_axes, "V")
    return af.merge(result, (*head_axes, "V"), "C")


def _attended(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    past: Size,
    *,
    scale: float = 0,
    mask_filter_value: float = _MASKED,
    unidirectional: int = 0,
) -> Tensor:
    """The first `past` keys come before the first query."""
    scores = scores_of(q, k, scale).order("N", "H", "T", "S")
    if bias is not None:
        scores = scores + widen(expand(bias, scores.axes))
    if mask is not None:
        scores = scores + af.where(_visible(mask, scores.axes), 0.0, mask_filter_value)
    if unidirectional and q.axes["T"].extent != 1:
        pairs = scores.axes[2:]
        scores = af.where(af.iota(pairs, "S") <= af.iota(pairs, "T") + formula(past, ()), scores, -math.inf)
    return weighted(af.softmax(scores, "S"), v)


def _visible(mask: Tensor, scores: af.Axes) -> Tensor:
    """A mask is 0 for each key to hide, or it gives the end of each sequence, and then perhaps the starts."""
    if len(mask.axes) in (2, 3):
        return expand(mask, scores.without(["H", "T"][: 4 - len(mask.axes)])) > 0
    if len(mask.axes) != 1:
        raise af.Error(f"a mask of shape {mask.shape} is not supported.")
    batch, key = scores["N"].extent, af.iota(scores.without(["H", "T"]), "S")
    mask = named(mask, "N")
    if is_equal(mask.axes[0].extent, batch):
        return key < mask
    if not is_equal(mask.axes[0].extent, 2 * batch):
        raise af.Error("a mask with one axis must have one or two entries for each sequence.")
    ends, starts = pieces(mask, mask.axes[0], [batch, batch])
    return (key < ends) & (key >= starts)


def _after(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else af.concat([named(past, "NHSC"), new], "S")


@converts("com.microsoft.MultiHeadAttention", also=_OPTIONS)
def _multi_head_attention(
    call: Call,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> tuple[Tensor, ...]:
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    parts = _separate(query, key, value, num_heads)
    if bias is not None:
        bias = named(bias, "C")
        biases = pieces(bias, bias.axes[0], [num_heads * x.axes["C"].extent for x in parts])
        # Keys and values that come by heads are those of an earlier call, and have their bias.
        for number in range(1 if key is not None and len(key.axes) == 4 else 3):
            parts[number] = parts[number] + af.split(biases[number], "C", {"H": num_heads, "C": None})
    q, k, v = parts[0], _after(past_key, parts[1]), _after(past_value, parts[2])
    past = 0 if past_key is None else past_key.axes[2].extent
    return named(_attended(q, k, v, mask, attention_bias, past, **options), "NTC"), k, v


def _separate(query: Tensor, key: Tensor | None, value: Tensor | None, count: int) -> list[Tensor]:
    """The queries, keys and values by heads, from any of the ways in which they may be given."""

    def unstacked(x: Tensor, part: int, time: str) -> Tensor:
        return named(x, ["N", time, "H", "part", "C"])[{"part": part}].order("N", "H", time, "C")

    if key is None:
        return [unstacked(query, part, time) for part, time in enumerate("TSS")]
    if value is None:
        return [heads(query, count, "T"), unstacked(key, 0, "S"), unstacked(key, 1, "S")]
    others = (named(x, "NHSC") if len(x.axes) == 4 else heads(x, count, "S") for x in (key, value))
    return [heads(query, count, "T"), *others]


def _self_attention(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    wants_present: bool,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **options: Any,
) -> tuple[Tensor, ...]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    features = projected.axes[2]
    parts = pieces(projected, features, qkv_hidden_sizes or [features.extent // 3] * 3)
    q, k, v = (heads(x, num_heads, time) for x, time in zip(parts, "TSS"))
    if past is not None:
        k, v = (_after(named(past, "PNHSC")[{"P": part}], x) for part, x in enumerate((k, v)))
    result = _attended(q, k, v, mask, attention_bias, 0 if past is None else past.axes[3].extent, **options)
    return (result, af.stack([k, v], "P")) if wants_present else (result,)


_SELF_OPTIONS = (
    *_OPTIONS,
    *("num_heads", "qkv_hidden_sizes", "do_rotary", "rotary_embedding_dim", "past_present_share_buffer"),
)


@converts("com.microsoft.Attention", also=_SELF_OPTIONS)
def _attention(
    call: Call,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    projected = matmul(call, x, weights)
    if bias is not None:
        projected = projected + expand(bias, projected.axes)
    return _self_attention(projected, mask, past, attention_bias, call.wants(1), **options)


@converts("com.microsoft.QAttention", also=_SELF_OPTIONS)
def _quantized_attention(
    call: Call,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    sums = matmul_integer(call, x, weights, x_zero, weight_zero)
    projected = widen(sums) * (spread(x_scale, sums, -1) * spread(weight_scale, sums, -1)) + expand(bias, sums.axes)
    return _self_attention(narrow(projected, bias), mask, past, None, call.wants(1), **options)
