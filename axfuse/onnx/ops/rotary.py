"""The converter for rotary position embeddings. The standard's own body rounds each product to a half type."""

from __future__ import annotations

import axfuse as af
from axfuse._positional import expand, named
from axfuse.graph.primitives.elementwise import narrow, widen
from axfuse.graph.tensor import Tensor
from axfuse.onnx.registry import Call, converts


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
    turned = widen(heads[{"C": slice(rotary_embedding_dim)}] if rotary_embedding_dim else heads)
    parts = {"C": None, "part": 2} if interleaved else {"part": 2, "C": None}
    real, imaginary = (af.split(turned, "C", parts)[{"part": part}] for part in (0, 1))

    def at_positions(table: Tensor) -> Tensor:
        if position_ids is not None:
            ids = named(position_ids, "NT")
            table = named(table, "PC")
            table = af.take(table, af.where(ids < 0, ids + af.size(table, "P", ids.dtype), ids), "P")
        return widen(expand(table, real.axes.without("H")))

    cos, sin = at_positions(cosines), at_positions(sines)
    halves = [narrow(real * cos - imaginary * sin, x), narrow(real * sin + imaginary * cos, x)]
    result = af.merge(af.stack(halves, "part"), tuple(parts), "C") if interleaved else af.concat(halves, "C")
    result = result.order(heads.axes.names)
    if rotary_embedding_dim:
        result = af.concat([result, heads[{"C": slice(rotary_embedding_dim, None)}]], "C")
    return named(af.merge(result, ("H", "C"), "C") if joined else result, x.axes.names)
