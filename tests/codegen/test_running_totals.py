"""The kernels of `Accumulate`, and the pass that splits long ones."""

import random

import numpy as np
import pytest
from compiling import CPU, GPU, Leaves, check, planned

import axfuse as af
from axfuse.graph.primitives.accumulation import accumulate
from axfuse.graph.primitives.scalar import ADD, LOG_ADD, MAXIMUM, MULTIPLY
from axfuse.testing import check_gradient


def random_total(rng):
    make, names = Leaves(), rng.sample("ABC", rng.randint(1, 3))
    lengths = {name: rng.choice([1, 2, 3, 7, 16, 33]) for name in names}
    lengths[rng.choice(names)] = rng.choice([5, 32, 70, 130, 1100, 1536])
    combine, x = rng.choice([ADD, ADD, MULTIPLY, MAXIMUM, LOG_ADD]), make.data(**lengths)
    if combine is MULTIPLY:
        x = 1 + x / 64
    elif combine is not LOG_ADD:
        x = (x * 9).astype(rng.choice(["float32", "float32", "float16", "int8", "int64"]))
    x = rng.choice([x, af.flip(x, names[0]), af.pad(x, {names[-1]: (1, 2)}, 1), x.order(*names[::-1])])
    y = accumulate(combine, x, rng.choice(names), rng.random() < 0.3, rng.random() < 0.5)
    return rng.choice([[y], [af.maximum(y, x)], [y[{names[-1]: slice(1, None)}] + 1], [y.order(*sorted(names)), -y]])


@pytest.mark.parametrize("seed", range(4))
def test_random_running_totals(seed, each_skeleton):
    rng = random.Random(seed)
    check([y for _ in range(4) for y in random_total(rng)], each_skeleton)


@pytest.mark.parametrize("axes", [{"N": 3, "L": None}, {"L": None, "N": None}])
def test_open_lengths(axes, each_skeleton):
    x = af.placeholder(axes, "int32")
    run, axis = af.executor(af.cumsum(x, "L", reverse=True), x, device=each_skeleton), list(axes).index("L")
    for length, other in ((20_000, 19), (17_001, 32), (1024, 17), (65, 16), (3, 5), (1, 1), (0, 2), (4, 0)):
        data = np.random.default_rng(length).integers(
            99, size=[n or {"L": length}.get(a, other) for a, n in axes.items()]
        )
        np.testing.assert_array_equal(run(data), np.flip(np.flip(data, axis).cumsum(axis), axis))


def test_what_leads_to_a_running_total_and_what_follows_share_its_kernel():
    x = Leaves().data(N=8, L=100)
    assert len(planned(af.tanh(af.cumsum(af.exp(x), "L")) * x).kernels) == 1


@pytest.mark.parametrize("target", [CPU, GPU])
@pytest.mark.parametrize("lengths", [{"L": 600_000}, {"L": 70_000, "C": 3}])
def test_long_ones_are_split(target, lengths):
    y = af.cumsum(Leaves().data(**lengths), "L", reverse=True)
    assert planned(y, target=target).rewrites["split_running_totals"] == 1


@pytest.mark.parametrize("axes", [{"L": None}, {"N": None, "L": None}])
def test_a_gpu_shares_out_a_row_that_is_far_longer_than_is_typical(axes, gpu_skeleton):
    x = af.placeholder(axes, "int32")
    data = np.ones([2] * (len(axes) - 1) + [50_000], "int32")
    run = af.executor(af.cumsum(x, "L"), x, device=gpu_skeleton)
    np.testing.assert_array_equal(run(data), data.cumsum(-1))
    assert len(run.plan_for(data.shape).kernels) == 3


def test_rounding_errors_do_not_pile_up(each_skeleton):
    found = af.executor(af.cumsum(af.full({"L": 2**22}, 0.1), "L"), device=each_skeleton)()
    np.testing.assert_allclose(found, np.arange(1, 2**22 + 1) * 0.1, rtol=4e-6)


@pytest.mark.parametrize("combine", [MULTIPLY, LOG_ADD])
@pytest.mark.parametrize("reverse", [False, True])
def test_gradients_of_two_orders_hold_at_zeros(combine, reverse):
    x, data = af.placeholder({"N": 2, "L": 6}), np.array([[2, 0, 3, 0, 1, -1], [1, 2, 0.5, -1, 0, 2]])
    y = accumulate(combine, x, "L", reverse=reverse)
    check_gradient(y, x, {x: data})
    check_gradient(af.grad(af.sum(y * y, ("N", "L")), x), x, {x: data})
