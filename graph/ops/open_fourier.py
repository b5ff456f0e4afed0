"""A Fourier transform along an open length, which has no known factors.

A short one is a product with a table that each call works out. A long one becomes a convolution by Bluestein's method,
whose length is a power of two. Both are in the graph, and the one that a call does not need shrinks to nearly nothing.
"""

from __future__ import annotations

import math
from typing import TypeAlias

from axfuse.graph.axes import Axes, Axis
from axfuse.graph.dtypes import INT32, INT64, DType
from axfuse.graph.lengths import Size, doublings, greatest, least, power_of_two
from axfuse.graph.primitives.contraction import dot
from axfuse.graph.primitives.elementwise import absolute, cast, minimum, sin, where
from axfuse.graph.primitives.indexing import take
from axfuse.graph.primitives.joining import stack
from axfuse.graph.primitives.leaves import formula, full, iota, zeros_like
from axfuse.graph.primitives.loops import Loop
from axfuse.graph.primitives.views import order, view_by_name
from axfuse.graph.tensor import Tensor

_LONGEST_TABLE = 2048

Complex: TypeAlias = tuple[Tensor, Tensor]


def open_transform(z: Tensor, over: str, part: str, bins: Size, sign: int) -> Tensor:
    """The last two axes of `z` are `part`, with the real and perhaps the imaginary one, and `over`."""
    length = z.axes[over].extent
    beyond, within = greatest(length - _LONGEST_TABLE, 0), greatest(_LONGEST_TABLE + 1 - length, 0) * _LONGEST_TABLE
    short = _by_table(resized(z, over, least(length, within)), over, part, least(bins, within), sign)
    long = _by_convolution(z, over, part, least(doublings(2 * length - 1), 64 * beyond), sign)
    return where(formula(beyond, (), INT32) > 0, resized(long, over, bins), resized(short, over, bins))


def resized(z: Tensor, over: str, length: Size) -> Tensor:
    """Cut, or filled with zeros."""
    return view_by_name(z, z.axes.resized({over: length}), {})


def _cosine(quarters: Tensor, length: Tensor, dtype: DType) -> Tensor:
    """Of `quarters / length` quarter turns. Whole turns are dropped in integers, where that is exact."""
    from_half_turn = absolute(quarters % (4 * length) - 2 * length)
    return sin(cast(from_half_turn - length, dtype) * (math.pi / 2) / cast(length, dtype))


def _on_circle(half_turns: Tensor, length: Tensor, dtype: DType) -> Complex:
    return _cosine(2 * half_turns, length, dtype), _cosine(2 * half_turns - length, length, dtype)


def _by_table(z: Tensor, over: str, part: str, bins: Size, sign: int) -> Tensor:
    new_over, new_part = map(z.axes.fresh_name, ("bin", "result"))
    axes = Axes([z.axes[part], z.axes[over], Axis(new_part, 2), Axis(new_over, bins)])
    given, time, result, frequency = (iota(axes, name, INT64) for name in axes.names)
    length = formula(z.axes[over].extent, (), INT64)
    table = _cosine(time * frequency * (4 * sign) + (given - result) * length, length, z.dtype)
    return dot(z, table, (over, part)).rename({new_over: over, new_part: part})


def _by_convolution(z: Tensor, over: str, part: str, levels: Size, sign: int) -> Tensor:
    length, longer = formula(z.axes[over].extent, (), INT64), power_of_two(levels)
    z = resized(z, over, longer)
    time, size = iota([z.axes[over]], over, INT64), formula(longer, (), INT64)
    distance = minimum(time, size - time)
    chirp = _on_circle(sign * distance * distance, length, z.dtype)
    real = z[{part: 0}]
    data = _times((real, z[{part: 1}] if z.axes[part].length == 2 else zeros_like(real)), chirp)
    kernel = _by_halving((chirp[0], -chirp[1]), over, levels, -1)
    spread = _by_halving(_times(_by_halving(data, over, levels, -1), kernel), over, levels, 1)
    return order(stack(_times(spread, chirp), part), z.axes.names) / cast(size, z.dtype)


def _by_halving(z: Complex, over: str, levels: Size, sign: int) -> Complex:
    """Stockham's transform of `2 ** levels` values. Each trip joins pairs of transforms of the length `span`."""
    loop, place = Loop(levels), iota([z[0].axes[over]], over)
    real, imag, span = loop.carry(z[0]), loop.carry(z[1]), loop.carry(full((), 1, INT32))
    first = (place & -2 * span) // 2 + (place & span - 1)
    second = first + formula(power_of_two(levels) // 2, (), INT32)
    turn = _on_circle(cast(sign * place, INT64), cast(span, INT64), real.dtype)
    turned = _times((take(real, second, over), take(imag, second, over)), turn)
    nexts = [order(take(x, first, over) + other, x.axes.names) for x, other in zip((real, imag), turned)]
    real, imag, _ = loop.close([*nexts, 2 * span])[0]
    return real, imag


def _times(a: Complex, b: Complex) -> Complex:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]
