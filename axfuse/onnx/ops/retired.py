"""Converters for the experimental ops that ONNX has dropped, and that ONNX Runtime still runs in old models."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import axfuse as af
from axfuse._positional import along, leaf, stretch
from axfuse.graph.axes import Requirement, require
from axfuse.graph.primitives.elementwise import narrow, widen
from axfuse.graph.tensor import Tensor
from axfuse.onnx.registry import Call, converts


@converts("Affine")
def _affine(call: Call, x: Tensor, *, alpha: float = 1, beta: float = 0) -> Tensor:
    return narrow(widen(x) * alpha + beta, x)


@converts("Scale")
def _scale(call: Call, x: Tensor, *, scale: float = 1) -> Tensor:
    return x * scale


@converts("ScaledTanh")
def _scaled_tanh(call: Call, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return narrow(af.tanh(widen(x) * beta) * alpha, x)


@converts("ParametricSoftplus")
def _parametric_softplus(call: Call, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return narrow(af.softplus(widen(x) * beta) * alpha, x)


@converts("ImageScaler")
def _image_scaler(call: Call, x: Tensor, *, bias: Sequence[float] = (0,), scale: float = 1) -> Tensor:
    return narrow(widen(x) * scale + along(leaf(np.array(bias, np.float32)), x.axes[1]), x)


@converts("Crop")
def _crop(call: Call, x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`border` is left, top, right and bottom. `scale`, a height and a width, replaces the last two."""
    left, top, right, bottom = border
    _, _, rows, columns = x.axes
    height, width = scale or (rows.extent - top - bottom, columns.extent - left - right)
    message = f"cannot crop {x.axes} by the border {list(border)} to {height} by {width}."
    for axis, start, count in ((rows, top, height), (columns, left, width)):
        inside = [(start, 0), (count, 0), (axis.extent, start + count)]
        require(Requirement(more, less, message, at_least=True) for more, less in inside)
        x = stretch(x, axis, start, count)
    return x
