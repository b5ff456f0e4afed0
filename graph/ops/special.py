"""Special functions. Those made of series and of quadratures are as accurate as float32 needs, and no more."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from axfuse.graph.axes import Axes, Axis
from axfuse.graph.ops.trigonometry import acos, acosh, cosh, sinh, tan
from axfuse.graph.primitives.elementwise import binary, cos, erf, exp, floor, log, rint, rsqrt, sin, sqrt, unary, where
from axfuse.graph.primitives.leaves import iota
from axfuse.graph.primitives.reductions import sum
from axfuse.graph.primitives.scalar import ScalarOp
from axfuse.graph.primitives.views import broadcast
from axfuse.graph.tensor import Tensor

_ROOT_PI = math.sqrt(math.pi)
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30)  # the numbers B2, B4, B6 and B8
_SUMMED = 9  # terms of a slow series, after which its tail has a good expansion


def _log_gamma(x: float) -> float:
    return math.inf if x == -math.inf or (x <= 0 and x == math.floor(x)) else math.lgamma(x)


def _next_after(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.nextafter(np.float32(a), np.float32(b))  # type: ignore[return-value]


def _builtin(name: str, function: Callable[[float], float], grad: Callable[..., Tensor]) -> ScalarOp:
    return ScalarOp(name, name + "({0})", np.vectorize(function, otypes=[np.float64]), grad, domain="float", cost=32)


erfc = unary(_builtin("erfc", math.erfc, lambda g, y, x: g * exp(-x * x) * (-2 / _ROOT_PI)), "`1 - erf(x)`.")
lgamma = unary(_builtin("lgamma", _log_gamma, lambda g, y, x: g * digamma(x)), "The logarithm of `abs(gamma(x))`.")
next_after = binary(
    ScalarOp("nextafter", "nextafter({0}, {1})", _next_after, domain="float"), "The next float32 from `a` towards `b`."
)


def _summed(term: Callable[..., Tensor], count: int, *operands: Tensor) -> Tensor:
    """The sum of `term(k, *operands)` for `k` from 0 up to but not including `count`."""
    first = operands[0]
    axes = Axes([*first.axes, Axis(first.axes.fresh_name("term"), count)])
    return sum(term(iota(axes, axes.names[-1], first.dtype), *(broadcast(x, axes) for x in operands)), axes.names[-1])


def erfcx(x: Tensor) -> Tensor:
    """`exp(x * x) * erfc(x)`, without its overflow."""
    small = 0.5 / (x * x)
    return where(x < 8, exp(x * x) * erfc(x), (1 - small * (1 - 3 * small * (1 - 5 * small))) / (x * _ROOT_PI))


def _inverse_tail(tail: Tensor) -> Tensor:
    """Where erfc is `tail`, which is at most 1: by Newton's method on its logarithm."""
    x = sqrt(-log(tail * (2 - tail)))
    for _ in range(3):
        scaled = erfcx(x)
        x = x + (log(scaled) - x * x - log(tail)) * scaled * (_ROOT_PI / 2)
    return where(tail == 0, math.inf, x)


def erfinv(y: Tensor) -> Tensor:
    """The inverse of `erf`."""
    near = y * (_ROOT_PI / 2)
    for _ in range(3):
        near = near - (erf(near) - y) * exp(near * near) * (_ROOT_PI / 2)
    far = _inverse_tail(1 - abs(y))
    return where(abs(y) < 0.5, near, where(y < 0, -far, far))


def normal_quantile(chance: Tensor) -> Tensor:
    """The value that a standard normal one stays below with this chance."""
    return math.sqrt(2) * where(chance < 0.25, -_inverse_tail(2 * chance), erfinv(2 * chance - 1))


def digamma(x: Tensor) -> Tensor:
    """The slope of `lgamma`."""
    positive = where(x < 0, 1 - x, x)
    far = positive + _SUMMED
    result = log(far) - 0.5 / far - _summed(lambda k, x: 1 / (x + k), _SUMMED, positive)
    for number, bernoulli in enumerate(_BERNOULLI[:2], 1):
        result = result - bernoulli / (2 * number) / far ** (2 * number)
    reflected = where(x == floor(x), math.nan, result - math.pi / tan(math.pi * (x - rint(x))))
    return where(x < 0, reflected, where(x == 0, -1 / x, result))


def _positive_zeta(s: Tensor, q: Tensor) -> Tensor:
    """By the formula of Euler and Maclaurin."""
    far, factor = q + _SUMMED, s / (q + _SUMMED)
    tail = far / (s - 1) + 0.5
    for number, bernoulli in enumerate(_BERNOULLI, 1):
        tail = tail + factor * (bernoulli / math.factorial(2 * number))
        factor = factor * (s + (2 * number - 1)) * (s + 2 * number) / (far * far)
    return _summed(lambda k, s, q: (q + k) ** -s, _SUMMED, s, q) + where(far**-s == 0, 0, far**-s * tail)


