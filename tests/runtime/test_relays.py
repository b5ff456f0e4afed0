"""Brief launches that run as one give the same bits as they do one by one."""

import numpy as np
import pytest
from compiling import values

import axfuse as af
from axfuse.codegen.program import Loop
from axfuse.runtime.build.cpu_relay import CpuRelay
from axfuse.runtime.build.gpu_relay import GpuRelay

RELAYING = {"slow_launches", "no_command_buffers"}


@pytest.fixture
def relaying(device):
    if RELAYING.isdisjoint(device.target.quirks):
        pytest.skip("this device has no relays")
    return device


def one_by_one(device):
    return device.imitating(quirks=tuple(name for name in device.target.quirks if name not in RELAYING))


def layers(device, count):
    """Each has weights of its own, and kernels of one work-item and of many."""
    x = h = af.placeholder({"T": None, "C": 192})
    for number in range(count):
        w = af.constant(values((192, 192), seed=number), ("C", "K"))
        h = af.softmax(af.dot(h, w, "C"), "T").rename(K="C") + h
    return af.executor(h, x, device=device)


def launched(f):
    return list(f.plan_for((2, 192)).runnable.launched.launches())


@pytest.mark.parametrize("units", [1, 2, 37, 1000])
def test_more_members_than_fit_the_device_give_the_same_bits(relaying, units):
    if units > 100 and relaying.is_cpu:
        pytest.skip("only a GPU has so many")
    f, plain = layers(relaying.imitating(units=units), 6), layers(one_by_one(relaying.imitating(units=units)), 6)
    for rows in (40, 17, 40, 300, *[33] * 20):
        np.testing.assert_array_equal(f(values((rows, 192))), plain(values((rows, 192))))
    assert len(launched(f)) < len(launched(plain))


def test_runs_end_where_the_parameters_or_the_source_would_be_too_many(relaying, monkeypatch):
    data = values((2, 192))
    wanted, whole = layers(one_by_one(relaying), 9)(data), layers(relaying, 9)
    np.testing.assert_array_equal(whole(data), wanted)
    assert len(launched(whole)) == 1
    for name, most in (("most_pointers", 8), ("most_source", 6000)):
        with monkeypatch.context() as patch:
            patch.setattr(CpuRelay if relaying.is_cpu else GpuRelay, name, most)
            f = layers(relaying, 9)
            np.testing.assert_array_equal(f(data), wanted)
            assert len(launched(f)) > 1


@pytest.mark.parametrize("units", [2, 37])
def test_loops_run_inside_a_relay_for_any_number_of_trips(relaying, units):
    xs, goal = af.placeholder({"T": None, "C": 70}), af.placeholder({}, "int32")
    zeros, nothing = af.full({"C": 70}, 0.0), af.full({}, 0, "int32")
    (a, b), stack = af.scan(lambda h, x: ((af.tanh(h[1] + x), h[0]), h[0] * x), (zeros, zeros + 1), xs, "T", True)
    count, c = af.while_loop(lambda s: s[0] < goal, lambda s: (s[0] + 1, af.sin(s[1]) + b), (nothing, a))
    outputs = [stack, count, af.cond(goal % 2 == 0, lambda: c * 2, lambda: af.softmax(c, "C"))]
    devices = relaying.imitating(units=units), one_by_one(relaying.imitating(units=units))
    f, plain = (af.executor(outputs, xs, goal, device=each) for each in devices)
    for steps, trips in [(9, 0), (2, 1), (0, 2), (1501, 1024), (40, 1025), (7, 2051)]:
        for found, wanted in zip(*(each(values((steps, 70)), trips) for each in (f, plain))):
            np.testing.assert_array_equal(found, wanted)
    loops = [step for step in f.plan_for((9, 70), ()).runnable.launched.steps if isinstance(step, Loop)]
    assert sorted(loop.limit or 0 for loop in loops) == [0, 1, 1, 1]
    assert not any(loop.stacks for loop in loops)
