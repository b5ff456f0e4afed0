"""The benchmark's networks, each written once for both axfuse and PyTorch, with the same seeded weights."""

from __future__ import annotations

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def seeded(name: str, shape: Sequence[int], mean: float = 0.0, spread: float = 1.0) -> np.ndarray:
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return rng.standard_normal(shape, np.float32) * np.float32(spread) + np.float32(mean)


def filter_weights(name: str, shape: Sequence[int]) -> np.ndarray:
    return seeded(name, shape, spread=math.prod(shape[1:]) ** -0.5)


def norm_weights(name: str, channels: int) -> dict[str, np.ndarray]:
    means = {"scale": 1.0, "bias": 0.0, "mean": 0.0, "var": 1.0}
    return {part: seeded(f"{name} {part}", [channels], mean, 0.1) for part, mean in means.items()}


class Layers(ABC):
    """Images are N, C, H, W, and sequences N, T, C."""

    @abstractmethod
    def conv_norm(
        self, name: str, x: Any, channels: int, size: int, stride: int = 1, depthwise: bool = False
    ) -> Any: ...
    @abstractmethod
    def relu(self, x: Any, limit: float | None = None) -> Any: ...
    @abstractmethod
    def silu(self, x: Any) -> Any: ...
    @abstractmethod
    def gate(self, x: Any, logits: Any) -> Any: ...
    @abstractmethod
    def max_pool(self, x: Any) -> Any: ...
    @abstractmethod
    def average(self, x: Any) -> Any: ...
    @abstractmethod
    def linear(self, name: str, x: Any, channels: int) -> Any: ...
    @abstractmethod
    def layer_norm(self, name: str, x: Any) -> Any: ...
    @abstractmethod
    def gelu(self, x: Any) -> Any: ...
    @abstractmethod
    def attention(self, q: Any, k: Any, v: Any, heads: int) -> Any: ...


Network = Callable[[Layers, Any], Any]


def resnet(blocks: Sequence[int], bottleneck: bool) -> Network:
    def network(net: Layers, x: Any) -> Any:
        x, channels = net.max_pool(net.relu(net.conv_norm("stem", x, 64, 7, 2))), 64
        for stage, count in enumerate(blocks):
            for block in range(count):
                name, width, stride = f"{stage}_{block}", 64 << stage, 2 if stage and not block else 1
                steps = (
                    [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
                    if bottleneck
                    else [(width, 3, stride), (width, 3, 1)]
                )
                y = x
                for number, step in enumerate(steps):
                    y = net.conv_norm(f"{name}_{number}", net.relu(y) if number else y, *step)
                if stride > 1 or channels != steps[-1][0]:
                    channels = steps[-1][0]
                    x = net.conv_norm(f"{name}_skip", x, channels, 1, stride)
                x = net.relu(x + y)
        return net.linear("head", net.average(x), 1000)

    return network


def mobilenet_v2(net: Layers, x: Any) -> Any:
    x, channels = net.relu(net.conv_norm("stem", x, 32, 3, 2), 6), 32
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    for expansion, width, count, stride in stages:
        for block in range(count):
            name, wide = f"{width}_{block}", channels * expansion
            y = net.relu(net.conv_norm(f"{name}_expand", x, wide, 1), 6) if expansion > 1 else x
            y = net.relu(net.conv_norm(f"{name}_filter", y, wide, 3, 1 if block else stride, depthwise=True), 6)
            y = net.conv_norm(f"{name}_project", y, width, 1)
            x, channels = x + y if block else y, width
    return net.linear("head", net.average(net.relu(net.conv_norm("last", x, 1280, 1), 6)), 1000)


def efficientnet_b0(net: Layers, x: Any) -> Any:
    """Depthwise convolutions with squeeze and excitation."""
    x, channels = net.silu(net.conv_norm("stem", x, 32, 3, 2)), 32
    stages = [
        (16, 1, 3, 1),
        (24, 2, 3, 2),
        (40, 2, 5, 2),
        (80, 3, 3, 2),
        (112, 3, 5, 1),
        (192, 4, 5, 2),
        (320, 1, 3, 1),
    ]
    for stage, (width, count, size, stride) in enumerate(stages):
        for block in range(count):
            name, wide = f"{width}_{block}", channels * (6 if stage else 1)
            y = net.silu(net.conv_norm(f"{name}_expand", x, wide, 1)) if stage else x
            y = net.silu(net.conv_norm(f"{name}_filter", y, wide, size, 1 if block else stride, depthwise=True))
            squeezed = net.silu(net.linear(f"{name}_squeeze", net.average(y), channels // 4))
            y = net.conv_norm(f"{name}_project", net.gate(y, net.linear(f"{name}_excite", squeezed, wide)), width, 1)
            x, channels = x + y if block else y, width
    return net.linear("head", net.average(net.silu(net.conv_norm("last", x, 1280, 1))), 1000)


def encoder(layers: int, width: int, heads: int) -> Network:
    """A stack of BERT's layers."""

    def network(net: Layers, x: Any) -> Any:
        for n in range(layers):
            q, k, v = [net.linear(f"{n}_{part}", x, width) for part in "qkv"]
            x = net.layer_norm(f"{n}_first", x + net.linear(f"{n}_out", net.attention(q, k, v, heads), width))
            hidden = net.gelu(net.linear(f"{n}_up", x, 4 * width))
            x = net.layer_norm(f"{n}_second", x + net.linear(f"{n}_down", hidden, width))
        return x

    return network


_IMAGE = {"C": 3, "H": 224, "W": 224}

# name: (network, its input's axes after the batch)
NETWORKS: dict[str, tuple[Network, dict[str, int]]] = {
    "resnet18": (resnet((2, 2, 2, 2), bottleneck=False), _IMAGE),
    "resnet50": (resnet((3, 4, 6, 3), bottleneck=True), _IMAGE),
    "mobilenet": (mobilenet_v2, _IMAGE),
    "efficientnet": (efficientnet_b0, _IMAGE),
    "bert": (encoder(12, 768, 12), {"T": 128, "C": 768}),
    "minilm": (encoder(6, 384, 12), {"T": 128, "C": 384}),
    "vit": (encoder(12, 768, 12), {"T": 197, "C": 768}),
}
