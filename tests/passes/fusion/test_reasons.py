"""Why two kernels were not fused, as the dump reports it."""

import json

import pytest
from compiling import WINDOW, Leaves

import axfuse as af
from axfuse.runtime.distributed.sharding import preview

make = Leaves()
x, other, image = make.data(N=64, C=48), make.data(N=64, C=48), make.data(N=2, H=8, W=8, C=16)
rows = make.data("int32", N=64)
product, second = (af.dot(operand, make.weight(C=48, K=32), "C") for operand in (x, other))


def reasons(plan):
    """Checks that each pair of neighbouring kernels has one reason, which speaks of their own nodes."""
    kernels = json.loads(af.dump(plan, format="json"))["kernels"]
    made_by = {node: number for number, kernel in enumerate(kernels) for node in kernel["outputs"]}
    for kernel in kernels:
        neighbours = {made_by[node] for node in kernel["inputs"] if node in made_by}
        assert sorted(each["kernel"] for each in kernel["unfused"]) == sorted(neighbours)
        for each, line in zip(kernel["unfused"], kernel["refusals"], strict=True):
            assert each["reader"] in kernel["nodes"] and made_by[each["operand"]] == each["kernel"]
            assert line == f"not fused with kernel {each['kernel']}: {each['reason']}"
    return "\n".join(each["reason"] for kernel in kernels for each in kernel["unfused"])


CASES = {
    "is a reduction, and kernel 1 is a contraction": af.sum(product, "K"),
    "is a contraction, which always starts": af.dot(af.relu(product), make.weight(K=32, J=32), "K"),
    "runs in every call, and kernel 0 only after": x * af.exp(make.weight(C=48)),
    "joined the kernel that makes another of its operands": product * second,
    "other work-items": product + af.flip(product, "K"),
    "already reduces in other loops": af.sum(af.softmax(x, "C"), "N"),
    "one for one": af.broadcast(product, {"N": 64, "K": 32, "C": 48}) * other,
    "would have to follow a scatter": af.tanh(af.grad(af.sum(af.take(x, rows.rename(N="M"), "N"), ("M", "C")), x)),
}


@pytest.mark.parametrize("expected", CASES)
def test_the_reason_is_the_true_one(expected):
    assert expected in reasons(af.executor(CASES[expected], x, other, rows).plan)


def test_every_neighbour_in_a_training_step_has_a_reason(each_skeleton):
    filters = [make.weight(K=16, C=16, R=3, S=3) for _ in range(2)]
    y = image
    for w in filters:
        y = af.softmax(af.conv(y, w, "C", WINDOW, pad=1), "K").rename(K="C") + y
    loss = af.sum(y * y, y.axes.names)
    updates = {w: w - gradient for w, gradient in zip(filters, af.grad(loss, filters))}
    step = af.executor(loss, image, updates=updates, device=each_skeleton)
    assert "is a contraction" in reasons(step.plan)
    assert "after the ranks have exchanged it" in reasons(preview(step, "N", 2, [image.shape]))


def test_a_disabled_pass_is_named():
    assert "fuse_kernels is disabled" in reasons(af.executor(af.tanh(x) + 1, x, disable="fuse_kernels").plan)
