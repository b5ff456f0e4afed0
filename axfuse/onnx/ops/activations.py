"""Converters for activation functions."""

from __future__ import annotations

from collections.abc import Callable

import axfuse as af
from axfuse._positional import expand, position, together
from axfuse.graph.ops.activations import softsign
from axfuse.graph.primitives.elementwise import narrow, widen
from axfuse.graph.primitives.reductions import Softmax, peak
from axfuse.graph.tensor import Tensor
from axfuse.onnx.ops.arithmetic import as_real
from axfuse.onnx.registry import Call, choose, converts

_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "HardSwish": af.hard_swish,
    "Mish": af.mish,
    "Relu": af.relu,
    "Sigmoid": af.sigmoid,
    "Softplus": af.softplus,
    "Softsign": softsign,
    "Tanh": af.tanh,
}


@converts(*_PLAIN)
def _plain(call: Call, x: Tensor) -> Tensor:
    return _PLAIN[call.node.op](x)


@converts("Gelu")
def _gelu(call: Call, x: Tensor, *, approximate: str) -> Tensor:
    return af.gelu(x, choose({"none": False, "tanh": True}, approximate, "the approximation"))


@converts("LeakyRelu")
def _leaky_relu(call: Call, x: Tensor, *, alpha: float) -> Tensor:
    return af.leaky_relu(x, alpha)


@converts("PRelu")
def _prelu(call: Call, x: Tensor, slope: Tensor) -> Tensor:
    return af.where(x > 0, x, x * expand(slope, x.axes))


@converts("Elu")
def _elu(call: Call, x: Tensor, *, alpha: float) -> Tensor:
    return af.elu(x, alpha)


@converts("Selu")
def _selu(call: Call, x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return narrow(af.elu(widen(x), alpha) * gamma, x)


@converts("Celu")
def _celu(call: Call, x: Tensor, *, alpha: float) -> Tensor:
    return narrow(af.where(x > 0, x, af.expm1(af.where(x > 0, 0, widen(x)) / alpha) * alpha), x)


@converts("HardSigmoid")
def _hard_sigmoid(call: Call, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    line = widen(x) * alpha + beta
    return narrow(af.where(line <= 0, 0, af.where(line >= 1, 1, line)), x)  # no gradient at the ends, as in PyTorch


@converts("ThresholdedRelu")
def _thresholded_relu(call: Call, x: Tensor, *, alpha: float = 1) -> Tensor:
    return af.where(widen(x) > alpha, x, 0)


@converts("Shrink")
def _shrink(call: Call, x: Tensor, *, bias: float, lambd: float) -> Tensor:
    wide = as_real(x)
    return af.where(wide < -lambd, wide + bias, af.where(wide > lambd, wide - bias, 0)).astype(x.dtype)


def _swish(x: Tensor, alpha: float) -> Tensor:
    wide = widen(x)
    return af.silu(wide) if alpha == 1 else wide * af.sigmoid(wide * alpha)


@converts("Swish", "SwiGLU")
def _gated_by_swish(call: Call, x: Tensor, value: Tensor | None = None, *, alpha: float) -> Tensor:
    if value is None:
        return narrow(_swish(x, alpha), x)
    gate, value = together(_swish(x, alpha), value)
    return narrow(gate * value, x)


@converts("GeGLU")
def _gated_by_gelu(call: Call, x: Tensor, value: Tensor, *, approximate: str) -> Tensor:
    gate, value = together(_gelu(call, widen(x), approximate=approximate), value)
    return narrow(gate * value, x)


def log_softmax(x: Tensor, over: tuple[str, ...]) -> Tensor:
    """The peak's own term is kept out of the sum, so that a result near zero keeps its digits, as ONNX asks."""
    wide = widen(x)
    shifted = wide - peak(wide, over)
    at_peak = shifted == 0
    others = af.sum(af.where(at_peak, 0, af.exp(shifted)), over) + (af.sum(at_peak, over) - 1)
    return narrow(Tensor(Softmax(over, logarithm=True), [shifted - af.log1p(others), wide], x.axes, wide.dtype), x)


def _hardmax(x: Tensor, over: tuple[str, ...]) -> Tensor:
    if 0 in x.shape:
        return x
    flat = af.merge(x, over, over[0])
    chosen = af.iota(flat.axes, over[0]) == af.argmax(flat, over[0])
    return af.split(chosen.astype(x.dtype), over[0], {name: x.axes[name].extent for name in over})


@converts("Softmax", "LogSoftmax", "Hardmax")
def _softmax(call: Call, x: Tensor, *, axis: int) -> Tensor:
    first = position(axis, len(x.axes))
    over = x.axes.names[first : first + 1 if call.opset >= 13 else None]
    return {"Softmax": af.softmax, "LogSoftmax": log_softmax, "Hardmax": _hardmax}[call.node.op](x, over)
