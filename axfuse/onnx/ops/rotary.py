"""Converters for rotary position embeddings. The standard's own body rounds each product to a half type."""

from __future__ import annotations

import axfuse as af
from axfuse._assumptions import fixed
from axfuse._positional import expand, named, scalar
from axfuse.graph.lengths import Size
from axfuse.graph.primitives.elementwise import narrow, widen
from axfuse.graph.tensor import Tensor
from axfuse.onnx.registry import Call, converts, refuse


def rotated(
    heads: Tensor, cosines: Tensor, sines: Tensor, ids: Tensor | None, interleaved: int, width: Size = 0
) -> Tensor:
    """`heads`, with the axes N, H, T and C, turned in its first `width` features, or in all for 0.

    With `ids`, the tables have a row for each position. Otherwise they have one for each token.
    """
    width = 0 if width == heads.axes["C"].extent else fixed(width)
    turned = widen(heads[{"C": slice(width)}] if width else heads)
    parts = {"C": None, "part": 2} if interleaved else {"part": 2, "C": None}
    real, imaginary = (af.split(turned, "C", parts)[{"part": part}] for part in (0, 1))

    def at_positions(table: Tensor) -> Tensor:
        if ids is not None:
            table = named(table, "PC")
            table = af.take(table, af.where(ids < 0, ids + af.size(table, "P", ids.dtype), ids), "P")
        return widen(expand(table, real.axes.without("H")))

    cos, sin = at_positions(cosines), at_positions(sines)
    halves = [narrow(real * cos - imaginary * sin, heads), narrow(real * sin + imaginary * cos, heads)]
    result = af.merge(af.stack(halves, "part"), tuple(parts), "C") if interleaved else af.concat(halves, "C")
    result = result.order(heads.axes.names)
    return af.concat([result, heads[{"C": slice(width, None)}]], "C") if width else result


@converts("RotaryEmbedding")
def _rotary_embedding(
    call: Call,
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int,
    rotary_embedding_dim: int,
    num_heads: int = 0,
) -> Tensor:
    joined = len(x.axes) == 3
    if joined and num_heads < 1:
        raise af.Error("an input with 3 axes needs num_heads.")
    heads = af.split(named(x, "NTC"), "C", {"H": num_heads, "C": None}) if joined else named(x, "NHTC")
    ids = None if position_ids is None else named(position_ids, "NT")
    result = rotated(heads, cosines, sines, ids, interleaved, rotary_embedding_dim)
    return named(af.merge(result, ("H", "C"), "C") if joined else result, x.axes.names)


@converts("com.microsoft.RotaryEmbedding")
def _runtime_rotary_embedding(
    call: Call,
    x: Tensor,
    position_ids: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    rotary_embedding_dim: int = 0,
    num_heads: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1,  # ONNX Runtime does not use it either
) -> Tensor:
    refuse(is_packed_batching=is_packed_batching)
    if len(position_ids.axes) < 2:  # the position of the first token
        position_ids = af.iota({"N": 1, "T": x.axes[-2].extent}, "T") + scalar(position_ids)
    if len(x.axes) == 3 and not num_heads and not rotary_embedding_dim:
        num_heads = fixed(x.axes[2].extent // (2 * cosines.axes[1].extent))
    options = {"interleaved": interleaved, "rotary_embedding_dim": rotary_embedding_dim, "num_heads": num_heads}
    return _rotary_embedding(call, x, cosines, sines, position_ids, **options)
