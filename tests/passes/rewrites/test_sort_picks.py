import numpy as np
import pytest
from compiling import GPU, Leaves, after, check, nodes_of, planned, values
from pyopencl.array import to_device

import axfuse as af
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.indexing import Gather, Scatter, scatter_with
from axfuse.graph.primitives.sorting import MergeRuns

COMBINES = {"add": scalar.ADD, "max": scalar.MAXIMUM, "last": None}


def picks(rows, *shape):
    """Skewed, and with rows that nothing picks."""
    return (np.random.default_rng(0).random(shape) ** 3 * (rows - 2)).astype("int64")


@pytest.mark.parametrize(
    ("how", "dtype", "rows", "features"),
    [
        ("add", "float32", 7, 8),
        ("add", "float32", 3001, 3),
        ("add", "int8", 40, 1),
        ("max", "float32", 40, 6),
        ("last", "float16", 900, 4),
    ],
)
def test_many_picks_give_the_same_table(how, dtype, rows, features, each_skeleton):
    make = Leaves()
    base = make.given((9 * values((2, rows, features))).astype(dtype), "N", "R", "F")
    updates = make.given((9 * values((2, 3, 701, features))).astype(dtype), "N", "A", "B", "F")
    table = scatter_with(COMBINES[how], base, make.given(picks(rows, 2, 3, 701), "N", "A", "B"), updates, "R")
    assert planned(table, target=GPU).rewrites["sort_picks"] == 1
    check(table, each_skeleton)


def test_comparing_a_sorted_scatter(gpu_skeleton):
    at = af.placeholder({"P": 4000}, "int64")
    counts = af.executor(af.bincount(at, "P", 7), at, debug="compare", device=gpu_skeleton)
    assert counts.plan.rewrites["sort_picks"]
    np.testing.assert_array_equal(counts(picks(7, 4000)), np.bincount(picks(7, 4000), minlength=7))


def test_few_picks_are_left_alone():
    make = Leaves()
    table = af.scatter(make.data(R=500, F=64), make.given(picks(500, 30), "P"), make.data(P=30, F=64), "R", add=True)
    assert not planned(table, target=GPU).rewrites["sort_picks"]


def test_fixed_indices_are_sorted_once_for_the_whole_batch():
    make = Leaves()
    rows = af.broadcast(af.constant(picks(9, 700), "P"), {"N": 5, "P": 700})
    plan = planned(af.scatter(make.data(N=5, R=9), rows, make.data(N=5, P=700), "R", add=True), target=GPU)
    (sorting,) = (group for group in plan.optimised.groups if nodes_of(group.nodes[-1:], MergeRuns) and group.hoisted)
    assert sorting.anchor.shape == (700,)


def test_a_variable_is_updated_in_place_and_a_bad_index_changes_nothing(gpu_skeleton):
    start, rows, steps = values((9000, 2)), picks(9000, 3000), values((3000, 2), seed=1)
    table, at, step = (
        af.variable(start, ("R", "F")),
        af.placeholder({"P": None}, "int64"),
        af.placeholder({"P": None, "F": 2}),
    )
    run = af.executor([], at, step, updates={table: af.scatter(table, at, step, "R", add=True)}, device=gpu_skeleton)
    for bad in (-1, 9000, 2**32):
        with pytest.raises(af.Error, match=f'index {bad} is out of range on "R"'):
            run(np.append(rows[1:], bad), steps)
    for count in (3000, 2049):
        run(rows[:count], steps[:count])
        np.add.at(start, rows[:count], steps[:count])
    np.testing.assert_allclose(table.numpy(), start, atol=1e-4)
    rewrites = run.plan_for(rows, steps).rewrites
    assert rewrites["sort_picks"] and rewrites["sparse_updates"]


def test_indices_that_repeat_along_a_row_move_whole_rows(device):
    make = Leaves()
    table, rows = make.data(N=2, R=9, F=5), make.given(picks(9, 2, 7) - 9, "N", "P")
    spread = af.broadcast(rows, {"N": 2, "P": 7, "F": 5}) + 9
    taken, varying = af.take(table, spread, "R"), af.take(table, (spread + af.iota(spread.axes, "F")) % 9, "R")
    outputs = [taken, af.scatter(table, spread, taken, "R", add=True), varying]
    assert [x.op.batch for x in nodes_of(after(planned(outputs), "input"), Gather | Scatter)] == [1, 1, 2]
    check(outputs, device)
    found = af.reference(taken, table, rows)(values((2, 9, 5)), picks(9, 2, 7) - 9)
    np.testing.assert_allclose(found, np.take_along_axis(values((2, 9, 5)), picks(9, 2, 7)[..., None], 1))


def test_a_bad_index_in_an_enqueued_call_spoils_no_other(each_skeleton):
    table, at = af.placeholder({"R": 50}), af.placeholder({"P": 3000}, "int32")
    outputs = [af.take(table, abs(at), "R"), af.scatter(table, at, 1.0, "R", add=True)]
    run, data, rows = af.executor(outputs, table, at, device=each_skeleton), values((50,)), picks(50, 3000)
    rows[70] = 50
    taken, counted = run.enqueue(*(to_device(each_skeleton.queue, x) for x in (data, rows.astype("int32"))))
    with pytest.raises(af.Error, match="index 50 is out of range"):
        run.finish()
    np.testing.assert_array_equal(taken.get(), np.append(data, 0)[rows])
    np.testing.assert_allclose(counted.get(), data + np.bincount(rows)[:50], rtol=1e-4)
