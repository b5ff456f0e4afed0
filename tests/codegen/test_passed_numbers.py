"""Layers that differ only in their numbers share a kernel."""

import numpy as np
import pytest
from compiling import Leaves, as_graph, check, planned

import axfuse as af

NUMBERS = [(0.3, 7), (-1e9, -128), (2.5e-7, 127), (np.inf, 1)]


def layers(numbers):
    make = Leaves()
    products = [af.dot(make.data(M=9, K=20), make.weight(K=20, N=16), "K") for _ in numbers]
    return [y * scale + (y.astype("int32") - zero) for y, (scale, zero) in zip(products, numbers)]


def test_they_get_them_as_arguments(each_skeleton):
    kernels = planned(layers(NUMBERS), target=each_skeleton.target).kernels
    assert len(kernels) == len(NUMBERS) and len({kernel.source for kernel in kernels}) == 1
    check(layers(NUMBERS), each_skeleton)


@pytest.mark.parametrize("numbers", [[(0.3, 7), (0.3, 7)], [(0.3, 7), (0.3, 0)]])
def test_equal_numbers_and_zeros_stay_in_the_source(numbers):
    assert not any("number0" in kernel.source for kernel in planned(layers(numbers)).kernels)


def test_prepared_values_that_differ_only_in_a_number_stay_apart(device):
    make = Leaves()
    x, w = make.data(A=8), make.weight(A=8)
    check([x + w * 2.5, x + w * 3.5], device, disable=("fuse_kernels",))


def test_a_saved_program_keeps_them(device, tmp_path):
    graph = as_graph(layers(NUMBERS[:3]))
    run, arrays = af.executor(graph.outputs, *graph.feeds, device=device), graph.feeds.values()
    run.save(tmp_path / "layers.axf")
    assert all(map(np.array_equal, af.load(tmp_path / "layers.axf", device=device)(*arrays), run(*arrays)))
