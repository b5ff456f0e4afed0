"""Kinds of fault that importers of ONNX have shipped, each with its right value. tests/sweep has every op."""

import io
import warnings

import numpy as np
import pytest
from marks import slow
from numpy.testing import assert_allclose, assert_array_equal

import axfuse as af
import axfuse.onnx
from axfuse.runtime.launch import runnable


@pytest.fixture
def run(model):
    def run(text, *arrays, opset=21, **constants):
        session = axfuse.onnx.Session(model(text, opset, **{name: np.array(each) for name, each in constants.items()}))
        return session.run(None, {info.name: array for info, array in zip(session.get_inputs(), arrays)})

    return run


@pytest.fixture
def gradient(model):
    def gradient(nodes, x, **constants):
        constants = {name: np.array(each) for name, each in constants.items()}
        graph = axfuse.onnx.load(model(f"g (float{list(np.shape(x))} x) => (y) {{ {nodes} }}", **constants))
        placeholder, y = graph.inputs["x"], graph.outputs["y"]
        return af.reference(af.grad(af.sum(y, y.axes.names), placeholder), placeholder)(x)

    return gradient


@pytest.mark.parametrize(
    "shape, other, rounds", [([2, 18, 10, 15], [2, 12, 25, 9], 8), slow([1, 16, 14, 14], [1, 32, 7, 14], 12)]
)
def test_a_long_chain_of_views_neither_overflows_nor_swells(shape, other, rounds, run, monkeypatch):
    def shuffle(n):
        turned = f"a{n} = Reshape (x{n}, other) b{n} = Transpose <perm = [0, 3, 2, 1]> (a{n})"
        return f"{turned} x{n + 1} = Reshape (b{n}, own)"

    lengths, found = [], runnable.binaries_for
    monkeypatch.setattr(runnable, "binaries_for", lambda *a: lengths.extend(len(k.source) for k in a[0]) or found(*a))
    x = wanted = np.arange(np.prod(shape), dtype="float32").reshape(shape)
    for _ in range(rounds):
        wanted = wanted.reshape(other).transpose(0, 3, 2, 1).reshape(shape)
    text = f"g (float{shape} x0) => (x{rounds}) {{ {' '.join(map(shuffle, range(rounds)))} }}"
    assert_array_equal(run(text, x, other=other, own=shape)[0], wanted)
    assert 0 < sum(lengths) < 10_000 * rounds


@pytest.mark.parametrize("opset", [7, 13, 29])
def test_a_variance_does_not_cancel(run, opset):
    x = np.float32([9999, 10000, 10001]).reshape(1, 1, 1, 3)
    (y,) = run("g (float[1, 1, 1, 3] x) => (y) { y = MeanVarianceNormalization (x) }", x, opset=opset)
    assert_allclose(y.ravel(), [-(1.5**0.5), 0, 1.5**0.5], rtol=1e-6)


def test_partial_results_are_wider_than_a_half(run):
    text = """g (float16[1, 4, 256, 256] x, int64[1, 256, 256] labels, float16[2, 2] big) => (loss, scaled, chain) {
        loss = SoftmaxCrossEntropyLoss <ignore_index = -100> (x, labels)
        scaled = Gemm <alpha = 0.001> (big, big)
        chain = Einsum <equation = "ab,bc,cd->ad"> (big, big, small)
    }"""
    arrays = np.zeros((1, 4, 256, 256), "float16"), np.zeros((1, 256, 256), "int64"), np.full((2, 2), 500, "float16")
    loss, scaled, chain = run(text, *arrays, small=np.full((2, 2), 2**-10, "float16"))
    assert (loss, scaled[0, 0], chain[0, 0]) == (np.float16(np.log(4)), 500, np.float16(10**6 / 1024))


def test_partial_results_are_wider_than_an_integer(run):
    x = np.int32([[30_000, 40_000], [2**24 + 1, 0]])
    (y,) = run("g (int32[2, 2] x) => (y) { y = ReduceL2 <keepdims = 0> (x, last) }", x, last=[1])
    assert y.tolist() == [50_000, 2**24 + 1]


def test_gradients_at_singular_points(gradient):
    x, constants = [[0.0, 0.0], [3.0, 4.0]], {"last": [1], "eps": np.float32(1e-6)}
    assert_allclose(gradient("y = ReduceL2 (x, last)", x, **constants), [[0, 0], [0.6, 0.8]])
    assert_allclose(gradient("y = LpNormalization (x)", x), [[0, 0], [0.032, -0.024]])
    unit = "length = ReduceL2 (x, last) held = Clip (length, eps) unit = Div (x, held)"
    assert_allclose(gradient(f"{unit} y = Identity (unit)", x, **constants), [[1e6, 1e6], [0.032, -0.024]], rtol=1e-6)
    assert_allclose(gradient(f"{unit} y = Mul (unit, unit)", x, **constants), np.zeros((2, 2)), atol=1e-12)
    assert_allclose(gradient("y = Det (x)", [[0.0, 2.0], [0.0, 3.0]]), [[3, 0], [-2, 0]])


