import numpy as np
import pytest

import axfuse as af
from axfuse import nn
from axfuse.graph.measured import Measured
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.elementwise import apply
from axfuse.graph.primitives.views import view_by_name
from axfuse.graph.walk import rewrite
from axfuse.passes import pipeline


@pytest.fixture
def x():
    return af.placeholder({"N": 3}, name="x")


def test_the_op_that_made_a_nan_is_named_inside_a_fused_kernel(x, each_skeleton):
    root = af.sqrt(x - 1)
    count = af.variable(0.0)
    f = af.executor(af.sum(af.exp(root) * 2, "N"), x, updates={count: count + 1}, debug="nan", device=each_skeleton)
    with pytest.raises(af.Error, match=rf"sqrt at test_debug.py:{root.origin.line} .* 1 of 3 .*\(N=1\).* read -1.0"):
        f([1, 0, 2])
    assert count.numpy() == 0
    assert f([1, 1, 1]) == 6 and count.numpy() == 1


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_nan_that_float64_would_not_make(x, dtype):
    grown = af.exp(x.astype(dtype))
    with pytest.raises(af.Error, match=r"divide at .* read inf and inf"):
        af.executor(grown / (grown + 1), x, debug="nan")([0, 1, 100])


def test_a_nan_in_a_gradient_has_the_forward_line(x):
    length = af.sqrt(af.sum(x * x, "N"))
    gradient = af.grad(length, x)
    with pytest.raises(af.Error, match=f"test_debug.py:{length.origin.line} made a NaN"):
        af.executor(gradient, x, debug="nan")([0, 0, 0])


def test_a_nan_from_outside_is_blamed_on_its_holder(x):
    w = af.variable([1.0, 1.0, 1.0], "N", name="w")
    f = af.executor(x * af.exp(w), x, debug="nan")
    with pytest.raises(af.Error, match=r'placeholder "x", .* already holds NaN'):
        f([0, np.nan, 0])
    w.assign([1, 1, np.nan])
    with pytest.raises(af.Error, match=r'variable "w", .* already holds NaN'):
        f([0, 0, 0])


def test_a_nan_that_is_discarded_is_no_error(x):
    assert af.executor(af.where(x > 0, af.log(x), 0), x, debug="nan")([-1, 0, 1]).tolist() == [0, 0, 0]


def test_compare_names_the_first_wrong_kernel(x):
    wrong = apply(scalar.ScalarOp("halve", "{0} * 0.51f", lambda x: x / 2), af.sum(x, "N"))
    later = af.sum(af.iota({"M": 50_000}, "M", "float32") * wrong, "M")
    with pytest.raises(af.Error, match=r"kernel \d+, \w*halve.* differs from the reference"):
        af.executor([wrong, later], x, debug="compare")([1, 2, 3])


def test_compare_names_a_wrong_pass(x, monkeypatch):
    def drop_relu(roots, context):
        return rewrite(roots, lambda node, _: node.inputs[0] if node.op.label == "relu" else None)

    monkeypatch.setattr(pipeline, "PIPELINE", (pipeline.PIPELINE[0], drop_relu, *pipeline.PIPELINE[1:]))
    with pytest.raises(af.Error, match="the pass drop_relu changed the result"):
        af.executor(af.relu(x) + 1, x, debug="compare")([-1, 2, 3])


@pytest.mark.slow
def test_compare_accepts_rounding(each_skeleton):
    """The gradient of a bias before batch norm is zero, so what a kernel gives for it is rounding error alone."""
    model = nn.Sequential(
        nn.Conv(3, 16, {"H": 3, "W": 3}, pad=1, rng=0),
        nn.BatchNorm({"C": 16}),
        af.relu,
        lambda x: af.max_pool(x, {"H": 2, "W": 2}),
        nn.Linear({"C": 16, "H": 12, "W": 12}, {"K": 5}, rng=0),
    )
    images, labels = af.placeholder({"N": 16, "C": 3, "H": 24, "W": 24}), af.placeholder({"N": 16}, "int32")
    loss = af.mean(af.cross_entropy(model(images), labels, "K"), "N")
    outputs = [loss, *af.grad(loss, list(model.parameters().values()))]
    arrays = np.random.default_rng(0).normal(size=images.shape), np.arange(16) % 5
    checked, plain = (af.executor(outputs, images, labels, device=each_skeleton, debug=d) for d in ("compare", None))
    assert all(np.array_equal(a, b) for a, b in zip(checked(*arrays), plain(*arrays)))


@pytest.mark.parametrize("debug", [None, "nan", "compare"])
def test_a_sparse_update_is_applied_only_by_a_call_that_succeeds(debug):
    table, rows = af.variable(np.ones((50, 4)), ("V", "C")), af.placeholder({"N": 2}, "int32")
    scale = af.placeholder({})
    loss = af.sum(af.take(table, rows, "V"), ("N", "C")) * scale
    step = af.executor([], rows, scale, updates={table: table - 0.25 * af.grad(loss, table)}, debug=debug)
    step.profile([3, 3], 1, repeats=1)
    step([3, 3], 1)
    if debug == "nan":
        with pytest.raises(af.Error, match="NaN"):
            step([3, 4], np.nan)
    assert np.array_equal(table.numpy()[:, 0], np.where(np.arange(50) == 3, 0.5, 1))


