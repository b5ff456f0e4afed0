"""Products that read aligned copies compute what the plain ones do."""

from dataclasses import replace

import pytest
from compiling import GPU, WINDOW, Leaves, check, planned
from template_cases import with_gradients

import axfuse as af

TENSOR_CORES = replace(GPU, units=1, cuda_capability=80, tensor_cores="mma", local_bytes=49152)
make = Leaves()


def layer(channels, filters, dtype="float16"):
    x, b = make.data(dtype, N=2, C=channels, H=20, W=21), make.weight(dtype, K=filters)
    w = make.weight(dtype, K=filters, C=channels, R=3, S=3)
    return with_gradients(make, af.conv(x, w, "C", WINDOW, pad=1) + b, x, w, b)


def enlarged(shuffles, stride=1):
    x, w = make.data("float16", N=2, Y=9, X=10, C=64), make.weight("float16", K=128, C=16 if shuffles else 64, R=3, S=3)
    parts = (
        af.split(x, "C", {"C": 16, "A": 2, "B": 2})
        if shuffles
        else af.broadcast(x, {"N": 2, "Y": 9, "A": 2, "X": 10, "B": 2, "C": 64})
    )
    image = af.merge(af.merge(parts.order(tuple("NYAXBC")), ("Y", "A"), "H"), ("X", "B"), "W")
    return with_gradients(make, af.conv(image, w, "C", WINDOW, stride, pad=1) + make.weight("float16", K=128), x, w)


def linear(columns):
    x, w = make.data("float16", T=600, C=520), make.weight("float16", V=columns, C=520)
    return with_gradients(make, af.dot(x, w, "C"), x, w)


@pytest.mark.parametrize(
    ("outputs", "padded"),
    [(layer(36, 35), 3), (layer(40, 35), 2), (linear(203), 2), (enlarged(True), 2), (enlarged(False, 2), 1)],
)
def test_a_layer_and_its_gradients(outputs, padded, device, monkeypatch):
    monkeypatch.setattr("axfuse.passes.rewrites.align_operands._WORTH_BOXES", 0)
    plan = planned(outputs, target=TENSOR_CORES)
    assert plan.rewrites["align_operands"] >= padded
    if device.target.tensor_cores:
        check(outputs, device.imitating(units=1))


def test_whole_vectors_and_other_devices_are_left_alone():
    assert not planned(layer(40, 32), target=TENSOR_CORES).rewrites["align_operands"]
    assert not planned(layer(36, 35, "float32"), target=TENSOR_CORES).rewrites["align_operands"]
