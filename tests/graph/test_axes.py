"""The rules for axes, and what the errors say."""

import numpy as np
import pytest

import axfuse as af


def tensor(dtype="float32", **axes):
    return af.placeholder(axes, dtype)


def test_an_axis_is_an_immutable_name_and_length():
    x = tensor(N=None, C=3)
    assert (x.axes.names, x.shape) == (("N", "C"), (None, 3))
    assert af.placeholder([af.Axis("T", None), *x.axes]).shape == (None, None, 3)
    assert x.axes["C"] == x.axes[1] == af.Axis("C", 3)
    with pytest.raises(AttributeError):
        x.axes["C"].name = "K"
    with pytest.raises(AttributeError):
        x.axes = ()


def test_operands_meet_by_name():
    a, b = af.constant([[1, 2], [3, 4]], ("A", "B")), af.constant([[10, 20], [30, 40]], ("B", "A"))
    assert af.reference(a + b)().tolist() == [[11, 32], [23, 44]]


def test_a_misspelt_name_is_an_error_and_not_an_outer_product():
    y, bias = tensor(N=64, K=32), tensor(k=32)
    with pytest.raises(af.AxisError) as error:
        y + bias
    assert "cannot add (N=64, K=32) and (k=32): neither has all of the other's axes." in str(error.value)
    assert 'Did you mean "K" for "k"?' in str(error.value)
    assert f"The right operand was made at test_axes.py:{bias.origin.line}." in str(error.value)
    assert (af.broadcast(bias, y.axes) + y).axes.names == ("k", "N", "K")


def test_the_order_of_results():
    x, w = tensor(H=5, C=3, N=2), tensor(R=2, K=4, C=3)
    assert (tensor(C=3) + x).axes.names == ("H", "C", "N")
    assert (x.order("N", "C", "H") * x).axes.names == ("N", "C", "H")
    assert af.dot(x, w, "C").axes.names == ("H", "N", "R", "K")
    assert af.dot(x, tensor(K=4, N=2, C=3), "C").axes.names == ("H", "N", "K")
    assert af.conv(x, w, "C", {"H": "R"}).axes == tensor(H=4, K=4, N=2).axes
    assert af.take(x, tensor("int32", A=1, B=1), "C").axes.names == ("H", "A", "B", "N")
    assert af.merge(x, ("N", "C"), "M").axes == tensor(H=5, M=6).axes
    y = af.dot(x, w, "C")
    assert [each.axes for each in af.grad(y, [x, w], y.order("K", "R", "N", "H"))] == [x.axes, w.axes]


def test_windows_keep_names_and_work_out_lengths():
    x, w = tensor(C=1, H=10, W=None), tensor(C=1, H=3, K=2)
    assert af.conv(x, w, "C", {"H": "H"}, stride=2).shape == (2, 4, None)
    assert af.conv(x, w, "C", {"H": "H"}, stride=2, cover_all=True).shape == (2, 5, None)
    assert af.conv_transpose(x, w, "C", {"H": "H"}, stride=2, pad=(1, 0)).shape == (2, 20, None)
    assert af.max_pool(x, {"H": 3, "W": 2}, ceil=True).shape == (1, 4, None)
    assert af.pad(x, {"H": (1, 2)})[{"H": slice(1, None, 5), "C": 0}].shape == (3, None)


def test_no_name_is_special():
    names = ["H tap", "group", "block", "term", "copy", "H"]
    x = af.variable(np.random.default_rng(0).random((2, 2, 2, 2, 2, 40)), names)
    w = af.variable(np.ones((1, 2, 3)), ("group", "H tap'", "R"))

    def build(x, channels):
        y = af.conv(x, w.rename(group=channels), channels, {"H": "R"}, groups=2).rename({"H tap'": channels})
        y = af.upsample(af.tile(af.cumsum(y, "H"), {"H": 2}), {"H": 2}, "linear")
        return af.reference(af.group_norm(af.max_pool(y, {"H": 2}), channels, 2, "H"))()

    np.testing.assert_allclose(build(x, "group"), build(x.rename(dict(zip(names, "abcdeH"))), "b"))


