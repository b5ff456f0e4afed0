import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from op_cases import against_torch, engines, values, vector

import axfuse as af
from axfuse.testing import assert_close

OTHERS = ("float16", "bfloat16", "float64")


def setting(case, long=(17, 64, 300)):
    """Axes, the names to reduce over, the names left, and a function that lays a twin out as (left..., over)."""
    axes = case.lengths("ABCD"[: case.integer(1, 4)], 1, 4)
    axes[case.choice(*axes)] = case.choice(*long)
    over = case.subset(axes, least=1)
    rest = [name for name in axes if name not in over]
    return axes, over, rest, lambda twin: twin.permute([list(axes).index(n) for n in rest + over]).flatten(len(rest))


@against_torch(compiled=5, others=OTHERS)
def test_sums_and_moments(case):
    axes, over, rest, rows = setting(case)
    x, tx = case.input(axes)
    correction = case.integer(0, 1) if rows(tx).shape[-1] > 1 else 0
    case.expect(af.sum(x, over), rows(tx).sum(-1), rest)
    case.expect(af.mean(x, over), rows(tx).mean(-1), rest)
    case.expect(af.var(x, over, correction), rows(tx).var(-1, correction=correction), rest)
    case.expect(af.size(x, over, "int64"), torch.tensor(rows(tx).shape[-1]), [])


@against_torch(compiled=4, others=("float16",))
def test_extremes_with_ties(case):
    axes, over, rest, rows = setting(case)
    x, tx = case.input(axes, case.random.integers(-9, 9, tuple(axes.values())))
    value, position, twin, twin_position = case.cycle(
        (af.max, af.argmax, torch.amax, torch.argmax), (af.min, af.argmin, torch.amin, torch.argmin)
    )
    case.expect(value(x, over), twin(rows(tx), -1), rest)
    case.expect(position(x, over), twin_position(rows(tx), -1), rest)


@against_torch(cases=20, compiled=2)
def test_prod_with_zeros(case):
    axes, over, rest, rows = setting(case, long=(3, 5))
    shape = tuple(axes.values())
    x, tx = case.input(axes, case.random.uniform(0.7, 1.3, shape) * (case.random.random(shape) > 0.1))
    case.expect(af.prod(x, over), rows(tx).prod(-1), rest)


@against_torch(compiled=3, others=OTHERS)
def test_softmax(case):
    axes, over, _, _ = setting(case)
    x, tx = case.input(axes)
    logs = tx * 3 - (tx * 3).logsumexp([list(axes).index(name) for name in over], keepdim=True)
    case.expect(af.softmax(x * 3, over), logs.exp(), axes)
    case.expect(af.log_softmax(x * 3, over), logs, axes)


@against_torch(cases=9, compiled=3)
def test_second_gradients(case):
    x, tx = case.input({"A": 3, "B": 5})
    op, twin, names = case.cycle(
        (af.softmax, torch.softmax, "AB"),
        (af.log_softmax, torch.log_softmax, "AB"),
        (af.var, lambda twin, dim: twin.var(dim, correction=0), "A"),
    )
    case.expect(op(x, "B"), twin(tx, 1), names, gradients=2)


@against_torch(compiled=4, others=("bfloat16", "float64"))
def test_cumsum(case):
    axes = {"A": case.integer(1, 3), "L": case.cycle(33, 5, 600, 1, 32, 4100), "B": case.integer(1, 3)}
    exclusive, reverse = case.flag(), case.flag()
    x, tx = case.input(axes)
    expected = tx.flip(1).cumsum(1).flip(1) if reverse else tx.cumsum(1)
    case.expect(af.cumsum(x, "L", exclusive, reverse), expected - tx * exclusive, axes)


@against_torch(compiled=4, others=OTHERS)
def test_cross_entropy(case):
    classes, rest = case.choice(1, 10, 130), case.lengths(["N", *case.subset("HW")], 1, 5)
    logits, tlogits = case.input({"N": rest["N"], "K": classes} | rest)
    labels, tlabels = case.labels(rest, classes, case.choice("int32", "int64", "uint8"))
    weights, tweights = case.input({"K": classes}) if case.flag() else (None, None)
    expected = F.cross_entropy(tlogits, tlabels, reduction="none")
    if weights is not None:
        torch.testing.assert_close(
            expected * tweights[tlabels], F.cross_entropy(tlogits, tlabels, tweights.detach(), reduction="none")
        )
        expected = expected * tweights[tlabels]
    case.expect(af.cross_entropy(logits, labels, "K", weights), expected, rest)


