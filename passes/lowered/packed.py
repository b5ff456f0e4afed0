"""How quantised weights lie on the device, and the product that reads them so.

A matrix lies in panels of 16 rows, which are a product's columns, with those rows side by side. Codes lie in groups of
32, in planes of 8, 4, 2 or 1 of their bits. A plane of `w` bits has `w` words for each group and row. A word has four
neighbouring codes in its four bytes, as the instructions for integer dot products want them, so a shift and a mask
bring out a *quad*: quad `j` is in word `j % w`, from bit `w * (j // w)` of each byte.

Float weights are one plane, in their own type. For the instructions for bfloat16, neighbouring terms lie in pairs.

A GPU's left operand of bytes lies in tiles of 8 rows by one group. There, each row's quad `j` is followed by `j + 4`.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal, NamedTuple

from axfuse.graph.axes import Axes, numbered
from axfuse.graph.dtypes import INT32, as_dtype
from axfuse.graph.index import Guard, Index, counters, flatten, unflatten
from axfuse.graph.lengths import ceil_div, product
from axfuse.graph.ops.quantized import bits_of, shifted_left
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.elementwise import cast, where
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.views import view
from axfuse.graph.tensor import Op, Tensor, sizes

PANEL, GROUP, ROW_TILE = 16, 32, 8
_LEAST_NORMAL = 2.0**-126


@dataclass(frozen=True)
class Packed(Op):
    """A copy in a buffer of its own, in just this order. If it is fixed, what is made from it is not kept."""


@dataclass(frozen=True)
class PackedProduct(Op):
    """The inputs are a left operand (rows..., terms), then `zero`, `scale` and `shift` (columns, blocks), then planes.

    A weight is `(code - zero) * scale + shift`. The result is (rows..., columns).
    """

    bits: int  # of a code, or 0 if the one plane has the weights themselves
    block: int  # terms that share a zero, a scale and a shift: a group, or half of one
    # The left operand is used as it is, or is bfloat16, or is rounded to 8 bits in groups, or is integers of 8
    # bits. Those meet only the first `zero`, and give int32.
    left: Literal["float", "bfloat16", "rounded", "integer"]
    reduced_range: bool = False  # no code of 8 bits exceeds 128
    # If this is a number, a last input is like the left operand. The result is divided by the root of the sum of this
    # and that input's mean square.
    norm: float | None = None
    # The codes are signed and the left operand is unsigned. If the range is reduced, a last input is from `may_chain`.
    signed: bool = False
    in_tiles: bool = False  # the left operand is from `bytes_in_tiles`, or with a last input from `rounded_in_tiles`

    @property
    def planes(self) -> int:
        return self.bits.bit_count() or 1

    @property
    def label(self) -> str:
        return f"contract_{self.bits}bit" if self.bits else "contract_packed"


class Plane(NamedTuple):
    bits: int
    low: int  # the place of its lowest bit in a code


def planes_of(bits: int) -> list[Plane]:
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return [Plane(width, sum(widths[:place])) for place, width in enumerate(widths)]


def packed(x: Tensor) -> Tensor:
    return Tensor(Packed(), [x], x.axes, x.dtype)


def in_panels(x: Tensor) -> Tensor:
    """`x`, read from a copy in panels."""
    rows, length = product(sizes(x)[:-1]), sizes(x)[-1]
    axes = numbered([ceil_div(rows, PANEL), length, PANEL])
    panel, along, lane = counters(axes.extents)
    copy = packed(_as_matrix(x, axes, panel * PANEL + lane, along))
    row, along = _row_and_position(x.axes)
    return view(copy, x.axes, [row // PANEL, along, row % PANEL])


def pack_codes(codes: Tensor, bits: int) -> list[Tensor]:
    """The planes, each (panels, groups, words, lanes)."""
    outer = [ceil_div(product(sizes(codes)[:-1]), PANEL), ceil_div(sizes(codes)[-1], GROUP)]
    planes = []
    for width, low in planes_of(bits):
        words = [*outer, width, PANEL]
        axes = numbered([*words, 8 // width, 4])
        panel, group, word, lane, part, byte = counters(axes.extents)
        spread = _as_matrix(codes, axes, panel * PANEL + lane, group * GROUP + (part * width + word) * 4 + byte)
        placed = shifted_left(bits_of(spread, low, width), byte * 8 + part * width)
        planes.append(packed(Tensor(Reduce(scalar.ADD, (4, 5)), [placed], numbered(words), INT32)))
    return planes


def may_chain(codes: Tensor) -> Tensor:
    """For each panel and group of signed codes: whether the pairs of neighbouring quads surely add up in 16 bits."""
    outer = [ceil_div(product(sizes(codes)[:-1]), PANEL), ceil_div(sizes(codes)[-1], GROUP)]
    axes = numbered([*outer, PANEL, 4, 2])
    panel, group, lane, both, pair = counters(axes.extents)
    first = group * GROUP + both * 8 + pair * 2
    four = [_as_matrix(codes, axes, panel * PANEL + lane, first + step) for step in (0, 1, 4, 5)]
    # Twice the sum of the positive ones or of the negative ones, whichever is greater.
    reach = reduce(operator.add, map(abs, four)) + abs(reduce(operator.add, four))
    return packed(cast(Tensor(Reduce(scalar.MAXIMUM, (2, 3, 4)), [reach], axes[:2], INT32) <= 256, as_dtype("int8")))


def bytes_in_tiles(x: Tensor) -> Tensor:
    """`x`, which is signed bytes in a wider type, read from a copy in tiles."""
    return _from_tiles(_as_tiles(x), x.axes)


def rounded_in_tiles(x: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes, and for each group of them the step by which they give `x` again. Both are read from tiles."""
    tiles = _as_tiles(x)
    steps = packed(Tensor(Reduce(scalar.MAXIMUM, (3, 4, 5)), [abs(tiles)], tiles.axes[:3], x.dtype) * (1 / 127))
    codes = Tensor(Map(scalar.ROUND), [tiles * where(steps >= _LEAST_NORMAL, 1 / steps, 0)], tiles.axes, x.dtype)
    axes = numbered([*sizes(x)[:-1], sizes(steps)[1]])
    row, group = _row_and_position(axes)
    return _from_tiles(codes, x.axes), view(steps, axes, [row // ROW_TILE, group, row % ROW_TILE])


def _as_tiles(x: Tensor) -> Tensor:
    axes = numbered([ceil_div(product(sizes(x)[:-1]), ROW_TILE), ceil_div(sizes(x)[-1], GROUP), ROW_TILE, 4, 2, 4])
    tile, group, row, quad, half, byte = counters(axes.extents)
    return _as_matrix(x, axes, tile * ROW_TILE + row, group * GROUP + half * 16 + quad * 4 + byte)


def _from_tiles(tiles: Tensor, axes: Axes) -> Tensor:
    row, along = _row_and_position(axes)
    index = [row // ROW_TILE, along // GROUP, row % ROW_TILE, along // 4 % 4, along // 16 % 2, along % 4]
    return view(packed(cast(tiles, as_dtype("int8"))), axes, index)


def pack_floats_of(matrix: Tensor, together: int) -> Tensor:
    """The plane (panels, steps, lanes, terms of a step)."""
    columns, terms = sizes(matrix)
    axes = numbered([ceil_div(columns, PANEL), ceil_div(terms, GROUP) * (GROUP // together), PANEL, together])
    panel, step, lane, within = counters(axes.extents)
    return packed(_as_matrix(matrix, axes, panel * PANEL + lane, step * together + within))


def unpack_codes(planes: Sequence[Tensor], bits: int, axes: Axes) -> Tensor:
    row, along = _row_and_position(axes)
    quad, parts = along % GROUP // 4, []
    for plane, (width, low) in zip(planes, planes_of(bits)):
        words = view(plane, axes, [row // PANEL, along // GROUP, quad % width, row % PANEL])
        part = bits_of(words, along % 4 * 8 + quad // width * width, width)
        parts.append(shifted_left(part, low) if low else part)
    return sum(parts[1:], parts[0])


def _as_matrix(x: Tensor, axes: Axes, row: Index, along: Index) -> Tensor:
    outer = sizes(x)[:-1]
    return view(x, axes, [*unflatten(row, outer), along], guards=[Guard(row, product(outer))])


def _row_and_position(axes: Axes) -> tuple[Index, Index]:
    *outer, along = counters(axes.extents)
    return flatten(outer, axes.extents[:-1]), along