@pytest.mark.parametrize("engine", [af.reference, af.executor])
@pytest.mark.parametrize(
    ("build", "good", "bad", "message"),
    [
        (lambda a, b: a + b, (3, 3), (3, 1), '"L" has length 3 in one and 1 in the other'),
        (lambda a, b: af.dot(a, b, "L"), (3, 3), (3, 4), '"L" has length 3 in one and 4'),
        (lambda a, b: a + tensor_of(3), (3, 9), (2, 9), '"L" has length 3 in one and 2'),
        (lambda a, b: a[{"L": 4}], (5, 0), (4, 0), 'index 4 is out of range on "L", which has length 4'),
        (lambda a, b: af.set_slice(a, {"L": -3}, 1), (3, 0), (2, 0), "index -3 is out of range"),
        (lambda a, b: af.set_slice(a, {"L": slice(1, None)}, b), (3, 2), (3, 3), "has length 2 in one and 3"),
        (lambda a, b: af.split(a, "L", {"A": 2, "B": None}), (4, 0), (5, 0), 'cannot split "L" of length 5'),
        (lambda a, b: af.max_pool(a, {"L": 3}), (3, 0), (2, 0), 'the window on "L" spans 3'),
        (lambda a, b: af.max(a, "L"), (1, 0), (0, 0), "it has length 0"),
    ],
)
def test_unknown_lengths_are_checked_at_the_call(engine, build, good, bad, message):
    a, b = tensor(L=None), tensor(L=None)
    function = engine(build(a, b), a, b)
    with pytest.raises(af.AxisError, match=message):
        function(*map(np.ones, bad))
    assert np.isfinite(function(*map(np.ones, good))).all()


def tensor_of(length):
    return af.constant(np.arange(length, dtype="float32"), "L")


X, W, LABELS = tensor(N=2, C=4, H=5), tensor(K=6, C=4, R=3), tensor("int32", N=2, H=5)
CHANNEL, WINDOW = af.variable(np.ones(4), "C"), {"H": "R"}

AXIS_ERRORS = [
    (lambda: tensor(N=-1), "integer from 0 up"),
    (lambda: af.placeholder((2, 3)), "need names and lengths"),
    (lambda: af.variable(np.ones((2, 2)), ("A", "A")), "twice"),
    (lambda: af.variable(np.ones((2, 2)), "A"), "needs 2 axis names"),
    (lambda: X + tensor(C=1), '"C" has length 4 in one and 1 in the other'),
    (lambda: X.rename(C="H"), 'the name "H" twice'),
    (lambda: X.rename(c="K"), 'Did you mean "C" for "c"'),
    (lambda: X.order("N", "C"), "left out"),
    (lambda: X[0], "indexed by axis name"),
    (lambda: X[{"H": 5}], "out of range"),
    (lambda: X[{"H": slice(0, 2, 0)}], "cannot be 0"),
    (lambda: X[{"H": 1.5}], "must be an integer"),
    (lambda: af.sum(X, "W"), "has no such axis"),
    (lambda: af.sum(X, 1), "given by name"),
    (lambda: af.sum(X, ("C", "C")), "twice"),
    (lambda: af.dot(X, W, "H"), 'cannot dot over "H"'),
    (lambda: af.pad(X, {"H": -1}), "from 0 up"),
    (lambda: af.pad(X, 1), "by axis name"),
    (lambda: af.tile(X, {"H": -1}), "from 0 up"),
    (lambda: af.tile(X, 2), "by axis name"),
    (lambda: af.split(X, "H", {"A": 2, "B": None}), "must multiply"),
    (lambda: af.split(X, "H", {"A": None, "B": None}), "only one length"),
    (lambda: af.split(X, "C", (2, 2)), "by axis name"),
    (lambda: af.merge(X, ("N", "C"), "H"), "twice"),
    (lambda: af.concat([X, W], "C"), "same axis names"),
    (lambda: af.concat([X, tensor(N=3, C=4, H=5)], "C"), '"N" has length 2 in one and 3'),
    (lambda: af.concat([], "C"), "no tensors"),
    (lambda: af.stack([X, X], "N"), "twice"),
    (lambda: af.set_slice(X, {"H": 0}, tensor(H=1)), "new value .* lacks"),
    (lambda: af.set_slice(X, {"H": slice(2)}, X), '"H" has length 2 in one and 5'),
    (lambda: af.conv(X, tensor(K=6, C=3, R=3), "C", WINDOW), "length 4 in the data, but the filter covers 3"),
    (lambda: af.conv(X, W, "C", WINDOW, groups=2), "covers 8 in 2 groups"),
    (lambda: af.conv(X, tensor(K=5, C=2, R=3), "C", WINDOW, groups=2), 'cannot split "K" of length 5'),
    (lambda: af.conv(X, W, "C", WINDOW, dilation=3), "spans 7"),
    (lambda: af.conv(X, W, "C", WINDOW, stride=0), "from 1 up"),
    (lambda: af.conv(X, W, "C", WINDOW, stride={"h": 2}), 'Did you mean "H"'),
    (lambda: af.conv(X, W, "C", WINDOW, pad=(1, 2, 3)), "pair"),
    (lambda: af.conv(X, W, "C", {"H": "S"}), 'filter axis "S"'),
    (lambda: af.conv(X, W, "C", ("H", "R")), "window maps data axes"),
    (lambda: af.conv_transpose(X, tensor(K=6, C=3, R=3), "C", WINDOW), "length 4 in the data, but 3 in the filter"),
    (lambda: af.conv_transpose(X, W, "C", WINDOW, groups=3), 'cannot split "C" of length 4'),
    (lambda: af.conv_transpose(X, W, "C", WINDOW, 2, out_size={"H": 13}), "at most 12, but is 13"),
    (lambda: af.conv_transpose(X, W, "C", WINDOW, 2, out_size={"H": 9}), "at least 10, but is 9"),
    (lambda: af.conv_transpose(X, W, "C", WINDOW, pad=4), "leaves nothing"),
    (lambda: af.max_pool(X, 2), "by axis name"),
    (lambda: af.avg_pool(X, {"H": 6}), "spans 6"),
    (lambda: af.max_unpool(X, LABELS, {"H": 10}), "need the same axes"),
    (lambda: af.max_unpool(X, X.astype("int32"), 10), "by axis name"),
    (lambda: af.lrn(X, {"C": 0}), "from 1 up"),
    (lambda: af.upsample(X, 2), "which axes"),
    (lambda: af.upsample(X, {"H": 1.5}), "integer from 1 up"),
    (lambda: af.prelu(CHANNEL, X), "lacks"),
    (lambda: af.normalize(X, "H", scale=tensor(c=4)), 'Did you mean "C"'),
    (lambda: af.normalize(X, "H", bias=tensor(C=3)), '"C" has length 4 in one and 3'),
    (lambda: af.batch_norm(X, "N", CHANNEL, CHANNEL), "running_mean needs the axes"),
    (lambda: af.group_norm(X, "C", 3, "H"), 'cannot split "C" of length 4'),
    (lambda: af.cross_entropy(X, tensor("int32", N=2), "C"), "need the axes"),
    (lambda: af.cross_entropy(X, LABELS, "C", tensor(C=5)), '"C" has length 4 in one and 5'),
    (lambda: af.cross_entropy(X, LABELS, "C", tensor(C=4, K=2)), "lacks"),
    (lambda: af.svm_loss(X, tensor("int32", N=3, H=5), "C"), '"N" has length'),
    (lambda: af.attention(X, X, X, "C", "H"), r'k.rename\(H="Hk"\)'),
    (lambda: af.attention(X, W, W, "C", "R", mask=tensor("bool", r=3)), 'Did you mean "R"'),
    (lambda: af.cumsum(X, "W"), "no such axis"),
    (lambda: af.grad(X, X), "upstream"),
    (lambda: af.grad(X, X, CHANNEL), "needs those of y"),
]

