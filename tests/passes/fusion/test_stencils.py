"""Short windows are written out, share work along a strip, and are computed again in place of a temporary."""

import numpy as np
import pytest
from compiling import CPU, GPU, WINDOW, Leaves, check, planned, values
from marks import one_in, slow
from template_cases import with_gradients

import axfuse as af

make = Leaves()
POOL = {"H": 3, "W": 3}
ONE_UNIT = {"units": 1}  # a GPU takes strips only once it is full


def stencils(plan):
    return [kernel for kernel in plan.kernels if kernel.groups[0].stencil]


def both_ways(function, dtype="float32", **shape):
    x = make.data(dtype, **shape)
    return with_gradients(make, function(x), x)


def depthwise(x, taps=3, **options):
    channels = x.axes["C"].length
    w = make.weight(x.dtype.name, K=channels, C=1, R=taps, S=taps)
    return af.conv(x, w, "C", WINDOW, groups=channels, pad=taps // 2, **options)


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
def test_lrn_and_its_gradient_are_one_kernel_with_no_temporary(target):
    plan = planned(both_ways(lambda x: af.lrn(x, {"C": 5}, 0.5), N=2, C=16, H=5, W=8), target=target)
    assert len(plan.kernels) == 1 and not plan.slots


def test_linear_upsampling_is_one_kernel_each_way():
    plan = planned(both_ways(lambda x: af.upsample(x, {"H": 2, "W": 2}, "linear"), C=3, H=8, W=8))
    assert len(plan.kernels) == 2 and not plan.slots


def test_costly_work_is_not_repeated_along_a_vector():
    assert planned(both_ways(lambda x: af.lrn(x, {"C": 5}, 0.5, beta=0.6), H=5, C=16)).slots


def test_a_strip_loads_each_element_once():
    (kernel,) = planned(af.avg_pool(make.data(H=10, C=8), {"H": 3}, stride=1)).kernels
    assert kernel.source.count("= vload8(") == 6 and kernel.source.count("vstore8(v") == 4


def test_other_reductions_keep_their_loops():
    x = make.data(H=64, W=15)
    others = [af.sum(x, "W"), af.avg_pool(x, {"H": 50}, stride=1), af.max_pool(x, {"W": 3}, stride=1, pad=1)]
    assert not stencils(planned(others))
    assert not stencils(planned(af.max_pool(x, {"H": 3}), disable=("fuse_kernels",)))


CASES = {
    "lrn": lambda: both_ways(lambda x: af.lrn(x, {"C": 5}, 0.5), N=3, C=16, H=21, W=28),
    "lrn along the vectors": lambda: both_ways(lambda x: af.lrn(x, {"C": 4}, 0.5, 1), H=5, C=12),
    "linear": lambda: both_ways(lambda x: af.upsample(x, {"H": 3, "W": 2}, "linear", False), C=24, H=16, W=20),
    "max, with a short last vector": lambda: both_ways(lambda x: af.max_pool(x, POOL, 2, 1), C=40, H=24, W=40),
    "average, dilated": lambda: both_ways(lambda x: af.avg_pool(x, POOL, 1, 2, dilation=2), C=30, H=12, W=12),
    "channels last": lambda: both_ways(lambda x: af.max_pool(af.relu(x), POOL, 2, 1), H=23, W=24, C=35),
    "depthwise": lambda: both_ways(lambda x: af.relu(depthwise(x)), H=14, W=14, C=48),
    "depthwise 7 by 7 in half": lambda: [depthwise(make.data("float16", C=6, H=8, W=16), 7, stride=2)],
    "small integers": lambda: [
        af.max_pool(make.given(np.arange(96, dtype="int8").reshape(6, 16) * 7, "H", "W"), POOL, 1, 1)
    ],
    "a mask": lambda: [af.max_pool(make.data(H=6, W=16) > 0.8, POOL, 2, 1)],
    "a flipped concatenation": lambda: [
        af.avg_pool(af.flip(af.concat([make.data(H=6, W=5), af.exp(make.data(H=6, W=11))], "W"), "W"), POOL, 1, 1)
    ],
}


@pytest.mark.parametrize("case", CASES)
def test_on_the_device(case, device):
    outputs = CASES[case]()
    assert stencils(planned(outputs))
    check(outputs, device, limits=ONE_UNIT)


@pytest.mark.parametrize("case", one_in(3, CASES))
def test_on_the_gpu_skeleton(case, gpu_skeleton):
    check(CASES[case](), gpu_skeleton, limits=ONE_UNIT)


def test_padding_is_blended_in_whatever_the_window_would_compute_there(each_skeleton):
    x = make.given(np.linspace(1, 2, 96, dtype="float32").reshape(6, 16), "H", "W")
    check(af.avg_pool(af.log(x) / x, POOL, 1, 1), each_skeleton)


def test_a_lookup_in_the_padding_reports_no_fault(each_skeleton):
    picks = make.given(np.arange(1, 49, dtype="int32").reshape(6, 8), "H", "W")
    looked_up = af.pad(af.take(make.data(V=48), picks - 1, "V"), {"H": 1})
    check(af.avg_pool(make.data(H=10, W=8), {"H": 3}, 1) + looked_up, each_skeleton)


@pytest.mark.parametrize(("side", "taps", "stride"), [slow(14, 7, 1), slow(7, 5, 1), (16, 5, 2), slow(5, 7, 1)])
def test_wide_depthwise_windows_in_long_strips(each_skeleton, side, taps, stride):
    check(both_ways(lambda x: depthwise(x, taps, stride=stride), H=side, W=side, C=20), each_skeleton)


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), slow(5, 2), slow(9, 1)])
def test_sums_that_share_a_factor_run_side_by_side(each_skeleton, taps, stride):
    x, w = make.data(N=2, H=12, W=18, C=32), make.weight(K=32, C=1, R=taps, S=taps)
    outputs = with_gradients(make, af.conv(x, w, "C", WINDOW, stride, taps // 2, groups=32), x, w)
    assert any("total3 = fma" in kernel.source for kernel in planned(outputs[-1]).kernels)
    check(outputs, each_skeleton)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_gpus_last_strip_reaches_past_an_open_length(gpu_skeleton, stride):
    x = af.placeholder({"H": None, "W": None, "C": 64})
    y, surely_long = depthwise(x, stride=stride), depthwise(af.pad(x, {"H": 9, "W": 9}))
    outputs = [y.rename(K="C") + x if stride == 1 else y, af.max_pool(x, POOL, stride, 1), surely_long]
    run, reference = af.executor(outputs, x, device=gpu_skeleton.imitating(units=1)), af.reference(outputs, x)
    for shape in ((70, 75), (64, 64), (301, 2), (3, 290), (67, 61)):
        data = values((*shape, 64))
        for found, wanted in zip(run(data), reference(data)):
            np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert any("strip" in kernel.source for kernel in run.plan_for(data).kernels)
