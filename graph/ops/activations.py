"""Activations beyond the scalar ops `relu`, `sigmoid` and `tanh`."""

from __future__ import annotations

import math

from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.elementwise import apply, expm1, narrow, sigmoid, tanh, where, widen
from axfuse.graph.primitives.views import within
from axfuse.graph.tensor import Operand, Tensor, check_tensors


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function of `x`. `approximate` uses the tanh formula."""
    if not approximate:
        return apply(scalar.GELU, x)
    wide = widen(x)
    slope = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2 * u), which is cheaper
    return narrow(wide * sigmoid(wide * (wide * wide * (slope * 0.044715) + slope)), x)


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return apply(scalar.SILU, x)


def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    return apply(scalar.SOFTPLUS, x)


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
    return narrow(where(wide <= -3, 0, where(wide >= 3, 1, wide * (1 / 6) + 0.5)), x)


def hard_swish(x: Tensor) -> Tensor:
    """`x * hard_sigmoid(x)`."""
    wide = widen(x)
    return narrow(wide * hard_sigmoid(wide), x)
