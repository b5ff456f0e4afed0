"""Faults that random graphs found, each reduced to a small case."""

import numpy as np
import pytest
from compiling import WINDOW, Leaves, check, planned
from marks import slow
from template_cases import with_gradients

import axfuse as af

make = Leaves()


def test_a_product_stored_in_two_orders_builds(device):
    """Intel's compiler took minutes to vectorise this across work-items."""
    y = af.dot(make.data(A=600, C=300), make.weight(C=300, K=32), "C") + make.weight(K=32)
    check([y, y.order("K", "A")], device)


def test_the_reference_finds_the_maximum_of_computed_halves():
    x = af.placeholder({"A": 3}, "float16")
    y = x + 0.1
    position, gradient = af.reference([af.argmax(y, "A"), af.grad(af.max(y, "A"), x)], x)([1, 3, 2])
    assert position == 1 and np.array_equal(gradient, [0, 1, 0])


def test_a_loop_that_is_split_and_then_merged_with_another(each_skeleton):
    """The pieces of M lie on both sides of D in memory, so all three become one loop."""
    x = af.merge(make.data(B=6, D=5, C=3, E=16), ("B", "C"), "M")
    w = af.merge(make.data(B=6, D=5, C=3, K=4), ("B", "C"), "M")
    check([af.sum(x, ("D", "M"))], each_skeleton)
    check([af.max(x, "E"), af.dot(x, w, ("D", "M")), af.dot(x, w, ("M", "D"))], each_skeleton)


def test_a_masked_sum_with_a_scalar_tail(device):
    """Intel's loop vectoriser summed the last 7 of 31 terms wrongly, when the kernel also stored them."""
    x, bias = make.data(B=3, G=31), make.weight(B=3)
    shifted = x - bias
    y = af.set_slice(af.minimum(shifted, shifted), {"G": slice(1, None, 2)}, 3)
    to_x, to_bias, to_shifted = with_gradients(make, y, x, bias, shifted)[1:]
    check([to_x, to_shifted], device, {bias: bias - to_bias / 1024})


@pytest.mark.parametrize("side", [4, slow(5), slow(6)])
def test_winograd_on_an_image_of_a_single_tile(side, each_skeleton):
    """Its batched product had no row loop, or nothing to sum."""
    x, w = make.data(H=side, W=side, C=8), make.weight(K=8, C=8, R=3, S=3)
    check(with_gradients(make, af.conv(x, w, "C", WINDOW), x, w), each_skeleton, convolution="winograd")


def test_a_transposition_whose_rows_are_an_odd_number_of_vectors(device):
    """A lookup makes the vectors 4 wide, so a row of 9 takes three. The loop over them was lost."""
    if not device.is_cpu:
        pytest.skip("this kernel is for a CPU")
    picks = make.given(np.random.default_rng(0).integers(13, size=(9, 128), dtype="int32"), "C", "G")
    check(
        af.take(make.data(G=128, B=13), picks, "B").order("G", "C"),
        device,
        limits={"vector_width": 4, "vector_registers": 16},
    )


def test_a_product_that_skips_masked_slices(device):
    """Intel's loop vectoriser left the search for the next slice at the wrong one."""
    x, w = make.data(H=3, C=4, W=3, N=7), make.weight(W=3, K=4, T=5)
    y = af.conv(x, w, "W", {"N": "T"}).rename(K="W")
    filters = make.data(C=4, K=2, T=4)
    outputs = with_gradients(make, af.conv_transpose(y, filters, "C", {"W": "T"}, stride=2), x, filters)
    limits = {"gpu": True, "units": 8, "max_group": 1, "local_bytes": 32768, "tensor_cores": ""}
    setting = {"limits": limits, "disable": ("fuse_kernels",), "copies": True}
    assert any("slice++" in kernel.source for kernel in planned(outputs, **setting).kernels)
    check(outputs, device, **setting)


def test_a_bundled_reduction_that_keeps_values_across_a_barrier():
    """Only Intel's CPU runtime gets this GPU kernel wrong. See docs/kernels.md."""
    others = [each for each in af.devices() if "Intel" not in each.platform]
    if not others:
        pytest.skip("there is no other runtime")
    x, bias, weights = make.data(K=13, A=15, E=2), make.weight(E=2), make.weight(E=2)
    labels = make.given(np.random.default_rng(0).integers(2, size=(15, 13)), "A", "K")
    shifted = x + bias
    losses = af.cross_entropy(af.normalize(shifted, ("E", "A", "K"), eps=0.01), labels, "E", weights)
    outputs = with_gradients(make, losses[{"A": 3}], bias, weights, shifted)
    limits = {"gpu": True, "units": 64, "max_group": 64, "local_bytes": 16384, "tensor_cores": ""}
    assert any(len(k.groups) > 1 and "barrier(" in k.source for k in planned(outputs, limits=limits).kernels)
    check(outputs, others[0], limits=limits)


def test_the_reference_sums_float64_columns_pairwise():
    x, tenths = af.placeholder({"A": 70001, "B": 2}, "float64"), np.full((70001, 2), 0.1)
    np.testing.assert_allclose(af.reference(af.sum(x, "A"), x)(tenths), 7000.1, rtol=1e-14)


def test_decoded_filters_whose_taps_do_not_fill_whole_blocks(each_skeleton):
    """The taps merge with the channels for the data, but the formula for the codes divides the taps alone."""
    codes = af.quantize(np.random.default_rng(0).normal(size=(3, 3, 16, 64)), tuple("RSKC"), "C", "q4_1")
    check(af.conv(make.data(N=2, H=8, W=7, C=16), codes[{"C": slice(32, 48)}], "C", WINDOW), each_skeleton)
