"""Converters for the simplest of the fused ops that ONNX Runtime's optimiser writes into a model."""

from __future__ import annotations

import axfuse as af
from axfuse._positional import expand
from axfuse.graph.tensor import Tensor
from axfuse.onnx.ops.normalization import layer_norm
from axfuse.onnx.ops.products import matmul, swap_last
from axfuse.onnx.registry import Call, converts


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + expand(bias, x.axes)


@converts("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def _gelu(call: Call, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return af.gelu(_plus(x, bias), approximate=call.node.op == "FastGelu")


@converts("com.microsoft.QuickGelu")
def _quick_gelu(call: Call, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * af.sigmoid(x * alpha)


@converts("com.microsoft.FusedMatMul")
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
    if transBatchA or transBatchB:
        raise af.Error("transposed batch axes are not supported.")
    return matmul(call, swap_last(a) if transA else a, swap_last(b) if transB else b) * alpha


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
    total = _plus(_plus(x, skip), bias)
    result, *statistics = layer_norm(call, total, scale, shift, axis=-1, epsilon=epsilon)
    return result, *(statistics or (None, None)), total
