"""Launches that go past pyopencl."""

import numpy as np
import pytest
from compiling import values

import axfuse as af


@pytest.fixture
def eventless(device):
    return device.imitating(quirks=(*device.target.quirks, "costly_events"), watchdog=False)


def softmax_on(device):
    x = af.placeholder({"N": None, "C": 300})
    return af.executor(af.softmax(x, "C") - af.mean(x, "N"), x, device=device)


def test_they_follow_each_call_s_lengths(device, eventless):
    f, plain = softmax_on(eventless), softmax_on(device)
    for rows in (40, 700, 33):
        np.testing.assert_array_equal(f(values((rows, 300))), plain(values((rows, 300))))


def test_a_refusal_is_reported(eventless):
    f, data = softmax_on(eventless), values((40, 300))
    f(data)
    plan = f.plan_for(data)
    plan.runnable.ready(plan.values).replay.launches[0].group_size = (2**30,)
    with pytest.raises(af.DeviceError):
        f(data)
