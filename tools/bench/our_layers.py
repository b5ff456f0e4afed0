"""The benchmark's layers in axfuse."""

from __future__ import annotations

import numpy as np

import axfuse as af
from axfuse.tools.bench.networks import Layers, filter_weights, norm_weights, seeded


class OurLayers(Layers):
    """Weights are float32 variables, cast to the type of the data."""

    def __init__(self, training: bool = False) -> None:
        self.training = training
        self.parameters: list[af.Variable] = []

    def _parameter(self, values: np.ndarray, axes: str) -> af.Variable:
        self.parameters.append(af.variable(values, tuple(axes)))
        return self.parameters[-1]

    def conv_norm(
        self, name: str, x: af.Tensor, channels: int, size: int, stride: int = 1, depthwise: bool = False
    ) -> af.Tensor:
        groups = channels if depthwise else 1
        w = self._parameter(filter_weights(name, (channels, x.axes["C"].length // groups, size, size)), "KCRS")
        y = af.conv(x, w.astype(x.dtype), "C", {"H": "R", "W": "S"}, stride, size // 2, groups=groups).rename(K="C")
        norm = norm_weights(name, channels)
        running = [af.variable(norm[part], "C") for part in ("mean", "var")]
        scale, bias = (self._parameter(norm[part], "C") for part in ("scale", "bias"))
        return af.batch_norm(y, ("N", "H", "W"), running[0], running[1], scale, bias, self.training)

    def relu(self, x: af.Tensor, limit: float | None = None) -> af.Tensor:
        return af.relu(x) if limit is None else af.clip(x, 0, limit)

    def silu(self, x: af.Tensor) -> af.Tensor:
        return af.silu(x)

    def gate(self, x: af.Tensor, logits: af.Tensor) -> af.Tensor:
        return x * af.sigmoid(logits)

    def max_pool(self, x: af.Tensor) -> af.Tensor:
        return af.max_pool(x, {"H": 3, "W": 3}, stride=2, pad=1)

    def average(self, x: af.Tensor) -> af.Tensor:
        return af.mean(x, ("H", "W"))

    def linear(self, name: str, x: af.Tensor, channels: int) -> af.Tensor:
        w = self._parameter(filter_weights(name, (channels, x.axes["C"].length)), "KC")
        b = self._parameter(seeded(f"{name} bias", [channels], spread=0.1), "K")
        return (af.dot(x, w.astype(x.dtype), "C") + b.astype(x.dtype)).rename(K="C")

    def layer_norm(self, name: str, x: af.Tensor) -> af.Tensor:
        norm = norm_weights(name, x.axes["C"].length)
        return af.normalize(x, "C", scale=self._parameter(norm["scale"], "C"), bias=self._parameter(norm["bias"], "C"))

    def gelu(self, x: af.Tensor) -> af.Tensor:
        return af.gelu(x)

    def attention(self, q: af.Tensor, k: af.Tensor, v: af.Tensor, heads: int) -> af.Tensor:
        q, k, v = (af.split(x, "C", {"head": heads, "D": None}) for x in (q, k, v))
        return af.merge(af.attention(q, k.rename(T="key"), v.rename(T="key"), "D", "key"), ("head", "D"), "C")
