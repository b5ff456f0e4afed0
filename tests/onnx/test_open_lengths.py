"""One session serves many shapes with few programs, and gives ONNX Runtime's answers."""

import numpy as np
import pytest
from marks import slow

import axfuse as af
import axfuse.onnx

ROWS, OR_NONE = (5, 2, 1, 7, 12, 3), (5, 2, 0, 1, 7, 12, 3)
RANDOM = np.random.default_rng(0)
CONSTANTS = {
    **{name: np.array([n]) for name, n in {"zero": 0, "one": 1, "two": 2, "back": -2, "far": 2**62}.items()},
    **{
        "start": np.array(0),
        "first": np.array(1),
        "stride": np.array(2),
        "limit": np.array(500),
        "half": np.array(0.5, "float32"),
    },
    **{"pads": np.array([2, 0, 1, 1]), "scales": np.array([1.5, 2], "float32"), "yes": np.array(True)},
    **{name: RANDOM.standard_normal((1, 12, n)).astype("float32") for name, n in {"w": 4, "r": 3}.items()},
}
LOOP = """y, z = Loop ({trips}, yes, x) <body = b (int64 i, bool c, float[n, 4] s) => (bool go, float[n, 4] t, row) {{
    go = Less (i, limit)  shrunk = Mul (s, half)  t = Add (shrunk, x)  row = Identity (i) }}>"""
GRAPHS = {
    "Resize": ('y = Resize <mode = "linear"> (x, , scales)  z = Resize (x, , scales)', ROWS),
    "Resize down": (
        's = Mul (scales, half)  y = Resize <nearest_mode = "ceil"> (x, , s)  z = Resize (x, , s)',
        (5, 2, 7, 12, 3),
    ),
    "Pad": ('y = Pad (x, pads, half)  z = Pad <mode = "edge"> (x, pads)', ROWS),
    "Pad by a length": (
        """s = Shape <end = 1> (x)  more = Div (s, two)  amounts = Concat <axis = 0> (more, zero, more, back)
        y = Pad <mode = "reflect"> (x, amounts)  z = Pad <mode = "edge"> (x, amounts)""",
        (5, 2, 7, 12, 3),
    ),
    "Split": ("y, z = Split <num_outputs = 2> (x)", (5, 2, 7, 12, 3)),
    "SplitToSequence": (
        """s = Shape (x)  n = Gather (s, start)  up = Add (n, first)  each = Div (up, stride)
        halves = SplitToSequence (x, each)  y = SequenceAt (halves, start)  z = SequenceAt (halves, first)""",
        (5, 2, 7, 12, 3),
    ),
    "ScatterElements into a part": (
        """rest = Slice (x, one, far, zero)  best = ArgMax <axis = 1> (rest)  z = ReduceMin (rest, one)
        y = ScatterElements <axis = 1> (x, best, z)""",
        (5, 2, 7, 12, 3),
    ),
    "Col2Im": (
        """t = Transpose (x)  z = Unsqueeze (t, zero)  s = Shape <end = 1> (x)  rows = Add (s, one)
        image = Concat <axis = 0> (rows, two)  block = Concat <axis = 0> (two, two)  y = Col2Im (z, image, block)""",
        ROWS,
    ),
    "Slice": ("y = Slice (x, one, far, zero, two)  z = Slice (x, far, zero, zero, back)", ROWS),
    "Slice back from the start": (
        "n = Neg (far)  y = Slice (x, n, n, zero, back)  z = Slice (x, back, n, zero, back)",
        (5, 0, 2, 7),
    ),
    "Range": ("s = Shape (x)  n = Gather (s, start)  y = Range (start, n, stride)  z = Add (y, n)", OR_NONE),
    "NonZero": ("m = Greater (x, half)  y = NonZero (m)  t = Transpose (y)  z = GatherND (x, t)", ROWS),
    "Unique": ("k = Round (x)  y, at, back_at, z = Unique (k)", ROWS),
    "DFT": (
        """t = Transpose (x)  signal = Unsqueeze (t, two)  y = DFT <onesided = 1> (signal)
        z = DFT <onesided = 1, inverse = 1> (y)""",
        (5, 2, 7, 12, 3, 6),
    ),
    "TopK": ("y, z = TopK <axis = 0> (x, two)", (5, 2, 7, 12, 3)),
    "NonMaxSuppression": (
        """boxes = Unsqueeze (x, zero)  t = Transpose (x)  z = Unsqueeze (t, zero)  overlap = Mul (half, half)
        y = NonMaxSuppression (boxes, z, two, overlap)""",
        ROWS,
    ),
    "LSTM": ("xs = Unsqueeze (x, one)  y, z = LSTM <hidden_size = 3> (xs, w, r)", ROWS),
    "Loop that ends itself": (LOOP.format(trips=""), OR_NONE),
    "Loop over the rows": ("shape = Shape (x)  n = Gather (shape, start) " + LOOP.format(trips="n"), ROWS),
    "If": (
        """total = ReduceSum <keepdims = 0> (x)  z = Greater (total, half)
        y = If (z) <then_branch = a () => (p) { p = Neg (x) }, else_branch = b () => (q) { q = Exp (x) }>""",
        OR_NONE,
    ),
}
QUICK = ("Slice", "NonZero", "Loop that ends itself", "If")


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in GRAPHS])
def test_two_programs_serve_all_lengths(name, model, agrees, normal):
    """A length of 1 has the second."""
    nodes, lengths = GRAPHS[name]
    proto = model(f"g (float[n, 4] x) => (y, z) {{ {nodes} }}", **CONSTANTS)
    assert agrees(proto, *({"x": normal(n, 4)} for n in lengths)).compilations <= 2


