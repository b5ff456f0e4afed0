"""Small graphs that between them reach every kernel template. Lengths are odd, so that tiles have ragged edges."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

import axfuse as af
from axfuse.graph.measured import Measured
from axfuse.graph.primitives.suppression import suppress
from axfuse.graph.primitives.views import view_by_name


class Inputs:
    """Makes placeholders, and keeps a random array for each."""

    def __init__(self) -> None:
        self.feeds: dict[af.Tensor, np.ndarray] = {}
        self.updates: dict[af.Variable, af.Tensor] = {}
        self._random = np.random.default_rng(0)

    def floats(self, dtype: str = "float32", **axes: int) -> af.Tensor:
        return self._fed(axes, dtype, self._random.standard_normal(tuple(axes.values())))

    def integers(self, below: int, **axes: int) -> af.Tensor:
        return self._fed(axes, "int32", self._random.integers(below, size=tuple(axes.values())))

    def array(self, **axes: int) -> np.ndarray:
        return self._random.standard_normal(tuple(axes.values()))

    def weights(self, dtype: str = "float32", **axes: int) -> af.Variable:
        return af.variable(self._random.standard_normal(tuple(axes.values())), tuple(axes), dtype=dtype)

    def open(self, name: str, **axes: int) -> af.Tensor:
        """Floats whose length along `name` is bound only at the call."""
        return self._fed({**axes, name: None}, "float32", self._random.standard_normal(tuple(axes.values())))

    def _fed(self, axes: Mapping[str, int | None], dtype: str, array: np.ndarray) -> af.Tensor:
        tensor = af.placeholder(axes, dtype)
        self.feeds[tensor] = array
        return tensor

    def with_gradients(self, y: af.Tensor, *targets: af.Tensor) -> list[af.Tensor]:
        lengths: dict[str, Any] = dict(zip(y.axes.names, y.shape))
        return [y, *af.grad(y, targets, self.floats(y.dtype.name, **lengths))]


class Case(NamedTuple):
    name: str
    build: Callable[[Inputs], list[af.Tensor]]
    precision: str = "fp32"
    convolution: str = "auto"
    needs_float64: bool = False
    large: bool = False  # for paths that only a GPU takes, and only with much work; others would need long for it


def _elementwise(new: Inputs) -> list[af.Tensor]:
    x, y = new.floats(N=37, C=53), new.floats(C=53)
    smooth = [af.exp(x) * af.tanh(y), af.gelu(x + y), af.sigmoid(x) / af.sqrt(y * y + 1), af.sin(x)]
    return [*smooth, af.where(x > y, x, y), af.relu(af.log(x))]


def _integers(new: Inputs) -> list[af.Tensor]:
    a, b = new.integers(1000, N=301) - 500, new.integers(9, N=301)
    return [a // b, a % b, (a << b) ^ a, a.astype("uint8"), a.astype("int64") * 2**33]


def _views(new: Inputs) -> list[af.Tensor]:
    x = new.floats(N=3, H=35, W=67)
    joined = af.concat([af.flip(x, "W"), x[{"H": slice(1, None, 2)}]], "H")
    return [x.order("W", "N", "H"), af.merge(af.pad(joined, {"W": (2, 1)}), ("H", "W"), "P")]


def _reductions(new: Inputs) -> list[af.Tensor]:
    x = new.floats(N=67, C=131)
    return [af.sum(x, "C"), af.max(x, "N"), af.argmax(x, "C"), af.sum(abs(new.floats(N=300_007)), "N")]


def _norms(new: Inputs) -> list[af.Tensor]:
    x = new.floats(N=19, C=77)
    return [*new.with_gradients(af.softmax(x, "C"), x), *new.with_gradients(af.normalize(x, "N"), x)]


def _pooling(new: Inputs) -> list[af.Tensor]:
    x, window = new.floats(N=2, C=5, H=13, W=11), {"H": 3, "W": 3}
    return new.with_gradients(af.max_pool(x, window, 2, 1) + af.avg_pool(x, window, 2, 1), x)


def _lookups(new: Inputs) -> list[af.Tensor]:
    table = new.floats(V=23, C=37)
    return new.with_gradients(af.take(table, new.integers(23, N=101), "V"), table)


def _products(new: Inputs) -> list[af.Tensor]:
    a, b = new.floats(B=3, M=67, K=45), new.floats(B=3, K=45, N=83)
    deep = af.dot(new.floats(M=17, K=9001), new.floats(K=9001, N=19), "K")
    return [af.relu(af.dot(a, b, "K")), af.dot(a, new.floats(K=45), "K"), deep]


def _long_loops(new: Inputs) -> list[af.Tensor]:
    """Equal indices are added in order, by one work-item. Some drivers cut a loop short after 65,535 turns."""
    table = new.floats(V=2)
    return new.with_gradients(af.take(table, new.integers(2, N=150_001), "V"), table)


def _attention(
    dtype: str, queries: int, keys: int, features: int, batch: int = 2
) -> Callable[[Inputs], list[af.Tensor]]:
    def build(new: Inputs) -> list[af.Tensor]:
        k, v = (new.floats(dtype, B=batch, T=keys, D=features) for _ in "kv")
        square = {"Q": queries, "T": keys}
        causal = af.iota(square, "T") <= af.iota(square, "Q") + (keys - queries)
        masks = (None, causal, new.floats(dtype, B=batch, T=keys))
        # Each has its own queries, since scores that are shared have to be stored.
        return [af.attention(new.floats(dtype, B=batch, Q=queries, D=features), k, v, "D", "T", mask) for mask in masks]

    return build


def _attention_gradients(new: Inputs) -> list[af.Tensor]:
    q, k, v = new.floats(B=2, Q=37, D=24), new.floats(B=2, T=45, D=24), new.floats(B=2, T=45, D=24)
    return new.with_gradients(af.attention(q, k, v, "D", "T"), q, k, v)


def _causal_gradients(length: int, batch: int) -> Callable[[Inputs], list[af.Tensor]]:
    def build(new: Inputs) -> list[af.Tensor]:
        q, k, v = (new.floats("float16", B=batch, **{time: length}, D=64) for time in "QTT")
        square = {"Q": length, "T": length}
        return new.with_gradients(
            af.attention(q, k, v, "D", "T", af.iota(square, "T") <= af.iota(square, "Q")), q, k, v
        )

    return build


def _projected_attention(new: Inputs) -> list[af.Tensor]:
    x = 0.2 * new.floats(B=2, T=37, C=24)
    q, k, v = (af.dot(x, new.weights(C=24, D=16), "C") for _ in "qkv")
    return [af.attention(q.rename(T="Q"), k, v, "D", "T")]


def _packed_weights(new: Inputs) -> list[af.Tensor]:
    x, w = new.floats(N=2, C=19, H=9, W=11), new.weights(K=37, C=19, R=3, S=3)
    y = af.conv(x, w, "C", {"H": "R", "W": "S"}, pad=1)
    normalised = (y - new.weights(K=37)) * new.weights(K=37) + new.weights(K=37)
    return [af.relu(normalised), af.dot(new.floats(M=5, K=301), new.weights(K=301, N=203), "K")]


def _quantised(*formats: str, rows: int) -> Callable[[Inputs], list[af.Tensor]]:
    def build(new: Inputs) -> list[af.Tensor]:
        x = new.floats(M=rows, K=512)
        return [af.dot(x, af.quantize(new.array(N=37, K=512), ("N", "K"), "K", name), "K") for name in formats]

    return build


def _integer_products(new: Inputs) -> list[af.Tensor]:
    codes = af.constant(np.clip(60 * new.array(N=21, K=75), -128, 127).astype("int8"), ("N", "K"), "int8")
    return [af.dot(new.integers(256, M=29, K=75).astype("uint8").astype("int32"), codes.astype("int32"), "K")]


def _computed_bytes(new: Inputs) -> list[af.Tensor]:
    a, b = (new.integers(256, **{name: 131}, K=67).astype("uint8") for name in "MN")
    scrambled = a
    for step in range(2, 42):  # so long a formula that a table pays on any CPU
        scrambled = (scrambled * 5 + 1) ^ step
    return [af.dot(a.astype("int32"), b.astype("int32") - 3, "K"), scrambled]


def _updates(new: Inputs) -> list[af.Tensor]:
    table, w = new.weights(V=1009, C=21), new.weights(C=21, K=13)
    loss = af.sum(af.tanh(af.dot(af.take(table, new.integers(1009, N=17), "V"), w, "C")), ("N", "K"))
    new.updates = {each: each - 0.1 * gradient for each, gradient in zip((table, w), af.grad(loss, [table, w]))}
    return [loss]


def _recurrence(new: Inputs) -> list[af.Tensor]:
    state, w = new.floats(N=5, C=19), new.floats(C=19, K=19)
    for _ in range(5):
        state = af.tanh(0.2 * af.dot(state, w, "C")).rename(K="C")
    return new.with_gradients(state, w)


def _narrow_convolutions(new: Inputs) -> list[af.Tensor]:
    """The first and the last layer of a network for images, large enough for the rewrites that those get."""
    window = {"H": "R", "W": "S"}
    first = af.conv(new.floats(N=4, C=3, H=87, W=85), new.floats(K=64, C=3, R=7, S=7), "C", window, pad=3)
    last = af.conv(new.floats(N=1, C=32, H=61, W=59), new.floats(K=2, C=32, R=7, S=7), "C", window, pad=3)
    return [first, last]


def _open_lengths(new: Inputs) -> list[af.Tensor]:
    x = new.open("T", T=43, C=29)
    return [af.softmax(af.dot(x, new.weights(C=29, K=35), "C"), "T"), af.mean(x, "T")]


def _loops(new: Inputs) -> list[af.Tensor]:
    xs, w = new.open("T", T=11, N=3, C=19), new.floats(C=19, K=19)

    def step(state: af.Tensor, x: af.Tensor) -> tuple[af.Tensor, af.Tensor]:
        return af.tanh(0.2 * af.dot(state, w, "C").rename(K="C") + x), state * x

    last, _ = af.scan(step, new.floats(N=3, C=19), xs, "T")
    doubled = af.while_loop(lambda x: af.sum(x, "N") < 1e6, lambda x: 2 * x, abs(new.floats(N=37)))
    return [*new.with_gradients(last, xs, w), doubled]


def _recurrent_pairs(new: Inputs) -> list[af.Tensor]:
    """Both directions of a layer, each of which counts its trips and keeps a cache."""
    xs, w, u = new.floats(T=11, N=3, C=19), new.weights(C=19, K=19), new.weights(C=19, K=19)

    def step(carry: list[af.Tensor], x: af.Tensor) -> tuple[list[af.Tensor], af.Tensor]:
        position, state, cache = carry
        state = af.tanh(0.2 * (af.dot(state, w, "C") + af.dot(x, u, "C")).rename(K="C"))
        return [position + 2, state, af.set_slice(cache, {"L": position}, state)], state

    lasts, _ = af.scan(step, [0, new.floats(N=3, C=19), new.floats(L=203, N=3, C=19)], xs, "T")
    both = (af.scan(step, [0, lasts[1], new.floats(L=23, N=3, C=19)], xs, "T", back)[1] for back in (False, True))
    return [lasts[2], *both]


def _narrow_groups(new: Inputs) -> list[af.Tensor]:
    x, w = new.floats(N=2, H=9, W=9, C=128), new.weights(K=128, R=3, S=3, C=4)
    return [af.conv(x.astype("float16"), w.astype("float16"), "C", {"H": "R", "W": "S"}, pad=1, groups=32)]


def _sorting(new: Inputs) -> list[af.Tensor]:
    return [
        *(af.argsort(new.floats(N=3, C=length), "C") for length in (3001, 4211)),
        *af.top_k(new.open("C", N=3, C=301), 5, "C"),
        *af.top_k(new.floats(N=3, C=9), 5, "C"),
    ]


def _running_totals(new: Inputs) -> list[af.Tensor]:
    x = new.floats(N=37, C=131)
    return [af.cumsum(x, "C"), af.cumsum(x, "N", reverse=True), af.cummax(new.open("C", N=3, C=9001), "C")]


def _suppression(new: Inputs) -> list[af.Tensor]:
    top, left, height, width = (new.integers(below, N=2, T=701).astype("float32") for below in (99, 99, 15, 15))
    ranks, limits = new.integers(50, N=2, K=3, T=701).astype("uint32"), (af.full({}, 0.3), af.full({}, 500, "int32"))
    return [suppress(ranks, [top, left, top + height, left + width], *limits, af.Axis("S", 601))]


def _large_windows(new: Inputs) -> list[af.Tensor]:
    return [af.max_pool(new.floats(C=5, H=131, W=147), {"H": 15, "W": 15}, 1, 7)]


def _scattering(new: Inputs) -> list[af.Tensor]:
    rows = (abs(new.floats(P=4211)) * 997).astype("int32")
    return [af.scatter(new.floats(R=n, C=12), rows % n, new.floats(P=4211, C=12), "R", add=True) for n in (7, 701)]


def _measured_lengths(new: Inputs) -> list[af.Tensor]:
    """The data decides how many rows take part."""
    x, rows = new.floats(N=37, C=29), Measured(af.sum((new.floats(N=37) > 0).astype("int32"), "N"))
    kept = view_by_name(af.tanh(x), x.axes.resized({"N": rows}), {})
    return [af.dot(kept, new.weights(C=29, K=35), "C")]


def _wide_products(dtype: str, rows: int, terms: int, columns: int) -> Callable[[Inputs], list[af.Tensor]]:
    """Rows that are whole vectors, which the fastest ways of loading a tile need."""

    def build(new: Inputs) -> list[af.Tensor]:
        a, b = new.floats(dtype, M=rows, K=terms), new.floats(dtype, K=terms, N=columns)
        return new.with_gradients(af.dot(a, b, "K") + new.floats(dtype, N=columns), a, b)

    return build


def _convolution(
    channels: int, filters: int, side: int, dtype: str = "float32", groups: int = 1, **options: Any
) -> Callable[[Inputs], list[af.Tensor]]:
    def build(new: Inputs) -> list[af.Tensor]:
        x, b = new.floats(dtype, N=4, C=channels, H=side, W=side + 2), new.floats(dtype, K=filters)
        w = new.floats(dtype, K=filters, C=channels // groups, R=3, S=3)
        y = af.conv(x, w, "C", {"H": "R", "W": "S"}, pad=1, groups=groups, **options) + b
        return new.with_gradients(y, x, w, b)

    return build


def _in_type(dtype: str) -> Callable[[Inputs], list[af.Tensor]]:
    def build(new: Inputs) -> list[af.Tensor]:
        a, b = new.floats(dtype, M=37, K=45), new.floats(dtype, K=45, N=29)
        return [a * a + 1, af.sum(a, "K"), af.dot(a, b, "K")]

    return build


def _gated_image(new: Inputs) -> list[af.Tensor]:
    x = new.floats(N=5, H=41, W=43, C=48)
    return [af.dot(x * af.sigmoid(af.mean(x, ("H", "W"))), new.weights(K=24, C=48), "C")]


def _wide_activation(new: Inputs) -> list[af.Tensor]:
    up, down = new.floats(F=2056, C=8), new.floats(C=8, F=2056)
    return new.with_gradients(af.dot(af.gelu(af.dot(new.floats(N=4104, C=8), up, "C")), down, "F"), up, down)


CASES = (
    Case("elementwise", _elementwise),
    Case("integers", _integers),
    Case("views and transposes", _views),
    Case("reductions", _reductions),
    Case("softmax and norms", _norms),
    Case("pooling", _pooling),
    Case("large windows", _large_windows),
    Case("gather and scatter", _lookups),
    Case("long loops", _long_loops),
    Case("matrix products", _products),
    Case("packed weights", _packed_weights),
    Case("quantised, one row", _quantised("q4_0", "q8_0", "q4_k", "q6_k", rows=1)),
    Case("quantised, many rows", _quantised("q4_0", "q8_0", rows=45)),
    Case("quantised, in bytes", _quantised("q4_0", "q8_0", rows=45), "int8"),
    Case("streamed weights", lambda new: [af.dot(new.floats(K=300), new.weights(K=300, N=250), "K")]),
    Case("products of bytes", _integer_products),
    Case("computed bytes", _computed_bytes),
    Case("updates", _updates),
    Case("recurrence", _recurrence),
    Case("open lengths", _open_lengths),
    Case("measured lengths", _measured_lengths),
    Case("scans and while loops", _loops),
    Case("caches and pairs of scans", _recurrent_pairs),
    Case("sorting", _sorting),
    Case("running totals", _running_totals),
    Case("suppressing boxes", _suppression),
    Case("scattering", _scattering),
    Case("attention", _attention("float32", 67, 131, 40)),
    Case("attention of one query", _attention("float32", 1, 203, 32)),
    Case("attention in float16", _attention("float16", 136, 200, 64)),
    Case("projected attention", _projected_attention),
    Case("attention's gradients", _attention_gradients),
    Case("strided convolution", _convolution(3, 21, 13, stride=2)),
    Case("wide convolution", _convolution(64, 64, 27), convolution="direct"),
    Case("Winograd convolution", _convolution(24, 40, 13), convolution="winograd"),
    Case("narrow convolutions", _narrow_convolutions),
    Case("depthwise convolution", _convolution(12, 12, 9, groups=12)),
    Case("groups on tensor cores", _narrow_groups),
    Case("float16", _in_type("float16")),
    Case("bfloat16", _in_type("bfloat16")),
    Case("products in float16", _wide_products("float16", 264, 200, 136)),
    Case("products in bfloat16", _wide_products("bfloat16", 264, 200, 136)),
    Case("attention in bfloat16", _attention("bfloat16", 67, 131, 40)),
    Case("large products", _wide_products("float16", 2056, 1032, 1544), large=True),
    Case("products of odd lengths", _wide_products("float16", 771, 773, 523), large=True),
    Case("large attention", _attention("float16", 1032, 1096, 64, batch=15), large=True),
    Case("short causal gradients", _causal_gradients(52, batch=3), large=True),
    Case("long causal gradients", _causal_gradients(1032, batch=16), large=True),
    Case("attention to a long past", _attention("float16", 1, 4104, 64), large=True),
    Case("gated images", _gated_image, large=True),
    Case("a wide activation's gradients", _wide_activation, large=True),
    Case("float64", _in_type("float64"), needs_float64=True),
    *(Case(f'precision="{name}"', _convolution(32, 64, 9), name) for name in ("tf32", "fp16", "bf16")),
)
