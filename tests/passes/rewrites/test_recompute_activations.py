"""Activations that are made again for their filter gradient."""

import pytest
from compiling import CPU, GPU, Leaves, check, planned

import axfuse as af
from axfuse.passes.rewrites import recompute_activations

ACTIVATIONS = {"gelu": lambda h, _: af.gelu(h), "gated": lambda h, other: af.silu(h) * other}


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(recompute_activations, "_LARGE", 2**10)


def gradients(activation, layers=1):
    new = Leaves()
    x, weights = new.data(N=24, C=8), []
    for _ in range(layers):
        weights += [new.weight(F=64, C=8), new.weight(F=64, C=8), new.weight(C=8, F=64)]
        x = af.dot(activation(*(af.dot(x, w, "C") for w in weights[-3:-1])), weights[-1], "F")
    return af.grad(af.sum(x * x, ("N", "C")), weights)


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_memory_falls_and_no_kernel_is_added(name, target):
    outputs = gradients(ACTIVATIONS[name], layers=4)
    plan, plain = (planned(outputs, target=target, disable=x) for x in ([], ["recompute_activations"]))
    assert plan.rewrites["recompute_activations"] == 4
    assert len(plan.kernels) <= len(plain.kernels)
    assert sum(slot.size for slot in plan.slots) < sum(slot.size for slot in plain.slots)


def test_the_gradients_are_right(device):
    check(gradients(ACTIVATIONS["gated"]), device)


@pytest.mark.parametrize("activation", [lambda h, _: af.relu(h), lambda h, _: af.normalize(h, "F")])
def test_an_activation_stays_where_its_gradient_does_not_simply_read_the_argument(activation):
    assert not planned(gradients(activation)).rewrites["recompute_activations"]
