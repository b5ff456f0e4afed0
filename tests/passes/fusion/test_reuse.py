"""Results that take the memory of an operand."""

import numpy as np
import pytest
from compiling import CPU, GPU, Leaves, check, planned

import axfuse as af
from axfuse.passes.fusion import reuse


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(reuse, "_WORTH_REUSING", 2**10)


def reused(plan):
    return [old.shape for group in plan.optimised.groups for old in group.reuses]


def classifier(classes):
    """The gradient needs a further kernel, which finds the weight of each row."""
    new = Leaves()
    x, w, labels = new.data(N=24, C=8), new.weight(K=classes, C=8), new.given(np.arange(24) * 5 % classes, "N")
    logits = af.dot(x, w, "C")
    costs = af.cross_entropy(logits, labels, "K", ignore_index=5)
    loss = af.mean(costs, "N")
    return logits, [loss, *af.grad(loss, [x, w])]


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
def test_the_logits_give_way_to_their_gradient_in_the_one_kernel_that_reads_them(target):
    plan = planned(classifier(203)[1], target=target)
    (group,) = (group for group in plan.optimised.groups if group.reuses)
    ((logits, gradient),) = group.reuses.items()
    assert logits.shape == (24, 203) and [x for x in plan.optimised.groups if logits in set(x.inputs)] == [group]
    assert [slot.offsets[logits] == slot.offsets[gradient] for slot in plan.slots if logits in slot.offsets] == [True]


def test_the_gradients_are_right(each_skeleton):
    check(classifier(203)[1], each_skeleton)


def test_an_operand_that_another_kernel_may_still_read_is_kept():
    logits, outputs = classifier(203)
    assert not reused(planned([*outputs, af.dot(logits, Leaves().weight(K=203, J=8), "K")]))