@pytest.mark.parametrize("side", ["UPPER", slow("LOWER")])
def test_one_program_pads_images_of_any_size_as_tensorflow_does(side, model, agrees, normal):
    same = f'auto_pad = "SAME_{side}", strides = [2, 3]'
    nodes = f"""a = Conv <{same}> (x, w)  y = MaxPool <{same}, kernel_shape = [2, 3], ceil_mode = 1> (a)
        z = AveragePool <{same}, kernel_shape = [3, 4], count_include_pad = 1> (a)  u = ConvTranspose <{same}> (a, w)"""
    proto = model(f"g (float[1, 2, h, v] x) => (y, z, u) {{ {nodes} }}", w=normal(4, 2, 3, 5))
    assert agrees(proto, *({"x": normal(1, 2, 2 + n, 12 - n)} for n in range(10))).compilations == 1


@pytest.mark.parametrize(
    "mode, antialias, policy",
    [("linear", 1, "not_smaller"), ("cubic", 1, "stretch"), ("linear", 0, "not_larger"), ("nearest", 0, "not_smaller")],
)
def test_one_program_resizes_photographs_of_any_size(mode, antialias, policy, model, agrees, normal):
    resize = f'Resize <mode = "{mode}", antialias = {antialias}, keep_aspect_ratio_policy = "{policy}", axes = [2, 3]>'
    proto = model(f"g (float[1, 2, h, w] x) => (y) {{ y = {resize} (x, , , sizes) }}", sizes=np.array([8, 12]))
    feeds = ({"x": normal(1, 2, *shape)} for shape in ((37, 23), (8, 12), (5, 7), (16, 61), (3, 19)))
    assert agrees(proto, *feeds).compilations == 1


@pytest.mark.parametrize("scale", [0.3, 0.53, 1.4142])
def test_one_program_resizes_by_a_scale_that_float32_rounds(scale, model, agrees, normal):
    text = 'g (float[n, 2] x) => (y) { y = Resize <mode = "linear"> (x, , scales) }'
    proto = model(text, scales=np.array([scale, 1], "float32"))
    assert agrees(proto, *({"x": normal(n, 2)} for n in (100, 99, 300, 900, 70)), tolerance=1e-4).compilations == 1


def test_a_computed_zero_in_a_shape_copies_the_length(model, agrees, normal):
    proto = model("g (float[n, 2] x, int64[2] given) => (y) { shape = Abs (given)  y = Reshape (x, shape) }")
    agrees(proto, *({"x": normal(n, 2), "given": np.array(shape)} for n, shape in ((3, [2, 3]), (0, [0, 0]))))


def test_a_loaded_graph_broadcasts_an_open_length_that_is_one(model, normal):
    graph = axfuse.onnx.load(model("g (float[n, 4] a, float[m, 4] b) => (y) { y = Add (a, b) }"))
    with af.executor(graph.outputs["y"], *graph.inputs.values()) as run:
        for n, m in ((3, 3), (1, 5), (5, 1), (1, 1), (0, 1)):
            a, b = normal(n, 4), normal(m, 4)
            np.testing.assert_array_equal(run(a, b), a + b, strict=True)
        with pytest.raises(af.AxisError):
            run(normal(2, 4), normal(3, 4))


@pytest.mark.parametrize("start, end", [(0, 1), (-1, 2**62)])
def test_a_loaded_graph_broadcasts_one_row_of_an_open_length(start, end, model, normal):
    text = "g (float[n, 2] x) => (y, z) { row = Slice (x, start, end)  y = Sub (x, row)  z = Sub (row, x) }"
    graph = axfuse.onnx.load(model(text, start=np.array([start]), end=np.array([end])))
    with af.executor([*graph.outputs.values()], *graph.inputs.values()) as run:
        for x in (normal(5, 2), normal(1, 2), normal(0, 2)):
            np.testing.assert_array_equal(run(x), [x - x[start:end], x[start:end] - x], strict=True)


def test_a_backward_slice_ends_where_the_data_says(model, agrees, normal):
    proto = model("g (float[5] x, int64[1] k) => (y) { n = Neg (k)  y = Slice (x, zero, n, zero, back) }", **CONSTANTS)
    agrees(proto, *({"x": normal(5), "k": np.array([k])} for k in (-1, 7)))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Slice (x, zero, k, one)",
        "cut = Slice (x, zero, k, zero)  y = Slice (cut, zero, zero, one)",
        """n = Gather (k, start)
        last, rows = Loop (n, yes, half) <body = b (int64 i, bool c, float s) => (c, t, row) {
            t = Neg (s) row = Abs (s) }>
        none = Slice (rows, zero, zero)  kept = Unsqueeze (last, zero)  y = Concat <axis = 0> (none, kept)""",
    ],
    ids=["of an empty input", "beside a fixed 0", "in a stack of which nothing is read"],
)
def test_a_length_that_the_data_decides(nodes, model, agrees, normal):
    proto = model(f"g (float[n, m] x, int64[1] given) => (y) {{ k = Abs (given) {nodes} }}", **CONSTANTS)
    agrees(proto, *({"x": normal(*shape), "given": np.array([5])} for shape in ((0, 0), (3, 4))))
