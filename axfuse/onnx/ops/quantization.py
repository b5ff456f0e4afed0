"""Converters for quantised models."""

from __future__ import annotations

from typing import Any

import axfuse as af
from axfuse._positional import along, axis_at, expand, scalar
from axfuse.graph.dtypes import FLOAT32, INT32, DType, limits
from axfuse.graph.lengths import product
from axfuse.graph.primitives.elementwise import widen
from axfuse.graph.primitives.views import positions, view
from axfuse.graph.tensor import Tensor
from axfuse.onnx.ops.products import matmul
from axfuse.onnx.ops.windows import WINDOW_ATTRIBUTES, conv
from axfuse.onnx.reading import element_type
from axfuse.onnx.registry import Call, converts


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the whole of `x`, for each position on `axis`, or for each block on it."""
    if product(parameter.axes.extents) == 1:
        return scalar(parameter)
    if not block_size:
        return along(parameter, axis_at(x, axis)) if len(parameter.axes) == 1 else expand(parameter, x.axes)
    blocked = axis_at(x, axis)
    parameter = expand(parameter, x.axes.resized({blocked.name: (blocked.extent + block_size - 1) // block_size}))
    return view(
        parameter, x.axes, [at // block_size if name == blocked.name else at for name, at in positions(x.axes).items()]
    )


def _centred(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    return x.astype(INT32) if zero is None else x.astype(INT32) - _spread(zero, x, axis, block_size).astype(INT32)


def _quantized(steps: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    steps = af.round(widen(steps))
    return af.clip(steps if zero is None else steps + zero, *limits(dtype)).astype(dtype)


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize(
    call: Call,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero.dtype if zero is not None else element_type(output_dtype or 2)
    divided_in = element_type(precision) if precision else scale.dtype
    steps = x.astype(divided_in) / _spread(scale, x, axis, block_size).astype(divided_in)
    return _quantized(steps, None if zero is None else _spread(zero, x, axis, block_size), dtype)


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize(
    call: Call,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    result = _centred(x, zero, axis, block_size) * widen(_spread(scale, x, axis, block_size))
    return result.astype(element_type(output_dtype) if output_dtype else scale.dtype)


@converts("MatMulInteger")
def _matmul_integer(
    call: Call, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return matmul(call, _centred(a, a_zero, -2), _centred(b, b_zero, -1))


@converts("QLinearMatMul")
def _linear_matmul(call: Call, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    y = _matmul_integer(call, a, b, a_zero, b_zero)
    steps = y.astype(FLOAT32) * _spread(a_scale, y, -2) * _spread(b_scale, y, -1) / _spread(scale, y, -2)
    return _quantized(steps, _spread(zero, y, -2), zero.dtype)


@converts("ConvInteger", also=("group", *WINDOW_ATTRIBUTES))
def _conv_integer(
    call: Call, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **window: Any
) -> Tensor:
    return conv(call, _centred(x, x_zero, 1), _centred(w, w_zero, 0), **window)


@converts("QLinearConv", also=("group", *WINDOW_ATTRIBUTES))
def _linear_conv(call: Call, *inputs: Tensor, **window: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    y = conv(call, _centred(x, x_zero, 1), _centred(w, w_zero, 0), *bias, **window)
    factor = _spread(w_scale, y, 1) * scalar(x_scale) / scalar(scale)
    return _quantized(y.astype(FLOAT32) * factor, scalar(zero), zero.dtype)
