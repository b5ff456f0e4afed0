"""Converters for quantised models."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

import axfuse as af
from axfuse._positional import along, axis_at, expand, scalar
from axfuse.graph.dtypes import FLOAT32, INT32, DType, is_float
from axfuse.graph.lengths import ceil_div, product
from axfuse.graph.ops.quantized import rounded_within
from axfuse.graph.primitives.elementwise import widen
from axfuse.graph.primitives.fields import field
from axfuse.graph.primitives.leaves import Constant, Fill
from axfuse.graph.primitives.views import positions, view
from axfuse.graph.tensor import Tensor
from axfuse.onnx.element_types import TINY_BITS
from axfuse.onnx.ops.products import matmul
from axfuse.onnx.ops.windows import WINDOW_ATTRIBUTES, conv
from axfuse.onnx.reading import any_type, element_type
from axfuse.onnx.registry import Call, converts
from axfuse.onnx.tiny import Tiny, decoded, encoded, is_tiny_integer
from axfuse.passes.analysis.access import access
from axfuse.passes.analysis.affine import as_affine, whole_range

_UINT8 = np.dtype("uint8")


def spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the whole of `x`, for each position on `axis`, or for each block on it."""
    if product(parameter.axes.extents) == 1:
        return scalar(parameter)
    if isinstance(op := parameter.op, Constant) and not is_float(parameter.dtype) and not op.array.any():
        return af.full((), 0, parameter.dtype)  # symmetric weights need no sums of the other operand
    if not block_size:
        return along(parameter, axis_at(x, axis)) if len(parameter.axes) == 1 else expand(parameter, x.axes)
    blocked, at = axis_at(x, axis), positions(x.axes)
    blocks = expand(parameter, x.axes.resized({blocked.name: ceil_div(blocked.extent, block_size)}))
    return view(blocks, x.axes, [at[name] // block_size if name == blocked.name else at[name] for name in at])


def in_steps(x: Tensor | Tiny, zero: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The numbers of `x` and their zero point, spelt so that a weight of a tiny integer type stays packed."""
    if not (isinstance(x, Tiny) and x.is_weight and is_tiny_integer(x.dtype)):
        return decoded(x), zero
    offset = -int(ml_dtypes.iinfo(x.dtype).min)
    codes = field(x.codes.astype(INT32) ^ offset, TINY_BITS[x.dtype])
    return codes, af.full((), offset, INT32) if zero is None else zero + offset


def centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """An operand of an exact integer product."""
    return x.astype(INT32) if zero is None else x.astype(INT32) - spread(zero, x, axis).astype(INT32)


def dequantized(x: Tensor, scale: Tensor, zero: Tensor | None, axis: int = 1, block_size: int = 0) -> Tensor:
    """In float32 at least."""
    exact = FLOAT32 if is_float(x.dtype) else INT32  # the compiler multiplies in integers only with an integer zero
    steps = x.astype(exact) if zero is None else x.astype(exact) - spread(zero, x, axis, block_size).astype(exact)
    return widen(steps) * widen(spread(scale, x, axis, block_size))


def quantized(steps: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """`steps` rounded, moved by `zero`, and saturated. A tiny integer comes out in 8 bits."""
    steps, bounds = widen(steps), ml_dtypes.iinfo(dtype)
    low, high = int(bounds.min), int(bounds.max)
    if steps.dtype == FLOAT32 and bounds.bits <= 16:
        zero = af.full((), 0, INT32) if zero is None else zero.astype(INT32)
        steps = rounded_within(steps, (low - zero).astype(FLOAT32), (high - zero).astype(FLOAT32)) + zero
    else:
        steps = af.clip(af.round(steps) if zero is None else af.round(steps) + zero, low, high)
    return steps.astype("int8" if is_tiny_integer(dtype) else dtype)


def quantized_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As uint8, with the scale and the zero point that fit the values and 0 into it."""
    x = widen(x)
    low, high = af.minimum(af.min(x, x.axes.names), 0), af.maximum(af.max(x, x.axes.names), 0)
    scale = af.where(high == low, 1, (high - low) / 255)
    zero = quantized(-low / scale, None, _UINT8)
    return quantized(x / scale, zero, _UINT8), scale, zero


def _values(call: Call, parameter: Tensor | Tiny) -> Tensor:
    return call.folder.simplify(decoded(parameter))


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear", tiny=True)
def _quantize(
    call: Call,
    x: Tensor,
    scale: Tensor | Tiny,
    zero: Tensor | Tiny | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor | Tiny:
    dtype, scale = zero.dtype if zero is not None else any_type(output_dtype or 2), _values(call, scale)
    divided_in = element_type(precision) if precision else scale.dtype
    step = spread(scale, x, axis, block_size).astype(divided_in)
    offset = None if zero is None else spread(_values(call, zero), x, axis, block_size)
    codes = _own_codes(x, step, offset, dtype)
    return _stored(x.astype(divided_in) / step, offset, dtype, saturate) if codes is None else codes


def _own_codes(x: Tensor, step: Tensor, zero: Tensor | None, dtype: DType) -> Tensor | None:
    """The bytes that `x` was dequantised from, if they would come out again. Quantisers write that around each view."""
    found = as_affine(x)
    if not found or found.codes.dtype != dtype or found.scale is None or found.shift is not None:
        return None
    scale, zeros = access(step).base.op, {(0, 0) if each is None else whole_range(each) for each in (zero, found.zero)}
    is_plain = step.dtype == FLOAT32 and isinstance(scale, Fill) and 2**-100 < scale.value < 2**100
    same_zero = len(zeros) == 1 and (bounds := zeros.pop()) is not None and bounds[0] == bounds[1]
    return found.codes if is_plain and same_zero and access(found.scale).base.op == scale else None


def _stored(steps: Tensor, zero: Tensor | None, dtype: DType, saturate: int = 1) -> Tensor | Tiny:
    if dtype not in TINY_BITS or is_tiny_integer(dtype):
        return encoded(quantized(steps, zero, dtype), dtype)
    return encoded(steps if zero is None else steps + zero, dtype, bool(saturate))


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear", tiny=True)
def _dequantize(
    call: Call,
    x: Tensor | Tiny,
    scale: Tensor | Tiny,
    zero: Tensor | Tiny | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    scale, (steps, zero) = _values(call, scale), in_steps(x, None if zero is None else _values(call, zero))
    result = dequantized(steps, scale, zero, axis, block_size)
    return result.astype(element_type(output_dtype) if output_dtype else scale.dtype)


@converts("DynamicQuantizeLinear")
def _quantize_dynamically(call: Call, x: Tensor) -> tuple[Tensor, ...]:
    """The standard's own body divides by zero if all the values are zero."""
    return quantized_dynamically(x)


@converts("MatMulInteger")
def matmul_integer(
    call: Call, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return matmul(call, centred(a, a_zero, -2), centred(b, b_zero, -1))


@converts("QLinearMatMul", tiny=True)
def _linear_matmul(call: Call, *inputs: Tensor | Tiny) -> Tensor | Tiny:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = map(decoded, inputs)
    if is_float(a.dtype) or is_float(b.dtype):
        y = matmul(call, widen(a) - spread(a_zero, a, -2), widen(b) - spread(b_zero, b, -1))
    else:
        y = matmul_integer(call, a, b, a_zero, b_zero)
    steps = y.astype(FLOAT32) * spread(a_scale, y, -2) * spread(b_scale, y, -1) / spread(scale, y, -2)
    return _stored(steps, spread(zero, y, -2), inputs[-1].dtype)


@converts("ConvInteger", also=("group", *WINDOW_ATTRIBUTES))
def _conv_integer(
    call: Call, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **window: Any
) -> Tensor:
    return conv(call, centred(x, x_zero, 1), centred(w, w_zero, 0), **window)


@converts("QLinearConv", also=("group", *WINDOW_ATTRIBUTES))
def linear_conv(call: Call, *inputs: Tensor, **window: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    y = conv(call, centred(x, x_zero, 1), centred(w, w_zero, 0), *bias, **window)
    factor = spread(w_scale, y, 1) * scalar(x_scale) / scalar(scale)
    return quantized(y.astype(FLOAT32) * factor, scalar(zero), zero.dtype)
