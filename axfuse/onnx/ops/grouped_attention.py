"""The converter for ONNX Runtime's GroupQueryAttention, whose sequences each have their own length in one cache."""

from __future__ import annotations

import math

import axfuse as af
from axfuse._assumptions import greater, is_at_least
from axfuse._positional import expand, named, reshape, scalar, stretch
from axfuse.graph.dtypes import INT32
from axfuse.graph.lengths import Size
from axfuse.graph.primitives.elementwise import narrow, widen
from axfuse.graph.primitives.leaves import formula
from axfuse.graph.tensor import Tensor
from axfuse.onnx.ops.attention import heads, scores_of, weighted
from axfuse.onnx.ops.normalization import rms_norm
from axfuse.onnx.ops.rotary import rotated
from axfuse.onnx.ops.shapes import pieces
from axfuse.onnx.registry import Call, converts, refuse


@converts("com.microsoft.GroupQueryAttention")
def _group_query_attention(
    call: Call,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_lengths: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    smooth_softmax: int = 0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> tuple[Tensor, ...]:
    refuse(k_scale=k_scale, v_scale=v_scale, qk_output=qk_output)
    refuse(k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE")
    q, k, v = _separate(query, key, value, num_heads, kv_num_heads)
    if q_norm_weight is not None and k_norm_weight is not None:
        q, k = (rms_norm(call, x, w, epsilon=qk_norm_epsilon)[0] for x, w in ((q, q_norm_weight), (k, k_norm_weight)))

    # A prompt may be padded on the right, so a sequence may be shorter than the queries.
    batch, count = q.axes["N"], af.size(q, "T", INT32)
    lengths = reshape(last_positions, [batch.extent], "N").astype(INT32) + 1
    before = af.maximum(lengths - (count if query_lengths is None else named(query_lengths, "N")), 0)
    steps = af.iota([batch, q.axes["T"]], "T")
    places = steps + before
    if do_rotary:
        if cosines is None or sines is None:
            raise af.Error("do_rotary needs the cosines and the sines.")
        ids = places
        if position_ids is not None:
            ids = expand(position_ids, steps.axes)
            ids = af.where(scalar(total_length) == count, ids[{"N": 0, "T": 0}] + steps, ids)  # in a first prompt
        q, k = (rotated(x, cosines, sines, ids, rotary_interleaved, 2 * cosines.axes[1].extent) for x in (q, k))

    if sliding_window_cache:
        refuse(attention_bias=attention_bias)
        if past_key is None or local_window_size < 1 or not is_at_least(past_key.axes[2].extent, local_window_size):
            raise af.Error("a sliding cache needs a local_window_size, and room for that many rows.")
        room = past_key.axes[2].extent
        dropped, later = (_dropped(n, room, local_window_size) for n in (before, lengths))
        total = room + q.axes["T"].extent
        keys, values = (_written(past, x, before - dropped, total) for past, x in ((past_key, k), (past_value, v)))
        kept = af.minimum(
            af.iota({"S": room}, "S") + af.broadcast(later - dropped, {"S": room}), af.size(keys, "S", INT32) - 1
        )
        present = [af.take(x, kept, "S") for x in (keys, values)]
        places, lengths = places - dropped, lengths - dropped
    else:
        total = call.folder.length(scalar(total_length))
        present = [_written(past, x, before, total) for past, x in ((past_key, k), (past_value, v))]
        keys, values = (stretch(x, x.axes["S"], 0, total) for x in present)
    groups = {"H": kv_num_heads, "G": None}
    scores = scores_of(af.split(q, "H", groups), keys, scale).order("N", "H", "G", "T", "S")
    if softcap:
        scores = af.tanh(scores * (1 / softcap)) * softcap
    if attention_bias is not None:
        bias = named(attention_bias, "NHTS")
        bias = expand(stretch(bias, bias.axes["S"], 0, total), af.Axes([*q.axes[:3], keys.axes["S"]]))
        scores = scores + af.split(widen(bias), "H", groups)
    key_place = af.iota(scores.axes.without(["H", "G"]), "S")
    places = af.minimum(places, lengths - 1)  # padding sees what the last token sees
    visible = key_place <= places if causal else key_place < lengths
    if local_window_size >= 0:
        visible = visible & (key_place > places - local_window_size)
    scores = af.where(visible, scores, -math.inf)
    if head_sink is not None:
        weights = _softmax_with_sink(scores, af.split(widen(named(head_sink, "H")), "H", groups))
    else:
        weights = _softmax_with_sink(scores, 0) if smooth_softmax == 1 else af.softmax(scores, "S")
    return narrow(weighted(weights, values, ("H", "G")), query), *present


def _separate(query: Tensor, key: Tensor | None, value: Tensor | None, count: int, kv_count: int) -> list[Tensor]:
    """The queries, keys and values as (N, H, T, C). Without the other two, `query` holds all three."""
    if key is not None and value is not None:
        return [heads(query, count, "T"), heads(key, kv_count, "T"), heads(value, kv_count, "T")]
    joined = heads(query, count + 2 * kv_count, "T")
    return pieces(joined, joined.axes["H"], [count, kv_count, kv_count])


def _written(past: Tensor | None, new: Tensor, before: Tensor, total: Size) -> Tensor:
    """The cache: for each sequence `before` rows of the past, the new rows, and zeros. It grows if it has to."""
    new = new.rename(T="S")
    if past is None:
        return stretch(new, new.axes["S"], 0, total)
    past = named(past, "NHSC")
    past = stretch(past, past.axes["S"], 0, greater(total, past.axes["S"].extent))
    row, count = af.iota([past.axes["N"], past.axes["S"]], "S") - before, af.size(new, "S", INT32)
    rows = new[{"S": 0}] if new.axes["S"].extent == 1 else af.take(new, af.clip(row, 0, count - 1), "S")
    return af.where(row < 0, past, af.where(row < count, af.broadcast(rows, past.axes), 0)).order(past.axes.names)


def _dropped(tokens: Tensor, room: Size, window: int) -> Tensor:
    """How many of its first tokens a sliding cache has lost. When it is full, it drops all that it can spare."""
    spare = formula(room - window + 1, ())
    return af.maximum(tokens - window, 0) // spare * spare


def _softmax_with_sink(scores: Tensor, sink: Tensor | float) -> Tensor:
    """The sink is one more score, which takes its share of the weight and has no value."""
    top = af.stop_gradient(af.maximum(af.max(scores, "S"), sink))
    powers = af.exp(scores - top)
    return powers / (af.sum(powers, "S") + af.exp(sink - top))
