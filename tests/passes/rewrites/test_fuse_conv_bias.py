import pytest
from compiling import WINDOW, Leaves, after, as_graph, nodes_of, planned
from fuzz.oracle import Oracle

import axfuse as af
from axfuse.graph.primitives.contraction import Contract
from axfuse.passes.rewrites.fuse_conv_bias import fuse_conv_bias
from axfuse.runtime.reference import evaluate

make = Leaves()
x, w, b = make.data(N=2, C=3, H=6, W=6), make.weight(K=6, C=3, R=3, S=3), make.weight(K=6)
y = af.conv(x, w, "C", WINDOW, pad=1)
dense = make.weight(K=6, C=3, H=6, W=6)

FUSED = {
    "conv": y + b,
    "bias on the left": b + y,
    "dot": af.dot(x, dense, ("C", "H", "W")) + b,
    "dot with the weights on the left": af.dot(dense, x, ("C", "H", "W")) + b,
    "renamed": y.rename(K="C") + b.rename(K="C"),
    "reordered": y.order("W", "K", "N", "H") + b,
    "names exchanged, then reordered": y.rename(K="H", H="K").order("N", "K", "W", "H") + b.rename(K="H"),
    "broadcast by hand": af.broadcast(b, y.axes) + y,
    "computed bias": y + af.tanh(b) * 2,
    "bias from the call": y + make.data(K=6),
    "grouped": af.conv(x, make.weight(K=6, C=1, R=3, S=3), "C", WINDOW, groups=3) + b,
    "strided": af.conv(x, w, "C", WINDOW, stride=2) + b,
    "transposed": af.conv_transpose(x, w, "C", WINDOW) + b,
    "transposed, with a stride": af.conv_transpose(x, make.weight(K=6, C=3, R=4, S=4), "C", WINDOW, 2, pad=1) + b,
    "transposed, to an odd length": af.conv_transpose(x, w, "C", WINDOW, stride=2) + b,
    "only the first of two": y + b + make.weight(K=6),
}
LEFT_ALONE = {
    "along a spatial axis of the same length": y + make.weight(H=6),
    "along the batch": y + make.weight(N=2),
    "along channels and more": y + make.weight(K=6, W=6),
    "residual": y + make.data(N=2, K=6, H=6, W=6),
    "a spatial axis under the channels' name": y.rename(K="H", H="K") + b,
    "the plain result is an output": [y + b, y],
    "the plain result is read": [y + b, af.relu(y)],
    "the plain result is read through a view": [y.rename(K="C") + b.rename(K="C"), af.sum(y.order(*"WHKN"), "N")],
    "two biases on one result": [y + b, y + make.weight(K=6)],
    "an equal conv is read": [y + b, af.conv(x, w, "C", WINDOW, pad=1) * 2],
    "after an activation": af.relu(y) + b,
    "after padding": af.pad(y, {"H": 1}) + b,
    "some channels are dropped": y[{"K": slice(1, None)}] + make.weight(K=5),
    "the result is repeated": af.broadcast(y, {"J": 2}) + make.weight(J=2),
    "a product": y * b,
}


@pytest.mark.parametrize("case", FUSED)
def test_fires(case):
    plan = planned(FUSED[case])
    assert plan.rewrites["fuse_conv_bias"] == 1
    assert [node.op.biased for node in nodes_of(after(plan, "fuse_conv_bias"), Contract)] == [True]
    assert fuse_conv_bias(after(plan, "fuse_conv_bias"), plan.context)[1] == 0


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_does_not_fire(case):
    assert planned(LEFT_ALONE[case]).rewrites["fuse_conv_bias"] == 0


def test_can_be_disabled():
    plan = planned(y + b, disable=("fuse_conv_bias",))
    assert plan.rewrites["fuse_conv_bias"] == 0
    assert not any(node.op.biased for node in nodes_of(plan.roots, Contract))


def test_fires_in_training():
    loss = af.sum(af.tanh(y + b), y.axes.names)
    assert planned([loss, *af.grad(loss, [x, w, b])]).rewrites["fuse_conv_bias"] == 1


def test_the_fused_op_has_the_same_gradients():
    (fused,) = after(planned(y + b), "fuse_conv_bias")
    upstream = make.data(N=2, K=6, H=6, W=6)
    roots, given = as_graph(af.grad(y + b, [x, w, b], upstream)).bound()
    Oracle(roots, given).check(evaluate(af.grad(fused, [x, w, b], upstream), given), "gradients")
