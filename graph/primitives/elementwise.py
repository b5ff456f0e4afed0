"""Elementwise ops: operands meet by axis name, and broadcast only when one has all of the other's axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from axfuse.graph.axes import Axes
from axfuse.graph.dtypes import BOOL, FLOAT32, INT32, DType, as_dtype, carried, is_float, promote
from axfuse.graph.errors import Error
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.leaves import coefficient, full
from axfuse.graph.primitives.scalar import Map, ScalarOp
from axfuse.graph.primitives.views import align, common_axes
from axfuse.graph.tensor import Operand, Tensor, check_tensors


def apply(op: ScalarOp, *operands: Operand) -> Tensor:
    """`op` on operands that are brought to one type and one set of axes."""
    axes, dtype = _signature(operands, op.name)
    if op.domain == "bits" and is_float(dtype):
        raise Error(f"{op.name} needs integers or bool, but got {dtype}. Convert with .astype().")
    if op.domain == "float" and not is_float(dtype):
        dtype = FLOAT32
    elif op.domain == "number" and dtype == BOOL:
        dtype = INT32
    fill = full if op.exact or op.compares else coefficient
    inputs = [_conform(operand, axes, dtype, op.name, fill) for operand in operands]
    return Tensor(Map(op), inputs, axes, BOOL if op.compares else dtype)


def cast(x: Tensor, dtype: Any) -> Tensor:
    """`x` converted to `dtype`. Floats become integers by truncation."""
    dtype = as_dtype(dtype)
    return x if x.dtype == dtype else Tensor(Map(scalar.CAST), [x], x.axes, dtype)


def widen(x: Tensor) -> Tensor:
    """`x` as at least float32, for an op of several steps that should round only once."""
    check_tensors("compute with", x)
    return cast(x, carried(x.dtype) if is_float(x.dtype) else FLOAT32)


def narrow(result: Tensor, like: Tensor) -> Tensor:
    """The end of an op that began with `widen(like)`."""
    return cast(result, like.dtype) if is_float(like.dtype) else result


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """`a` where `condition` holds, and `b` elsewhere."""
    check_tensors("choose by", condition)
    axes, _ = _signature([condition, a, b], "choose between")
    _, dtype = _signature([a, b], "choose between", axes)
    branches = [_conform(branch, axes, dtype, "choose between") for branch in (a, b)]
    return Tensor(Map(scalar.WHERE), [_conform(condition, axes, BOOL, "choose by"), *branches], axes, dtype)


def _signature(operands: Sequence[Operand], action: str, axes: Axes | None = None) -> tuple[Axes, DType]:
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    numbers = [_number(operand, action) for operand in operands if not isinstance(operand, Tensor)]
    if axes is None:
        axes = common_axes(tensors, action) if tensors else Axes()
    return axes, promote([tensor.dtype for tensor in tensors], numbers)


def _number(value: Any, action: str) -> Any:
    if isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, (bool, int, float)):
        check_tensors(action, value)
    return value


def _conform(operand: Operand, axes: Axes, dtype: DType, action: str, fill: Callable[..., Tensor] = full) -> Tensor:
    if isinstance(operand, Tensor):
        return align(cast(operand, dtype), axes, action)
    return fill(axes, _number(operand, action), dtype)


def unary(op: ScalarOp, doc: str) -> Callable[[Operand], Tensor]:
    def function(x: Operand) -> Tensor:
        return apply(op, x)

    function.__name__, function.__qualname__, function.__doc__ = op.name, op.name, doc
    return function


def binary(op: ScalarOp, doc: str) -> Callable[[Operand, Operand], Tensor]:
    def function(a: Operand, b: Operand) -> Tensor:
        return apply(op, a, b)

    function.__name__, function.__qualname__, function.__doc__ = op.name, op.name, doc
    return function


add = binary(scalar.ADD, "`a + b`.")
subtract = binary(scalar.SUBTRACT, "`a - b`.")
multiply = binary(scalar.MULTIPLY, "`a * b`.")
divide = binary(scalar.DIVIDE, "`a / b`, always a float.")
fmod = binary(scalar.FMOD, "The remainder with the sign of `a`, as in C, always a float.")
maximum = binary(scalar.MAXIMUM, "The greater of `a` and `b`, or NaN if either is.")
minimum = binary(scalar.MINIMUM, "The lesser of `a` and `b`, or NaN if either is.")
less = binary(scalar.LESS, "`a < b`.")
less_equal = binary(scalar.LESS_EQUAL, "`a <= b`.")
equal = binary(scalar.EQUAL, "`a == b`.")
not_equal = binary(scalar.NOT_EQUAL, "`a != b`.")
bitwise_and = binary(scalar.AND, "`a & b`.")
bitwise_or = binary(scalar.OR, "`a | b`.")
bitwise_xor = binary(scalar.XOR, "`a ^ b`.")
negative = unary(scalar.NEGATIVE, "`-x`.")
absolute = unary(scalar.ABSOLUTE, "The magnitude of `x`.")
sign = unary(scalar.SIGN, "-1, 0 or 1 by the sign of `x`; NaN stays.")
floor = unary(scalar.FLOOR, "`x` rounded down.")
ceil = unary(scalar.CEIL, "`x` rounded up.")
rint = unary(scalar.ROUND, "`x` rounded to the nearest whole number, ties to even.")
trunc = unary(scalar.TRUNC, "`x` rounded towards zero.")
sqrt = unary(scalar.SQRT, "The square root.")
rsqrt = unary(scalar.RSQRT, "`1 / sqrt(x)`.")
exp = unary(scalar.EXP, "`e ** x`.")
expm1 = unary(scalar.EXPM1, "`exp(x) - 1`, accurate near 0.")
log = unary(scalar.LOG, "The natural logarithm.")
log1p = unary(scalar.LOG1P, "`log(1 + x)`, accurate near 0.")
sin = unary(scalar.SIN, "The sine.")
cos = unary(scalar.COS, "The cosine.")
tanh = unary(scalar.TANH, "The hyperbolic tangent.")
erf = unary(scalar.ERF, "The error function.")
relu = unary(scalar.RELU, "`maximum(x, 0)`, with gradient 0 at 0.")
sigmoid = unary(scalar.SIGMOID, "`1 / (1 + exp(-x))`.")


def invert(x: Tensor) -> Tensor:
    """`~x`."""
    return apply(scalar.NOT if x.dtype == BOOL else scalar.COMPLEMENT, x)


def isnan(x: Tensor) -> Tensor:
    """Where `x` is NaN."""
    return not_equal(x, x)


def clip(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    """`x` held within `low` and `high`. The gradient passes at the ends too."""
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def power(a: Operand, b: Operand) -> Tensor:
    """`a ** b`. An integer tensor to a whole number from 0 up stays an integer; all else is a float."""
    if isinstance(a, Tensor) and isinstance(b, (int, float)):
        if is_float(a.dtype) and b in (2, 3):
            return a * a if b == 2 else narrow(widen(a) * widen(a) * widen(a), a)
        if b in (0.5, -0.5):
            return sqrt(a) if b > 0 else rsqrt(a)
        if not is_float(a.dtype) and isinstance(b, int) and b >= 0:
            result = full(a.axes, 1, a.dtype)
            for bit in bin(b)[2:]:
                result = result * result * a if bit == "1" else result * result
            return result
    return apply(scalar.POWER, a, b)


def floor_divide(a: Operand, b: Operand) -> Tensor:
    """`a // b`, rounded down as in NumPy. An integer divided by 0 is 0."""
    return _divmod(a, b)[0]


def remainder(a: Operand, b: Operand) -> Tensor:
    """`a % b`, with the sign of `b` as in NumPy. An integer modulo 0 is 0."""
    return _divmod(a, b)[1]


def _divmod(dividend: Operand, divisor: Operand) -> tuple[Tensor, Tensor]:
    axes, dtype = _signature([dividend, divisor], "divide")
    dtype = INT32 if dtype == BOOL else dtype
    a, b = (_conform(operand, axes, carried(dtype), "divide") for operand in (dividend, divisor))
    if is_float(dtype):
        rest = fmod(a, b)
        quotient = where(b == 0, a / b, rint((a - rest) / b))
    else:
        # Dividing by 0 traps on some devices, and so does the least integer by -1.
        traps = b == 0 if dtype.kind == "u" else (b == 0) | (b == -1)
        quotient = where(traps, a * b, apply(scalar.QUOTIENT, a, where(traps, 1, b)))
        rest = where(traps, 0, a - quotient * b)
    overshot = (rest != 0) & ((rest < 0) ^ (b < 0)) & (b != 0)
    return cast(where(overshot, quotient - 1, quotient), dtype), cast(where(overshot, rest + b, rest), dtype)


def left_shift(a: Operand, b: Operand) -> Tensor:
    """`a << b`. A count outside the type's width shifts everything out."""
    return _shift(scalar.LEFT_SHIFT, a, b)


def right_shift(a: Operand, b: Operand) -> Tensor:
    """`a >> b`. A count outside the type's width shifts everything out."""
    return _shift(scalar.RIGHT_SHIFT, a, b)


def _shift(op: ScalarOp, value: Operand, count: Operand) -> Tensor:
    axes, dtype = _signature([value, count], "shift")
    dtype = INT32 if dtype == BOOL else dtype
    bits = 8 * dtype.itemsize
    a, b = (_conform(operand, axes, dtype, "shift") for operand in (value, count))
    if isinstance(count, int) and 0 <= count < bits:
        return apply(op, a, b)
    emptied = apply(op, apply(op, a, bits - 1), 1)
    return where((b >= 0) & (b < bits), apply(op, a, b & (bits - 1)), emptied)
