"""The trigonometric and hyperbolic functions beyond sin, cos and tanh."""

from collections.abc import Callable
from typing import Any

import numpy as np

from axfuse.graph.primitives.elementwise import apply, rsqrt, unary
from axfuse.graph.primitives.scalar import ScalarOp
from axfuse.graph.tensor import Operand, Tensor


def _function(name: str, numpy: Callable[..., Any], grad: Callable[..., Any], doc: str) -> Callable[[Operand], Tensor]:
    return unary(ScalarOp(name, name + "({0})", numpy, grad, domain="float", cost=24), doc)


# Written out, the first would cancel near 1, and the second would overflow long before its result does.
_ONE_LESS_SQUARE = ScalarOp(
    "one_less_square",
    "(({T})1 - {0}) * (({T})1 + {0})",
    lambda x: (1 - x) * (1 + x),
    lambda g, y, x: g * x * -2,
    domain="float",
)
_HYPOTENUSE = ScalarOp(
    "hypotenuse", "hypot({0}, ({T})1)", lambda x: np.hypot(x, 1), lambda g, y, x: g * (x / y), domain="float", cost=12
)

tan = _function("tan", np.tan, lambda g, y, x: g * (1 + y * y), "The tangent.")
asin = _function("asin", np.arcsin, lambda g, y, x: g * rsqrt(apply(_ONE_LESS_SQUARE, x)), "The inverse sine.")
acos = _function("acos", np.arccos, lambda g, y, x: -g * rsqrt(apply(_ONE_LESS_SQUARE, x)), "The inverse cosine.")
atan = _function("atan", np.arctan, lambda g, y, x: g / (1 + x * x), "The inverse tangent.")
sinh: Callable[[Operand], Tensor] = _function("sinh", np.sinh, lambda g, y, x: g * cosh(x), "The hyperbolic sine.")
cosh: Callable[[Operand], Tensor] = _function("cosh", np.cosh, lambda g, y, x: g * sinh(x), "The hyperbolic cosine.")
asinh = _function("asinh", np.arcsinh, lambda g, y, x: g / apply(_HYPOTENUSE, x), "The inverse hyperbolic sine.")
acosh = _function(
    "acosh", np.arccosh, lambda g, y, x: g * rsqrt(x - 1) * rsqrt(x + 1), "The inverse hyperbolic cosine."
)
atanh = _function(
    "atanh", np.arctanh, lambda g, y, x: g / apply(_ONE_LESS_SQUARE, x), "The inverse hyperbolic tangent."
)
