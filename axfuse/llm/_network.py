"""The transformer, as a graph.

Its axes are T for tokens, P for the positions that they attend to, C and K for a product's input and output, H for
the heads of the keys, G for the heads of the queries that share one of those, and D for a head's features.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import axfuse as af
from axfuse.llm._weights import Layer, Linear, Weights

Adapter = Callable[[str, af.Tensor, af.Tensor], af.Tensor]
# From a layer's number, its queries, and its keys and values along an axis "kv", to the mixed values.
Attend = Callable[[int, af.Tensor, af.Tensor], af.Tensor]


@dataclass(frozen=True)
class Network:
    weights: Weights
    adapter: Adapter | None = None

    def hidden(self, ids: af.Tensor, positions: af.Tensor, attend: Attend, only: af.Tensor | None = None) -> af.Tensor:
        """What the last layer makes of each id, or `only` of those at these places, which spares most of its work."""
        eps, rotation = self.weights.design.eps, self._rotation(positions)
        x = af.take(self.weights.embedding, ids, "K").astype("float32")
        for number, layer in enumerate(self.weights.layers):
            qkv = self._product(f"{number}.qkv", layer.qkv, af.rms_norm(x, "C", eps, layer.attention_norm))
            mixed = attend(number, *self._heads(qkv, layer, rotation))
            if only is not None and layer is self.weights.layers[-1]:
                x, mixed = (af.take(each, only, "T").rename(place="T") for each in (x, mixed))
            x = x + self._product(f"{number}.out", layer.out, af.merge(mixed, ("H", "G", "D"), "C")).rename(K="C")

            both = self._product(f"{number}.gate_up", layer.gate_up, af.rms_norm(x, "C", eps, layer.feed_forward_norm))
            both = af.split(both, "K", {"side": 2, "C": layer.hidden})
            gated = af.silu(both[{"side": 0}]) * both[{"side": 1}]
            x = x + self._product(f"{number}.down", layer.down, gated).rename(K="C")
        return x

    def logits(self, hidden: af.Tensor) -> af.Tensor:
        weights = self.weights
        return weights.head(af.rms_norm(hidden, "C", weights.design.eps, weights.norm)).rename(K="V")

    def forward(self, ids: af.Tensor) -> af.Tensor:
        """The logits of whole texts, without a cache."""
        positions = af.iota([ids.axes["T"]], "T")

        def attend(layer: int, queries: af.Tensor, pairs: af.Tensor) -> af.Tensor:
            mask = visible(positions, positions.rename(T="P"), self.weights.design.windows[layer])
            return attention(queries, pairs.rename(T="P"), mask)

        return self.logits(self.hidden(ids, positions, attend))

    def _product(self, name: str, linear: Linear, x: af.Tensor) -> af.Tensor:
        return self.adapter(name, x, linear(x)) if self.adapter else linear(x)

    def _rotation(self, positions: af.Tensor) -> tuple[af.Tensor, af.Tensor]:
        """The factors of each feature and of its partner, which all layers share."""
        rates = self.weights.design.rates
        signed = af.constant(np.stack([-rates, rates]), ("side", "D"))
        angles = af.broadcast(signed, [*positions.axes, *signed.axes]) * positions.astype("float32")
        return af.cos(angles), af.sin(angles)

    def _heads(
        self, qkv: af.Tensor, layer: Layer, rotation: tuple[af.Tensor, af.Tensor]
    ) -> tuple[af.Tensor, af.Tensor]:
        """The queries, and the keys with the values."""
        design, (cos, sin) = self.weights.design, rotation
        turning = design.heads + design.key_heads
        heads = af.split(qkv, "K", {"H": turning + design.key_heads, "D": design.head_width})
        normed = heads if layer.head_norms is None else af.rms_norm(heads, "D", design.eps) * layer.head_norms

        def turned(part: slice) -> af.Tensor:
            halves = af.split(normed[{"H": part}], "D", {"side": 2, "D": design.head_width // 2})
            return af.merge(halves * cos + af.flip(halves, "side") * sin, ("side", "D"), "D")

        # The queries turn apart from the rest, so that each part can be computed where it is read.
        queries, rest = turned(slice(design.heads)), slice(design.heads, None)
        is_key = af.iota({"H": 2 * design.key_heads}, "H") < design.key_heads
        pairs = af.where(af.broadcast(is_key, heads[{"H": rest}].axes), turned(rest), heads[{"H": rest}])
        groups = {"H": design.key_heads, "G": design.heads // design.key_heads}
        return af.split(queries, "H", groups), af.split(pairs, "H", {"kv": 2, "H": design.key_heads})


def visible(queries: af.Tensor, keys: af.Tensor, window: int | None) -> af.Tensor:
    """Where a query may attend, from the positions of both."""
    behind = af.broadcast(queries, [*queries.axes, *keys.axes]) - keys
    return behind >= 0 if window is None else (behind >= 0) & (behind < window)


def attention(queries: af.Tensor, pairs: af.Tensor, mask: af.Tensor | None = None) -> af.Tensor:
    return af.attention(queries, pairs[{"kv": 0}], pairs[{"kv": 1}], over="D", along="P", mask=mask)
