"""Calls in the caller's thread give the bits of launched ones."""

import sys
import threading
from collections import Counter

import numpy as np
import pytest
from compiling import values
from pyopencl.array import to_device

import axfuse as af
from axfuse.runtime.device.calling_thread import can_run_kernels
from axfuse.runtime.launch.direct import Account, DirectLaunch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="calls are direct only on Linux")


@pytest.fixture
def direct_runs(device, monkeypatch):
    """Makes every call direct, and counts its relays, and the launches among them that were for learning addresses."""
    if "slow_launches" not in device.target.quirks or device.target.gpu or not device.shares_memory:
        pytest.skip("this device has no direct calls")
    counts = Counter()
    for name in ("run", "_launch_for_addresses"):
        method = getattr(DirectLaunch, name)
        monkeypatch.setattr(DirectLaunch, name, lambda *given, m=method: counts.update([m.__name__]) or m(*given))
    monkeypatch.setattr(Account, "favours_direct", lambda self: True)
    yield counts
    assert counts["run"] >= 2 * counts["_launch_for_addresses"] > 0


@pytest.fixture
def both_ways(device, direct_runs, monkeypatch):
    def run(make, calls):
        results = []
        for direct in (False, True):
            monkeypatch.setattr(Account, "favours_direct", lambda self, direct=direct: direct)
            f = make(device)
            results.append([[each.tobytes() for each in f(*arrays)] for arrays in calls])
        return results

    return run


def twice(x):
    """In two kernels, so that there is a relay."""
    return af.cumsum(af.cumsum(x, "N"), "N")


def layer(device):
    x, w = af.placeholder({"N": None, "C": 32}), af.constant(values((32, 48)), ("C", "K"))
    return af.executor([af.softmax(af.dot(x, w, "C"), "K"), x * 2], x, device=device)


def test_changing_lengths_and_arrays_that_are_used_in_place(both_ways):
    large = values((5000, 32))
    calls = [[large[start : start + length]] for length in (20, 900, 21, 4000, 4000, 20) * 3 for start in (0, 1, 7)]
    launched, direct = both_ways(layer, calls)
    assert launched == direct


def test_variables_that_take_turns_in_two_buffers(both_ways):
    def make(device):
        x, total, rows = (
            af.placeholder({"N": 5}),
            af.variable(np.ones(5), "N"),
            af.variable(np.zeros((9, 5)), ("R", "N")),
        )
        updates = {total: total * 0.5 + twice(x), rows: af.set_slice(rows, {"R": 3}, total)}
        return af.executor([total + af.sum(rows, "R")], x, updates=updates, device=device)

    launched, direct = both_ways(make, [[values((5,), seed=seed)] for seed in range(20)])
    assert launched == direct


def test_loops_and_measured_lengths(both_ways):
    def make(device):
        x, stop = af.placeholder({"T": 40}), af.placeholder({}, "int32")
        _, grown = af.while_loop(lambda both: both[0] < stop, lambda both: (both[0] + 1, both[1] + x), (stop * 0, x))
        return af.executor([af.cumsum(grown[{"T": slice(stop)}], "T")], x, stop, device=device)

    launched, direct = both_ways(make, [[values((40,)), stop] for stop in (40, 3, 0, 2000, 17, 17, 3)])
    assert launched == direct


def test_a_bad_index_is_reported_and_forgotten(device, direct_runs):
    ids = af.placeholder({"N": 2}, "int32")
    f = af.executor(twice(af.take(af.constant(np.arange(5.0), "V"), ids, "V")), ids, device=device)
    for _ in range(3):
        with pytest.raises(af.Error, match="index 7 is out of range"):
            f([1, 7])
        assert f([4, 2]).tolist() == [4, 10]


def test_a_direct_call_waits_for_what_was_enqueued(device, direct_runs):
    x, count = af.placeholder({"N": 2**20}), af.variable(np.zeros(()), ())
    slow = af.executor(af.sum(x, "N"), x, updates={count: count + af.sum(af.exp(x), "N") / 2**20}, device=device)
    quick, zeros = (
        af.executor(twice(count + af.constant([1.0, 0], "N")), device=device),
        to_device(device.queue, np.zeros(2**20, "float32")),
    )
    for turn in range(1, 8):
        slow.enqueue(zeros)
        assert quick()[0] == turn + 1


@pytest.mark.slow
def test_code_stays_while_the_driver_loads_many_other_kernels(device, direct_runs):
    x = af.placeholder({"N": 3})
    first = af.executor(twice(x + 0.5), x, device=device)
    for length in range(140):
        assert first(np.ones(3))[0] == 1.5
        y = af.placeholder({"N": 4 + length})
        assert af.executor(y + 1, y, device=device)(np.ones(4 + length))[0] == 2


@pytest.mark.parametrize(("launched", "direct", "least", "most"), [(2e-5, 5e-6, 0.95, 1), (2e-5, 4e-4, 0, 0.01)])
def test_the_quicker_way_gets_nearly_all_calls(launched, direct, least, most):
    account, chosen = Account(), []
    for turn in range(20_000):
        chosen.append(way := account.favours_direct())
        account.enter((direct if way else launched) * (50 if turn % 500 == 0 else 1), way)
    assert least < np.mean(chosen) < most


def test_long_calls_are_never_tried():
    account = Account()
    for seconds in np.geomspace(1e-3, 1, 1000):
        account.enter(seconds, direct=False)
    assert not account.favours_direct()


def test_a_thread_with_a_small_stack_launches():
    found, usual = [], threading.stack_size(2**18)
    try:
        for size in (2**18, 2**23):
            threading.stack_size(size)
            (thread := threading.Thread(target=lambda: found.append(can_run_kernels()))).start()
            thread.join()
    finally:
        threading.stack_size(usual)
    assert found == [False, True]
