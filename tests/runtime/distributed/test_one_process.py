"""What needs no MPI: a sharded executor alone, and the plan of the first rank of many."""

import itertools
import sys

import numpy as np
import pytest

import axfuse as af
from axfuse import optim
from axfuse.runtime.distributed.sharding import preview


def plan_of(outputs, *inputs, axis="N", ranks=4, **options):
    return preview(af.executor(outputs, *inputs, **options), axis, ranks, [x.shape for x in inputs])


def weight(*shape, axes):
    return af.variable(np.random.default_rng(0).normal(size=shape), tuple(axes))


def test_one_process_needs_no_mpi(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    x, w = af.placeholder({"N": 3, "H": 4}), af.variable(np.arange(4.0), "H")
    step = af.executor(af.dot(x, w, "H"), x, updates={w: w + af.sum(x, "N")}, shard="H")
    assert (step.rank, step.ranks) == (0, 1)
    np.testing.assert_array_equal([step(np.ones((3, 4)))[0] for _ in range(2)], [6, 18])
    np.testing.assert_array_equal(w.numpy(), [6, 7, 8, 9])
    w.assign(np.ones(4))
    np.testing.assert_array_equal(step(np.ones((3, 4))), [4, 4, 4])
    assert step.profile(np.ones((3, 4)), repeats=1).kernels


@pytest.mark.parametrize(
    "op",
    [
        lambda x: af.conv(x, weight(3, 2, 2, axes="RCK"), "C", {"N": "R"}),
        lambda x: af.max_pool(x, {"N": 3}, stride=1, pad=1),
        lambda x: af.flip(x.rename(N="M"), "M"),
        lambda x: x[{"N": slice(0, 4)}],
        lambda x: af.merge(x, ("C", "N"), "B"),
        lambda x: af.concat([x, x], "N"),
    ],
)
def test_an_op_that_reads_across_the_axis_is_refused(op):
    x = af.placeholder({"N": 8, "C": 2})
    with pytest.raises(af.AxisError, match=r'cannot shard "N".*made at test_one_process.py:\d+'):
        plan_of(op(x), x)


def test_bad_options():
    x = af.placeholder({"N": 8})
    with pytest.raises(af.AxisError, match='Did you mean "N" for "n"'):
        af.executor(x, x, shard="n")
    with pytest.raises(af.AxisError, match="the name of one axis"):
        af.executor(x, x, shard=["N"])
    with pytest.raises(af.Error, match="work on one process"):
        af.executor(x, x, shard="N", debug="nan")
    with pytest.raises(af.Error, match="needs shard="):
        af.executor(x, x, local_slices=True)


def message_bytes(plan):
    return [sum(plan.program.buffers[n].size for n in message.buffers) for message in plan.program.messages]


def test_state_for_each_rank_falls_with_the_ranks():
    x, w = af.placeholder({"N": 8, "C": 64}), weight(64, 48, axes="CK")
    updates = optim.Adam([w]).minimize(af.sum(af.tanh(af.dot(x, w, "C")), ("N", "K")))
    for ranks, piece in ((2, (32, 48)), (3, (64, 16)), (8, (8, 48))):
        plan = plan_of([], x, ranks=ranks, updates=updates, shard="N", shard_state=True)
        shapes = [tuple(each.shape) for each in plan.program.buffers if each.role == "variable" and each.shape]
        assert sorted(shapes) == [piece, piece, (64, 48)]
        assert [op.label for _, op in plan.compilation.exchanges] == ["reduce_scatter", "all_gather"]
    with pytest.raises(af.Error, match="shard_state=True needs shard="):
        af.executor(x, x, shard_state=True)


def test_a_weight_used_many_times_travels_once():
    x, w = af.placeholder({"N": 8, "C": 6}), weight(6, 6, axes="CK")
    y = x
    for _ in range(3):
        y = af.tanh(af.dot(y, w, "C")).rename(K="C")
    plan = plan_of(af.grad(af.sum(y, ("N", "C")), w), x)
    assert message_bytes(plan) == [6 * 6 * 4]
    assert [node.shape for node in plan.compilation.inputs] == [(2, 6)]


def test_batch_norm_takes_three_rounds_and_keeps_dbias():
    x, w, b = af.placeholder({"N": 8, "C": 6}), weight(6, 5, axes="CK"), weight(5, axes="K")
    y = af.normalize(af.dot(x, w, "C") + b, "N")
    plan = plan_of(af.grad(af.sum(af.tanh(y), ("N", "K")), [w, b]), x)
    assert message_bytes(plan) == [4 * 5, 4 * 5, 4 * 10, 4 * 35]
    assert plan.rewrites["detect_dbias"] == 1


def test_gradients_leave_during_the_backward_pass_and_are_read_after_it():
    x, weights = af.placeholder({"N": 64, "C": 1024}), [weight(1024, 1024, axes="CK") for _ in range(4)]
    y = x
    for w in weights:
        y = af.tanh(af.dot(y, w, "C")).rename(K="C")
    gradients = af.grad(af.sum(y, ("N", "C")), weights)
    plan = plan_of([], x, updates={w: w - gradient for w, gradient in zip(weights, gradients)})
    touching = [
        [n for n, launch in enumerate(plan.program.launches()) if message.buffers[0] in plan.program.buffers_of(launch)]
        for message in plan.program.messages
    ]
    written, read = [kernels[0] for kernels in touching], [kernels[1] for kernels in touching]
    assert len(written) == 4
    assert all(later > earlier + 1 for earlier, later in itertools.pairwise(written))
    assert max(written) < min(read)


def test_a_sum_that_comes_early_is_not_tied_to_a_later_filter_gradient():
    x, delta, w = af.placeholder({"N": 8, "C": 6}), af.placeholder({"N": 8, "K": 5}), weight(6, 5, axes="CK")
    gradient = af.grad(af.dot(af.normalize(x, "N"), w, "C"), w, delta)
    plan = plan_of([gradient, af.var(delta, "N")], x, delta)
    assert [op.round for _, op in plan.compilation.exchanges] == [1, 1, 2, 3, 3]
    assert len(plan.program.messages) == 3
    assert plan.rewrites["detect_dbias"] == 0


def test_a_sharded_variance_reads_its_data_once():
    x = af.placeholder({"N": 16384, "C": 64})
    plan = plan_of(list(af.moments(x, "N")), x, device=af.device().imitating(gpu=False, tensor_cores=""))
    assert sum(plan.program.inputs[0] in plan.program.buffers_of(launch) for launch in plan.program.launches()) == 1
