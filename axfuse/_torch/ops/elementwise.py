"""Converters for ops that work at each position by itself."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

import axfuse as af
from axfuse._positional import together
from axfuse._torch.registry import Call, as_tensor, converts, is_number
from axfuse._torch.tensors import DTYPES
from axfuse.graph.dtypes import BOOL, DType, is_float
from axfuse.graph.ops import trigonometry
from axfuse.graph.primitives.elementwise import fmod
from axfuse.graph.tensor import Operand, Tensor


def operands(dtype: DType, *values: Operand) -> list[Tensor]:
    """Tensors and numbers, with one type and one shape."""
    return together(*(as_tensor(value, dtype) for value in values))


def _truncated_remainder(a: Tensor, b: Tensor) -> Tensor:
    if is_float(a.dtype):
        return fmod(a, b)
    rest = a % b
    return af.where((rest != 0) & ((a < 0) ^ (b < 0)), rest - b, rest)


def _is_negative(x: Tensor) -> Tensor:
    """Whether the sign bit is set, as it is in -0.0."""
    return (x < 0) | (1 / x < 0) if is_float(x.dtype) else x < 0


def hypot(a: Tensor, b: Tensor) -> Tensor:
    a, b = abs(a), abs(b)
    long, short = af.maximum(a, b), af.minimum(a, b)
    ratio = af.where(long == 0, 0, short / long)
    return af.where((a == math.inf) | (b == math.inf), math.inf, long * af.sqrt(1 + ratio * ratio))


# The operands are converted to the type in which the result is computed.
_FORMULAS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(af, name) for name in ("abs", "ceil", "floor", "trunc", "sqrt", "rsqrt", "maximum", "minimum")},
    **{name: getattr(af, name) for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf")},
    **{name: getattr(af, name) for name in ("relu", "sigmoid", "silu", "mish")},
    **{name: getattr(trigonometry, name) for name in ("tan", "asin", "acos", "atan", "sinh", "cosh")},
    **{name: getattr(trigonometry, name) for name in ("asinh", "acosh", "atanh")},
    "round.default": af.round,
    "hardsigmoid": af.hard_sigmoid,
    "hardswish": af.hard_swish,
    "neg": lambda x: -x,
    "sign": lambda x: af.where(af.isnan(x), 0, af.sign(x)),
    "reciprocal": lambda x: 1 / x,
    "exp2": lambda x: 2.0**x,
    "log2": af.log2,
    "atan2": af.atan2,
    "angle": lambda x: af.where(x < 0, math.pi, af.where(af.isnan(x), x, 0)),
    "log10": lambda x: af.log(x) / math.log(10),
    "mul": lambda a, b: a * b,
    "floor_divide": lambda a, b: a // b,
    "remainder": lambda a, b: af.where(b == 0, math.nan, a % b) if is_float(a.dtype) else a % b,
    "fmod": _truncated_remainder,
    "fmax": lambda a, b: af.where(af.isnan(b) | (a > b), a, b),
    "fmin": lambda a, b: af.where(af.isnan(b) | (a < b), a, b),
    "lerp": lambda a, b, weight: af.where(abs(weight) < 0.5, a + weight * (b - a), b - (b - a) * (1 - weight)),
    "prims::fma": lambda a, b, c: a * b + c,
    "hypot": hypot,
    "copysign": lambda a, b: af.where(_is_negative(b), -abs(a), abs(a)),
    "ldexp": lambda a, b: a * 2.0**b,
    "leaky_relu": lambda x, slope: af.where(x > 0, x, x * slope),
    "hardtanh": af.clip,
    "elu": lambda x, alpha, scale, inner: af.where(x > 0, x, af.expm1(x * inner) * alpha) * scale,
    "threshold_backward": lambda upstream, x, threshold: af.where(x <= threshold, 0, upstream),
    "bitwise_and": lambda a, b: a & b,
    "bitwise_or": lambda a, b: a | b,
    "bitwise_xor": lambda a, b: a ^ b,
    "bitwise_not": lambda x: ~x,
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), lambda a, b: a << b),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), lambda a, b: a >> b),
}

# The operands are converted to the type that they promote to, and the result is bool.
_TESTS: dict[str, Callable[..., Tensor]] = {
    "eq": lambda a, b: a == b,
    "ne": lambda a, b: a != b,
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "isnan": af.isnan,
    "isinf": af.isinf,
    "signbit": _is_negative,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda a, b: (a != 0) & (b != 0),
    "logical_or": lambda a, b: (a != 0) | (b != 0),
    "logical_xor": lambda a, b: (a != 0) ^ (b != 0),
}


def _formula(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda call, *values: function(*operands(call.wide, *values))


def _test(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def converter(call: Call, *values: Operand) -> Tensor:
        _, common = elementwise_dtypes(*call.examples, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)
        return function(*operands(DTYPES[common], *values))

    return converter


for _name, _function in _FORMULAS.items():
    converts(_name)(_formula(_function))
for _name, _function in _TESTS.items():
    converts(_name)(_test(_function))


def scaled(x: Tensor, factor: Operand) -> Tensor:
    return x if is_number(factor, 1) else x * as_tensor(factor, x.dtype)


@converts("add")
def _add(call: Call, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    a, b = operands(call.wide, a, b)
    return a + scaled(b, alpha)


@converts("sub")
def _subtract(call: Call, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    a, b = operands(call.wide, a, b)
    return a - scaled(b, alpha)


@converts("addcmul")
def _add_product(call: Call, x: Tensor, a: Tensor, b: Tensor, *, value: Operand) -> Tensor:
    x, a, b = operands(call.wide, x, a, b)
    return x + scaled(a, value) * b


@converts("addcdiv")
def _add_quotient(call: Call, x: Tensor, a: Tensor, b: Tensor, *, value: Operand) -> Tensor:
    x, a, b = operands(call.wide, x, a, b)
    return x + scaled(a, value) / b


@converts("div", "true_divide")
def _divide(call: Call, a: Operand, b: Operand, rounding_mode: str | None = None) -> Tensor:
    a, b = operands(call.wide, a, b)
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return a // b
    return af.trunc((a / b).astype(call.dtype)) if is_float(a.dtype) else (a - _truncated_remainder(a, b)) // b


@converts("pow")
def _power(call: Call, base: Operand, exponent: Operand) -> Tensor:
    if isinstance(exponent, int | float):
        return as_tensor(base, call.wide) ** (exponent if is_float(call.dtype) else int(exponent))
    base, exponent = operands(call.wide, base, exponent)
    if is_float(call.dtype):
        return base**exponent
    result, square = af.ones_like(base), base
    for bit in range(6):  # a greater exponent overflows, unless the base is -1, 0 or 1
        result, square = af.where((exponent >> bit) & 1 == 1, result * square, result), square * square
    vanishes = af.where(exponent < 0, abs(base) != 1, (base == 0) & (exponent != 0))
    return af.where(vanishes, 0, result)


@converts("round.decimals")
def _round(call: Call, x: Tensor, *, decimals: int) -> Tensor:
    x, factor = x.astype(call.wide), 10.0 ** abs(decimals)
    return af.round(x * factor) / factor if decimals >= 0 else af.round(x / factor) * factor


@converts("clamp")
def _clamp(call: Call, x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = call.spread(x)
    x = x if low is None else af.maximum(*operands(x.dtype, x, low))
    return x if high is None else af.minimum(*operands(x.dtype, x, high))


@converts("where.self")
def _where(call: Call, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return af.where(*together(condition.astype(BOOL), a.astype(call.dtype), b.astype(call.dtype)))


@converts("gelu")
def _gelu(call: Call, x: Tensor, *, approximate: str) -> Tensor:
    return af.gelu(x, approximate == "tanh")


@converts("_to_copy", "clone", "alias", "detach", "lift_fresh", "lift_fresh_copy", "prims::convert_element_type")
def _same_values(call: Call, x: Tensor, *_: Any) -> Tensor:
    return x
