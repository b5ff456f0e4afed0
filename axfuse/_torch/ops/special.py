"""Converters for special functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import axfuse as af
from axfuse._assumptions import fixed
from axfuse._torch.ops.elementwise import operands
from axfuse._torch.registry import Call, converts
from axfuse._torch.tensors import Unsupported
from axfuse.graph.dtypes import FLOAT32, FLOAT64
from axfuse.graph.ops import special
from axfuse.graph.tensor import Operand, Tensor


def _bessel_i(order: int, x: Tensor) -> Tensor:
    growth = af.exp(abs(x) / 2)  # in two halves, so that only a result that is too large overflows
    return special.scaled_bessel_i(order, x) * growth * growth


def _chebyshev(kind: str, x: Tensor, degree: Tensor) -> Tensor:
    degree = af.trunc(degree)
    if kind == "t":
        return special.chebyshev_t(x, degree)
    own, lower = special.chebyshev_u(x, degree), special.chebyshev_u(x, degree - 1)
    return {"u": own, "v": own - lower, "w": own + lower}[kind]


def _shifted_chebyshev(kind: str, x: Tensor, degree: Tensor) -> Tensor:
    return _chebyshev(kind, 2 * x - 1, degree)


_APPROXIMATED: dict[str, Callable[..., Tensor]] = {
    "erfinv": special.erfinv,
    "digamma": special.digamma,
    "special_erfcx": special.erfcx,
    "special_ndtri": special.normal_quantile,
    "special_zeta": special.zeta,
    "special_spherical_bessel_j0": lambda x: af.where(x == 0, 1, af.where(af.isinf(x), 0, af.sin(x) / x)),
    "i0": partial(_bessel_i, 0),
    "special_i1": partial(_bessel_i, 1),
}
for _order in (0, 1):
    _APPROXIMATED |= {
        f"special_i{_order}e": partial(special.scaled_bessel_i, _order),
        f"special_modified_bessel_i{_order}": partial(_bessel_i, _order),
        f"special_bessel_j{_order}": partial(special.bessel_j, _order),
        f"special_scaled_modified_bessel_k{_order}": partial(special.scaled_bessel_k, _order),
        f"special_modified_bessel_k{_order}": lambda x, order=_order: special.scaled_bessel_k(order, x) * af.exp(-x),
    }
for _kind in "tuvw":
    _APPROXIMATED[f"special_chebyshev_polynomial_{_kind}"] = partial(_chebyshev, _kind)
    _APPROXIMATED[f"special_shifted_chebyshev_polynomial_{_kind}"] = partial(_shifted_chebyshev, _kind)


def _in_float32(function: Callable[..., Tensor], call: Call, *values: Operand) -> Tensor:
    if call.dtype == FLOAT64:
        raise Unsupported("axfuse computes it only to the precision of float32")
    return function(*operands(FLOAT32, *values))


for _name, _function in _APPROXIMATED.items():
    converts(_name)(partial(_in_float32, _function))
converts("erfc")(lambda call, x: special.erfc(x.astype(call.wide)))
converts("lgamma")(lambda call, x: special.lgamma(x.astype(call.wide)))


@converts("polygamma")
def _polygamma(call: Call, order: int, x: Tensor) -> Tensor:
    if fixed(order) == 0:
        return _in_float32(special.digamma, call, x)
    return _in_float32(special.zeta, call, order + 1, x) * -((-1.0) ** order * math.factorial(order))


@converts("nextafter")
def _next_after(call: Call, a: Tensor, b: Tensor) -> Tensor:
    if call.dtype != FLOAT32:
        raise Unsupported("axfuse has it only for float32")
    return special.next_after(*operands(FLOAT32, a, b))
