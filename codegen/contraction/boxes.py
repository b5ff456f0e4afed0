"""Tiles as boxes of strided arrays, which is what Hopper's copy engine moves.

A tensor map describes an array of up to five dimensions. One instruction copies a box of it to local memory, as lines
of up to 128 bytes, with zeros for whatever lies outside the array, such as a convolution's padding or a ragged end.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from axfuse.codegen.contraction.description import Operand
from axfuse.codegen.emit.block import Block
from axfuse.codegen.emit.kernel import Writer
from axfuse.codegen.emit.loops import Reshaper, all_forms
from axfuse.graph.index import Guard, Index, Var, as_index, assign, counter, flatten, weighted_sum
from axfuse.graph.lengths import Size, ceil_div, common_factor, greatest, least, product, surely_at_least, typical

LINE_BYTES = 128
_ALIGNMENT = 16  # bytes, of every address and stride
_MOST_DIMENSIONS = 5
_LONGEST_SIDE = 256
_LONGEST_STEP = 8
_FAR = 2**20


class NoBox(Exception):
    """The copy engine cannot read this operand."""


def fixed(size: Size | float) -> int:
    """For what has to be known when the kernel is written."""
    if not isinstance(size, int):
        raise NoBox
    return size


class Cut(NamedTuple):
    """One direction of a tile, which takes `spans` steps of each loop. The C code has `<loop>_block` for each."""

    loops: Sequence[Var]
    spans: Sequence[int]

    @classmethod
    def along_last(cls, loops: Sequence[Var], span: int) -> Cut:
        return cls(loops, [1] * (len(loops) - 1) + [span])

    @classmethod
    def fewest(cls, loops: Sequence[Var], most: int) -> Cut:
        """The box of at most `most` positions that covers the loops in the fewest tiles, with the longest runs."""

        def boxes(loops: Sequence[Var], room: int) -> Iterator[tuple[int, ...]]:
            *outer, last = loops
            if not outer:
                yield (ceil_div(last.size, ceil_div(last.size, room)) if isinstance(last.size, int) else room,)
                return
            if isinstance(length := last.size, int):
                options = {ceil_div(length, ceil_div(length, n)) for n in range(1, min(length, room) + 1)}
            else:
                options = {2**n for n in range(room.bit_length())}
            for span in sorted(options, reverse=True):
                yield from ((*spans, span) for spans in boxes(outer, room // span))

        def tiles(spans: Sequence[int]) -> float:
            """The last box of an open loop is half empty on average."""
            return math.prod(
                ceil_div(loop.size, span) if isinstance(loop.size, int) else (loop.typical + (span - 1) / 2) / span
                for loop, span in zip(loops, spans)
            )

        return cls(loops, min(boxes(loops, most), key=tiles))

    @classmethod
    def consecutive(cls, loops: Sequence[Var], most: int) -> Cut:
        """The largest box of at most `most` positions that follow each other in the loops' order."""
        spans: list[int] = []
        for loop in reversed(loops):
            spans.insert(0, min(loop.size, most) if isinstance(loop.size, int) else most)
            most //= spans[0]
        return cls(loops, spans)

    @property
    def blocks(self) -> dict[str, Size]:
        return {f"{loop.name}_block": ceil_div(loop.size, span) for loop, span in zip(self.loops, self.spans)}

    @property
    def tiles(self) -> Size:
        return product(self.blocks.values())

    @property
    def origin(self) -> dict[Index, Index]:
        """Where the present tile starts."""
        return {loop: counter(*block) * span for loop, block, span in zip(self.loops, self.blocks.items(), self.spans)}

    def flat(self, at: Mapping[Index, Index] | None = None) -> Index:
        return flatten(self.loops, [loop.size for loop in self.loops]).substitute(at or {})


def plainest(loops: Sequence[Var], operands: Sequence[Operand], name: str) -> tuple[list[Var], list[Operand]]:
    """Loops called `name` that visit the same positions in the same order, split and merged to suit `operands`."""
    if not loops:
        raise NoBox

    def renamed(loops: Sequence[Var], operands: Sequence[Operand]) -> tuple[list[Var], list[Operand]]:
        named = [Var(f"{name}{number}", loop.size) for number, loop in enumerate(loops)]
        return named, [operand.at(assign(loops, named)) for operand in operands]

    loops, operands = renamed(loops, operands)
    reshaper = Reshaper(all_forms([operand.value for operand in operands]))
    loops = reshaper.merge(reshaper.split(loops))
    return renamed(loops, [reduce(Operand.at, reshaper.changes, operand) for operand in operands])


