"""Converters for activation functions."""

from __future__ import annotations

from collections.abc import Callable

import axfuse as af
from axfuse._positional import expand, position
from axfuse.graph.primitives.elementwise import narrow, widen
from axfuse.graph.primitives.reductions import Softmax, peak
from axfuse.graph.tensor import Tensor
from axfuse.onnx.registry import Call, choose, converts

_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "HardSwish": af.hard_swish,
    "Mish": af.mish,
    "Relu": af.relu,
    "Sigmoid": af.sigmoid,
    "Softplus": af.softplus,
    "Softsign": lambda x: x / (1 + af.abs(x)),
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
    return af.where(x < 0, x * expand(slope, x.axes), x)


@converts("Elu")
def _elu(call: Call, x: Tensor, *, alpha: float) -> Tensor:
    return af.elu(x, alpha)


@converts("Selu")
def _selu(call: Call, x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return narrow(af.elu(widen(x), alpha) * gamma, x)


@converts("Celu")
def _celu(call: Call, x: Tensor, *, alpha: float) -> Tensor:
    return narrow(af.where(x > 0, x, af.expm1(af.minimum(widen(x), 0) / alpha) * alpha), x)


@converts("HardSigmoid")
def _hard_sigmoid(call: Call, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return narrow(af.clip(widen(x) * alpha + beta, 0, 1), x)


@converts("ThresholdedRelu")
def _thresholded_relu(call: Call, x: Tensor, *, alpha: float) -> Tensor:
    return af.where(x > alpha, x, 0)


@converts("Shrink")
def _shrink(call: Call, x: Tensor, *, bias: float, lambd: float) -> Tensor:
    return af.where(x < -lambd, x + bias, af.where(x > lambd, x - bias, 0)).astype(x.dtype)


def _log_softmax(x: Tensor, over: tuple[str, ...]) -> Tensor:
    """The peak's own term is kept out of the sum, so that a result near zero keeps its digits, as ONNX asks."""
    wide = widen(x)
    shifted = wide - peak(wide, over)
    at_peak = shifted == 0
    others = af.sum(af.where(at_peak, 0, af.exp(shifted)), over) + (af.sum(at_peak, over) - 1)
    return narrow(Tensor(Softmax(over, logarithm=True), [shifted - af.log1p(others), wide], x.axes, wide.dtype), x)


def _hardmax(x: Tensor, over: tuple[str, ...]) -> Tensor:
    flat = af.merge(x, over, over[0])
    chosen = af.iota(flat.axes, over[0]) == af.argmax(flat, over[0])
    return af.split(chosen.astype(x.dtype), over[0], {name: x.axes[name].extent for name in over})


@converts("Softmax", "LogSoftmax", "Hardmax")
def _softmax(call: Call, x: Tensor, *, axis: int) -> Tensor:
    first = position(axis, len(x.axes))
    over = x.axes.names[first : first + 1 if call.opset >= 13 else None]
    return {"Softmax": af.softmax, "LogSoftmax": _log_softmax, "Hardmax": _hardmax}[call.node.op](x, over)
