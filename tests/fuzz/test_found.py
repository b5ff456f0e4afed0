"""Faults that random graphs found, each reduced to a small case."""

import random

import numpy as np
import pytest
from compiling import WINDOW, Leaves, check
from fuzz import campaign
from fuzz.graphs import random_graph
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


def test_a_masked_sum_with_a_scalar_tail():
    """Intel's loop vectoriser summed the last 7 of 31 terms wrongly, when the kernel also stored them."""
    graph = random_graph(random.Random(1036))
    roots, arrays = list(graph.computation.roots), list(graph.feeds.values())
    for got, wanted in zip(af.executor(roots, *graph.feeds)(*arrays), af.reference(roots, *graph.feeds)(*arrays)):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("side", [4, 5, 6])
def test_winograd_on_an_image_of_a_single_tile(side, each_skeleton):
    """Its batched product had no row loop, or nothing to sum."""
    x, w = make.data(H=side, W=side, C=8), make.weight(K=8, C=8, R=3, S=3)
    check(with_gradients(make, af.conv(x, w, "C", WINDOW), x, w), each_skeleton, convolution="winograd")


def test_a_transposition_whose_rows_are_an_odd_number_of_vectors():
    campaign.main(["--replay", "2682"])


def test_a_product_that_skips_masked_slices():
    """Intel's loop vectoriser left the search for the next slice at the wrong one."""
    campaign.main(["--replay", "4435"])


def test_a_bundled_reduction_that_keeps_values_across_a_barrier():
    """Only Intel's CPU runtime gets this GPU kernel wrong. See docs/architecture.md."""
    others = [each.name for each in af.devices() if "Intel" not in each.platform]
    if not others:
        pytest.skip("there is no other runtime")
    campaign.main(["--replay", "2357", "--device", others[0]])


def test_the_reference_sums_float64_columns_pairwise():
    x, tenths = af.placeholder({"A": 70001, "B": 2}, "float64"), np.full((70001, 2), 0.1)
    np.testing.assert_allclose(af.reference(af.sum(x, "A"), x)(tenths), 7000.1, rtol=1e-14)
