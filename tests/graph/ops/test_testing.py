import math

import numpy as np
import pytest

import axfuse as af
from axfuse.testing import Mismatch, assert_close, check_gradient, compare

DATA = np.random.default_rng(0).standard_normal((6, 3))


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        ([1.0, 2.1], [1.0, 2.0], r"1 of 2 elements. The worst is at \(1,\): 2.1, but 2.0"),
        ([math.nan], [1.0], "nan"),
        ([1.0], [math.nan], "nan"),
        ([math.inf, 5.0], [math.inf, 1.0], "5.0"),
        ([math.inf], [-math.inf], "inf"),
        ([2**60 + 1], [2**60], str(2**60 + 1)),
        ([1.0], 1.0, "shape"),
    ],
)
def test_assert_close_says_what_differs(actual, expected, message):
    assert_close(expected, expected, rtol=0)
    with pytest.raises(AssertionError, match=message):
        assert_close(actual, expected)


def test_compare_returns_the_results_and_leaves_variables_alone():
    x, w, rng = af.placeholder({"N": None, "C": 3}), af.variable(np.ones(3), "C"), af.RandomState(0)
    state = rng.state.numpy()
    total, _ = compare([af.dot(x, w, "C"), af.dropout(x, 0.5, rng)], {x: DATA}, {w: w + af.sum(x, "N")})
    assert_close(total, DATA.sum(1))
    assert w.numpy().tolist() == [1, 1, 1] and rng.state.numpy().tolist() == state.tolist()


def test_compare_finds_lost_digits_in_outputs_and_updates():
    x, w = af.placeholder({"N": 6, "C": 3}), af.variable(np.ones((6, 3)), ("N", "C"), name="w")
    lossy = x + 1e6 - 1e6
    with pytest.raises(Mismatch, match=r"output 0, <subtract .* test_testing.py"):
        compare(lossy, {x: DATA})
    with pytest.raises(Mismatch, match='the update of <variable "w"'):
        compare([], {x: DATA}, {w: lossy})
    assert compare(lossy, {x: DATA}, atol=0.1).shape == (6, 3)


def test_check_gradient_passes_a_true_gradient_and_fails_a_cut_one():
    x, w = af.placeholder({"N": None, "C": 3}), af.variable([0.5, -1, 2], "C", name="w")
    check_gradient(af.softmax(af.normalize(x, "N", scale=w), "C"), [x, w], {x: DATA})
    with pytest.raises(Mismatch, match='the gradient to <variable "w"'):
        check_gradient(x * w * af.stop_gradient(w), [x, w], {x: DATA})


def test_check_gradient_refuses_what_it_cannot_judge():
    x = af.placeholder({"N": 6, "C": 3})
    with pytest.raises(af.Error, match="half precision"):
        check_gradient(x.astype("float16"), x, {x: DATA})
    with pytest.raises(af.Error, match="a variable or a placeholder"):
        check_gradient(x, x * 2, {x: DATA})
    with pytest.raises(af.Error, match="feeds maps"):
        check_gradient(x, x, {"x": DATA})
