"""What a training step keeps in memory, and how often it passes over it."""

import pytest
from compiling import CPU, GPU, Leaves, planned

import axfuse as af


def written(plan, shape):
    return [x for kernel in plan.kernels for x in kernel.outputs if sorted(x.shape) == sorted(shape)]


@pytest.mark.parametrize("target", [CPU, GPU])
@pytest.mark.parametrize("options", [{}, {"ignore_index": 3, "label_smoothing": 0.1}])
def test_half_logits_are_never_held_in_float32(target, options):
    new = Leaves()
    x, w = new.data("bfloat16", N=24, C=16), new.weight("bfloat16", V=200, C=16)
    logits = af.dot(x, w, "C").astype("float32")
    loss = af.mean(af.cross_entropy(logits, af.iota({"N": 24}, "N"), "V", **options), "N")
    plan = planned([loss, *af.grad(loss, [x, w])], target=target)
    assert [str(x.dtype) for x in written(plan, (24, 200))] == ["bfloat16"] * 2


@pytest.mark.parametrize("target", [CPU, GPU])
@pytest.mark.parametrize("norm", [af.normalize, af.rms_norm])
def test_a_norm_stores_only_its_gradient(target, norm):
    new = Leaves()
    x, upstream, scale = new.data(N=40, C=96), new.data(N=40, C=96), new.weight(C=96)
    plan = planned(af.grad(norm(x, "C", scale=scale), [x, scale], upstream), target=target)
    assert len(written(plan, (40, 96))) == 1
