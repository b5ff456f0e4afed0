import math
import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from op_cases import against_torch, engines, skip_without_float64, values, vector

import axfuse as af
from axfuse.testing import assert_close

OTHERS = ("float16", "bfloat16", "float64")
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]

ANYWHERE = {
    name: (getattr(af, name), getattr(torch, name))
    for name in "abs ceil cos erf exp expm1 floor relu round sigmoid sign sin tanh trunc".split()  # noqa: SIM905
} | {
    "negative": (operator.neg, operator.neg),
    "square": (lambda x: x**2, lambda x: x**2),
    "cube": (lambda x: x**3, lambda x: x**3),
    "clip": (lambda x: af.clip(x, -1, 0.5), lambda x: x.clamp(-1, 0.5)),
    "gelu": (af.gelu, F.gelu),
    "tanh gelu": (lambda x: af.gelu(x, approximate=True), lambda x: F.gelu(x, approximate="tanh")),
    "silu": (af.silu, F.silu),
    "softplus": (af.softplus, F.softplus),
    "mish": (af.mish, F.mish),
    "elu": (lambda x: af.elu(x, 1.5), lambda x: F.elu(x, 1.5)),
    "leaky_relu": (af.leaky_relu, F.leaky_relu),
    "hard_sigmoid": (af.hard_sigmoid, lambda x: F.relu6(x + 3) / 6),  # PyTorch's own gradient is a float32 sixth
    "hard_swish": (af.hard_swish, F.hardswish),
}
POSITIVE = {name: (getattr(af, name), getattr(torch, name)) for name in ("log", "log1p", "sqrt", "rsqrt")}
POSITIVE |= {power: (lambda x, power=power: x**power,) * 2 for power in (0.5, -0.5, -1)}
ACTIVATIONS = ["relu", "sigmoid", "tanh", "gelu", "tanh gelu", "silu", "softplus", "mish", "elu", "hard_swish"]


def expect_all(case, table, x, tx, gradients):
    for ours, theirs in table.values():
        case.expect(ours(x), theirs(tx), x.axes.names, gradients)


@against_torch(cases=6, compiled=1, others=OTHERS)
def test_unary(case):
    kinks = [0, -3, 3, -1, 0.5, 1.5, -2.5]
    expect_all(case, ANYWHERE, *case.input({"L": 67}, [*kinks, *case.random.normal(0, 2, 60)]), gradients=1)
    expect_all(case, POSITIVE, *case.input({"L": 19}, case.random.uniform(0.1, 5, 19)), gradients=1)


@against_torch(cases=2, compiled=1)
def test_second_gradients_of_activations(case):
    expect_all(case, {name: ANYWHERE[name] for name in ACTIVATIONS[1:-1]}, *case.input({"L": 9}), gradients=2)


@engines
def test_activations_far_from_zero_and_at_nan(engine):
    data = np.array([-1e6, -200, -90, 90, 200, 1e6, np.nan])
    x, tx = vector(data), torch.tensor(data, requires_grad=True)
    outputs = [ANYWHERE[name][0](x) for name in ACTIVATIONS]
    found = values(engine, *outputs, *(af.grad(af.sum(y, "L"), x) for y in outputs))
    for name, value, slope in zip(ACTIVATIONS, found, found[len(outputs) :]):
        expected = ANYWHERE[name][1](tx)
        np.testing.assert_allclose(value, expected.detach(), rtol=1e-5, atol=1e-6, err_msg=name)
        np.testing.assert_allclose(slope[:-1], torch.autograd.grad(expected.sum(), tx)[0][:-1], atol=1e-5, err_msg=name)


@against_torch(cases=24, compiled=2, others=("float16", "float64"))
def test_binary_with_broadcasting(case):
    axes = case.lengths("ABC", 1, 5)
    some = {name: axes[name] for name in sorted(case.subset(axes))}
    a, ta = case.input(axes, case.random.integers(1, 12, tuple(axes.values())) / 4)  # exact, and with ties
    b, tb = case.input(some, case.random.choice([-1.5, -0.5, 0.75, 2], tuple(some.values())))
    tb = tb.view([some.get(name, 1) for name in axes])
    for op in (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow, operator.mod):
        case.expect(op(a, b), op(ta, tb), axes)
    case.expect(af.maximum(b, a), torch.maximum(tb, ta), axes)
    case.expect(af.minimum(a, b), torch.minimum(ta, tb), axes)
    case.expect(af.where(a > 1, b, a), torch.where(ta > 1, tb, ta), axes)
    case.expect(2**b - 1 / a, 2**tb - 1 / ta, axes, gradients=0)
    for op in (operator.floordiv, operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne):
        case.expect(op(a, b), op(ta, tb), axes, gradients=0)


