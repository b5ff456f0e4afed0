"""Updates that overwrite their variables."""

import numpy as np
import pytest
from compiling import CPU, GPU, Leaves, check, planned
from marks import slow

import axfuse as af
from axfuse import optim
from axfuse.passes.fusion import in_place


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(in_place, "_LARGE", 64)


def overwritten(plan):
    return {variable for group in plan.optimised.groups for variable in group.overwrites}


def training(rows, columns, **options):
    new = Leaves()
    table, w = new.weight(V=rows, C=columns), new.weight(K=rows, C=columns)
    picks = af.placeholder({"N": None}, "int32")
    loss = af.mean(af.cross_entropy(af.dot(af.take(table, picks, "V"), w, "C"), picks, "K"), "N")
    optimizer = optim.AdamW([table, w], 0.01, **options)
    return loss, picks, optimizer.minimize(loss)


def test_adam_needs_one_gradient_and_no_spare_copies():
    loss, picks, updates = training(512, 256)
    weights = 2 * 512 * 256 * 4
    assert 4 * weights <= af.executor(loss, picks, updates=updates).plan_for((4,)).peak_bytes < 4.6 * weights


@pytest.mark.parametrize("options", [{}, slow({"clip_norm": 0.1, "loss_scale": optim.LossScale()})])
def test_steps_follow_the_reference_and_an_error_changes_nothing(options, each_skeleton, eager):
    loss, picks, updates = training(12, 10, **options)  # no whole number of vectors
    step, batch = af.executor(loss, picks, updates=updates, device=each_skeleton), [3, 1, 3]
    assert len(overwritten(step.plan_for((3,)).compilation)) == 6
    for _ in range(2):
        wanted = af.reference(list(updates.values()), picks)(batch)
        with pytest.raises(af.Error, match="index 12 is out of range"):
            step([3, 12, 3])
        step.profile(batch, repeats=1)
        step(batch)
        for variable, expected in zip(updates, wanted):
            np.testing.assert_allclose(variable.numpy(), expected, rtol=1e-4, atol=1e-6)


def test_every_reader_sees_the_old_values(each_skeleton, eager):
    new = Leaves()
    a, b, c, d, e, f, g = (new.weight(N=8, C=8) for _ in range(7))
    turned = c.rename(N="C", C="N")
    updates = {a: b * 2, b: a + b, c: c + turned, d: af.flip(d, "C") + 1, e: e * new.data(), f: f * 3, g: f}
    outputs = [af.sum(a, "C")]
    assert overwritten(planned(outputs, updates)) == {a, b, f}
    check(outputs, each_skeleton, updates)


@pytest.mark.parametrize("target", [CPU, GPU])
def test_an_update_stays_with_its_gradient_where_waiting_saves_little(target, eager):
    new = Leaves()
    x, w = new.data(N=4, C=8), new.weight(K=8, C=8)
    loss = af.sum(af.dot(x, w, "C") ** 2, ("N", "K"))
    assert not overwritten(planned(loss, optim.SGD([w], 0.1).minimize(loss), target))
    assert len(overwritten(planned(loss, optim.SGD([w], 0.1, momentum=0.9).minimize(loss), target))) == 2
    assert not overwritten(planned(loss, optim.Adam([w]).minimize(loss), target, disable=["sparse_updates"]))
