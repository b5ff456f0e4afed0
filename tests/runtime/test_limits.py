import gc
import tracemalloc
import weakref
from collections import deque

import numpy as np
import pytest

import axfuse as af
from axfuse.graph import limits
from axfuse.runtime import executor


@pytest.fixture
def allocates_little():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


def test_the_greatest_rank_works_and_the_next_is_refused():
    axes = {f"A{number}": 2 if number % 4 == 0 else 1 for number in range(limits.MOST_AXES)}
    x, array = af.placeholder(axes), np.arange(256, dtype="float32").reshape(tuple(axes.values()))
    y = af.sum(x.order(*reversed(axes)), "A0")
    for run in (af.executor(y, x), af.reference(y, x)):
        assert np.array_equal(run(array), array.sum(0).T)
    with pytest.raises(af.Error, match=r"test_limits.py.*33 axes, and the limit is 32"):
        af.executor(af.broadcast(x, {"B": 1}), x)


@pytest.mark.parametrize("compiled", [af.executor, af.reference])
def test_too_many_elements_are_refused(compiled, allocates_little):
    with pytest.raises(af.Error, match="elements, and the limit is"):
        compiled(af.sum(af.full({"A": 10**10, "B": 10**10}, 1), ("A", "B")))
    x = af.placeholder({"A": None})
    cube = af.broadcast(x, [*x.rename(A="B").axes, *x.rename(A="C").axes])
    with pytest.raises(af.Error, match="elements, and the limit is"):
        compiled(af.sum(cube, cube.axes.names), x)(np.zeros(100_000, "float32"))


def test_what_does_not_fit_the_device_is_refused_before_any_allocation(each_skeleton, allocates_little):
    huge = af.iota({"A": 2**22, "B": 2**22}, "A", "float32")
    for output in (huge, af.softmax(huge, ("A", "B")), af.dot(huge, huge.rename(B="C"), "A")):
        with pytest.raises(af.DeviceError, match="out of memory"):
            af.executor(output, device=each_skeleton)()


def test_an_array_too_large_to_copy_is_refused():
    with pytest.raises(af.Error, match="does not fit in memory"):
        af.constant(np.broadcast_to(np.float32(0), (2**29, 2**29)), ("A", "B"))


def test_too_many_nodes_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "MOST_NODES", 100)
    x = af.placeholder({})
    with pytest.raises(af.Error, match="nodes, and the limit is 100"):
        af.executor(sum([x] * 200), x)


def test_the_cache_of_plans_is_bounded_and_keeps_the_busy_ones():
    x = af.placeholder({"N": None})
    run = af.executor(x + 1, x, specialize=True)
    plans = []
    for length in range(2, 3 * executor._MOST_PROGRAMS):
        plans.append(weakref.ref(run.plan_for((length,))))
        plans.append(weakref.ref(run.plan_for((1,))))
    gc.collect()
    assert len({plan() for plan in plans} - {None}) == executor._MOST_PROGRAMS
    assert plans[1]() is run.plan_for((1,))


def test_a_dropped_executor_leaves_nothing_behind(device):
    own = device.imitating()
    x, w = af.placeholder({"A": 9, "B": 7}), af.variable(np.ones(7), "B")
    run = af.executor(af.sum(af.softmax(x * w, "B"), "A") + af.constant(np.arange(7.0), "B"), x, device=own)
    run(np.ones((9, 7)))
    assert own.scratch and own.constants
    watched = [weakref.ref(each) for each in (run, run.plan, x, w)]
    del run, x, w
    gc.collect()
    assert all(each() is None for each in watched) and not own.scratch and not own.constants


def test_built_kernels_go_with_the_last_program_that_uses_them(device, monkeypatch):
    own, x = device.imitating(), af.placeholder({"A": None})
    own.binaries, own.latest_binaries = weakref.WeakValueDictionary(), deque(maxlen=1)
    monkeypatch.setattr(executor, "_MOST_PROGRAMS", 2)
    with af.executor(x + 1, x, device=own, specialize=True) as run:
        for length in range(2, 7):
            run(np.ones(length))
        assert len(own.binaries) == 2
    assert len(own.binaries) == 1
