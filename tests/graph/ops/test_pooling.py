import math

import numpy as np
import pytest
import torch.nn.functional as F
from op_cases import against_torch, engines, values, vector

import axfuse as af
from axfuse.testing import assert_close


def geometry(case, dilated):
    """Sliding axes and their lengths, then the arguments by name and as PyTorch's tuples."""
    names = "DHW"[-case.cycle(2, 1, 3, 2) :]
    window, stride = case.lengths(names, 1, 4), case.lengths(names, 1, 3)
    dilation = case.lengths(names, 1, 1 + dilated)
    pad = {name: case.integer(0, window[name] // 2) for name in names}
    lengths = {name: window[name] * dilation[name] + case.integer(0, 5) for name in names}
    axes = {**case.lengths("NC", 1, 3), **lengths}
    return axes, (window, stride, pad, dilation), [tuple(each.values()) for each in (window, stride, pad, dilation)]


@against_torch(cases=60, compiled=6, others=("float16", "bfloat16", "float64"))
def test_max_pool(case):
    axes, (window, stride, pad, dilation), twins = geometry(case, dilated=True)
    ceil = case.flag()
    x, tx = case.input(axes, case.random.integers(-4, 4, tuple(axes.values())))  # many ties
    expected, where = getattr(F, f"max_pool{len(window)}d")(tx, *twins, ceil_mode=ceil, return_indices=True)
    y, indices = af.max_pool_with_indices(x, window, stride, pad, ceil, dilation)
    assert y.axes.names == indices.axes.names == x.axes.names
    case.expect(case.choice(y, af.max_pool(x, window, stride, pad, ceil, dilation)), expected, axes)
    case.expect(indices, where, axes)


@against_torch(cases=60, compiled=5, others=("float16",))
def test_avg_pool(case):
    axes, (window, stride, pad, _), twins = geometry(case, dilated=False)
    ceil, count_pad = case.flag(), case.flag()
    x, tx = case.input(axes)
    expected = getattr(F, f"avg_pool{len(window)}d")(tx, *twins[:3], ceil_mode=ceil, count_include_pad=count_pad)
    case.expect(af.avg_pool(x, window, stride, pad, ceil, count_pad=count_pad), expected, axes)


@against_torch(cases=24, compiled=3, others=("float16",))
def test_max_unpool(case):
    axes, (window, *_), (taps, *_) = geometry(case, dilated=False)
    x, tx = case.input(axes)
    pooled, indices = af.max_pool_with_indices(x, window)
    y = af.max_unpool(pooled * 2, indices, {name: x.axes[name].extent for name in window})
    assert y.axes == x.axes
    twin, where = getattr(F, f"max_pool{len(window)}d")(tx, taps, return_indices=True)
    case.expect(y, getattr(F, f"max_unpool{len(window)}d")(twin * 2, where, taps, output_size=tx.shape[2:]), axes)


@against_torch(cases=48, compiled=5, others=("float16", "float64"))
def test_linear_upsample(case):
    names = "DHW"[-case.cycle(2, 1, 3, 2) :]
    axes, scale, corners = case.lengths("NC" + names, 1, 5), case.lengths(names, 1, 4), case.flag()
    x, tx = case.input(axes)
    mode, size = ["linear", "bilinear", "trilinear"][len(names) - 1], [axes[name] * scale[name] for name in names]
    case.expect(af.upsample(x, scale, "linear", corners), F.interpolate(tx, size, None, mode, corners), axes)


@against_torch(cases=24, compiled=4, others=("bfloat16",))
def test_nearest_upsample(case):
    names = "DHW"[-case.cycle(2, 1, 3, 2) :]
    axes, scale = case.lengths("NC" + names, 1, 5), case.lengths(names, 1, 4)
    x, tx = case.input(axes)
    case.expect(af.upsample(x, scale), F.interpolate(tx, [axes[name] * scale[name] for name in names]), axes)
    case.expect(af.upsample(x, 2, over=list(names)), F.interpolate(tx, scale_factor=2), axes, gradients=0)


@engines
def test_windows_at_the_edge(engine):
    x = vector([1, 2, 3, 4, 5, 6])
    dropped = af.max_pool(x, {"L": 1}, stride=2, ceil=True)
    uneven = af.avg_pool(x, {"L": 2}, pad={"L": (1, 0)}, count_pad=False)
    _, only_padding = af.max_pool_with_indices(x, {"L": 2}, pad={"L": (0, 2)})
    integers = af.max_pool(vector([-128, -128, -5], "int8"), {"L": 2}, pad=1)
    expected = [[1, 3, 5], [1, 2.5, 4.5], [1, 3, 5, -1], [-128, -5]]
    assert values(engine, dropped, uneven, only_padding, integers) == expected


@engines
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_padding_never_wins_even_against_minus_infinity(engine, dtype):
    x = vector([-math.inf] * 3 + [1], dtype)
    y, indices = af.max_pool_with_indices(x, {"L": 3}, stride=1, pad=1)
    slope = af.grad(af.sum(af.max_pool(x, {"L": 3}, stride=1, pad=1), "L"), x)
    assert values(engine, y, indices, slope) == [[-math.inf, -math.inf, 1, 1], [0, 0, 3, 3], [2, 0, 0, 2]]


@engines
def test_nan_wins_its_window(engine):
    x = vector([1, math.nan, 3, 2])
    y, indices = af.max_pool_with_indices(x, {"L": 2})
    found, *rest = values(engine, y, indices, af.grad(af.sum(y, "L"), x))
    assert_close(found, [math.nan, 3], rtol=0)
    assert rest == [[1, 2], [0, 1, 1, 0]]


@engines
def test_unpooling_overlapping_windows_overwrites(engine):
    x = vector([1, 3, 2])
    y = af.max_unpool(*af.max_pool_with_indices(x, {"L": 2}, stride=1), {"L": 3})
    assert values(engine, y, af.grad(af.sum(y, "L"), x)) == [[0, 3, 0], [0, 1, 0]]


@engines
def test_an_infinity_reaches_only_the_points_that_weigh_it(engine):
    (found,) = values(engine, af.upsample(vector([1, math.inf, 3]), {"L": 2}, "linear"))
    assert found == [1, *[math.inf] * 4, 3]


def test_upsampling_a_long_axis_keeps_its_accuracy():
    ramp = np.arange(100_000, dtype="float32") % 2
    expected = np.interp(np.linspace(0, 99_999, 300_000), np.arange(100_000), ramp)
    assert_close(af.executor(af.upsample(vector(ramp), {"L": 3}, "linear"))(), expected, rtol=1e-6)
