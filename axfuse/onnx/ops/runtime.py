"""Converters for the simplest of the fused ops that ONNX Runtime's optimiser writes into a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import axfuse as af
from axfuse._positional import expand, transpose
from axfuse.graph.primitives.elementwise import narrow, widen
from axfuse.graph.tensor import Tensor
from axfuse.onnx.ops.normalization import layer_norm, rms_norm
from axfuse.onnx.ops.products import gemm, matmul, scaled_product, swap_last
from axfuse.onnx.ops.recurrent import named_activations
from axfuse.onnx.ops.windows import WINDOW_ATTRIBUTES, conv
from axfuse.onnx.registry import Call, converts


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + expand(bias, x.axes)


@converts("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def _gelu(call: Call, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return narrow(af.gelu(_plus(widen(x), bias), approximate=call.node.op == "FastGelu"), x)


@converts("com.microsoft.QuickGelu")
def _quick_gelu(call: Call, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return narrow(widen(x) * af.sigmoid(widen(x) * alpha), x)


@converts("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def _fused_matmul(
    call: Call,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = _rows_moved_in(a) if transBatchA else a, _rows_moved_in(b) if transBatchB else b
    return narrow(scaled_product(call, swap_last(a) if transA else a, swap_last(b) if transB else b, alpha), a)


def _rows_moved_in(x: Tensor) -> Tensor:
    """The first axis becomes the last but one."""
    return transpose(x, [*range(1, len(x.axes) - 1), 0, -1])


@converts("com.microsoft.GemmFastGelu")
def _gemm_gelu(call: Call, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return narrow(af.gelu(_plus(matmul(call, widen(x), widen(w)), bias), approximate=True), x)


def _activated(x: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    if name == "Clip":
        return af.clip(x, *parameters)
    return named_activations([name], parameters[:1], parameters[1:])[0](x) if name else x


@converts("com.microsoft.FusedConv", also=WINDOW_ATTRIBUTES)
def _fused_conv(
    call: Call,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    group: int = 1,
    **window: Any,
) -> Tensor:
    return _activated(_plus(conv(call, x, w, bias, group=group, **window), residual), activation, activation_params)


@converts("com.microsoft.FusedGemm", also=("alpha", "beta", "transA", "transB"))
def _fused_gemm(
    call: Call,
    *operands: Tensor,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **attributes: Any,
) -> Tensor:
    parameters = [each for each in (activation_alpha, activation_beta) if each is not None]
    return _activated(gemm(call, *operands, **attributes), activation, parameters)


@converts("com.microsoft.SkipLayerNormalization")
def _skip_layer_norm(
    call: Call,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor | None, ...]:
    total = _plus(_plus(widen(x), skip), bias)
    result, *statistics = layer_norm(call, total, scale, shift, axis=-1, epsilon=epsilon)
    return narrow(result, x), *(statistics or (None, None)), narrow(total, x)


@converts("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    call: Call, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor | None, ...]:
    total = _plus(_plus(widen(x), skip), bias)
    result, inverse = rms_norm(call, total, scale, epsilon=epsilon)
    return result, af.zeros_like(inverse), inverse, narrow(total, x)
