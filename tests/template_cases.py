"""Graphs that between them reach every template. They are small enough for a simulated device."""

import numpy as np
from compiling import WINDOW, Leaves

import axfuse as af
from axfuse.graph.primitives.suppression import suppress


def with_gradients(make, y, *targets):
    return [y, *af.grad(y, targets, make.data(y.dtype.name, **dict(zip(y.axes.names, y.shape))))]


def maps():
    make = Leaves()
    x, square = make.data(A=7, B=37), make.data(A=16, B=24)
    return [
        af.tanh(x) * make.data(B=37) + make.data(A=7),
        square.order("B", "A") + 1,
        af.concat([af.pad(x, {"B": (1, 2)}, 3), af.flip(x, "B")], "B"),
        make.data(A=1) * 2,
        (make.data("float16", A=19) * 3).astype("bfloat16"),
        make.data(A=131) > 0,
    ]


def reductions():
    make = Leaves()
    image = make.data(N=2, H=7, W=9, C=5)
    return [
        af.softmax(make.data(A=3, B=263), "B"),
        af.normalize(make.data(A=67, B=11), "A"),
        af.argmax(make.data(A=5, B=3, C=17), ("C", "A")),
        af.sum(make.data(A=4099), "A"),
        af.max(make.data(A=1, B=2), "B"),
        *with_gradients(make, af.max_pool(image, {"H": 3, "W": 3}, stride=2, pad=1), image),
    ]


def stencils():
    make = Leaves()
    x = make.data(C=4, H=4, W=24)
    windows = [af.lrn(x, {"C": 3}), af.max_pool(x, {"H": 3, "W": 3}, 2, 1), af.upsample(x, {"W": 2}, "linear")]
    return [output for y in windows for output in with_gradients(make, y, x)]


def lookups():
    make = Leaves()
    table, picks = make.weight(V=11, D=6), make.given(np.array([[3, 10, 3], [0, 3, 7]], "int32"), "N", "T")
    return [
        *with_gradients(make, af.take(table, picks, "V"), table),
        af.scatter(make.data(N=2, V=13), picks, make.data(N=2, T=3), "V"),
        af.cross_entropy(make.data(N=2, T=3, V=11), picks, "V"),
    ]


def contractions():
    make = Leaves()
    x, w, b = make.data(N=2, C=5, H=7, W=6), make.weight(K=7, C=5, R=3, S=3), make.weight(K=7)
    return [
        *with_gradients(make, af.conv(x, w, "C", WINDOW, stride=2, pad=1) + b, x, w, b),
        af.conv(make.data(H=5, W=7, C=8), make.weight(R=3, S=3, C=8, K=4), "C", WINDOW, pad=1),
        af.relu(af.dot(make.data(B=2, M=13, K=19), make.data(B=2, N=17, K=19), "K")),
        af.dot(make.data(K=601, M=3), make.data(K=601, N=5), "K"),
        af.dot(make.data("float16", K=9, M=27), make.data("float16", K=9, N=17), "K"),
    ]


def suppressions():
    make, rng = Leaves(), np.random.default_rng(0)
    top, left = (make.given(rng.integers(0, 30, (1, 150)).astype("float32"), "N", "T") for _ in range(2))
    ranks = make.given(rng.integers(0, 9, (1, 2, 150)).astype("uint32"), "N", "K", "T")
    limits = af.full({}, 0.3), af.full({}, 140, "int32")
    return [suppress(ranks, [top, left, top + 4, left + 4], *limits, af.Axis("S", 150))]


def running_totals():
    make = Leaves()
    rows, image = make.data(N=2, L=301), make.data(N=2, H=70, W=19)
    return [af.cumsum(rows, "L", reverse=True), af.cummax(rows, "L"), af.cumsum(image, "H", exclusive=True)]


EVERY_TEMPLATE = (maps, reductions, running_totals, stencils, lookups, contractions, suppressions)
