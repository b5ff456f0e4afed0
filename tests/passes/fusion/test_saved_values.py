"""What the forward pass saves for the backward pass."""

import pytest
from compiling import Leaves, check, planned

import axfuse as af
from axfuse.passes.fusion import saved_values


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(saved_values, "BEYOND_CACHE", 24 * 40)
    monkeypatch.setattr(saved_values, "_WORTH_A_CUT", 1)


def gradients(activation):
    new = Leaves()
    x, up, down = new.data(N=24, C=8), new.weight(F=40, C=8), new.weight(K=8, F=40)
    y = af.dot(activation(af.dot(x, up, "C")), down, "F")
    return af.grad(af.sum(y * y, ("N", "K")), [up, down])


def hidden_values(plan):
    return [x for kernel in plan.kernels for x in kernel.outputs if sorted(x.shape) == [24, 40]]


@pytest.mark.parametrize("activation", [af.hard_swish, lambda x: af.silu(x) * x])
def test_a_chain_of_maps_saves_only_its_ends(activation, monkeypatch):
    outputs = gradients(activation)
    plan = planned(outputs)
    assert len(hidden_values(plan)) == 3  # the operand, the result, and the operand's gradient
    monkeypatch.setattr(saved_values, "_WORK_FOR_A_BYTE", 0)
    without = planned(outputs)
    assert len(hidden_values(without)) > 3 and len(without.kernels) >= len(plan.kernels)


def test_what_is_costly_to_compute_is_saved():
    assert len(hidden_values(planned(gradients(af.mish)))) > 3


def test_a_mask_is_saved_in_place_of_wider_values():
    assert sorted(x.dtype.itemsize for x in hidden_values(planned(gradients(af.leaky_relu)))) == [1, 4, 4]


def test_results(each_skeleton):
    check(gradients(lambda x: af.hard_swish(x) * af.silu(x)), each_skeleton)
