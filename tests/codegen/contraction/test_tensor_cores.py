"""The tensor-core paths, at awkward sizes. Running them needs an NVIDIA GPU; writing their kernels does not."""

from dataclasses import replace

import numpy as np
import pytest

import axfuse as af
from axfuse.codegen.compilation import Compilation
from axfuse.graph.binding import BoundGraph
from axfuse.passes.context import Context
from axfuse.passes.target import Target
from axfuse.passes.tiling.gpu_tiles import TensorTile
from axfuse.runtime import tensor_cores

TYPES = [("float16", "fp32"), ("bfloat16", "fp32"), ("float32", "tf32"), ("float32", "fp16"), ("float32", "bf16")]
WINDOW = {"H": "R", "W": "S"}


def products(dtype):
    """Each way for the operands to lie, with and without whole vectors, and a sum long enough to be split."""
    for orders, m, n, k in [
        ("MK NK", 200, 136, 328),
        ("MK KN", 67, 192, 64),
        ("KM KN", 136, 64, 9001),
        ("KM NK", 131, 37, 53),
        ("BMK BKN", 9, 2, 8),
    ]:
        lengths = {"B": 3, "M": m, "N": n, "K": k}
        a, b = (af.placeholder({name: lengths[name] for name in order}, dtype) for order in orders.split())
        yield [af.dot(a, b, "K")], [a, b]


def convolutions(dtype):
    for order, channels, filters, options in [
        ("NHWC", 64, 72, {"pad": 1}),
        ("NHWC", 24, 64, {"pad": 1, "stride": 2}),
        ("NCHW", 3, 17, {"pad": 2, "dilation": 2}),
    ]:
        lengths = {"N": 3, "H": 13, "W": 11, "C": channels}
        x = af.placeholder({name: lengths[name] for name in order}, dtype)
        values = np.random.default_rng(0).integers(-1, 2, (filters, channels, 3, 3))
        w, b = af.variable(values, tuple("KCRS"), dtype=dtype), af.placeholder({"K": filters}, dtype)
        y = af.conv(x, w, "C", WINDOW, **options) + b
        delta = af.placeholder(y.axes, dtype)
        yield [af.relu(y), *af.grad(y, [x, w, b], delta)], [x, b, delta]


def together(cases):
    outputs, inputs = zip(*cases)
    return [y for each in outputs for y in each], [x for each in inputs for x in each]


@pytest.mark.parametrize("cases", [products, convolutions])
@pytest.mark.parametrize(("dtype", "precision"), TYPES)
@pytest.mark.parametrize("instruction", ["mma", "wgmma"])
def test_small_integers_multiply_exactly(device, instruction, dtype, precision, cases):
    if instruction not in ("mma" * bool(device.target.tensor_cores), device.target.tensor_cores):
        pytest.skip(f"the device has no {instruction}")
    outputs, inputs = together(cases(dtype))
    rng = np.random.default_rng(1)
    arrays = [rng.integers(-1, 2, x.shape).astype(x.dtype) for x in inputs]
    f = af.executor(outputs, *inputs, device=device.imitating(tensor_cores=instruction), precision=precision)
    assert any(f"{instruction}." in kernel.source for kernel in f.plan.kernels)
    for number, (got, wanted) in enumerate(zip(f(*arrays), af.reference(outputs, *inputs)(*arrays))):
        assert np.array_equal(got, wanted.astype(got.dtype)), f"output {number}"


@pytest.mark.parametrize(("dtype", "precision"), [*TYPES, ("float32", "fp32")])
def test_only_strict_float32_keeps_off_tensor_cores(dtype, precision):
    hopper = Target(gpu=True, units=132, local_bytes=49152, cuda_capability=90, tensor_cores="wgmma")
    plan = Compilation(BoundGraph(*together(products(dtype))), Context(hopper, precision))
    tiles = [group.anchor.op.tile for kernel in plan.kernels for group in kernel.groups if group.anchor is not None]
    assert [isinstance(tile, TensorTile) for tile in tiles] == [(dtype, precision) != ("float32", "fp32")] * 5


def test_a_path_that_fails_its_proof_is_not_used(device, monkeypatch):
    claiming = device.imitating(gpu=True, max_group=256, tensor_cores="wgmma")
    if device.target.tensor_cores:
        monkeypatch.setattr(tensor_cores, "_failure", lambda device: "it computed a known product wrongly.")
    a, b = af.placeholder({"M": 5, "K": 7}), af.placeholder({"K": 7, "N": 6})
    with pytest.warns(UserWarning, match="mma is not used") as warned:
        f = af.executor(af.dot(a, b, "K"), a, b, device=claiming, precision="tf32")
    assert len(warned) == 2
    assert f.plan.compiler.context.target == replace(claiming.target, tensor_cores="")
    assert np.array_equal(f(np.ones((5, 7)), np.ones((7, 6))), np.full((5, 6), 7))