def zeta(s: Tensor, q: Tensor) -> Tensor:
    """The sum of `(q + k) ** -s` over every `k` from 0 up. Both have the same axes."""
    fraction = q - floor(q)
    negative_terms = (_positive_zeta(s, floor(q) + 1 - q) - _positive_zeta(s, 1 - q)) * (1 - 2 * (s % 2))
    result = _positive_zeta(s, where(q > 0, q, fraction)) + where(q > 0, 0, negative_terms)
    result = where(q > 0, result, where(fraction == 0, math.inf, where(s == floor(s), result, math.nan)))
    return where(s == 1, math.inf, where(s < 1, math.nan, result))


def _over_half_circle(integrand: Callable[[Tensor, Tensor], Tensor], x: Tensor, points: int = 20) -> Tensor:
    """The mean over the angles from 0 to pi. For a periodic integrand, the error of equal steps falls exponentially."""
    return _summed(lambda k, x: integrand((k + 0.5) * (math.pi / points), x), points, x) / points


def _hankel_terms(order: int, x: Tensor) -> list[Tensor]:
    """The terms from the first on of the Bessel functions' expansions for a large `x`."""
    terms = [(4 * order**2 - 1) / (8 * x)]
    for number in range(2, 5):
        terms.append(terms[-1] * ((4 * order**2 - (2 * number - 1) ** 2) / (8 * number)) / x)
    return terms


def scaled_bessel_i(order: int, x: Tensor) -> Tensor:
    """`exp(-abs(x))` times the modified Bessel function of the first kind, of order 0 or 1."""

    def integrand(angle: Tensor, x: Tensor) -> Tensor:
        decay = exp(-2 * x * sin(angle / 2) ** 2)
        return decay * x * sin(angle) ** 2 if order else decay

    size = abs(x)
    first, second, third, fourth = _hankel_terms(order, size)
    far = (1 - first + second - third + fourth) * rsqrt(math.tau * size)
    result = where(size < 20, _over_half_circle(integrand, size), far)
    return where(x < 0, -result, result) if order else result


def bessel_j(order: int, x: Tensor) -> Tensor:
    """The Bessel function of the first kind, of order 0 or 1."""

    def integrand(angle: Tensor, x: Tensor) -> Tensor:
        return sin(x * sin(angle)) * sin(angle) if order else cos(x * sin(angle))

    size = abs(x)
    first, second, third, fourth = _hankel_terms(order, size)
    plus, minus = cos(size) + sin(size), sin(size) - cos(size)
    along, across = (minus, -plus) if order else (plus, minus)
    far = ((1 - second + fourth) * along - (first - third) * across) * rsqrt(math.pi * size)
    return where(size < 20, _over_half_circle(integrand, x), where(x < 0, -far, far) if order else far)


def scaled_bessel_k(order: int, x: Tensor, points: int = 128) -> Tensor:
    """`exp(x)` times the modified Bessel function of the second kind, of order 0 or 1."""

    def integrand(k: Tensor, x: Tensor, step: Tensor) -> Tensor:
        return exp(-2 * x * sinh((k + 0.5) * step / 2) ** 2) * cosh((k + 0.5) * step * order) * step

    reach = 2 * log(1 + rsqrt(x / 48)) + 4 * rsqrt(x + 4)  # beyond it the integrand is negligible
    return where(x == 0, math.inf, _summed(integrand, points, x, reach / points))


def chebyshev_t(x: Tensor, degree: Tensor) -> Tensor:
    """The Chebyshev polynomial of the first kind, for a whole `degree` with the axes of `x`."""
    size = abs(x)
    return _with_parity(where(size <= 1, cos(degree * acos(size)), cosh(degree * acosh(size))), x, degree)


def chebyshev_u(x: Tensor, degree: Tensor) -> Tensor:
    """The Chebyshev polynomial of the second kind."""
    size = abs(x)
    inside, outside = acos(size), acosh(size)
    ratio = where(size < 1, sin((degree + 1) * inside) / sin(inside), sinh((degree + 1) * outside) / sinh(outside))
    return _with_parity(where(size == 1, degree + 1, ratio), x, degree)


def _with_parity(value: Tensor, x: Tensor, degree: Tensor) -> Tensor:
    """A polynomial at `x` from its value at `abs(x)`. One of a negative degree is zero."""
    return where(degree < 0, 0, where(degree == 0, 1, where((x < 0) & (degree % 2 == 1), -value, value)))
