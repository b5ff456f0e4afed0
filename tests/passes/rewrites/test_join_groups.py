"""Joined groups compute what the narrow ones do."""

from dataclasses import replace

import numpy as np
import pytest
from compiling import GPU, WINDOW

import axfuse as af
from axfuse.passes.context import Context
from axfuse.passes.rewrites.fuse_conv_bias import fuse_conv_bias
from axfuse.passes.rewrites.join_groups import join_groups
from axfuse.passes.rewrites.simplify import simplify

TENSOR_CORES = Context(replace(GPU, cuda_capability=80, tensor_cores="mma", local_bytes=49152))


@pytest.mark.parametrize(
    ("groups", "channels", "filters", "joins"), [(32, 4, 4, 1), (6, 24, 8, 1), (4, 3, 5, 1), (3, 40, 8, 0)]
)
def test_small_integers_convolve_exactly(groups, channels, filters, joins):
    rng, x = np.random.default_rng(0), af.placeholder({"N": 2, "C": groups * channels, "H": 5, "W": 6}, "float16")
    w = af.constant(rng.integers(-2, 3, (groups * filters, channels, 3, 3)), tuple("KCRS"), "float16")
    y = af.conv(x, w, "C", WINDOW, 2, 1, groups=groups) + af.constant(np.arange(groups * filters), "K", "float16")
    roots = [y]
    for step in (simplify, fuse_conv_bias, join_groups):
        roots, count = step(roots, TENSOR_CORES)
    data = rng.integers(-2, 3, x.shape)
    assert count == joins
    np.testing.assert_array_equal(af.reference(roots[0], x)(data), af.reference(y, x)(data))
