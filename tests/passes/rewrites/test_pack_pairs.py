"""Products in a CPU's instructions for bfloat16. What the host lacks is emulated."""

from dataclasses import replace

import numpy as np
import pytest
from compiling import CPU, WINDOW, Leaves, check, planned, values, with_portable_dots
from marks import slow

import axfuse as af
from axfuse.graph.primitives.elementwise import cast
from axfuse.runtime.proofs import cpu_dots

WITH_PAIRS = replace(CPU, vector_width=16, vector_registers=32, bfloat16_dots="pairs")


@pytest.mark.parametrize("kind", ["own", "pairs", "tiles"])
def test_bfloat16_products_and_convolutions(kind, device):
    if device.target.gpu or (kind == "own" and not device.target.bfloat16_dots):
        pytest.skip("this device has no such instructions")
    if kind != "own":
        device = with_portable_dots(device, bfloat16_dots=kind)
    assert cpu_dots.multiplies_bfloat16(device)

    def exact(*shape):
        return values(shape, "bfloat16").astype(np.float32)

    x = af.placeholder({"N": None, "C": 48, "H": 5, "W": 3})
    y = af.conv(x, af.constant(exact(21, 48, 3, 3), ("K", "C", "R", "S")), "C", WINDOW, pad=1)
    outputs = [y + af.constant(values((21,)), "K"), af.dot(x, af.constant(exact(48, 35), ("C", "J")), "C")]
    f = af.executor(outputs, x, precision="bf16", device=device, convolution="direct")
    assert f.plan_for((7, 48, 5, 3)).rewrites["pack_pairs"]
    for data in (exact(2, 48, 5, 3), exact(7, 48, 5, 3)):
        for found, wanted in zip(f(data), af.reference(outputs, x)(data)):
            np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_bfloat16_pairs_round_to_nearest_and_keep_an_infinity_in_its_windows(device):
    if device.target.gpu:
        pytest.skip("these methods need a CPU")
    x, data = af.placeholder({"N": 1, "H": 6, "W": 11, "C": 24}), values((1, 6, 11, 24))
    data[0, 3, 5, 0] = np.inf
    w = af.constant(values((16, 24, 3, 3), "bfloat16").astype(np.float32), ("K", "C", "R", "S"))
    y, wanted = (af.conv(each, w, "C", WINDOW, pad=1) for each in (x * 1.1, cast(cast(x * 1.1, "bfloat16"), "float32")))
    f = af.executor(y, x, precision="bf16", device=with_portable_dots(device, bfloat16_dots="pairs"))
    assert f.plan.rewrites["pack_pairs"] == 1
    np.testing.assert_allclose(f(data), af.reference(wanted, x)(data), atol=1e-4)


@pytest.mark.parametrize("dots, side, in_pairs", [("pairs", 7, True), ("pairs", 28, False), ("tiles", 28, True)])
def test_winograd_keeps_the_convolutions_that_it_does_faster_than_bfloat16(dots, side, in_pairs):
    make, target = Leaves(), replace(WITH_PAIRS, bfloat16_dots=dots)
    y = af.conv(make.data(N=1, H=side, W=side, C=512), make.weight(K=512, C=512, R=3, S=3), "C", WINDOW, pad=1)
    rewrites = planned(y, target=target, precision="bf16").rewrites
    assert (rewrites["pack_pairs"], rewrites["winograd"]) == (in_pairs, not in_pairs)


def layer_with_gradients(dtype, rows, inputs, outputs):
    make = Leaves()
    x, w, b = make.data(dtype, N=rows, C=inputs), make.data(dtype, K=outputs, C=inputs), make.data(dtype, K=outputs)
    y = af.dot(x, w, "C") + b
    return [y, *af.grad(y, [x, w, b], make.data(dtype, N=rows, K=outputs))]


@pytest.mark.parametrize("kind", ["pairs", slow("tiles")])
def test_a_layer_in_bfloat16_and_its_gradients(kind, device):
    if device.target.gpu:
        pytest.skip("these methods need a CPU")
    outputs, device = layer_with_gradients("bfloat16", 131, 137, 150), with_portable_dots(device, bfloat16_dots=kind)
    assert planned(outputs, target=device.target).rewrites["pack_pairs"] == 4  # the bias's gradient becomes a sum
    check(outputs, device)


@pytest.mark.parametrize(
    ("dtype", "precision", "rows", "fires"),
    [
        ("float32", "fp32", 256, False),
        ("float16", "fp32", 256, False),
        ("float32", "bf16", 256, True),
        ("bfloat16", "fp32", 8, False),
    ],
)
def test_it_rounds_only_if_allowed_and_packs_in_each_call_only_for_many_rows(dtype, precision, rows, fires):
    y = layer_with_gradients(dtype, rows, 128, 128)[0]
    assert planned(y, target=WITH_PAIRS, precision=precision).rewrites["pack_pairs"] == fires


def test_a_product_of_bytes_that_runs_in_floats_is_not_rounded():
    make = Leaves()
    a, b = (make.given(np.full((200, 300), 255, "uint8"), name, "K").astype("int32") for name in "MN")
    rewrites = planned(af.dot(a, b, "K"), target=WITH_PAIRS, precision="bf16").rewrites
    assert (rewrites["bytes_in_floats"], rewrites["pack_pairs"]) == (1, 0)
