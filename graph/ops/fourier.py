"""Fourier transforms. A length is cut into small factors, and each is a product with a small table.

One with a large prime factor becomes a convolution of a longer length that has none, by Bluestein's method.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from axfuse.graph.axes import Requirement
from axfuse.graph.dtypes import FLOAT32, DType, carried, is_float, promote
from axfuse.graph.errors import AxisError
from axfuse.graph.lengths import Size
from axfuse.graph.ops.open_fourier import open_transform, resized
from axfuse.graph.primitives.contraction import dot
from axfuse.graph.primitives.elementwise import cast, where
from axfuse.graph.primitives.joining import concat, stack
from axfuse.graph.primitives.leaves import constant, formula, iota
from axfuse.graph.primitives.views import align, broadcast, flip, merge, order, split, view_by_name
from axfuse.graph.tensor import Tensor, check_tensors

_LARGEST_RADIX = 64
# A step costs its radix in multiply-adds, but no less than memory takes, and then the turning of its results.
_FREE_RADIX, _TURNING = 22, 12
_LONGEST_TABLE = 128


class _Names(NamedTuple):
    over: str
    part: str  # the real one and, unless it is zero, the imaginary one


def fft(real: Tensor, imag: Tensor | None, over: str, inverse: bool = False) -> tuple[Tensor, Tensor]:
    """The discrete Fourier transform along `over`, as `(real, imag)`. The inverse divides by the length."""
    check_tensors("transform", real, *([] if imag is None else [imag]))
    length = real.axes[real.axes.position(over, "transform along")].extent
    return spectrum([real] if imag is None else [real, imag], over, length, inverse)


def rfft(x: Tensor, over: str) -> tuple[Tensor, Tensor]:
    """The first `n // 2 + 1` terms of the transform of a real `x`. The others are their mirror images."""
    check_tensors("transform", x)
    return spectrum([x], over, x.axes[x.axes.position(over, "transform along")].extent // 2 + 1, False)


def spectrum(parts: list[Tensor], over: str, bins: Size, inverse: bool) -> tuple[Tensor, Tensor]:
    axes, dtype = parts[0].axes, promote([x.dtype for x in parts])
    if any(set(x.axes.names) != set(axes.names) for x in parts):
        raise AxisError(f"the real part has the axes {axes}, but the imaginary part has {parts[-1].axes}.")
    dtype, length = dtype if is_float(dtype) else FLOAT32, axes[over].extent
    filled = Requirement(length, 1, f'cannot transform along "{over}", which is empty.', at_least=True)
    names, sign = _Names(over, axes.fresh_name("part")), 1 if inverse else -1
    wide = [view_by_name(cast(align(x, axes, "transform"), carried(dtype)), axes, {}, 0, [filled]) for x in parts]
    z = order(stack(wide, names.part), [*axes.without(over).names, names.part, over])
    z = _transform(z, names, sign) if isinstance(length, int) else open_transform(z, *names, bins, sign)
    z = resized(z / formula(length, (), z.dtype) if inverse else z, over, bins)
    real, imag = (order(cast(z[{names.part: n}], dtype), axes.names) for n in (0, 1))
    return real, imag


def real_signal(parts: list[Tensor], over: str, length: Size) -> Tensor:
    """The inverse of `rfft`. Each term but the first and the middle one stands for its mirror image too."""
    twice = iota([parts[0].axes[over]], over) * 2
    points = formula(length, (), twice.dtype)
    copies = where(twice > points, 0, where((twice == 0) | (twice == points), 1, 2))
    return spectrum([resized(x * copies, over, length) for x in parts], over, length, inverse=True)[0]


def _on_circle(turns: np.ndarray) -> np.ndarray:
    """Quarter turns are exact, so the middle term of a real signal has no imaginary part."""
    points = np.exp(2j * np.pi * turns)
    return np.where(4 * turns % 1 == 0, np.round(points), points)


def _transform(z: Tensor, names: _Names, sign: int) -> Tensor:
    over, length = names.over, z.axes[names.over].length
    is_real = z.axes[names.part].length == 1
    radix = _cheapest_start(length, is_real)[1]
    if radix == length:
        return _by_table(z, names, sign, length) if length <= _LONGEST_TABLE else _bluestein(z, names, sign)
    # With t = coarse * rest + fine and k = high * radix + low, first coarse becomes low, and then fine becomes high.
    rest, low = length // radix, z.axes.fresh_name("low")
    lows = radix // 2 + 1 if is_real else radix
    z = _by_table(split(z, over, {low: radix, over: rest}), _Names(low, names.part), sign, lows)
    turns = np.outer(np.arange(lows), np.arange(rest)) / length
    z = _transform(_times(z, _on_circle(sign * turns), (low, over), names.part), names, sign)
    if lows < radix:  # of a real signal, the term k is the conjugate of the term -k
        mirrored = flip(z[{low: slice(1, radix - lows + 1)}], (low, over))
        z = concat([z, mirrored * constant([1, -1], names.part, dtype=z.dtype)], low)
    return merge(z, (over, low), over)


@cache
def _cheapest_start(length: int, is_real: bool = False) -> tuple[int, int]:
    """The cost of all steps, and the radix of the first. That is the whole length if it has no small factor."""
    radices = [n for n in range(_LARGEST_RADIX, 1, -1) if length % n == 0]
    costs = {n: max(n // (1 + is_real), _FREE_RADIX) + _TURNING + _cheapest_start(length // n)[0] for n in radices}
    return min(((cost, n) for n, cost in costs.items()), key=lambda pair: pair[0], default=(0, length))


def _by_table(z: Tensor, names: _Names, sign: int, bins: int) -> Tensor:
    steps = np.arange(z.axes[names.over].length)
    table = _real_form(_on_circle(sign * (np.outer(steps, steps[:bins]) % len(steps)) / len(steps)))
    new = _Names(*map(z.axes.fresh_name, ("bin", "result")))
    table = table[: z.axes[names.part].length].transpose(0, 2, 1, 3)
    weights = constant(table, [names.part, names.over, new.part, new.over], dtype=z.dtype)
    return dot(z, weights, names).rename(dict(zip(new, names)))


def _bluestein(z: Tensor, names: _Names, sign: int) -> Tensor:
    over, length = names.over, z.axes[names.over].length
    longer, steps = 1 << (2 * length - 2).bit_length(), np.arange(length)
    chirp = np.exp(sign * 1j * np.pi * (steps * steps % (2 * length)) / length)
    kernel = np.zeros(longer, complex)
    kernel[steps] = kernel[-steps] = chirp.conj()
    z = _transform(resized(_times(z, chirp, [over], names.part), over, longer), names, -1)
    z = _transform(_times(z, np.fft.fft(kernel) / longer, [over], names.part), names, 1)  # a table, as the chirp is
    return _times(resized(z, over, length), chirp, [over], names.part)


def _real_form(factors: np.ndarray) -> np.ndarray:
    """Multiplying by them, as matrices from the two parts to the two parts, along the first two axes."""
    return np.array([[factors.real, factors.imag], [-factors.imag, factors.real]])


def _times(z: Tensor, factors: np.ndarray, along: tuple[str, ...] | list[str], part: str) -> Tensor:
    dtype: DType = z.dtype
    rows = _real_form(factors)[: z.axes[part].length]
    both = z.axes.resized({part: 2})
    terms = [broadcast(z[{part: n}], both) * constant(row, [part, *along], dtype=dtype) for n, row in enumerate(rows)]
    return order(sum(terms[1:], terms[0]), z.axes.names)