OTHER_ERRORS = [
    (lambda: tensor("complex64"), "not a supported type"),
    (lambda: X + np.ones(5), "af.constant"),
    (lambda: af.mish(np.ones(5)), "af.constant"),
    (lambda: bool(X > 0), "no truth value"),
    (lambda: X & 1, "needs integers"),
    (lambda: ~X, "needs integers"),
    (lambda: tensor("uint8") + 300, "does not fit"),
    (lambda: af.pad(LABELS, {"H": 1}, 0.5), "does not fit"),
    (lambda: af.pad(X, {"H": 1}, "edge"), "a number"),
    (lambda: af.take(X, X, "C"), "must be integers"),
    (lambda: af.grad(af.sum(X, X.axes.names), LABELS), "for floats"),
    (lambda: af.upsample(X, {"H": 2}, "cubic"), "nearest"),
    (lambda: af.svm_loss(X, LABELS, "C", power=3), "power"),
    (lambda: af.batch_norm(X, ("N", "H"), None, None), "unless training"),
    (lambda: af.batch_norm(X, ("N", "H"), CHANNEL * 2, CHANNEL, training=True), "must be a variable"),
    (lambda: af.attention(X, W, W, "C", "R", mask=tensor("int32", R=3)), "bool"),
    (lambda: af.dropout(X, 1.5, 0), "from 0 to 1"),
    (lambda: af.dropout(X, 0.5, np.random.default_rng(0)), "RandomState"),
    (lambda: af.RandomState(-1), "from 0 up"),
    (lambda: af.random_uniform({}, 0, 1, 0), "low <= high"),
    (lambda: af.random_normal({}, 0, dtype="int32"), "floats"),
]


@pytest.mark.parametrize(("build", "message"), AXIS_ERRORS, ids=[message for _, message in AXIS_ERRORS])
def test_axes_that_do_not_fit_fail_when_the_op_is_built(build, message):
    with pytest.raises(af.AxisError, match=message):
        build()


@pytest.mark.parametrize(("build", "message"), OTHER_ERRORS, ids=[message for _, message in OTHER_ERRORS])
def test_other_bad_arguments_name_their_cause(build, message):
    with pytest.raises(af.Error, match=message):
        build()
