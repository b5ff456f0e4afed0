"""The ops that are a few steps over others, against PyTorch's."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import axfuse as af
from axfuse.testing import assert_close

SHAPE = {"N": 3, "T": 5, "C": 4}
LABELS = np.array([[0, 3, -100, 1, 2], [2, 2, 0, -100, 3], [-100] * 5])
WEIGHTS = np.array([0.5, 1, 2, 3])


def labels(values=LABELS):
    return af.constant(values, ("N", "T"))


def turned(x, first, second):
    angles = torch.arange(5.0).double()[:, None] * 100.0 ** (-torch.arange(2.0).double() / 2)
    result = torch.zeros_like(x)
    result[..., first] = x[..., first] * angles.cos() - x[..., second] * angles.sin()
    result[..., second] = x[..., second] * angles.cos() + x[..., first] * angles.sin()
    return result


def numpy_pad(x, amounts, mode):
    return x[:, np.pad(np.arange(5), amounts, mode)]


CASES = {
    "logsumexp": (lambda x: af.logsumexp(x * 100, ("T", "C")), lambda x: (x * 100).logsumexp((1, 2))),
    "std": (lambda x: af.std(x, "T", 1), lambda x: x.std(1)),
    **{f"norm {p}": (lambda x, p=p: af.norm(x, "T", p), lambda x, p=p: x.norm(p, 1)) for p in (1, 2, 3, math.inf)},
    "rms_norm": (lambda x: af.rms_norm(x, "C", 0.1), lambda x: F.rms_norm(x, [4], eps=0.1)),
    "tan": (lambda x: af.tan(x / 4), lambda x: (x / 4).tan()),
    "log2": (lambda x: af.log2(abs(x)), lambda x: x.abs().log2()),
    "atan2": (lambda x: af.atan2(x, af.flip(x, "C")), lambda x: x.atan2(x.flip(2))),
    "roll": (lambda x: af.roll(x, {"T": 7, "N": -1}), lambda x: x.roll((7, -1), (1, 0))),
    **{
        f"{mode} by {amounts}": (
            lambda x, mode=mode, amounts=amounts: af.pad(x, {"T": amounts}, mode=mode),
            lambda x, mode=mode, amounts=amounts: numpy_pad(x, amounts, mode),
        )
        for mode in ("reflect", "wrap", "edge")
        for amounts in ((2, 0), (6, 11))
    },
    "windows": (lambda x: af.sliding_windows(x, {"T": 3}, "tap", stride=2), lambda x: x.unfold(1, 3, 2)),
    "rotary": (lambda x: af.rotary_embedding(x, "C", "T", 100), lambda x: turned(x, [0, 1], [2, 3])),
    "interleaved rotary": (
        lambda x: af.rotary_embedding(x, "C", af.iota([x.axes["T"]], "T"), 100, interleaved=True),
        lambda x: turned(x, [0, 2], [1, 3]),
    ),
    "ignored and smoothed labels": (
        lambda x: af.cross_entropy(x, labels(), "C", af.constant(WEIGHTS, "C"), -100, 0.2),
        lambda x: F.cross_entropy(
            x.mT, torch.tensor(LABELS), torch.tensor(WEIGHTS), reduction="none", label_smoothing=0.2
        ),
    ),
    "soft labels": (
        lambda x: af.cross_entropy(x, af.softmax(x * x, "C"), "C", af.constant(WEIGHTS, "C"), label_smoothing=0.2),
        lambda x: F.cross_entropy(
            x.mT, (x * x).softmax(2).mT, torch.tensor(WEIGHTS), reduction="none", label_smoothing=0.2
        ),
    ),
}


@pytest.mark.parametrize(
    ("engine", "axes"),
    [
        (af.reference, {"N": None, "T": None, "C": 4}),
        (af.executor, SHAPE),
        pytest.param(af.executor, {"N": None, "T": None, "C": 4}, marks=pytest.mark.slow),
    ],
)
def test_values_and_gradients(engine, axes):
    x, data = af.placeholder(axes), np.random.default_rng(0).normal(size=tuple(SHAPE.values()))
    results = [ours(x) for ours, _ in CASES.values()]
    gradients = [af.grad(y, x, af.stop_gradient(af.cos(y))) for y in results]
    found = engine([*results, *gradients], x)(data)
    for number, (name, (_, theirs)) in enumerate(CASES.items()):
        peer = torch.tensor(data, requires_grad=True)
        expected = theirs(peer)
        assert_close(found[number], expected.detach(), what=name)
        assert_close(
            found[len(CASES) + number], torch.autograd.grad(expected, peer, expected.cos())[0], 1e-3, what=name
        )


def test_edges():
    inf, nan = math.inf, math.nan
    x = af.variable([[0, 0], [-inf, -inf], [inf, 1], [nan, 0], [3e30, 4e30], [3e-30, 4e-30]], ("N", "C"))
    zeros, masked = x[{"N": 0}], x[{"N": 1}]
    nothing, halves = x[{"C": slice(0)}], af.constant([0, -inf], "C")
    cases = [
        (af.norm(x, "C") / af.constant([1, 1, 1, 1, 1e30, 1e-30], "N"), [0, inf, inf, nan, 5, 5]),
        (af.logsumexp(x, "C")[{"N": slice(4)}], [math.log(2), -inf, inf, nan]),
        (af.any(x, "C"), [False, True, True, True, True, True]),
        (af.all(af.isfinite(x), "C"), [True, False, False, False, True, True]),
        (af.any(af.isinf(x), "C"), [False, True, True, False, False, False]),
        (af.any(nothing, ("N", "C")), False),
        (af.all(nothing, ("N", "C")), True),
        (af.norm(nothing, ("N", "C"), inf), 0),
        (af.log2(af.constant([8, 2**29], "C")), [3, 29]),
        (af.one_hot(af.constant([2, 0], "N"), {"K": 3}), [[0, 0, 1], [1, 0, 0]]),
        (af.pad(af.constant([7.0], "T"), {"T": 2}, mode="reflect"), [7] * 5),
        (af.cross_entropy(halves, af.constant([1.0, 0.0], "C"), "C"), 0),
        (af.cross_entropy(halves, af.constant(0, dtype="uint8"), "C", ignore_index=-100), 0),
        (af.grad(af.norm(zeros, "C") + af.std(zeros, "C") + af.sum(af.atan2(zeros, zeros), "C"), zeros), [0, 0]),
        (af.grad(af.logsumexp(masked, "C"), masked), [0, 0]),
    ]
    for number, (found, (_, expected)) in enumerate(zip(af.executor([y for y, _ in cases])(), cases)):
        assert_close(found, expected, 1e-6, what=f"case {number}")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: af.pad(x, {"T": 1}, mode="mirror"), '"reflect"'),
        (lambda x: af.pad(x[{"T": slice(0)}], {"T": 1}, mode="wrap"), "length 0"),
        (lambda x: af.roll(x, 1), "by axis name"),
        (lambda x: af.norm(x, "T", 0), "from 1 to math.inf"),
        (lambda x: af.one_hot(labels(), {"T": 4}), "one new axis"),
        (lambda x: af.reference(af.one_hot(labels(), {"K": 4}))(), "-100 is out of range"),
        (lambda x: af.sliding_windows(x, {"T": 2}, "C"), "into needs"),
        (lambda x: af.rotary_embedding(x, "T", "N"), "even length"),
        (lambda x: af.cross_entropy(x, labels(), "C", label_smoothing=2), "from 0 to 1"),
        (lambda x: af.cross_entropy(x, x, "C", ignore_index=0), "integer labels"),
        (lambda x: af.cross_entropy(x, x[{"N": 0}], "C"), "the same axes"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(af.Error, match=message):
        call(af.placeholder(SHAPE))
