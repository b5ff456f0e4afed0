"""Converters for the ops on 8-bit integers that ONNX Runtime's quantisers and its optimiser write."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import axfuse as af
from axfuse._positional import expand, position, scalar, together, with_units
from axfuse.graph.primitives.elementwise import narrow, widen
from axfuse.graph.tensor import Tensor
from axfuse.onnx.ops.products import swap_last
from axfuse.onnx.ops.quantization import (
    dequantized,
    linear_conv,
    matmul_integer,
    quantized,
    quantized_dynamically,
    spread,
)
from axfuse.onnx.ops.shapes import concat
from axfuse.onnx.ops.windows import (
    POOL_ATTRIBUTES,
    WINDOW_ATTRIBUTES,
    average_pool,
    channels_first,
    channels_last_again,
)
from axfuse.onnx.registry import Call, converts


def _requantized(y: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    return quantized(y / scalar(scale), None if zero is None else scalar(zero), like.dtype)


def _through_floats(
    function: Callable[[Tensor], Tensor],
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
) -> Tensor:
    return _requantized(function(dequantized(x, x_scale, x_zero)), scale, zero, x)


@converts("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def _binary(call: Call, *inputs: Any) -> Tensor:
    a, b = together(dequantized(*inputs[:3]), dequantized(*inputs[3:6]))
    zero = inputs[7] if len(inputs) > 7 else None
    return _requantized(a + b if call.node.op == "QLinearAdd" else a * b, inputs[6], zero, inputs[0])


@converts("com.microsoft.QLinearSigmoid")
def _sigmoid(call: Call, *inputs: Any) -> Tensor:
    return _through_floats(af.sigmoid, *inputs)


@converts("com.microsoft.QLinearLeakyRelu")
def _leaky_relu(call: Call, *inputs: Any, alpha: float = 0.01) -> Tensor:
    return _through_floats(lambda x: af.leaky_relu(x, alpha), *inputs)


@converts("com.microsoft.QLinearSoftmax")
def _softmax(call: Call, *inputs: Any, opset: int, axis: int = -1) -> Tensor:
    names = inputs[0].axes.names
    first = position(axis, len(names))
    return _through_floats(lambda x: af.softmax(x, names[first : first + 1 if opset >= 13 else None]), *inputs)


@converts("com.microsoft.QLinearWhere")
def _where(call: Call, condition: Tensor, *inputs: Any) -> Tensor:
    chosen = af.where(*together(condition, dequantized(*inputs[:3]), dequantized(*inputs[3:6])))
    return _requantized(chosen, inputs[6], inputs[7], inputs[0])


@converts("com.microsoft.QLinearConcat")
def _concat(call: Call, scale: Tensor, zero: Tensor, *inputs: Any, axis: int) -> Tensor:
    parts = (dequantized(*inputs[start : start + 3]) for start in range(0, len(inputs), 3))
    return concat(call, *(_requantized(part, scale, zero, zero) for part in parts), axis=axis)


@converts("com.microsoft.QLinearGlobalAveragePool")
def _global_average_pool(call: Call, x: Tensor, *parameters: Any, channels_last: int = 0) -> Tensor:
    over = (x.axes[1:-1] if channels_last else x.axes[2:]).names
    return _through_floats(lambda values: with_units(af.mean(values, over), x.axes), x, *parameters)


@converts("com.microsoft.QLinearAveragePool", also=POOL_ATTRIBUTES)
def _average_pool(
    call: Call, x: Tensor, *parameters: Any, channels_last: int = 0, count_include_pad: int = 0, **window: Any
) -> Tensor:
    def pooled(values: Tensor) -> Tensor:
        return average_pool(call, values, count_include_pad=count_include_pad, **window)

    if channels_last:
        return channels_last_again(_through_floats(pooled, channels_first(x), *parameters))
    return _through_floats(pooled, x, *parameters)


@converts("com.microsoft.QLinearConv", also=WINDOW_ATTRIBUTES)
def _conv(call: Call, x: Tensor, *others: Tensor, channels_last: int = 0, group: int = 1, **window: Any) -> Tensor:
    y = linear_conv(call, channels_first(x) if channels_last else x, *others, group=group, **window)
    return channels_last_again(y) if channels_last else y


@converts("com.microsoft.QGemm")
def _gemm(
    call: Call,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    sums = matmul_integer(call, swap_last(a) if transA else a, swap_last(b) if transB else b, a_zero, b_zero)
    if bias is not None:
        sums = sums + expand(bias, sums.axes)
    factor = spread(b_scale, sums, -1) * (scalar(a_scale) * alpha)
    if scale is None:
        return widen(sums) * factor
    steps = widen(sums) * (factor / scalar(scale))
    return quantized(steps, None, a.dtype) if zero is None else quantized(steps, scalar(zero), zero.dtype)


@converts("com.microsoft.MatMulIntegerToFloat")
def _matmul_to_float(
    call: Call,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = matmul_integer(call, a, b, a_zero, b_zero)
    y = widen(sums) * (widen(expand(a_scale, sums.axes)) * widen(expand(b_scale, sums.axes)))
    return narrow(y if bias is None else y + expand(bias, y.axes), b_scale)


@converts("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_matmul(
    call: Call, a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero = quantized_dynamically(a)
    return _matmul_to_float(call, codes, b, scale, b_scale, zero, b_zero, bias)
