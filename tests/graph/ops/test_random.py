"""The seeds are fixed, so these tests repeat. Each statistical bound is about five standard deviations."""

import math

import numpy as np
import pytest

import axfuse as af

COUNT = 2**18
BOUND = 5 / math.sqrt(COUNT)


def correlation(a, b):
    return abs(np.corrcoef(a.ravel(), b.ravel())[0, 1])


def evenness(cells, count):
    """How many standard deviations the chi-squared statistic of `cells` is from its mean."""
    expected = cells.size / count
    chi_squared = ((np.bincount(cells.ravel(), minlength=count) - expected) ** 2).sum() / expected
    return abs(chi_squared - (count - 1)) / math.sqrt(2 * (count - 1))


def test_uniform_is_even_and_independent_across_positions_draws_calls_and_seeds():
    rng, axes = af.RandomState(0), {"A": 512, "B": 512}
    function = af.executor([af.random_uniform(axes, source) for source in (rng, rng, af.RandomState(1))])
    first, other_draw, other_seed = function()
    later, _, _ = function()
    assert first.min() >= 0 and first.max() < 1
    assert evenness((first * 1024).astype(int), 1024) < 5
    assert evenness((first * 2**24).astype(int) % 1024, 1024) < 5
    neighbours = [np.roll(first, shift, axis) for shift in (1, 2, 16) for axis in (0, 1)]
    for other in (other_draw, other_seed, later, *neighbours):
        assert correlation(first, other) < BOUND
        assert evenness((first * 32).astype(int) * 32 + (other * 32).astype(int), 1024) < 5


def test_one_position_is_even_over_many_calls():
    function = af.executor(af.random_uniform({}, 3))
    series = np.array([function() for _ in range(2000)])
    assert evenness((series * 16).astype(int), 16) < 5
    assert correlation(series[1:], series[:-1]) < 5 / math.sqrt(2000)


def test_normal_has_its_moments():
    unit = (af.executor(af.random_normal({"L": COUNT}, 0, mean=2, std=3))().astype(float) - 2) / 3
    assert abs(unit.mean()) < BOUND
    assert abs(unit.var() - 1) < BOUND * math.sqrt(2)
    assert abs((unit**4).mean() - 3) < BOUND * math.sqrt(96)
    assert abs((unit < 1).mean() - 0.841345) < BOUND * 0.37


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_uniform_never_reaches_its_upper_end(dtype):
    drawn = af.executor(af.random_uniform({"L": COUNT}, 0, 100, 101, dtype))()
    assert drawn.dtype == dtype
    assert 100 <= float(drawn.min()) < 100.001 and drawn.max() < 101


def test_float64_fills_its_digits():
    drawn = af.reference(af.random_uniform({"L": 2**14}, 0, dtype="float64"))()
    assert evenness((drawn * 2**53).astype(np.int64) % 64, 64) < 5
    assert evenness((drawn * 64).astype(int), 64) < 5


def test_the_executor_and_the_reference_draw_the_same_values():
    x = af.placeholder({"N": None, "C": 5})
    rng = af.RandomState(7)
    outputs = [af.random_uniform(x.axes, rng, -1, 1), af.random_normal(x.axes, rng), af.dropout(x, 0.5, rng)]
    reference, executor = af.reference(outputs, x), af.executor(outputs, x)
    for batch in (3, 3, 4):
        for expected, found in zip(reference(np.ones((batch, 5))), executor(np.ones((batch, 5)))):
            np.testing.assert_allclose(found, expected, atol=1e-5)


def test_restoring_the_state_resumes_the_stream():
    rng, resumed = af.RandomState(5), af.RandomState(6)
    first, second = (af.executor(af.random_uniform({"L": 9}, source)) for source in (rng, resumed))
    first()
    resumed.state.assign(rng.state.numpy())
    assert [first().tolist(), first().tolist()] == [second().tolist(), second().tolist()]


def test_dropout_scales_what_it_keeps_and_its_gradient_has_the_same_mask():
    x = af.placeholder({"L": COUNT})
    y = af.dropout(x, 0.25, 0)
    function = af.executor([y, af.grad(af.sum(y, "L"), x), af.dropout(x, 0, 0), af.dropout(x, 1, 0)], x)
    dropped, slope, everything, nothing = function(np.full(COUNT, 3))
    assert set(dropped.tolist()) == {0, 4}
    assert abs((dropped == 0).mean() - 0.25) < BOUND * 0.44
    np.testing.assert_allclose(slope, dropped / 3, rtol=1e-6)
    assert (everything == 3).all() and not nothing.any()
    assert correlation(dropped, function(np.full(COUNT, 3))[0]) < BOUND
