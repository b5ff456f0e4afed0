"""Elementwise functions that no other op or gradient rule needs."""

from __future__ import annotations

import math

import numpy as np

from axfuse.graph.primitives.elementwise import absolute, binary, maximum, unary, where, widen
from axfuse.graph.primitives.gradient import stop_gradient
from axfuse.graph.primitives.scalar import ScalarOp
from axfuse.graph.tensor import Tensor


def isinf(x: Tensor) -> Tensor:
    """Where `x` is infinite, with either sign."""
    return absolute(widen(x)) == math.inf


def isfinite(x: Tensor) -> Tensor:
    """Where `x` is neither infinite nor NaN."""
    return absolute(widen(x)) < math.inf


def _atan2_gradients(g: Tensor, angle: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Both are 0 at the origin. The point is scaled first, so that its squares neither overflow nor vanish."""
    reach = stop_gradient(maximum(absolute(x), absolute(y)))
    scale = where(reach == 0, 1, reach)
    x, y = x / scale, y / scale
    turn = g / where(reach == 0, 1, x * x + y * y)
    return turn * x / scale, -turn * y / scale


_LOG2 = ScalarOp("log2", "log2({0})", np.log2, lambda g, y, x: g / (x * math.log(2)), domain="float", cost=16)
_ATAN2 = ScalarOp("atan2", "atan2({0}, {1})", np.arctan2, _atan2_gradients, domain="float", cost=32)

log2 = unary(_LOG2, "The logarithm to the base 2.")
atan2 = binary(_ATAN2, "The angle of the point whose y is `a` and whose x is `b`, from -pi to pi.")
