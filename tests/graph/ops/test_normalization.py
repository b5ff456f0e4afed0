import numpy as np
import pytest
import torch
import torch.nn.functional as F
from op_cases import against_torch, engines, values, vector

import axfuse as af
from axfuse.testing import assert_close

OTHERS = ("float16", "bfloat16", "float64")


def affine(case, axes):
    """A scale and a bias, either of which may be left out, and their twins."""
    (scale, tscale), (bias, tbias) = (case.input(axes) if case.integer(0, 3) else (None, None) for _ in range(2))
    return scale, bias, tscale, tbias


def image(case):
    spatial = case.lengths("DHW"[-case.cycle(2, 1, 3) :], 3, 6)
    return {"N": case.integer(1, 4), "C": case.choice(1, 3, 8), **spatial}, list(spatial)


@against_torch(compiled=4, others=OTHERS)
def test_batch_norm_in_training(case):
    axes, spatial = image(case)
    x, tx = case.input(axes)
    scale, bias, tscale, tbias = affine(case, {"C": axes["C"]})
    y = af.batch_norm(x, ["N", *spatial], None, None, scale, bias, training=True, eps=1e-3)
    case.expect(y, F.batch_norm(tx, None, None, tscale, tbias, training=True, eps=1e-3), axes)


@against_torch(cases=12, compiled=2, others=("float16",))
def test_batch_norm_in_inference(case):
    axes, spatial = image(case)
    x, tx = case.input(axes)
    scale, bias, tscale, tbias = affine(case, {"C": axes["C"]})
    mean, tmean = case.input({"C": axes["C"]})
    var, tvar = case.input({"C": axes["C"]}, case.random.uniform(0.5, 2, axes["C"]))
    y = af.batch_norm(x, ["N", *spatial], mean, var, scale, bias)
    case.expect(y, F.batch_norm(tx, tmean.detach(), tvar.detach(), tscale, tbias), axes)


@against_torch(cases=20, compiled=3)
def test_instance_norm(case):
    axes, spatial = image(case)
    x, tx = case.input(axes)
    scale, bias, tscale, tbias = affine(case, {"C": axes["C"]})
    case.expect(af.normalize(x, spatial, scale=scale, bias=bias), F.instance_norm(tx, None, None, tscale, tbias), axes)


@against_torch(cases=20, compiled=3, others=("bfloat16",))
def test_layer_norm(case):
    features = {name: case.choice(3, 16, 33) for name in case.subset("DE", least=1)}
    axes = {**case.lengths("NT", 1, 4), **features}
    x, tx = case.input(axes)
    scale, bias, tscale, tbias = affine(case, features)
    expected = F.layer_norm(tx, tuple(features.values()), tscale, tbias)
    case.expect(af.normalize(x, list(features), scale=scale, bias=bias), expected, axes)


@against_torch(cases=20, compiled=3, others=("float16",))
def test_group_norm(case):
    (axes, spatial), groups = image(case), case.integer(1, 3)
    axes["C"] *= groups
    x, tx = case.input(axes)
    scale, tscale = case.input({"C": axes["C"]})
    bias, tbias = case.input({"C": axes["C"]}) if case.flag() else (None, None)
    y = af.group_norm(x, "C", groups, spatial, scale, bias)
    assert y.axes == x.axes
    case.expect(y, F.group_norm(tx, groups, tscale, tbias), axes)


@against_torch(cases=30, compiled=1)
def test_second_gradients_with_parameters_on_any_axes(case):
    axes = case.lengths("ABC", 3, 4)
    over = case.subset("ABC", least=1)
    x, tx = case.input(axes)
    parameters = [case.input({name: axes[name] for name in sorted(case.subset("ABC"))}) for _ in range(2)]
    tscale, tbias = (twin.view([axes[name] if name in node.axes else 1 for name in axes]) for node, twin in parameters)
    var, mean = torch.var_mean(tx, ["ABC".index(name) for name in over], correction=0, keepdim=True)
    y = af.normalize(x, over, 0.01, *(node for node, _ in parameters))
    case.expect(y, (tx - mean) / (var + 0.01).sqrt() * tscale + tbias, axes, gradients=2)


@against_torch(compiled=4, others=("float16",))
def test_lrn_across_maps(case):
    axes, size = {**case.lengths("N"), "C": case.integer(1, 9), **case.lengths("HW", 1, 4)}, case.integer(1, 6)
    alpha, beta, k = case.choice(0.5, 2.0), case.cycle(0.75, 0.5, 1, 0.6), case.choice(1.0, 2.0)
    x, tx = case.input(axes)
    expected = F.local_response_norm(tx.flip(1), size, alpha, beta, k).flip(1)  # PyTorch's even windows lean back
    case.expect(af.lrn(x, {"C": size}, alpha, beta, k), expected, axes)


@against_torch(cases=12, compiled=2)
def test_lrn_within_a_map(case):
    axes, rows, columns = case.lengths("NCHW", 1, 5), case.integer(1, 4), case.integer(1, 4)
    x, tx = case.input(axes)
    padded = F.pad(tx * tx, [(columns - 1) // 2, columns // 2, (rows - 1) // 2, rows // 2])
    expected = tx / (2 + 0.5 * F.avg_pool2d(padded, (rows, columns), 1)) ** 0.75
    case.expect(af.lrn(x, {"H": rows, "W": columns}, 0.5, 0.75, 2), expected, axes)


@engines
def test_running_statistics_follow_pytorch(engine):
    x = af.placeholder({"N": None, "C": 3, "W": 5})
    mean, var = vector([0, 0, 0], name="C"), vector([1, 1, 1], name="C")
    outputs = af.batch_norm_with_statistics(x, ("N", "W"), mean, var, training=True, momentum=0.25)
    step = engine([*outputs, mean, var], x)
    tmean, tvar = torch.zeros(3), torch.ones(3)
    for seed, count in enumerate([4, 2, 0, 4]):  # an empty batch changes nothing
        batch = np.random.default_rng(seed).normal(3, 2, (count, 3, 5)).astype("float32")
        y, saved_mean, saved_inverse, old_mean, old_var = step(batch)
        assert_close(old_mean, tmean.numpy())
        assert_close(old_var, tvar.numpy())
        if count:
            assert_close(y, F.batch_norm(torch.tensor(batch), tmean, tvar, training=True, momentum=0.25).numpy())
            assert_close(saved_mean, batch.mean((0, 2)))
            assert_close(saved_inverse, (batch.var((0, 2)) + 1e-5) ** -0.5)


def test_half_data_keeps_its_type_beside_float32_parameters():
    x, ones = af.placeholder({"N": 4, "C": 2}, "float16"), vector([1, 1], name="C")
    for training in (False, True):
        y, mean, inverse = af.batch_norm_with_statistics(x, "N", ones, ones, ones, ones, training)
        assert (y.dtype, mean.dtype, inverse.dtype) == ("float16", "float32", "float32")
        assert af.grad(y, ones, y).dtype == "float32"


@engines
def test_known_values(engine):
    offset, small = vector([9999, 10000, 10001]), vector([1, 2, 3])
    far, even = values(engine, af.normalize(offset, "L"), af.lrn(small, {"L": 2}, alpha=2, beta=1, k=1))
    assert far == pytest.approx([-1.2247, 0, 1.2247], abs=1e-4)
    assert even == pytest.approx([1 / 6, 1 / 7, 3 / 10])
