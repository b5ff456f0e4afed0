"""The trigonometric and hyperbolic functions beyond sin, cos and tanh."""

from collections.abc import Callable
from typing import Any

import numpy as np

from axfuse.graph.primitives.elementwise import rsqrt, unary
from axfuse.graph.primitives.scalar import ScalarOp
from axfuse.graph.tensor import Operand, Tensor


def _function(name: str, numpy: Callable[..., Any], grad: Callable[..., Any], doc: str) -> Callable[[Operand], Tensor]:
    return unary(ScalarOp(name, name + "({0})", numpy, grad, domain="float", cost=24), doc)


tan = _function("tan", np.tan, lambda g, y, x: g * (1 + y * y), "The tangent.")
asin = _function("asin", np.arcsin, lambda g, y, x: g * rsqrt(1 - x * x), "The inverse sine.")
acos = _function("acos", np.arccos, lambda g, y, x: -g * rsqrt(1 - x * x), "The inverse cosine.")
atan = _function("atan", np.arctan, lambda g, y, x: g / (1 + x * x), "The inverse tangent.")
sinh: Callable[[Operand], Tensor] = _function("sinh", np.sinh, lambda g, y, x: g * cosh(x), "The hyperbolic sine.")
cosh: Callable[[Operand], Tensor] = _function("cosh", np.cosh, lambda g, y, x: g * sinh(x), "The hyperbolic cosine.")
asinh = _function("asinh", np.arcsinh, lambda g, y, x: g * rsqrt(x * x + 1), "The inverse hyperbolic sine.")
acosh = _function("acosh", np.arccosh, lambda g, y, x: g * rsqrt(x * x - 1), "The inverse hyperbolic cosine.")
atanh = _function("atanh", np.arctanh, lambda g, y, x: g / (1 - x * x), "The inverse hyperbolic tangent.")
