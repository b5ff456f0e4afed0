"""Converters for ops that take or give complex tensors, and so for Fourier transforms."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import axfuse as af
from axfuse._positional import together
from axfuse._torch.complex_numbers import Complex, is_complex
from axfuse._torch.ops.elementwise import hypot
from axfuse._torch.registry import Call, as_tensor, converter_named, converts_complex, is_number, names_at
from axfuse._torch.tensors import Unsupported
from axfuse.graph.dtypes import BOOL
from axfuse.graph.lengths import product
from axfuse.graph.ops.fourier import real_signal, spectrum
from axfuse.graph.primitives.leaves import formula
from axfuse.graph.tensor import Tensor

# These only move or add up elements, and so treat each part by itself. The numbers say which arguments hold elements.
_LINEAR = {
    "view.default _unsafe_view squeeze unsqueeze permute t transpose.int expand repeat flip slice.Tensor select.int "
    "split_with_sizes diagonal.default unfold cat index.Tensor _unsafe_index index_select gather scalar_tensor "
    "_to_copy clone alias detach lift_fresh lift_fresh_copy prims::convert_element_type neg sum mean cumsum": [0],
    "slice_scatter select_scatter diagonal_scatter copy": [0, 1],
    "constant_pad_nd index_put _unsafe_index_put": [0, 2],
    "where.self": [1, 2],
    "full full_like fill": [1],
    "empty empty_strided empty_permuted empty_like new_empty _efficientzerotensor": [],
}


def _part(value: Any, which: str) -> Any:
    """The "real" or "imag" part of a tensor, a number or a list, which need not be complex."""
    if isinstance(value, list):
        return [_part(each, which) for each in value]
    if isinstance(value, Complex | complex):
        return getattr(value, which)
    return value if which == "real" else af.zeros_like(value) if isinstance(value, Tensor) else 0


def _by_parts(name: str, places: Sequence[int], call: Call, *given: Any, **named: Any) -> Any:
    def converted(which: str) -> Any:
        own = [_part(x, which if place in places else "real") for place, x in enumerate(given)]
        return converter_named(name)(call, *own, **named)

    if call.dtype == BOOL:
        return converted("real").astype(BOOL) | converted("imag").astype(BOOL)
    if not is_complex(call.results[0]):
        return converted("real")
    real, imag = converted("real"), converted("imag")
    return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)


for _names, _places in _LINEAR.items():
    for _name in _names.split():
        converts_complex(_name)(partial(_by_parts, _name, _places))


def _parts(call: Call, *values: Any) -> list[Tensor]:
    """Both parts of each, with one type and one shape."""
    return together(*(as_tensor(_part(x, which), call.dtype) for x in values for which in ("real", "imag")))


def _is_real(value: Any) -> bool:
    return not isinstance(value, Complex | complex)


@converts_complex("complex")
def _from_parts(call: Call, real: Tensor, imag: Tensor) -> Complex:
    return Complex(*together(real, imag))


@converts_complex("polar")
def _polar(call: Call, size: Tensor, angle: Tensor) -> Complex:
    size, angle = together(size, angle)
    return Complex(size * af.cos(angle), size * af.sin(angle))


converts_complex("view_as_complex")(lambda call, x: Complex.of(x))
converts_complex("view_as_real")(lambda call, z: z.side_by_side())
converts_complex("_conj", "_conj_physical", "conj_physical")(lambda call, z: Complex(z.real, -z.imag))
converts_complex("abs")(lambda call, z: hypot(*_parts(call, z)))
converts_complex("angle")(lambda call, z: af.atan2(*reversed(_parts(call, z))))


@converts_complex("exp")
def _exponential(call: Call, z: Complex) -> Complex:
    real, imag = _parts(call, z)
    turned = _polar(call, af.exp(real), imag)
    return Complex(turned.real, af.where(imag == 0, imag, turned.imag))


@converts_complex("sgn")
def _direction(call: Call, z: Complex) -> Complex:
    size = hypot(*(parts := _parts(call, z)))
    return Complex(*parts).each(lambda x: af.where(size == 0, 0, x / size))


def _sum(combine: Callable[[Tensor, Tensor], Tensor], call: Call, x: Any, y: Any, alpha: Any = 1) -> Complex:
    a, b, c, d = _parts(call, x, y if is_number(alpha, 1) else _times(call, y, alpha))
    return Complex(combine(a, c), combine(b, d))


converts_complex("add")(partial(_sum, operator.add))
converts_complex("sub")(partial(_sum, operator.sub))


@converts_complex("mul")
def _times(call: Call, x: Any, y: Any) -> Complex:
    a, b, c, d = _parts(call, *((y, x) if _is_real(x) else (x, y)))
    return Complex(a * c, b * c) if _is_real(x) or _is_real(y) else Complex(a * c - b * d, a * d + b * c)


@converts_complex("div", "true_divide")
def _quotient(call: Call, x: Any, y: Any, rounding_mode: None = None) -> Complex:
    a, b, c, d = _parts(call, x, y)
    if _is_real(y):
        return Complex(a / c, b / c)
    size = af.maximum(abs(c), abs(d))  # so that no square leaves the range
    c, d = af.where(size == 0, 1, c / size), af.where(size == 0, 0, d / size)
    below = (c * c + d * d) * size
    return Complex((a * c + b * d) / below, (b * c - a * d) / below)


converts_complex("reciprocal")(lambda call, z: _quotient(call, 1, z))


@converts_complex("pow.Tensor_Scalar")
def _square(call: Call, z: Any, exponent: Any) -> Complex:
    if not is_number(exponent, 2):
        raise Unsupported("axfuse has no power of a complex number but its square")
    return _times(call, z, z)


@converts_complex("mm.default", "bmm.default")
def _product(call: Call, x: Complex, y: Complex) -> Complex:
    times = partial(converter_named("mm.default"), call)
    return Complex(times(x.real, y.real) - times(x.imag, y.imag), times(x.real, y.imag) + times(x.imag, y.real))


def _transformed(parts: Sequence[Tensor], names: Sequence[str], inverse: bool) -> list[Tensor]:
    for name in names:
        parts = spectrum(list(parts), name, parts[0].axes[name].extent, inverse)
    return list(parts)


def _normalised(x: Tensor, signal: Tensor, names: Sequence[str], normalization: int, inverse: bool) -> Tensor:
    """PyTorch's number is the power of the length's root to divide by. Our inverse has divided by the length."""
    if not (power := normalization - 2 * inverse):
        return x
    length = formula(product(signal.axes[name].extent for name in names), (), x.dtype)
    factor = length if abs(power) == 2 else af.sqrt(length)
    return x / factor if power > 0 else x * factor


@converts_complex("_fft_c2c")
def _fft(call: Call, z: Complex, dims: Sequence[int], normalization: int, forward: bool) -> Complex:
    parts = _parts(call, z)
    names = names_at(parts[0], dims) if dims else []
    result = Complex(*_transformed(parts, names, not forward))
    return result.each(lambda x: _normalised(x, x, names, normalization, not forward))


@converts_complex("_fft_r2c")
def _real_fft(call: Call, x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Complex:
    *others, last = names = names_at(x, dims)
    result = Complex(*_transformed(spectrum([x], last, call.extents()[dims[-1]], False), others, False))
    return result.each(lambda y: _normalised(y, x, names, normalization, False))


@converts_complex("_fft_c2r")
def _inverse_real_fft(call: Call, z: Complex, dims: Sequence[int], normalization: int, length: Any) -> Tensor:
    parts = _parts(call, z)
    *others, last = names = names_at(parts[0], dims)
    signal = real_signal(_transformed(parts, others, True), last, length)
    return _normalised(signal, signal, names, normalization, True)
