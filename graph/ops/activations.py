"""Activations beyond the scalar ops `relu`, `sigmoid` and `tanh`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.elementwise import apply, clip, expm1, narrow, sigmoid, tanh, where, widen
from axfuse.graph.primitives.scalar import ScalarOp, sigmoid_slope
from axfuse.graph.primitives.views import within
from axfuse.graph.tensor import Operand, Tensor, check_tensors

# The approximate gelu is x * (1 + tanh(u / 2)) / 2 with u = x * (_LINEAR + _CUBIC * x * x), which is x * sigmoid(u).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715
_SATURATED = 30  # from here on that sigmoid is 0 or 1, even in float64


def _gate_argument(x: Any) -> Any:
    return x * (x * x * _CUBIC + _LINEAR)


def _gate_rate(x: Any) -> Any:
    return x * x * (3 * _CUBIC) + _LINEAR


def _approximate_gelu_slope(x: Tensor) -> Tensor:
    held = clip(x, -_SATURATED, _SATURATED)  # a square that overflowed would meet a factor of 0
    return apply(_APPROXIMATE_GELU_SLOPE, held, sigmoid(_gate_argument(held)))


def _approximate_gelu_curvature(x: Tensor) -> Tensor:
    argument, rate = _gate_argument(x), _gate_rate(x)
    return sigmoid_slope(argument) * (2 * rate + x * x * (6 * _CUBIC) - x * rate * rate * tanh(argument * 0.5))


_APPROXIMATE_GELU = ScalarOp(
    "approximate_gelu",
    f"{{0}} / (1.0{{f}} + exp(-{{0}} * ({{0}} * {{0}} * {_CUBIC}{{f}} + {_LINEAR}{{f}})))",
    lambda x: x / (1 + np.exp(-_gate_argument(x))),
    lambda g, y, x: g * _approximate_gelu_slope(x),
    domain="float",
    cost=20,
)
_APPROXIMATE_GELU_SLOPE = ScalarOp(
    "approximate_gelu_slope",
    f"{{1}} * (1.0{{f}} + {{0}} * ({{0}} * {{0}} * {3 * _CUBIC}{{f}} + {_LINEAR}{{f}}) * (1.0{{f}} - {{1}}))",
    lambda x, gate: gate * (1 + x * _gate_rate(x) * (1 - gate)),
    lambda g, y, x, gate: (g * _approximate_gelu_curvature(x), None),
    domain="float",
    cost=8,
)
_SOFTSIGN = ScalarOp(
    "softsign",
    "{0} / (1.0{f} + fabs({0}))",
    lambda x: x / (1 + np.abs(x)),
    lambda g, y, x: g / (1 + abs(x)) / (1 + abs(x)),  # the quotient rule would cancel in the tails
    domain="float",
    cost=5,
)


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function of `x`. `approximate` uses the tanh formula."""
    return apply(_APPROXIMATE_GELU if approximate else scalar.GELU, x)


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return apply(scalar.SILU, x)


def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    return apply(scalar.SOFTPLUS, x)


def softsign(x: Tensor) -> Tensor:
    """`x / (1 + abs(x))`."""
    return apply(_SOFTSIGN, x)


def mish(x: Tensor) -> Tensor:
    """`x * tanh(softplus(x))`."""
    wide = widen(x)
    return narrow(wide * tanh(softplus(wide)), x)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """`x` above zero, and `alpha * (exp(x) - 1)` elsewhere."""
    wide = widen(x)
    positive = wide > 0
    below = expm1(where(positive, 0, wide))  # an overflow in the branch not taken would spoil the gradient
    return narrow(where(positive, wide, below * alpha), x)


def leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    """`x` above zero, and `slope * x` elsewhere."""
    return prelu(x, slope)


def prelu(x: Tensor, slope: Operand) -> Tensor:
    """`x` above zero, and `slope * x` elsewhere. The slope has some of the axes of `x`, or none."""
    check_tensors("rectify", x)
    slope = within(slope, x.axes, "the slope") if isinstance(slope, Tensor) else slope
    return narrow(where(x > 0, x, x * slope), x)


def hard_sigmoid(x: Tensor) -> Tensor:
    """`x / 6 + 1 / 2`, held within 0 and 1."""
    wide = widen(x)
    return narrow(where(wide <= -3, 0, where(wide >= 3, 1, (wide + 3) * (1 / 6))), x)


def hard_swish(x: Tensor) -> Tensor:
    """`x * hard_sigmoid(x)`."""
    wide = widen(x)
    return narrow(wide * hard_sigmoid(wide), x)
