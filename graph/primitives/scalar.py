"""The table of scalar ops. A new one is a row here and a line in elementwise.py.

`c` is an OpenCL expression that holds for scalars and vectors alike: {0}, {1}... are the operands, {T} is
their type and {f} the suffix of a float literal. `grad(g, y, *operands)` gives one gradient for each operand.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from axfuse.graph.dtypes import carried
from axfuse.graph.primitives.leaves import ones_like
from axfuse.graph.tensor import Op, Tensor


@dataclass(frozen=True, eq=False)
class ScalarOp:
    name: str
    c: str
    numpy: Callable[..., Any] = field(repr=False)
    grad: Callable[..., Any] | None = field(default=None, repr=False)
    c_integer: str | None = None  # where `c` holds for floats only
    domain: Literal["number", "float", "bits"] = "number"  # "float" converts integers; "bits" refuses floats
    compares: bool = False  # the result is bool
    exact: bool = False  # the result never needs rounding to the operands' type
    cost: int = 1  # in additions, roughly


@dataclass(frozen=True)
class Map(Op):
    """A scalar op at each position. Every input has the result's lengths."""

    scalar: ScalarOp

    @property
    def label(self) -> str:
        return self.scalar.name

    def gradients(self, node: Tensor, upstream: Tensor, positions: Sequence[int]) -> list[Tensor | None]:
        if self.scalar.grad is None:
            return [None] * len(positions)
        values = [upstream, node, *node.inputs]
        if self.scalar.domain == "float":  # these rules take several steps, and a half should round only once
            values = [value.astype(carried(value.dtype)) for value in values]
        found = self.scalar.grad(*values)
        parts = [found[position] if isinstance(found, tuple) else found for position in positions]
        return [None if part is None else part.astype(node.inputs[n].dtype) for part, n in zip(parts, positions)]


def applies(node: Tensor, *scalars: ScalarOp) -> bool:
    """Whether `node` is a map of one of `scalars`."""
    return type(node.op) is Map and node.op.scalar in scalars


def _apply(scalar: ScalarOp, *inputs: Tensor) -> Tensor:
    return Tensor(Map(scalar), inputs, inputs[-1].axes, inputs[-1].dtype)


def _only(condition: Tensor, g: Tensor) -> Tensor:
    """`g` where `condition` holds and zero elsewhere, even where `g` is not finite."""
    return _apply(KEEP, condition, g)


def _share(g: Tensor, wins: Tensor, tie: Tensor) -> Tensor:
    return _apply(WHERE, tie, g * 0.5, _only(wins, g))


def _math(name: str, numpy: Callable[..., Any], grad: Callable[..., Any], c: str = "", cost: int = 16) -> ScalarOp:
    return ScalarOp(name, c or name + "({0})", numpy, grad, domain="float", cost=cost)


def _rounding(name: str, function: str, numpy: Callable[..., Any]) -> ScalarOp:
    return ScalarOp(name, function + "({0})", lambda x: numpy(x).astype(x.dtype), c_integer="{0}", exact=True)


def _comparison(name: str, symbol: str, numpy: Callable[..., Any]) -> ScalarOp:
    return ScalarOp(name, f"{{0}} {symbol} {{1}}", numpy, compares=True)


def _bitwise(name: str, symbol: str, numpy: Callable[..., Any]) -> ScalarOp:
    return ScalarOp(name, f"{{0}} {symbol} {{1}}", numpy, domain="bits")


def _erf(x: np.ndarray) -> np.ndarray:
    return np.vectorize(math.erf, otypes=[np.float64])(x)


def _erfc(x: np.ndarray) -> np.ndarray:
    return np.vectorize(math.erfc, otypes=[np.float64])(x)


def _gelu_slope(x: np.ndarray) -> np.ndarray:
    return 0.5 * _erfc(x * -math.sqrt(0.5)) + x * np.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5


def _gelu_curvature(x: Tensor) -> Tensor:
    bell = _apply(EXP, x * x * -0.5) * (2 * math.pi) ** -0.5
    return 2 * bell - x * (x * bell)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def sigmoid_slope(x: Tensor) -> Tensor:
    """A sigmoid that is close to 1 has rounded away its distance from 1, so the slope is made from the input."""
    return _apply(_SIGMOID_SLOPE, x, _apply(EXP, -abs(x)))


def _silu_curvature(x: Tensor) -> Tensor:
    return sigmoid_slope(x) * (2 - x * _apply(TANH, x * 0.5))


