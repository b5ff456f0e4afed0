"""Converters for the embedding layer of BERT, as ONNX Runtime fuses and quantises it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import axfuse as af
from axfuse._positional import expand, named
from axfuse.graph.dtypes import INT32
from axfuse.graph.primitives.elementwise import narrow, widen
from axfuse.graph.tensor import Tensor
from axfuse.onnx.ops.normalization import layer_norm
from axfuse.onnx.ops.quantization import dequantized
from axfuse.onnx.registry import Call, converts


def _looked_up(
    ids: Tensor, segments: Tensor | None, positions: Tensor | None, tables: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The rows of the tables of words, positions and segments."""
    ids = named(ids, "NT")
    picks = [ids, af.iota([ids.axes["T"]], "T") if positions is None else expand(positions, ids.axes)]
    picks += [] if segments is None else [named(segments, "NT")]
    return [None if table is None else af.take(named(table, "VC"), at, "V") for table, at in zip(tables, picks)]


def _unmasked_counts(ids: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return af.full([named(ids, "NT").axes["N"]], 0, INT32)
    return af.sum((named(mask, "NT") == 1).astype(INT32), "T")


@converts("com.microsoft.EmbedLayerNormalization")
def _embed_layer_norm(
    call: Call,
    ids: Tensor,
    segments: Tensor | None,
    words: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    rows = _looked_up(ids, segments, positions, [words, position_table, segment_table])
    first, *others = (widen(x) for x in rows if x is not None)
    total = sum(others, first)
    result = layer_norm(call, total, scale, shift, epsilon=epsilon)[0]
    return narrow(result, words), _unmasked_counts(ids, mask), narrow(total, words)


@converts("com.microsoft.QEmbedLayerNormalization")
def _quantized_embed_layer_norm(
    call: Call, ids: Tensor, segments: Tensor | None, *inputs: Any, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    """`inputs` has three tables, the norm's scale and shift, a mask, and then a scale and a zero for those five."""
    tables, affine, mask, scales, zeros = inputs[:3], inputs[3:5], inputs[5], inputs[6:11], inputs[11:]
    rows = zip(_looked_up(ids, segments, None, tables), scales, zeros)
    first, *others = (dequantized(x, scale, zero) for x, scale, zero in rows if x is not None)
    scale, shift = map(dequantized, affine, scales[3:], zeros[3:])
    return layer_norm(call, sum(others, first), scale, shift, epsilon=epsilon)[0], _unmasked_counts(ids, mask)
