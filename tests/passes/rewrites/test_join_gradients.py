"""The gradients of a weight's many uses become one product."""

import numpy as np
import pytest
from compiling import Leaves, after, check, nodes_of, planned

import axfuse as af
from axfuse.graph.primitives.contraction import Contract

make = Leaves()


def recurrence(steps, batch=3, dtype="float32"):
    x, w, b = make.data(dtype, N=batch, C=8), make.weight(dtype, K=8, C=8), make.weight(dtype, K=8)
    for _ in range(steps):
        x = af.tanh(af.dot(x, w, "C") + b).rename(K="C")
    return af.sum(x * x, ("N", "C")), w, b


def filter_gradients(plan):
    return [node for node in nodes_of(after(plan, "simplify"), Contract) if node.op.filter_gradient]


@pytest.mark.parametrize("steps", [4, 17, 40])
def test_a_recurrent_layer_has_one_product_for_its_weight_and_bias(steps):
    loss, w, b = recurrence(steps)
    (product,) = filter_gradients(planned(af.grad(loss, [w, b])))
    assert product.op.sums_right


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_on_the_device_beside_another_term(each_skeleton, dtype):
    loss, w, b = recurrence(18, dtype=dtype)
    outputs = af.grad(loss + af.sum(w * w, ("K", "C")), [w, b])
    assert planned(outputs).rewrites["join_gradients"] == 2
    check(outputs, each_skeleton)


@pytest.mark.parametrize(("steps", "batch"), [(3, 3), (6, 100)], ids=["few uses", "large operands"])
def test_where_stacking_would_not_pay(steps, batch):
    loss, w, b = recurrence(steps, batch)
    assert len(filter_gradients(planned(af.grad(loss, [w, b])))) == steps


def test_uses_in_half_of_a_float32_weight_are_summed_in_float32(device):
    w, x = make.weight(K=8, C=8), make.given(np.full((1, 8), 40_000, "float16"), "N", "C")
    uses = [af.sum(af.dot(x, w.astype("float16"), "C").astype("float32"), ("N", "K")) for _ in range(4)]
    gradient = af.grad(sum(uses[1:], uses[0]), w)
    assert planned(gradient).rewrites["join_gradients"] == 1
    check(gradient, device)


def test_a_term_that_is_also_an_output_stays():
    w = make.weight(K=8, C=8)
    terms = [af.grad(af.dot(make.data(N=2, C=8), w, "C"), w, make.data(N=2, K=8)) for _ in range(5)]
    assert len(filter_gradients(planned([sum(terms[1:], terms[0]), terms[2]]))) == 2
