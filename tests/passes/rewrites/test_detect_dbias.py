import itertools

import pytest
from compiling import CPU, GPU, WINDOW, Leaves, after, check, nodes_of, planned

import axfuse as af
from axfuse.graph.primitives.contraction import BiasGradient, Contract
from axfuse.passes.rewrites.detect_dbias import detect_dbias

make = Leaves()
x, w, b = make.data(N=4, C=3, H=4, W=4), make.weight(K=4, C=3, R=3, S=3), make.weight(K=4)
y, delta = af.conv(x, w, "C", WINDOW, pad=1), make.data(N=4, K=4, H=4, W=4)
dw, db = af.grad(y, w, delta), af.sum(delta, ("N", "H", "W"))


def gradients(layer, weights, dtype="float32"):
    bias = make.weight(dtype, K=layer.axes["K"].length)
    return af.grad(layer + bias, [weights, bias], make.data(dtype, **dict(zip(layer.axes.names, layer.shape))))


def conv_gradients(data=x, dtype="float32", lengths=None, **options):
    weights = make.weight(dtype, **lengths or {"K": 4, "C": 3, "R": 3, "S": 3})
    return gradients(af.conv(data, weights, "C", WINDOW, **options), weights, dtype)


dense = make.weight(K=5, C=3)
FOUND = {
    "written by grad": conv_gradients(),
    "written by the user": [dw, db],
    "strided and dilated": conv_gradients(stride=2, dilation=2, pad=2),
    "grouped": conv_gradients(make.data(N=3, C=4, H=4, W=4), lengths={"K": 6, "C": 2, "R": 3, "S": 3}, groups=2),
    "one tap, padded": conv_gradients(lengths={"K": 8, "C": 3, "R": 1, "S": 1}, pad=1),
    "a batch of one": conv_gradients(make.data(N=1, C=3, H=5, W=5)),
    "half precision": conv_gradients(make.data("float16", N=2, C=3, H=5, W=5), "float16"),
    "dot": gradients(af.dot(x, dense, "C"), dense),
    "dot with the weights on the left": gradients(af.dot(dense, x, "C"), dense),
    "renamed": [dw, af.sum(delta.rename(K="H", H="K"), ("N", "K", "W"))],
    "reordered": [dw, af.sum(delta.order(*"WKNH"), ("H", "W", "N"))],
    "merged": [dw, af.sum(af.merge(delta, ("H", "W"), "P"), ("N", "P"))],
    "a summed axis of length 1": [dw, af.sum(af.broadcast(delta, {"D": 1}), ("N", "D", "H", "W"))],
    "a kept axis of length 1": [dw, af.sum(af.broadcast(delta, {"D": 1}), ("N", "H", "W"))],
    "written twice": [dw, db, af.sum(delta.order(*"KNHW"), ("W", "H", "N")) * 2],
}
LEFT_ALONE = {
    "too few axes": [dw, af.sum(delta, ("H", "W"))],
    "too many axes": [dw, af.sum(delta, ("N", "K", "H", "W"))],
    "another axis of the same length is kept": [dw, af.sum(delta, ("N", "K", "W"))],
    "another axis is kept under the channels' name": [dw, af.sum(delta.rename(K="H", H="K"), ("N", "H", "W"))],
    "a maximum": [dw, af.max(delta, ("N", "H", "W"))],
    "another tensor": [dw, af.sum(make.data(N=4, K=4, H=4, W=4), ("N", "H", "W"))],
    "a function of delta": [dw, af.sum(delta * 2, ("N", "H", "W"))],
    "a slice": [dw, af.sum(delta[{"H": slice(1, None)}], ("N", "H", "W"))],
    "a repetition": [dw, af.sum(af.broadcast(delta, {"D": 2}), ("N", "D", "H", "W"))],
    "the data": [dw, af.sum(x, ("N", "H", "W"))],
    "no filter gradient": [af.grad(y, x, delta), db],
    "the data depends on the sum": [af.grad(af.conv(x * af.sum(db, "K"), w, "C", WINDOW, pad=1), w, delta), db],
}


@pytest.mark.parametrize("case", FOUND)
def test_fires_once(case):
    plan = planned(FOUND[case])
    assert plan.rewrites["detect_dbias"] == 1
    roots = after(plan, "detect_dbias")
    assert len(nodes_of(roots, BiasGradient)) == 1
    again, count = detect_dbias(roots, plan.context)
    assert count == 0 and all(new is old for new, old in zip(again, roots))


def test_the_sums_are_right(each_skeleton):
    check([output for outputs in FOUND.values() for output in outputs], each_skeleton)


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_does_not_fire(case):
    assert planned(LEFT_ALONE[case]).rewrites["detect_dbias"] == 0


def test_any_axis_order():
    for order in itertools.permutations("NKHW"):
        shuffled = make.data(**dict.fromkeys(order, 4))
        assert planned(af.grad(y + b, [w, b], shuffled)).rewrites["detect_dbias"] == 1, order


@pytest.mark.parametrize("target", [CPU, GPU])
def test_delta_is_read_once_for_both(target):
    assert sum(delta in set(kernel.arguments) for kernel in planned([dw, db], target=target).kernels) == 1
    assert len(planned([dw, db], target=target, disable=("detect_dbias",)).optimised.groups) == 2


def test_a_sum_is_claimed_by_one_conv_only():
    other = make.weight(K=4, C=3, R=1, S=1)
    plan = planned(af.grad(y + af.conv(x, other, "C", WINDOW) + b, [w, other, b], delta))
    assert sorted(node.op.sums_right for node in nodes_of(plan.roots, Contract)) == [False, True]
    assert detect_dbias(after(plan, "detect_dbias"), plan.context)[1] == 0


def test_each_layer_of_a_network():
    second, shift = make.weight(K=5, C=4, R=3, S=3), make.weight(K=5)
    z = af.conv(af.relu(y + b).rename(K="C"), second, "C", WINDOW) + shift
    assert planned(af.grad(af.sum(z * z, z.axes.names), [w, b, second, shift])).rewrites["detect_dbias"] == 2


def test_the_second_result_keeps_the_line_of_the_sum():
    (second,) = nodes_of(after(planned([dw, db]), "detect_dbias"), BiasGradient)
    assert second.origin == db.origin
