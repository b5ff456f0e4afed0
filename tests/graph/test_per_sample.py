"""`grad(per=)` against one ordinary gradient for each sample."""

import numpy as np
import pytest

import axfuse as af
from axfuse import nn
from axfuse.graph.ops import per_sample
from axfuse.graph.walk import in_order
from axfuse.testing import assert_close

IMAGES, TOKENS = {"C": 2, "H": 6, "W": 5}, {"T": 3}
clipped = af.custom_gradient(lambda x: x, lambda g, y, x: g / af.maximum(af.norm(g, g.axes.names), 0.1))


def cnn(*middle):
    return nn.Sequential(
        nn.Conv(2, 4, {"H": 3, "W": 3}, pad=1, groups=2, rng=0),
        *middle,
        af.relu,
        lambda x: af.max_pool(x, {"H": 2, "W": 2}),
        nn.ConvTranspose(4, 2, {"H": 2, "W": 2}, stride=2, rng=1),
        lambda x: af.merge(x, ("H", "W"), "P"),
        nn.Linear({"C": 2, "P": 24}, {"K": 3}, rng=2),
    )


def text(*middle):
    return nn.Sequential(nn.Embedding(3, {"C": 4}, rng=0), *middle, nn.Linear({"T": 3, "C": 4}, {"K": 3}, rng=1))


class Recurrent(nn.Module):
    def __init__(self):
        self.cell = nn.GRU(4, 4, rng=0)

    def forward(self, x):
        return self.cell(x)[0]


def across_samples(x):
    picks = af.iota([x.axes["N"]], "N").rename(N="M") // 2
    mixed = af.take(x, picks, "N").rename(M="N") + af.scatter(x, picks, x.rename(N="M") * 2, "N")
    return mixed + af.concat([x, x], "N")[{"N": slice(None, None, 2)}] + af.flip(x, "N") * af.max(x, "N")


APART = {
    "convolutions": (IMAGES, lambda: cnn(nn.GroupNorm({"C": 4}, 2, ("H", "W")), nn.PReLU({"C": 4}))),
    "transformer": (TOKENS, lambda: text(nn.LayerNorm({"C": 4}), nn.MultiHeadAttention(4, 2, causal=True, rng=0))),
}
OTHERS = {
    "recurrence": (TOKENS, lambda: text(nn.RMSNorm({"C": 4}), Recurrent())),
    "batch norm": (IMAGES, lambda: cnn(nn.BatchNorm({"C": 4}))),
    "samples that mix": (TOKENS, lambda: text(across_samples)),
    "a gradient that is not linear": (TOKENS, lambda: text(clipped)),
    "a merged batch": (
        TOKENS,
        lambda: text(
            lambda x: af.merge(x, ("N", "T"), "row"),
            nn.Linear({"C": 4}, {"C": 4}, rng=0),
            lambda x: af.split(x, "row", {"N": None, "T": 3}),
        ),
    ),
}


def build(axes, make, length):
    model = make()
    x = af.placeholder({"N": length, **axes}, "int32" if axes is TOKENS else "float32")
    labels = af.placeholder({"N": length}, "int32")
    return model.parameters(), x, labels, af.cross_entropy(model(x), labels, "K")


def check(axes, make, length, engine):
    weights, x, labels, losses = build(axes, make, length)
    random, count = np.random.default_rng(0), length or 4
    shape = (count, *axes.values())
    data = random.integers(3, size=shape) if axes is TOKENS else random.normal(size=shape), np.arange(count) % 3
    gradients = af.grad(losses, weights, per="N")
    assert all(gradients[name].axes.names == ("N", *weight.axes.names) for name, weight in weights.items())
    found = engine(list(gradients.values()), x, labels)(*data)
    for sample in range(count):
        expected = af.reference(af.grad(losses[{"N": sample}], weights.values()), x, labels)(*data)
        for ours, wanted in zip(found, expected, strict=True):
            assert_close(ours[sample], wanted, atol=1e-6)


@pytest.mark.parametrize("length", [None, 3, 1])
@pytest.mark.parametrize("name", APART | OTHERS)
def test_each_samples_gradient(name, length):
    if name == "recurrence" and length is None:
        length = 2
    check(*(APART | OTHERS)[name], length, af.reference)


@pytest.mark.slow
@pytest.mark.parametrize("name", APART | OTHERS)
def test_each_samples_gradient_in_kernels(name):
    check(*(APART | OTHERS)[name], 4, af.executor)


@pytest.mark.parametrize("length", [None, 7])
@pytest.mark.parametrize("name", APART)
def test_samples_that_stay_apart_never_meet_in_a_square(name, length):
    weights, _, _, losses = build(*APART[name], length)
    nodes = in_order(af.grad(losses, weights.values(), per="N"))
    assert max(node.shape.count(length) for node in nodes) == 1


def test_an_op_without_a_rule_takes_one_sample_at_a_time(monkeypatch):
    def no_rule(node):
        raise per_sample._NoRule(node.op.label)

    monkeypatch.setattr(per_sample, "_signature", no_rule)
    check(*APART["transformer"], 2, af.reference)
    with pytest.raises(af.Error, match="needs a known length"):
        check(*APART["transformer"], None, af.reference)


def test_a_target_with_the_axis_an_unused_one_and_a_second_derivative():
    x, w, unused = af.constant([1.0, 2.0, 3.0], "N"), af.variable(2.0), af.variable([1.0], "C")
    to_x, to_w, to_unused = af.grad(x * x * w * w, [x, w, unused], per="N")
    mixed = af.grad(x * af.sum(x, "N"), x, per="N")
    second = af.grad(af.sum(to_w * to_w, "N"), w)
    found = af.executor([to_x, to_w, to_unused, mixed, second])()
    assert [each.tolist() for each in found] == [[8, 16, 24], [4, 16, 36], [[0]] * 3, [7, 8, 9], 16 * 98]


def test_other_axes_need_upstream():
    x, w = af.constant([[1.0, 2.0], [3.0, 4.0]], ("T", "N")), af.variable(2.0)
    assert af.reference(af.grad(x * w, w, upstream=x, per="N"))().tolist() == [10, 20]
    with pytest.raises(af.AxisError, match=r"reduce \('T',\) first"):
        af.grad(x * w, w, per="N")
    with pytest.raises(af.AxisError, match="no such axis"):
        af.grad(af.sum(x * w, ("N", "T")), w, per="N")
