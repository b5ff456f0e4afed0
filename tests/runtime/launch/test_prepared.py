"""Plans share their packed weights, and never see stale ones."""

import gc

import numpy as np
import pytest
from compiling import values

import axfuse as af
from axfuse.runtime.launch.replay import Replay


@pytest.fixture
def launches(monkeypatch):
    """Counts the launches since it was last called."""
    made, launch = [], Replay.launch
    monkeypatch.setattr(Replay, "launch", lambda *arguments: made.append(1) or launch(*arguments))
    return lambda: (len(made), made.clear())[0]


@pytest.fixture
def layers(device):
    x = af.placeholder({"N": None, "A": 8})
    first, second = (af.variable(values((8,), seed=seed), "A") for seed in (1, 2))
    run = af.executor(x * af.exp(first) + af.exp(second), x, device=device.imitating(gpu=False))

    def check(rows):
        data = values((rows, 8))
        np.testing.assert_allclose(run(data), data * np.exp(first.numpy()) + np.exp(second.numpy()), atol=1e-5)

    return run, check, first


def test_a_new_shape_prepares_nothing_again(layers, launches):
    _, check, _ = layers
    check(3)
    assert launches() == 3
    check(5)
    assert launches() == 1


def test_an_assignment_redoes_only_what_depends_on_it_and_only_once(layers, launches):
    _, check, first = layers
    check(3), check(5), launches()
    first.assign(values((8,), seed=3))
    check(5)
    assert launches() == 2
    check(3)
    assert launches() == 1


def test_they_go_with_the_last_plan(layers):
    run, check, _ = layers
    check(3), check(5)
    assert len(run.device.prepared) == 2
    run.close()
    gc.collect()
    assert not run.device.prepared
    check(3)


def test_every_shape_reports_a_bad_index_among_the_weights(device):
    x, picks = af.placeholder({"N": None, "A": 2}), af.variable(np.array([0, 9], "int32"), "A")
    run = af.executor(x * af.exp(af.take(af.constant([1.0, 2.0], "V"), picks, "V")), x, device=device)
    for rows in (1, 2, 1):
        with pytest.raises(af.Error, match="index 9"):
            run(np.ones((rows, 2)))


def test_size_classes_share_their_packed_weights(device):
    x, avx2 = af.placeholder({"N": None, "K": 96}), device.imitating(gpu=False, vector_width=8, vector_registers=16)
    run = af.executor(af.dot(x, af.variable(values((96, 96)), ("K", "C")), "K"), x, device=avx2)
    few, many = (run.plan_for((rows, 96)).program for rows in (50, 5000))
    assert run.compilations == 2
    assert few.kernels[few.setup[0].kernel] == many.kernels[many.setup[0].kernel]
