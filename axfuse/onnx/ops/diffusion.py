"""Converters for the ops that ONNX Runtime's optimiser writes into image generators. Their channels come last."""

from __future__ import annotations

from typing import Any

import axfuse as af
from axfuse._positional import along, expand, named
from axfuse.graph.primitives.elementwise import narrow, widen
from axfuse.graph.tensor import Tensor
from axfuse.onnx.ops.shapes import pieces
from axfuse.onnx.ops.windows import WINDOW_ATTRIBUTES, channels_first, channels_last_again, conv
from axfuse.onnx.registry import Call, converts


@converts("com.microsoft.NhwcConv", also=WINDOW_ATTRIBUTES)
def _conv(call: Call, x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, **window: Any) -> Tensor:
    return channels_last_again(conv(call, channels_first(x), channels_first(w), bias, group=group, **window))


@converts("com.microsoft.GroupNorm", "com.microsoft.SkipGroupNorm")
def _group_norm(
    call: Call,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    skip: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    total, channels = widen(x), x.axes[-1 if channels_last else 1]
    if skip is not None:
        total = total + (named(skip, [x.axes[0].name, channels.name]) if len(skip.axes) == 2 else expand(skip, x.axes))
    if bias is not None:
        total = total + along(bias, channels)
    over = x.axes[1:].without(channels.name).names
    y = af.group_norm(total, channels.name, groups, over, along(scale, channels), along(shift, channels), epsilon)
    return narrow(af.silu(y) if activation else y, x), narrow(total, x)


@converts("com.microsoft.BiasAdd")
def _bias_add(call: Call, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return narrow(widen(x) + expand(bias, x.axes) + expand(skip, x.axes), x)


@converts("com.microsoft.BiasSplitGelu")
def _bias_split_gelu(call: Call, x: Tensor, bias: Tensor) -> Tensor:
    values, gates = pieces(widen(x) + expand(bias, x.axes), x.axes[-1], [x.axes[-1].extent // 2] * 2)
    return narrow(values * af.gelu(gates), x)