@against_torch(cases=12, compiled=2, others=("bfloat16",))
def test_prelu(case):
    axes = case.lengths("NCHW", 1, 5)
    x, tx = case.input(axes, case.random.integers(-3, 4, tuple(axes.values())))
    slope, tslope = case.input(case.cycle({"C": axes["C"]}, {}))
    case.expect(af.prelu(x, slope), F.prelu(tx, tslope.reshape(-1)), axes)


@engines
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_is_numpys(engine, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    edges = np.array([value for value in (low, -7, -2, -1, 0, 1, 2, 7, 70, high) if value >= low], dtype)
    left, right = (grid.ravel() for grid in np.meshgrid(edges, edges))
    ops = [getattr(operator, name) for name in "add sub mul floordiv mod and_ or_ xor lshift rshift lt eq".split()]  # noqa: SIM905
    ops += [lambda a, b: ~a, lambda a, b: -a, lambda a, b: abs(a), lambda a, b: a**3]
    a, b = vector(left, dtype), vector(right, dtype)
    found = engine([*(op(a, b) for op in ops), af.maximum(a, b), af.sign(a), af.relu(a)])()
    with np.errstate(all="ignore"):
        expected = [*(op(left, right) for op in ops), np.maximum(left, right), np.sign(left), np.maximum(left, 0)]
    for number, (result, wanted) in enumerate(zip(found, expected)):
        np.testing.assert_array_equal(result, wanted, strict=True, err_msg=f"op {number}")


@engines
@pytest.mark.parametrize("source", ["bool", "int8", "uint32", "int64", "float16", "bfloat16", "float32", "float64"])
def test_casts(engine, source):
    if engine is af.executor and source == "float64":
        skip_without_float64()
    data = np.array([0, 1, 2.5, 100.75, 0.25, 127, 33.3]).astype(source)
    targets = ["bool", *INTEGERS, "float16", "bfloat16", "float32"]
    x = vector(data, source)
    for target, result in zip(targets, engine([x.astype(target) for target in targets])()):
        assert result.tolist() == data.astype(target).tolist(), target


@engines
def test_floating_point_is_not_algebra(engine):
    x = vector([math.nan, math.inf, 1])
    zero, relu, greater, rounded, saturated = values(
        engine,
        x * 0,
        af.relu(vector([math.nan, -2, 1])),
        af.maximum(2, x),
        vector([2049]).astype("float16").astype("float32"),
        vector([math.nan, 1e20, -1e20, -2.7]).astype("int32"),
    )
    assert_close(zero, [math.nan, math.nan, 0], rtol=0)
    assert_close(relu, [math.nan, 0, 1], rtol=0)
    assert_close(greater, [math.nan, math.inf, 2], rtol=0)
    assert (rounded, saturated) == ([2048], [0, 2**31 - 1, -(2**31), -2])


def test_a_half_gradient_does_not_overflow_on_the_way():
    x = vector([2**-12], "float16")  # the slope of rsqrt is -2 ** 17 here, which no half holds
    assert values(af.executor, af.grad(af.rsqrt(x), x, vector([2**-10], "float16"))) == [[-128]]


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("float16", "float32", "float32"),
        ("float16", "bfloat16", "float32"),
        ("float32", "float64", "float64"),
        ("int64", "float16", "float16"),
        ("int8", "uint8", "int16"),
        ("int64", "uint64", "int64"),
        ("bool", "uint8", "uint8"),
        ("bool", "bool", "int32"),
        ("bfloat16", 2.5, "bfloat16"),
        ("int8", 2, "int8"),
        ("int8", 2.5, "float32"),
        ("bool", 2, "int32"),
    ],
)
def test_promotion(left, right, result):
    a, b = (af.placeholder({}, each) if isinstance(each, str) else each for each in (left, right))
    assert (a + b).dtype == (b + a).dtype == result