def _power_gradients(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Where a gradient is 0 by convention, its formula gets a base of 1, so that the next derivative is no NaN."""
    to_base = _only(b != 0, g * b * _apply(WHERE, b == 0, ones_like(a), a) ** (b - 1))
    return to_base, g * y * _apply(LOG, _apply(WHERE, (a == 0) & (b >= 0), ones_like(a), a))


# The code generator writes these three itself, since their operands differ in type.
CAST = ScalarOp("cast", "", np.asarray, lambda g, y, x: g.astype(x.dtype))
WHERE = ScalarOp("where", "", np.where, lambda g, y, c, a, b: (None, _only(c, g), _only(~c, g)), exact=True)
KEEP = ScalarOp("keep", "", lambda c, x: np.where(c, x, 0), lambda g, y, c, x: (None, _only(c, g)), exact=True)
# The second operand only decides when the first is read.
AFTER = ScalarOp("after", "{0}", lambda x, _: x, lambda g, y, x, _: (g, None), exact=True, cost=0)

ADD = ScalarOp("add", "{0} + {1}", np.add, lambda g, y, a, b: (g, g))
SUBTRACT = ScalarOp("subtract", "{0} - {1}", np.subtract, lambda g, y, a, b: (g, -g))
MULTIPLY = ScalarOp("multiply", "{0} * {1}", np.multiply, lambda g, y, a, b: (g * b, g * a))
DIVIDE = ScalarOp("divide", "{0} / {1}", np.divide, lambda g, y, a, b: (g / b, -g * y / b), domain="float", cost=3)
NEGATIVE = ScalarOp("negative", "-{0}", np.negative, lambda g, y, x: -g)
FMA = ScalarOp("fma", "fma({0}, {1}, {2})", lambda a, b, c: a * b + c)  # only the compiler makes these
POWER = _math("power", np.power, _power_gradients, "pow({0}, {1})", cost=48)
FMOD = _math("fmod", np.fmod, lambda g, y, a, b: (g, -g * _apply(TRUNC, a / b)), "fmod({0}, {1})")
# The divisor is never 0 or -1 here: elementwise.py sees to that.
QUOTIENT = ScalarOp("quotient", "{0} / {1}", lambda a, b: (a - np.fmod(a, b)) // b, domain="bits", cost=8)

# OpenCL's max is undefined for NaN and fmax drops it, so these compare.
MAXIMUM = ScalarOp(
    "maximum",
    "({0} > {1}) | ({0} != {0}) ? {0} : {1}",
    np.maximum,
    lambda g, y, a, b: (_share(g, a > b, a == b), _share(g, b > a, a == b)),
    c_integer="max({0}, {1})",
    exact=True,
)
MINIMUM = ScalarOp(
    "minimum",
    "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
    np.minimum,
    lambda g, y, a, b: (_share(g, a < b, a == b), _share(g, b < a, a == b)),
    c_integer="min({0}, {1})",
    exact=True,
)
ABSOLUTE = ScalarOp(
    "abs", "fabs({0})", np.abs, lambda g, y, x: g * _apply(SIGN, x), c_integer="as_{T}(abs({0}))", exact=True
)
SIGN: ScalarOp = ScalarOp(
    "sign", "{0} > ({T})0 ? ({T})1 : {0} < ({T})0 ? ({T})-1 : {0}", np.sign, exact=True
)  # OpenCL's sign(NaN) is 0
FLOOR = _rounding("floor", "floor", np.floor)
CEIL = _rounding("ceil", "ceil", np.ceil)
ROUND = _rounding("round", "rint", np.round)
# Added to 1.5 * 2 ** 23, a number is rounded to an integer that stands in the last bits. NaN gives the lower bound.
ROUND_WITHIN = ScalarOp(
    "round_within",
    "as_{U}((({0} > {1} ? {0} : {1}) < {2} ? ({0} > {1} ? {0} : {1}) : {2}) + 0x1.8p23f) - 0x4b400000u",
    lambda x, low, high: np.rint(np.fmin(np.fmax(x, low), high)).astype(np.int32).astype(np.uint32),
    cost=4,
)
# A division, given the divisor's rounded inverse too. It is rounded correctly unless a step leaves the normal range.
DIVIDE_BY_INVERSE = ScalarOp(
    "divide_by_inverse", "fma(fma(-{0} * {2}, {1}, {0}), {2}, {0} * {2})", lambda x, d, _: x / d, cost=3
)
TRUNC: ScalarOp = _rounding("trunc", "trunc", np.trunc)

SQRT = _math("sqrt", np.sqrt, lambda g, y, x: g * 0.5 / y, cost=6)
RSQRT = _math("rsqrt", lambda x: 1 / np.sqrt(x), lambda g, y, x: g * (y * y * y * -0.5), cost=8)
EXP = _math("exp", np.exp, lambda g, y, x: g * y)
EXPM1 = _math("expm1", np.expm1, lambda g, y, x: g * _apply(EXP, x))
LOG = _math("log", np.log, lambda g, y, x: g / x)
LOG1P = _math("log1p", np.log1p, lambda g, y, x: g / (x + 1))
SIN = _math("sin", np.sin, lambda g, y, x: g * _apply(COS, x))
# Cosine is even. Intel's CPU compiler can crash on a loop that takes the sine and the cosine of the very same vector.
COS: ScalarOp = _math("cos", np.cos, lambda g, y, x: -g * _apply(SIN, x), "cos(0.0{f} - {0})")
# PoCL's tanh stops just short of 1.
TANH: ScalarOp = _math(
    "tanh",
    np.tanh,
    lambda g, y, x: g * (sigmoid_slope(x * 2) * 4),
    "fabs({0}) > 20.0{f} ? copysign(({T})1, {0}) : tanh({0})",
)
ERF = _math("erf", _erf, lambda g, y, x: g * _apply(EXP, -x * x) * (2 / math.sqrt(math.pi)))
ERFC = _math("erfc", _erfc, lambda g, y, x: g * _apply(EXP, -x * x) * (-2 / math.sqrt(math.pi)))  # 1 - erf, to its tail

# The gradient reads the result, so that the input need not be kept.
RELU = ScalarOp(
    "relu", "{0} < ({T})0 ? ({T})0 : {0}", lambda x: np.maximum(x, 0), lambda g, y, x: _only(y > 0, g), exact=True
)
SIGMOID = _math("sigmoid", _sigmoid, lambda g, y, x: g * sigmoid_slope(x), "1.0{f} / (1.0{f} + exp(-{0}))")
SILU = _math(
    "silu",
    lambda x: x * _sigmoid(x),
    lambda g, y, x: g * _apply(_SILU_SLOPE, x, _apply(SIGMOID, x)),
    "{0} / (1.0{f} + exp(-{0}))",
)
# Each slope is a function of its first operand. The second is a step on the way, so it takes no gradient.
_SIGMOID_SLOPE: ScalarOp = _math(
    "sigmoid_slope",
    lambda x, decay: decay / (1 + decay) ** 2,
    lambda g, y, x, decay: (g * y * _apply(TANH, x * -0.5), None),
    "{1} / ((1.0{f} + {1}) * (1.0{f} + {1}))",
    cost=5,
)
_SILU_SLOPE: ScalarOp = _math(
    "silu_slope",
    lambda x, gate: gate * (1 + x * (1 - gate)),
    lambda g, y, x, gate: (g * _silu_curvature(x), None),
    "{1} * (1.0{f} + {0} * (1.0{f} - {1}))",
    cost=4,
)
SOFTPLUS = _math(
    "softplus",
    lambda x: np.logaddexp(x, 0),
    lambda g, y, x: g * _apply(SIGMOID, x),
    "fmax({0}, ({T})0) + log1p(exp(-fabs({0})))",
    cost=32,
)
LOG_ADD = _math(
    "log_add",
    np.logaddexp,
    lambda g, y, a, b: tuple(g * _apply(SIGMOID, _only(a != b, gap)) for gap in (a - b, b - a)),
    "fmax({0}, {1}) + log1p(exp({0} == {1} ? ({T})0 : -fabs({0} - {1})))",
    cost=34,
)
GELU = _math(
    "gelu",
    lambda x: 0.5 * x * _erfc(x * -math.sqrt(0.5)),
    lambda g, y, x: g * _apply(GELU_SLOPE, x),
    "0.5{f} * {0} * erfc({0} * -0.70710678118654752{f})",
)
GELU_SLOPE: ScalarOp = _math(
    "gelu_slope",
    _gelu_slope,
    lambda g, y, x: g * _gelu_curvature(x),
    "0.5{f} * erfc({0} * -0.70710678118654752{f}) + {0} * exp({0} * {0} * -0.5{f}) * 0.39894228040143268{f}",
    cost=20,
)

LESS = _comparison("less", "<", np.less)
LESS_EQUAL = _comparison("less_equal", "<=", np.less_equal)
EQUAL = _comparison("equal", "==", np.equal)
NOT_EQUAL = _comparison("not_equal", "!=", np.not_equal)

AND = _bitwise("and", "&", np.bitwise_and)
OR = _bitwise("or", "|", np.bitwise_or)
XOR = _bitwise("xor", "^", np.bitwise_xor)
NOT = ScalarOp("not", "!{0}", np.logical_not, domain="bits")
COMPLEMENT = ScalarOp("complement", "~{0}", np.invert, domain="bits")
# The count is within the type's width here: elementwise.py sees to that.
LEFT_SHIFT = _bitwise("left_shift", "<<", np.left_shift)
RIGHT_SHIFT = _bitwise("right_shift", ">>", np.right_shift)

# A float's bits as an unsigned integer, and back. The second operand of the way back only names the type.
BITS = ScalarOp("bits", "as_{U}({0})", lambda x: np.asarray(x, np.float32).view(np.uint32))
BITS_OF_DOUBLE = ScalarOp("double_bits", "as_{L}({0})", lambda x: np.asarray(x, np.float64).view(np.uint64))
FROM_BITS = ScalarOp("from_bits", "as_{T}({0})", lambda bits, _: np.asarray(bits).view(f"float{8 * bits.itemsize}"))
