"""The passes that rewrite loops."""

import random

import numpy as np
import pytest
from compiling import CPU, GPU, Leaves, after, check, nodes_of, planned
from fuzz.loops import Recurrences

import axfuse as af
from axfuse.codegen.assembly import Assembly
from axfuse.codegen.program import Loop
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.loops import Carried, Repeat, scopes
from axfuse.graph.walk import in_order
from axfuse.runtime.launch.overlap import phases


def layer(x, w):
    return af.dot(x, w, "C").rename(K="C") / 4


def products_in_loops(plan):
    inside = scopes(in_order(roots := after(plan, "fuse_conv_bias")))
    return sum(bool(inside[x]) for x in nodes_of(roots, Contract))


def recurrence(make, rows, reverse=False, trips=9):
    xs, weights = make.data(T=trips, N=rows, C=24), [make.weight(C=24, K=24) for _ in range(3)]

    def step(state, x):
        state = af.tanh(layer(x, weights[0]) + layer(state, weights[1]))
        return state, af.relu(layer(state, weights[2]))

    return af.scan(step, af.full({"N": rows, "C": 24}, 0), xs, "T", reverse)[1], xs, weights


@pytest.mark.parametrize("rows", [1, 3])
def test_only_the_product_with_the_state_stays_in_the_loop(rows, each_skeleton):
    ys, xs, weights = recurrence(Leaves(), rows)
    gradients = af.grad(af.sum(ys * ys, ys.axes.names), [xs, *weights])
    assert products_in_loops(planned(ys)) == 1 and products_in_loops(planned(gradients)) == 2
    check([ys, *gradients], each_skeleton)


def test_a_scan_that_saves_memory_is_left_alone():
    xs, w = af.placeholder({"T": 64, "N": 16, "C": 64}), af.placeholder({"C": 64, "K": 50_000})
    total, _ = af.scan(lambda total, x: (total + af.max(af.dot(x, w, "C"), ("N", "K")), None), 0.0, xs, "T")
    assert not af.executor(total, xs, w).plan.rewrites["batch_trips"]


def test_a_product_stays_outside_though_each_trip_adds_to_it():
    make = Leaves()
    keys = layer(make.data(S=20, C=24), make.weight(C=24, K=24))
    last, _ = af.scan(lambda h, x: (af.mean(af.tanh(keys + h), "S") + x, None), make.data(C=24), make.data(T=9), "T")
    assert not products_in_loops(planned(last))


@pytest.mark.parametrize("reverse", [False, True])
def test_weights_and_counters_are_not_carried(reverse, each_skeleton):
    make = Leaves()
    table = make.data(V=40, C=24)

    def step(carry, x):
        state, w, position = carry
        return (af.tanh(layer(af.take(table, position, "V") + state, w) + x), w, position + 3), position

    lasts, seen = af.scan(step, (make.data(C=24), make.weight(C=24, K=24), 5), make.data(T=9), "T", reverse)
    assert len(nodes_of(after(planned([*lasts, seen]), "settle_carries"), Carried)) == 1
    check([*lasts, seen], each_skeleton)


def test_two_directions_share_a_loop_and_their_products_overlap(each_skeleton):
    make = Leaves()
    outputs = [recurrence(make, 3, reverse)[0] for reverse in (True, False)]
    plan = planned(outputs)
    assert len(nodes_of(plan.optimised.roots, Repeat)) == 1
    program = Assembly(plan).program
    (loop,) = (step for step in program.steps if isinstance(step, Loop))
    assert len(phases(program, loop, loop.steps, lambda *_: True)[0]) == 2
    check(outputs, each_skeleton)


@pytest.mark.parametrize("trips", [0, 1, 2, 40, 1500])
def test_joined_loops_take_any_length(trips):
    x, w = af.placeholder({"T": None, "C": 24}), Leaves().weight(C=24, K=24)

    def step(state, row):
        return af.tanh(layer(state + row, w) / 2), layer(row, w) * state

    outputs = [af.scan(step, af.full({"C": 24}, 1), x, "T", reverse) for reverse in (False, True)]
    data = np.random.default_rng(0).normal(size=(trips, 24))
    for found, wanted in zip(af.executor(outputs, x)(data), af.reference(outputs, x)(data)):
        np.testing.assert_allclose(found[0], wanted[0], atol=1e-5)
        np.testing.assert_allclose(found[1], wanted[1], atol=1e-5)


def decoding(write, read):
    make = Leaves()
    w = make.weight(C=32, K=32)

    def body(state):
        position, h, old = state
        new = write(old, position, af.tanh(layer(h, w)))
        return position + 1, read(old, new, position) + h / 2, new

    trips = make.given(np.array(11, "int32"))
    return list(af.while_loop(lambda x: x[0] < trips, body, (0, make.data(N=2, C=32), make.data(N=2, L=200, C=32))))


WRITES = {
    "slice": lambda cache, at, row: af.set_slice(cache, {"L": at}, row),
    "twice": lambda cache, at, row: af.set_slice(af.set_slice(cache, {"L": at}, row), {"L": at + 20}, -row),
    "sum": lambda cache, at, row: af.scatter(cache, at // 2, row, "L", add=True),
}
READS = {
    "new": lambda old, new, at: af.mean(new, "L"),
    "old": lambda old, new, at: af.max(old, "L"),
    "old row": lambda old, new, at: af.take(old, at, "L") * af.mean(new, "L"),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("read", READS)
def test_a_cache_is_written_in_place(write, read, each_skeleton):
    outputs = decoding(WRITES[write], READS[read])
    for target in (CPU, GPU):
        groups = planned(outputs, target=target).optimised.groups
        assert sum(group.overwrites_carry for group in groups) == 1 + (write == "twice")
    check(outputs, each_skeleton)


def test_a_cache_that_one_kernel_reads_before_and_after_is_copied(each_skeleton):
    outputs = decoding(WRITES["slice"], lambda old, new, at: af.sum(new - old, "L"))
    assert not any(group.overwrites_carry for group in planned(outputs).optimised.groups)
    check(outputs, each_skeleton)


def test_a_position_beyond_the_cache_is_an_error():
    trips = af.placeholder({}, "int32")
    first = 0, af.full({"L": 100, "C": 128}, 0)
    _, cache = af.while_loop(lambda x: x[0] < trips, lambda x: (x[0] + 1, af.set_slice(x[1], {"L": x[0]}, 1)), first)
    run = af.executor(cache, trips)
    with pytest.raises(af.Error, match='index 100 is out of range on "L"'):
        run(101)
    assert run(7).sum() == 7 * 128 and run(3).sum() == 3 * 128


@pytest.mark.parametrize("seed", range(4))
def test_random_recurrences(seed, each_skeleton):
    outputs = Recurrences(random.Random(seed), Leaves()).outputs()
    planned(outputs, target=GPU if each_skeleton.target.gpu else CPU)
    check(outputs, each_skeleton)