def test_an_unknown_mode(x):
    with pytest.raises(af.Error, match='"nan", "compare"'):
        af.executor(x + 1, x, debug=True)


def test_an_overflow_is_named_when_a_later_layer_makes_a_nan_of_it(each_skeleton):
    model = nn.Sequential(
        nn.Linear({"C": 2}, {"C": 40}, init=lambda rng, shape, *fans: np.ones(shape)),
        af.exp,
        nn.Sequential(nn.Linear({"C": 40}, {"C": 8}, init=lambda rng, shape, *fans: np.ones(shape))),
        nn.LayerNorm({"C": 8}),
    )
    x = af.placeholder({"N": 3, "C": 2})
    f = af.executor(model(x), x, debug="nan", device=each_skeleton)
    nan, overflow = r"subtract in layers.3 at test_debug.py:\d+ made a NaN", r"exp in layers.1 at test_debug.py:\d+"
    with pytest.raises(af.Error, match=rf"{nan}.* from {overflow}, which made inf in float32 at \(N=1, .* read 100.0"):
        f([[0, 0], [50, 50], [1, 1]])
    model.layers[2].layers[0].weight.assign(np.full((8, 40), np.inf))
    with pytest.raises(af.Error, match=r'from variable "layers.2.layers.0.weight", .* holds inf'):
        f(np.zeros((3, 2)))


def test_an_overflow_in_the_first_kernel_is_named(x):
    y = af.exp(x)
    f = af.executor(y - y, x, debug="nan", disable=["fuse_kernels"])
    with pytest.raises(af.Error, match=r"from exp at .*\(N=1\)"):
        f([1, 100, 1])


@pytest.mark.parametrize(
    ("data", "cause"), [([1, 100, 1], r"from exp at .*\(N=1\)"), ([-1, -1, -1], "from the number -inf at")]
)
def test_a_masks_infinity_is_blamed_only_when_it_is_the_cause(x, data, cause):
    scores = af.where(af.flip(x, "N") > 0, af.exp(x), -np.inf)
    with pytest.raises(af.Error, match=cause):
        af.executor(af.softmax(af.pad(scores, {"N": (0, 1)}, -np.inf), "N"), x, debug="nan")(data)


def test_an_op_of_a_gradient_says_so(x):
    model = nn.Sequential(af.sin, af.sqrt)
    with pytest.raises(af.Error, match=r"in the gradient of sqrt in layers.1 at test_debug.py:\d+ made a NaN"):
        af.executor(af.grad(model(x), x, x), x, debug="nan")([0, 1, 2])


@pytest.mark.parametrize("debug", ["nan", "compare"])
def test_a_kernel_that_reads_one_part_of_a_join(x, debug):
    joined = af.stack([af.broadcast(af.sum(x, "N"), x.axes), af.softmax(x, "N")], "P")
    y = af.max((joined + joined)[{"P": 1}] - 1, "N")
    np.testing.assert_allclose(af.executor(y, x, debug=debug)([0, 0, 0]), -1 / 3, rtol=1e-6)
    root = af.sqrt((joined + joined)[{"P": 1}] - 1)
    with pytest.raises(af.Error, match=f"sqrt at test_debug.py:{root.origin.line}"):
        af.executor(root, x, debug="nan")([0, 0, 0])


@pytest.mark.parametrize("later", [False, True])
def test_an_infinity_is_followed_back_through_a_scan(later):
    x, grown = af.placeholder({"T": None}), []

    def step(total, value):
        grown.append(af.exp(value))
        return total + grown[0], total if later else total * 0

    rows = af.scan(step, 0.0, x, "T")[1]
    with pytest.raises(af.Error, match=f"comes from exp at test_debug.py:{grown[0].origin.line}"):
        af.executor(rows * 0 if later else rows, x, debug="nan")([0, 1, 200, 0, 0, 0])


@pytest.mark.parametrize("debug", ["nan", "compare"])
def test_a_length_that_the_data_decides(debug):
    x = af.placeholder({"N": None})
    first = view_by_name(x, x.axes.resized({"N": Measured(af.sum(x > 0, "N"))}), {})
    f = af.executor(af.sqrt(af.sort(first, "N")), x, debug=debug)
    np.testing.assert_array_equal(f([9, 4, 1, 0, -1]), [1, 2, 3])
    np.testing.assert_array_equal(f([4, 0, 0, 0, 0]), [2])
    if debug == "nan":
        with pytest.raises(af.Error, match=r"sqrt at .* 1 of 2 elements"):
            f([-1, 4, 4, 0, 0])
