"""Winograd's method in one kernel of a CPU."""

from dataclasses import replace

import numpy as np
import pytest
from compiling import CPU, GPU, WINDOW, Leaves, check, planned, values
from marks import slow
from template_cases import with_gradients

import axfuse as af

make = Leaves()


def kernels_in_one(plan):
    return [kernel for kernel in plan.kernels if "winograd" in kernel.name]


def convolved(x, filters, taps=3, **options):
    return af.conv(x, make.weight(K=filters, C=x.axes["C"].extent, R=taps, S=taps), "C", WINDOW, **options)


@pytest.mark.parametrize(
    ("channels", "filters", "taps", "pad"),
    [(16, 32, 3, 1), (13, 21, 5, (3, 0)), slow(4, 4, 3, 0), slow(40, 88, 3, 2), slow(96, 24, 5, 2)],
)
def test_one_kernel_has_the_transforms_and_the_epilogue(cpu, channels, filters, taps, pad):
    y = convolved(make.data(N=3, H=13, W=18, C=channels), filters, taps, pad=pad) + make.weight(K=filters)
    y = af.relu(y + make.data(N=3, H=y.shape[1], W=y.shape[2], K=filters))
    plan = planned(y, convolution="winograd")
    assert len(kernels_in_one(plan)) == len(plan.kernels) == 1
    check(y, cpu, convolution="winograd")


def test_the_gradient_to_the_data_takes_one_kernel_too(cpu):
    x = make.data(N=2, C=8, H=11, W=14)
    outputs = with_gradients(make, convolved(x, 16, pad=1), x)
    assert len(kernels_in_one(planned(outputs, convolution="winograd"))) == 2
    check(outputs, cpu, convolution="winograd")


def test_patches_are_read_through_joins_upsampling_and_lookups(cpu):
    rows = af.take(make.data(T=5, W=40, C=8), make.given(np.array([4, 0, 0, 3, 1, 2, 2, 4], "int32"), "H"), "T")
    y = convolved(af.concat([af.upsample(make.data(H=4, W=20, C=8), {"H": 2, "W": 2}), rows], "C"), 16, pad=1)
    assert kernels_in_one(planned(y, convolution="winograd"))
    check(y, cpu, convolution="winograd")


@pytest.mark.slow
@pytest.mark.parametrize("width", [4, 8, 16])
def test_a_large_image_takes_several_blocks_that_prefetch(cpu, width):
    y = convolved(make.data(H=93, W=95, C=32), 36, pad=1)
    (kernel,) = kernels_in_one(planned(y, target=replace(CPU, vector_width=width)))
    assert kernel.source.count("prefetch_x16(") >= 4 and kernel.work_items > CPU.units
    check(y, cpu, limits={"vector_width": width})


def test_the_programs_of_two_size_classes_serve_images_of_any_size(cpu):
    x = af.placeholder({"H": None, "W": None, "C": 16})
    y = convolved(x, 16, pad=1)
    f = af.executor(y, x, device=cpu, convolution="winograd")
    for shape in [(9, 14, 16), (2, 3, 16), (61, 130, 16), (16, 16, 16)]:
        np.testing.assert_allclose(f(values(shape)), af.reference(y, x)(values(shape)), atol=2e-4)
    assert f.compilations == 2 and kernels_in_one(f.plan_for(shape))


@pytest.mark.parametrize(
    ("target", "channels"), [(GPU, 32), (CPU, 3), (CPU, 512), (replace(CPU, units=256), 128)], ids=range(4)
)
def test_three_kernels_remain_for_gpus_few_channels_large_weights_and_many_cores(target, channels):
    plan = planned(convolved(make.data(H=14, W=14, C=channels), channels), target=target, convolution="winograd")
    assert plan.rewrites["winograd"] and not kernels_in_one(plan)


def test_a_result_with_the_filters_outermost_is_transposed_by_a_kernel_of_its_own(cpu):
    y = convolved(make.data(H=16, W=24, C=16), 16, pad=1).order("K", "H", "W")
    plan = planned(y, convolution="winograd")
    assert plan.kernels[:-1] == kernels_in_one(plan) != []
    check(y, cpu, convolution="winograd")


def test_padded_panels_of_weights_are_transformed_in_whole_vectors():
    plan = planned(convolved(make.data(H=30, W=64, C=16), 20, taps=5), target=replace(CPU, vector_width=16))
    (transform,) = [kernel.source for kernel in plan.setup_kernels if "transform" in kernel.name]
    assert kernels_in_one(plan) and transform.count("vstore16(") == 36 and "if (" not in transform
