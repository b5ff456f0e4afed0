import numpy as np
import pytest
from compiling import WINDOW
from marks import slow

import axfuse as af


def extreme_bytes(shape, seed):
    """Near enough to 255 that a sum of 300 products is beyond float32's integers."""
    return np.random.default_rng(seed).integers(250, 256, shape, "uint8")


def check_exact(y, inputs, arrays, device, rewrites=1, **options):
    f = af.executor(y, *inputs, device=device, **options)
    assert f.plan_for(*arrays).rewrites["bytes_in_floats"] == rewrites
    np.testing.assert_array_equal(f(*arrays), af.reference(y, *inputs)(*arrays))


@pytest.mark.parametrize("groups, channels", [(3, 50), slow(1, 16), slow(2, 301)])
def test_a_convolution_of_bytes_is_exact(groups, channels, each_skeleton):
    x = af.placeholder({"G": groups, "C": channels, "H": 23, "W": 24}, "uint8")
    w = af.placeholder({"G": groups, "K": 17, "C": channels, "R": 3, "S": 3}, "uint8")
    y = af.conv(x.astype("int32") - 1, w.astype("int32"), "C", WINDOW, pad=1)
    arrays = extreme_bytes(x.shape, 0), extreme_bytes(w.shape, 1)
    check_exact(y, [x, w], arrays, each_skeleton, convolution="winograd", precision="bf16")


def test_an_open_sum_is_exact_at_every_length(device):
    a, b = (af.placeholder({name: 200, "K": None}, "uint8") for name in "MN")
    y = af.dot(a.astype("int32"), b.astype("int32") - 3, "K")
    for terms in (30, 128, 1001):
        check_exact(y, [a, b], [extreme_bytes((200, terms), seed) for seed in (0, 1)], device)


def test_wider_integers_stay_integers(device):
    a, b = (af.placeholder({name: 128, "K": 128}, "uint8") for name in "MN")
    y = af.dot(a.astype("int32") - 70_000, b.astype("int32"), "K")
    check_exact(y, [a, b], [extreme_bytes((128, 128), seed) for seed in (0, 1)], device, rewrites=0)