@against_torch(cases=20, compiled=3, others=("float16",))
def test_svm_loss(case):
    classes, rest, power = case.choice(1, 3, 10), case.lengths(["N", *case.subset("HW")], 1, 5), case.cycle(1, 2)
    scores, tscores = case.input({**rest, "K": classes})
    labels, tlabels = case.labels(rest, classes)
    hinge = (1 - (2 * F.one_hot(tlabels, classes) - 1) * tscores).relu()
    case.expect(af.svm_loss(scores, labels, "K", power), (hinge**power).mean(-1), rest)


@against_torch(cases=12, compiled=2, others=("float16",))
def test_mse_loss(case):
    axes = case.lengths("NC")
    (a, ta), (b, tb) = case.input(axes), case.input(axes)
    case.expect(af.mse_loss(a, b), F.mse_loss(ta, tb), [])
    case.expect(af.mse_loss(a, b, "C"), F.mse_loss(ta, tb, reduction="none").mean(1), "N", gradients=0)


@against_torch(cases=24, compiled=3, others=("bfloat16",))
def test_attention(case):
    lengths = case.lengths(["N", "Head", "T", "Tk", "D", "E"], 1, 6)
    feature = case.choice("D", "E")
    q, tq = case.input({name: lengths[name] for name in ("N", "Head", "T", "D")})
    k, tk = case.input({name: lengths[name] for name in ("N", "Head", "Tk", "D")})
    v, tv = case.input({name: lengths[name] for name in ("N", "Head", "Tk", feature)})
    plane, scale = {name: lengths[name] for name in ("T", "Tk")}, case.choice(None, 0.7)
    mask, tmask = case.cycle(
        lambda: case.input(plane, case.random.random(tuple(plane.values())) < 0.4, bool),  # some rows are all False
        lambda: (None, None),
        lambda: case.input(plane),
        lambda: (None, None),
    )()
    expected = F.scaled_dot_product_attention(tq, tk, tv, tmask, scale=scale)
    case.expect(af.attention(q, k, v, "D", "Tk", mask, scale), expected, ["N", "Head", "T", feature])


@engines
def test_extreme_values(engine):
    logits = np.full(100_000, -np.inf)
    logits[77_777] = 2
    found = values(
        engine,
        af.softmax(vector([1e12, 0]) * 1.7, "L"),
        af.mean(vector([60000, 60000], "float16"), "L"),
        af.cross_entropy(vector(logits), af.constant(77_777), "L"),
        af.sum(vector([]), "L"),
        af.prod(vector([]), "L"),
        af.argmax(vector([2, math.nan, 5, math.nan]), "L"),
        af.argmax(vector([-math.inf] * 3), "L"),
        af.isnan(af.max(vector([2, math.nan]), "L")),
        af.isnan(af.min(vector([math.nan, 2]), "L")),
    )
    assert found == [[1, 0], 60000, 0, 0, 1, 1, 0, True, True]


@engines
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64"])
def test_reductions_of_integers(engine, dtype):
    data = np.random.default_rng(0).integers(0, 120, 70).astype(dtype)
    x, counted = vector(data, dtype), "int32" if dtype == "bool" else dtype
    found = values(engine, *(op(x, "L") for op in (af.sum, af.max, af.min, af.argmax, af.cumsum, af.mean)))
    assert found[:4] == [data.sum(dtype=counted), data.max(), data.min(), data.argmax()]
    assert found[4] == data.cumsum(dtype=counted).tolist()
    assert found[5] == pytest.approx(data.mean())


@engines
def test_cumsum_keeps_a_nan_from_earlier_positions(engine):
    data = np.ones(1000, "float32")
    data[500], data[700] = np.inf, np.nan
    forwards, backwards = values(engine, af.cumsum(vector(data), "L"), af.cumsum(vector(data), "L", True, True))
    assert_close(forwards, data.cumsum(), rtol=0)
    assert_close(backwards, [*data[::-1].cumsum()[-2::-1], 0], rtol=0)


def test_cumsum_of_a_long_or_empty_axis_of_unknown_length():
    x = af.placeholder({"L": None}, "int32")
    function = af.executor(af.cumsum(x, "L"), x)
    for length in (1_000_003, 0):
        data = np.arange(length, dtype="int32") % 7
        np.testing.assert_array_equal(function(data), data.cumsum())


@engines
@pytest.mark.parametrize("loss", [af.cross_entropy, af.svm_loss])
def test_a_label_out_of_range_fails_the_call(engine, loss):
    scores, labels = af.placeholder({"N": 2, "K": 2}), af.placeholder({"N": 2}, "int32")
    total = af.sum(loss(scores, labels, "K"), "N")
    for output in (total, af.grad(total, scores)):
        function = engine(output, scores, labels)
        for label in (100, -1):
            with pytest.raises(af.Error, match="out of range"):
                function(np.zeros((2, 2)), [0, label])
        assert np.isfinite(function(np.zeros((2, 2)), [0, 1])).all()
