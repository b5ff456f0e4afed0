"""Converters for elementwise arithmetic and logic."""

from __future__ import annotations

import functools
from collections.abc import Callable

import axfuse as af
from axfuse._positional import together
from axfuse.graph.dtypes import FLOAT64, carried, is_float
from axfuse.graph.ops import trigonometry
from axfuse.graph.primitives import elementwise, scalar
from axfuse.graph.primitives.elementwise import narrow, widen
from axfuse.graph.tensor import Tensor
from axfuse.onnx.ops.idioms import as_activation
from axfuse.onnx.registry import Call, choose, converts


def as_real(x: Tensor) -> Tensor:
    """`x` for a formula of real numbers. An integer becomes float64, since float32 would drop its last digits."""
    return x.astype(carried(x.dtype) if is_float(x.dtype) else FLOAT64)


def _total(*terms: Tensor) -> Tensor:
    """The sum, not yet rounded to a half type."""
    return functools.reduce(elementwise.add, (x.astype(carried(x.dtype)) for x in terms))


def divide(a: Tensor, b: Tensor) -> Tensor:
    """`a / b`. Integers round towards zero, and give 0 for a divisor of 0."""
    if is_float(a.dtype):
        return a / b
    traps = b == 0 if a.dtype.kind == "u" else (b == 0) | (b == -1)  # the least integer by -1 overflows
    return af.where(traps, a * b, elementwise.apply(scalar.QUOTIENT, a, af.where(traps, 1, b)))


def _bool_stays(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: function(a, b).astype(a.dtype)


_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "Abs": af.abs,
    "Acos": trigonometry.acos,
    "Acosh": trigonometry.acosh,
    "Add": elementwise.add,
    "And": elementwise.bitwise_and,
    "Asin": trigonometry.asin,
    "Asinh": trigonometry.asinh,
    "Atan": trigonometry.atan,
    "Atanh": trigonometry.atanh,
    "BitwiseAnd": elementwise.bitwise_and,
    "BitwiseNot": elementwise.invert,
    "BitwiseOr": elementwise.bitwise_or,
    "BitwiseXor": elementwise.bitwise_xor,
    "Ceil": af.ceil,
    "Cos": af.cos,
    "Cosh": trigonometry.cosh,
    "Div": divide,
    "Equal": elementwise.equal,
    "Erf": lambda x: af.erf(x).astype(x.dtype),
    "Exp": af.exp,
    "Expm1": af.expm1,
    "Floor": af.floor,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "Less": elementwise.less,
    "LessOrEqual": elementwise.less_equal,
    "Log": af.log,
    "Log1p": af.log1p,
    "Max": lambda *xs: functools.reduce(_bool_stays(af.maximum), xs),
    "Mean": lambda *xs: narrow(_total(*xs) / len(xs), xs[0]),
    "Min": lambda *xs: functools.reduce(_bool_stays(af.minimum), xs),
    "Mul": lambda a, b: as_activation(a * b),
    "Neg": elementwise.negative,
    "Not": elementwise.invert,
    "Or": elementwise.bitwise_or,
    "Reciprocal": lambda x: 1 / x,
    "Round": af.round,
    "Sign": af.sign,
    "Sin": af.sin,
    "Sinh": trigonometry.sinh,
    "Sqrt": af.sqrt,
    "Sub": elementwise.subtract,
    "Sum": lambda *xs: functools.reduce(elementwise.add, xs) if len(xs) < 3 else narrow(_total(*xs), xs[0]),
    "Tan": trigonometry.tan,
    "Where": af.where,
    "Xor": elementwise.bitwise_xor,
}


@converts(*_ELEMENTWISE)
def _elementwise(call: Call, *operands: Tensor) -> Tensor:
    return _ELEMENTWISE[call.node.op](*together(*operands))


@converts("Mod")
def _mod(call: Call, a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    a, b = together(a, b)
    if fmod:
        return elementwise.fmod(a, b) if is_float(a.dtype) else af.where(b == 0, 0, a - divide(a, b) * b)
    rest = a % b
    return af.where(rest == 0, af.sign(b) * 0.0, rest) if is_float(a.dtype) else rest  # a zero has the sign of b too


@converts("Pow")
def _pow(call: Call, base: Tensor, exponent: Tensor) -> Tensor:
    known = call.folder.literal(exponent) if set(exponent.shape) <= {1} else None
    base, exponent = together(base, exponent)
    if is_float(base.dtype):
        return (widen(base) ** exponent if known is None else base ** known.item()).astype(base.dtype)
    whole = _integer_power(base, exponent.astype("int64"))
    if not is_float(exponent.dtype):
        return whole
    return af.where(af.floor(exponent) == exponent, whole, (as_real(base) ** exponent).astype(base.dtype))


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """Exact, by repeated squaring. Past the sixth bit of the exponent only a base of -1, 0 or 1 has not overflowed."""
    result, square = af.ones_like(base), base
    for bit in range(6):
        result, square = af.where((exponent & (1 << bit)) != 0, result * square, result), square * square
    return af.where(((exponent < 0) | (exponent > 63)) & (af.abs(base) != 1), 0, result)


@converts("BitShift")
def _bit_shift(call: Call, x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    shift = choose({"LEFT": elementwise.left_shift, "RIGHT": elementwise.right_shift}, direction, "the direction")
    return shift(*together(x, count))


@converts("Clip")
def _clip(call: Call, x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    low, high = (together(x, bound)[1] if isinstance(bound, Tensor) else bound for bound in (min, max))
    return af.clip(x, low, high)