class Dimension(NamedTuple):
    coordinate: Index
    length: Size
    stride: Size  # in elements
    span: int = 1  # of the box
    step: int = 1  # the box takes every `step`th element
    shift: Size = 0  # of each box. A map cannot be empty, so where the array is, boxes are moved off it.


class Box(NamedTuple):
    place: int  # in bytes, from the start of the tile
    statements: str
    corner: list[str]


class TensorMap:
    """A tile of `operand`, whose lines run along the last loop of `along`, with a line for each position of `across`.

    A tile that is wider than a line is several boxes, one after another. Past the end of a loop they hold zeros,
    unless the operand has a guard on that loop.
    """

    def __init__(self, operand: Operand, along: Cut, across: Cut, line_bytes: int = LINE_BYTES) -> None:
        self.tensor, self.itemsize, self.line_bytes = operand.tensor, operand.tensor.dtype.itemsize, line_bytes
        self._along, self._width = along.loops[-1], line_bytes // self.itemsize
        self._boxes, self.box_bytes = ceil_div(along.spans[-1], self._width), line_bytes * math.prod(across.spans)
        self.bytes = self._boxes * self.box_bytes
        lines = [(loop, span) for loop, span in zip(*across) if span > 1 or is_guarded(operand, loop)]
        spans = {self._along: self._width, **dict(reversed(lines))}
        self.dimensions = [_dimension(operand, loop, span) for loop, span in spans.items()]
        bounds = {guard for loop, _ in lines for guard in _guards_on(operand, loop)[:1]}
        rest = operand.offset - weighted_sum((each.coordinate, each.stride) for each in self.dimensions)
        self.start = _bounded(rest.low)
        if rest.terms:  # the loops outside the box share one dimension
            stride = common_factor(*(coefficient for _, coefficient in rest.terms))
            outside = weighted_sum((atom, coefficient // stride) for atom, coefficient in rest.terms)
            outside -= _bounded(outside.low)
            self.dimensions.append(Dimension(outside, _bounded(outside.high) + 1, stride))
        first, *others = self.dimensions
        strides = [self.start, *(each.stride for each in others)]
        if (
            first.stride != 1
            or len(self.dimensions) > _MOST_DIMENSIONS
            or not bounds.issuperset(operand.guards)
            or any(len(each.coordinate.variables.intersection(spans)) > 1 for each in self.dimensions)
            or any(not surely_at_least(stride, 0) or stride * self.itemsize % _ALIGNMENT != 0 for stride in strides)
            or any(not 0 < typical(each.length) < 2**31 for each in self.dimensions)
        ):
            raise NoBox

    def address(self, writer: Writer) -> str:
        return f"{writer.buffer(self.tensor)} + {writer.size(self.start)}"

    def boxes(self, writer: Writer, origin: Mapping[Index, Index], apart: int = 0) -> Iterator[Box]:
        """Those of the tile that starts at these values of the loops. They lie `apart`, if not back to back."""
        for number in range(self._boxes):
            block, at = Block(writer), {**origin, self._along: origin[self._along] + number * self._width}
            corner = [block.index(each.coordinate.substitute(at) + each.shift) for each in self.dimensions]
            yield Box(number * (apart or self.box_bytes), str(block), corner)


def is_guarded(operand: Operand, loop: Var) -> bool:
    return bool(_guards_on(operand, loop))


def _guards_on(operand: Operand, loop: Var) -> list[Guard]:
    return [guard for guard in operand.guards if loop in guard.position.variables]


def _dimension(operand: Operand, loop: Var, span: int) -> Dimension:
    """A guard on the loop, as for a convolution's padding, becomes the bounds of its dimension."""
    guards = _guards_on(operand, loop)
    position, length = guards[0] if guards else (loop, loop.size)
    step, distance = fixed(position.stride(loop) or 0), operand.offset.stride(loop) or 0
    if not 0 < step <= _LONGEST_STEP or typical(distance) <= 0 or distance % step != 0 or span * step > _LONGEST_SIDE:
        raise NoBox
    if as_index(length).terms:
        raise NoBox
    reached = least(as_index(length).constant, _bounded(position.high) + 1)  # the buffer may end there
    if guards and not isinstance(reached, int):
        shift = (least(greatest(reached, 0), 1) - 1) * _FAR
        return Dimension(position, greatest(reached, 1), distance // step, span, step, shift)
    return Dimension(position, greatest(reached, 1), distance // step, span, step)


def _bounded(bound: Size | float) -> Size:
    if isinstance(bound, float):
        raise NoBox
    return bound
