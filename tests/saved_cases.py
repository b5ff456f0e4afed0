"""Executors that between them have every part of a program, each with some calls."""

import numpy as np
import onnx

import axfuse as af

LAYER = """g (float[batch, 32] x) => (float[batch, 16] y, float[1, 1] total) {
    product = MatMul (x, w)  y = Relu (product)  total = ReduceSum (y) }"""
RANDOM = "g (float[5] x) => (float[5] y) { noise = RandomNormalLike (x)  y = Add (x, noise) }"
RESHAPE = "g (float[2, 3] x, int64[1] axes) => (y) { same = Abs (axes)  y = Unsqueeze (x, same) }"


def write_model(text):
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21], metadata_props: ["@": "1"]>\n{text}')
    proto.graph.initializer.append(onnx.numpy_helper.from_array(normal(32, 16), "w"))
    onnx.save(proto, "model.onnx")
    return "model.onnx"


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


def recurrent(**options):
    """Open lengths, a loop, a loop with a condition, a lookup and packed weights."""
    ids = af.placeholder({"T": None}, "int32", name="ids")
    scale = af.placeholder({}, name="scale")
    table, w = af.constant(normal(11, 8), ("V", "C")), af.variable(normal(8, 8) / 3, ("K", "C"))

    def step(h, x):
        return (new := af.tanh(af.dot(w, h + x, over="C")).rename(K="C")), new

    last, states = af.scan(step, af.full({"C": 8}, 0.0), af.take(table, ids, over="V"), over="T", reverse=True)
    power = af.while_loop(lambda x: x < 100, lambda x: x * 2, af.abs(scale) + 1)
    f = af.executor({"states": af.dot(states, w, over="C"), "rest": (last, power)}, ids, scale, **options)
    return f, [(np.arange(n, dtype="int32") % 11, np.float32(n)) for n in (5, 1, 0, 3000, 7)]


def cached(**options):
    """A loop that writes into its carry."""
    trips, row = af.placeholder({}, "int32", name="trips"), af.constant(normal(8), "C")

    def body(state):
        return state[0] + 1, af.set_slice(state[1], {"L": state[0]}, af.sin(af.sum(state[1], "L") + row))

    _, cache = af.while_loop(lambda state: state[0] < trips, body, (0, af.full({"L": 1100, "C": 8}, 0)))
    return af.executor(cache, trips, **options), [(np.int32(n),) for n in (5, 0, 1050, 2)]


def training(**options):
    """Updates of whole variables and of rows, and a random state."""
    x, rows = af.placeholder({"N": 6, "C": 8}, name="x"), af.placeholder({"N": 6}, "int32", name="rows")
    w, table = af.variable(normal(8, 16), ("C", "K"), name="w"), af.variable(normal(64, 16), ("V", "K"), name="table")
    error = af.dropout(af.dot(x, w, over="C"), 0.25, af.RandomState(0)) - af.take(table, rows, over="V")
    loss = af.mean(error * error, over=("N", "K"))
    updates = {v: v - 0.1 * g for v, g in zip([w, table], af.grad(loss, [w, table]))}
    f = af.executor(loss, x, rows, updates=updates, **options)
    return f, [(normal(6, 8), np.int32([3, 9, 3, 63, 0, 1]))] * 3


def measured(**options):
    """An output whose length the data decides, and large arrays."""
    x, count = af.placeholder({"N": None, "C": 3}, name="x"), af.placeholder({}, "int32", name="count")
    f = af.executor([x[{"N": slice(0, count)}] * 2, af.merge(x, ("N", "C"), "M") > 0], x, count, **options)
    return f, [(normal(n, 3), np.int32(count)) for n, count in ((9, 4), (9, 0), (40_000, 30_000), (12, 12))]


def quantised(**options):
    """Packed codes, and integer dot products where the device has them."""
    x = af.placeholder({"N": None, "C": 64}, name="x")
    w = af.quantize(normal(32, 64), ("K", "C"), "C", "q4_0")
    return af.executor(af.dot(x, w, over="C"), x, precision="int8", **options), [(normal(n, 64),) for n in (1, 9, 40)]


def arrays_in(tree):
    if isinstance(tree, dict | list | tuple):
        return [array for part in (tree.values() if isinstance(tree, dict) else tree) for array in arrays_in(part)]
    return [tree]


def assert_same_bits(found, wanted):
    for ours, theirs in zip(arrays_in(found), arrays_in(wanted), strict=True):
        assert (ours.shape, ours.dtype, ours.tobytes()) == (theirs.shape, theirs.dtype, theirs.tobytes())
