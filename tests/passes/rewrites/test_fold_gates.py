"""Gates that go into a copy of the weights for each image."""

import pytest
from compiling import CPU, GPU, WINDOW, Leaves, check, planned

import axfuse as af
from axfuse.passes.rewrites import fold_gates


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(fold_gates, "BEYOND_CACHE", 1)


def excited(side=12, size=1):
    new = Leaves()
    x = new.data(N=3, H=side, W=side, C=16)
    gated = x * af.sigmoid(af.mean(x, ("H", "W")))
    return gated, af.conv(gated, new.weight(K=8, C=16, R=size, S=size), "C", WINDOW, pad=size // 2) + new.weight(K=8)


def test_the_gated_image_is_never_stored(gpu_skeleton):
    gated, y = excited()
    plan = planned(y, target=GPU)
    assert plan.rewrites["fold_gates"] == 1
    assert all(x.shape != gated.shape for kernel in plan.kernels for x in kernel.outputs)
    check(y, gpu_skeleton)


def test_a_gate_stays_where_folding_would_not_pay():
    for outputs, target in [
        (excited()[1], CPU),
        (excited(side=7)[1], GPU),
        (excited(size=3)[1], GPU),
        ([*excited()], GPU),
    ]:
        assert not planned(outputs, target=target).rewrites["fold_gates"]
