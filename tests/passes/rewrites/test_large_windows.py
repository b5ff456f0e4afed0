import numpy as np
import pytest
from compiling import GPU, Leaves, check, planned

import axfuse as af


@pytest.mark.parametrize("pool", [af.max_pool, af.avg_pool])
@pytest.mark.parametrize(
    ("lengths", "window", "options"),
    [
        ({"C": 9, "H": 37, "W": 41}, {"H": 13, "W": 13}, {"stride": 1, "pad": 6}),
        ({"H": 45, "W": 40, "C": 24}, {"H": 9, "W": 12}, {"stride": {"H": 2, "W": 1}, "pad": 3, "ceil": True}),
        ({"D": 23, "H": 24, "W": 39}, {"D": 7, "H": 7, "W": 9}, {"stride": 1, "pad": 2, "dilation": {"W": 2}}),
    ],
)
def test_pooling_takes_one_axis_at_a_time(pool, lengths, window, options, each_skeleton):
    x = Leaves().data(**lengths)
    y = pool(x, window, **options)
    assert planned(y).rewrites["split_windows"]
    check([y, af.grad(af.sum(y * y, y.axes.names), x)], each_skeleton)


def test_open_lengths_and_nans():
    x = af.placeholder({"C": 1, "H": None, "W": None})
    y = af.max_pool(x, {"H": 11, "W": 11}, 1, 5)
    run, reference = af.executor(y, x), af.reference(y, x)
    assert run.plan_for((1, 300, 301)).rewrites["split_windows"]
    for shape in [(1, 300, 301), (1, 300, 3), (1, 2, 517)]:
        data = np.random.default_rng(0).choice([*range(-999, 0), np.nan], shape).astype("float32")
        np.testing.assert_array_equal(run(data), reference(data))


def test_small_windows_and_those_that_do_not_overlap_stay_whole():
    x = Leaves().data(H=128, W=128, C=32)
    for y in (af.max_pool(x, {"H": 3, "W": 3}, 1, 1), af.avg_pool(x, {"H": 16, "W": 16})):
        assert not planned(y).rewrites["split_windows"]


@pytest.mark.parametrize(("taps", "width"), [(11, 40), (3, 203)])
def test_a_window_along_the_vectors_reads_a_padded_copy(taps, width, device):
    make = Leaves()
    x, w = make.data(C=3, H=30, W=width), make.weight(K=3, C=1, R=taps, S=taps)
    y = af.conv(x, w, "C", {"H": "R", "W": "S"}, pad=taps // 2, groups=3)
    assert planned(y).rewrites["pad_windows"] and not planned(y, target=GPU).rewrites["pad_windows"]
    check([y, af.grad(af.sum(y * y, y.axes.names), x)], device)


def test_windows_in_each_piece_of_a_scan(device):
    x = Leaves().data(C=8, H=20, W=5 * 301)

    def step(total, piece):
        return total + af.max_pool(piece, {"W": 61}, 1, 30) + af.avg_pool(piece, {"H": 13, "W": 13}, 1, 6), None

    first = af.full({"C": 8, "H": 20, "W": 301}, 0.0)
    check(af.scan(step, first, af.split(x, "W", {"T": 5, "W": 301}), "T")[0], device)
