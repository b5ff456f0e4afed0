"""What `grad` does with a graph's structure. Each op's own rule is tested with the op."""

import warnings

import numpy as np
import pytest

import axfuse as af
from axfuse import nn

engines = pytest.mark.parametrize("engine", [af.reference, af.executor])


@pytest.mark.slow
@engines
def test_ten_thousand_chained_adds_build_print_differentiate_and_run(engine):
    y = x = af.placeholder({"L": None})
    for _ in range(10_000):
        y = y + x
    assert repr(y) == "<add (L=None) float32>"
    value, slope = engine([y, af.grad(af.sum(y, "L"), x)], x)([1, 2])
    assert (value.tolist(), slope.tolist()) == ([10_001, 20_002], [10_001, 10_001])


@engines
def test_a_value_used_twice_at_every_level_takes_linear_time(engine):
    y = x = af.placeholder({})
    for _ in range(100):
        y = y + y
    assert engine([y, af.grad(y, x)], x)(1) == [2.0**100, 2.0**100]


@engines
def test_equal_variables_stay_apart(engine):
    a, b = af.variable(3.0), af.variable(3.0)
    assert engine([*af.grad(a + b, [a, b]), *af.grad(a * a, [a, b])])() == [1, 1, 6, 0]


@engines
def test_stop_gradient_and_integers_block_a_path(engine):
    x = af.variable(3.0)
    assert engine(af.grad(x * af.stop_gradient(x) + x.astype("int32").astype("float32"), x))() == 3


@engines
def test_a_target_may_be_any_node(engine):
    x = af.variable(3.0)
    middle = x * 2
    assert engine(af.grad(middle * middle, [middle, x]))() == [12, 24]


@engines
def test_a_table_used_twice_gets_both_gradients(engine):
    table = af.variable([[1.0, 2.0], [3.0, 4.0]], ("V", "D"))
    logits = af.dot(af.take(table, af.constant(1), "V"), table, "D")
    np.testing.assert_array_equal(engine(af.grad(af.sum(logits, "V"), table))(), [[3, 4], [7, 10]])


def test_gradients_have_the_structure_of_their_targets():
    a, b = af.variable(2.0), af.variable(3.0)
    found = af.grad(a * b, {"first": a, "rest": [(b, None)]})
    assert found["rest"][0][1] is None and isinstance(found["rest"][0], tuple)
    assert af.reference([found["first"], found["rest"][0][0]])() == [3, 2]
    for flat in ((a, b), {"a": a, "b": b}.values(), iter([a, b])):
        assert af.reference([*af.grad(a * b, flat), a])() == [3, 2, 2]
    assert isinstance(af.grad(a * b, (a, b)), list)
    with pytest.raises(af.Error, match=r"model.parameters\(\)"):
        af.grad(a, nn.PReLU())


@pytest.mark.parametrize(
    "derive", [lambda w: w.order("C", "K"), lambda w: w[{"K": 0}], lambda w: w.astype("float16"), lambda w: w * 2]
)
def test_a_value_that_the_loss_never_read_is_warned_of(derive):
    w = af.variable(np.ones((2, 3)), ("K", "C"))
    read = derive(w)
    loss = af.sum(read, read.axes.names)
    with pytest.warns(UserWarning, match="the loss never read it") as caught:
        af.grad(loss, derive(w))
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        af.grad(loss, [read, w, af.variable(1.0)])


@engines
def test_a_custom_gradient_replaces_the_chain_rule(engine):
    x, outside = af.variable([0.4, 1.6], "N"), af.variable(3.0)
    calls = []

    def backward(upstream, result, x, gain, times):
        calls.append(times)
        return upstream * gain * times, af.sum(upstream * result, "N"), None

    rounded = af.custom_gradient(lambda x, gain, times: af.round(x) * gain * outside, backward)
    gain = af.variable(2.0)
    y = rounded(x, gain, 5)
    found = engine([y, *af.grad(af.sum(y, "N"), [x, gain, outside])])()
    assert [each.tolist() for each in found] == [[0, 12], [10, 10], 12, 4]
    assert calls == [5]


def test_a_custom_gradient_can_be_differentiated_again():
    grow = af.custom_gradient(af.exp, lambda upstream, result, x: upstream * result * 2)
    x = af.variable(0.0)
    assert af.reference(af.grad(af.grad(grow(x), x), x))() == 4


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda g, y, a, b: g, "each of its 2 inputs, but gave 1"),
        (lambda g, y, a, b: (g, g), r"input 1 of custom .* Sum over \('N',\)"),
        (lambda g, y, a, b: (1.0, None), "needs a tensor"),
    ],
)
def test_a_backward_function_that_does_not_fit(backward, message):
    a, b = af.variable([1.0, 2.0], "N"), af.variable(1.0)
    with pytest.raises(af.Error, match=message):
        af.grad(af.sum(af.custom_gradient(lambda a, b: a * b, backward)(a, b), "N"), [a, b])