def test_gradients_where_branches_meet(gradient):
    assert gradient("y = Celu (x)", [0.0]) == [1]
    assert gradient("y = PRelu (x, slope)", [0.0], slope=np.float32([0.25])) == [0.25]
    assert gradient("y = HardSigmoid <alpha = 0.25> (x)", [-2.0, 0.0, 2.0]).tolist() == [0, 0.25, 0]


def test_a_batch_of_one_is_no_missing_axis(model, agrees, normal):
    text = (
        "g (float[1, 2, 3] flat, float[1, 3, 4] deep) => (y, z) { y = AffineGrid (flat, a) z = AffineGrid (deep, b) }"
    )
    source = model(text, a=np.array([1, 1, 2, 3]), b=np.array([1, 1, 2, 2, 3]))
    agrees(source, {"flat": normal(1, 2, 3), "deep": normal(1, 3, 4)})


def test_a_loop_ends_itself_after_many_trips(run):
    text = """g (float x) => (last, all) {
        last, all = Loop (many, yes, x) <body = b (int64 i, bool c, float v) => (bool going, float w, float z) {
            w = Add (v, one)
            z = Identity (w)
            going = Less (w, limit)
        }>
    }"""
    last, steps = run(text, np.float32(0), many=2**62, yes=True, one=np.float32(1), limit=np.float32(100))
    assert last == 100 and steps.tolist() == list(range(1, 101))


@pytest.mark.slow
@pytest.mark.parametrize("count", [64, 65])
def test_many_values_decide_the_shapes_of_an_export(count, agrees, normal):
    torch = pytest.importorskip("torch")

    class Ragged(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bag = torch.nn.EmbeddingBag.from_pretrained(torch.from_numpy(normal(50, 3)), mode="sum")

        def forward(self, words, offsets, rows, repeats):
            return self.bag(words, offsets), rows.repeat_interleave(repeats, 0)

    def feeds(seed):
        random = np.random.default_rng(seed)
        offsets = np.sort([0, *random.integers(0, 400, count - 1)])
        arrays = random.integers(0, 50, 400), offsets, normal(count, 2), random.integers(0, 4, count)
        return dict(zip(("words", "offsets", "rows", "repeats"), arrays))

    file, example = io.BytesIO(), feeds(0)
    with warnings.catch_warnings(action="ignore"):
        given = tuple(map(torch.from_numpy, example.values()))
        torch.onnx.export(Ragged(), given, file, input_names=list(example), opset_version=17, dynamo=False)
    agrees(file.getvalue(), example, feeds(1))


def test_old_and_unofficial_spellings(model, agrees, normal):
    nodes = [
        "BatchNormalization <spatial = 0> (x, each, each, each, each)",
        "LayerNormalization (x, row)",
        "SimplifiedLayerNormalization (x, row)",
        "MeanVarianceNormalization <across_channels = 1> (x)",
        "MeanVarianceNormalization <normalize_variance = 0> (x)",
        'Conv <auto_pad = "", pads = [1, 0, 1, 0]> (x, w)',
        'MaxPool <auto_pad = "", kernel_shape = [2, 2]> (x)',
        "ImageScaler <scale = 0.5, bias = [1.0, 2.0]> (x)",
        "Affine <alpha = 2.0, beta = 1.0> (x)",
        "Scale <scale = 3.0> (x)",
        "Crop <border = [1, 0, 1, 2]> (x)",
        "Crop <border = [1, 0, 0, 0], scale = [3, 2]> (x)",
        "ThresholdedRelu (x)",
        "ScaledTanh <alpha = 2.0, beta = 0.5> (x)",
        "ParametricSoftplus <alpha = 2.0, beta = 0.5> (x)",
        "DynamicSlice (x, start, end)",
    ]
    outputs = ", ".join(f"y{number}" for number in range(len(nodes)))
    body = " ".join(f"y{number} = {node}" for number, node in enumerate(nodes))
    weights = {"each": abs(normal(2, 4, 5)), "row": normal(5), "w": normal(3, 2, 2, 2)}
    source = model(
        f"g (float[3, 2, 4, 5] x) => ({outputs}) {{ {body} }}", 7, start=np.array([1]), end=np.array([3]), **weights
    )
    agrees(source, {"x": normal(3, 2, 4, 5)})
