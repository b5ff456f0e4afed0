"""Tiles as boxes of strided arrays, which is what Hopper's copy engine moves.

A tensor map describes an array of up to five dimensions. One instruction copies a box of it to local memory, as lines
of 128 bytes, with zeros for whatever lies outside the array. A convolution's padding and a ragged end cost nothing so.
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
from axfuse.graph.lengths import Size, ceil_div

LINE_BYTES = 128
_ALIGNMENT = 16  # bytes, of every address and stride
_MOST_DIMENSIONS = 5
_LONGEST_SIDE = 256
_LONGEST_STEP = 8


class NoBox(Exception):
    """The copy engine cannot read this operand."""


def fixed(size: Size | float) -> int:
    """A tensor map is written for lengths that are known when the kernel is."""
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
            length = fixed(last.size)
            widest = min(length, room)
            if not outer:
                yield (widest,)
                return
            for span in sorted({ceil_div(length, ceil_div(length, n)) for n in range(1, widest + 1)})[::-1]:
                yield from ((*spans, span) for spans in boxes(outer, room // span))

        return min((cls(loops, spans) for spans in boxes(loops, most)), key=lambda cut: cut.tiles)

    @classmethod
    def consecutive(cls, loops: Sequence[Var], most: int) -> Cut:
        """The largest box of at most `most` positions that follow each other in the loops' order."""
        spans: list[int] = []
        for loop in reversed(loops):
            spans.insert(0, min(fixed(loop.size), most))
            most //= spans[0]
        return cls(loops, spans)

    @property
    def blocks(self) -> dict[str, int]:
        return {f"{loop.name}_block": ceil_div(fixed(loop.size), span) for loop, span in zip(self.loops, self.spans)}

    @property
    def tiles(self) -> int:
        return math.prod(self.blocks.values())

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
        named = [Var(f"{name}{number}", fixed(loop.size)) for number, loop in enumerate(loops)]
        return named, [operand.at(assign(loops, named)) for operand in operands]

    loops, operands = renamed(loops, operands)
    reshaper = Reshaper(all_forms([operand.value for operand in operands]))
    loops = reshaper.merge(reshaper.split(loops))
    return renamed(loops, [reduce(Operand.at, reshaper.changes, operand) for operand in operands])


class Dimension(NamedTuple):
    coordinate: Index
    length: int
    stride: int  # in elements
    span: int = 1  # of the box
    step: int = 1  # the box takes every `step`th element


class Box(NamedTuple):
    place: int  # in bytes, from the start of the tile
    statements: str
    corner: list[str]


class TensorMap:
    """A tile of `operand`, whose lines run along the last loop of `along`, with a line for each position of `across`.

    A tile that is wider than a line is several boxes, one after another. Past the end of a loop they hold zeros,
    unless the operand has a guard on that loop.
    """

    def __init__(self, operand: Operand, along: Cut, across: Cut) -> None:
        self.tensor, self.itemsize = operand.tensor, operand.tensor.dtype.itemsize
        self._along, self._width = along.loops[-1], LINE_BYTES // self.itemsize
        self._boxes, self.box_bytes = ceil_div(along.spans[-1], self._width), LINE_BYTES * math.prod(across.spans)
        self.bytes = self._boxes * self.box_bytes
        lines = [(loop, span) for loop, span in zip(*across) if span > 1 or is_guarded(operand, loop)]
        spans = {self._along: self._width, **dict(reversed(lines))}
        self.dimensions = [_dimension(operand, loop, span) for loop, span in spans.items()]
        bounds = {guard for loop, _ in lines for guard in _guards_on(operand, loop)[:1]}
        rest = operand.offset - weighted_sum((each.coordinate, each.stride) for each in self.dimensions)
        self.start = fixed(rest.low)
        if rest.terms:  # the loops outside the box share one dimension
            stride = math.gcd(*(fixed(coefficient) for _, coefficient in rest.terms))
            self.dimensions.append(
                Dimension((rest - self.start) // stride, (fixed(rest.high) - self.start) // stride + 1, stride)
            )
        first, *others = self.dimensions
        strides = [self.start, *(each.stride for each in others)]
        if (
            first.stride != 1
            or len(self.dimensions) > _MOST_DIMENSIONS
            or not bounds.issuperset(operand.guards)
            or any(len(each.coordinate.variables.intersection(spans)) > 1 for each in self.dimensions)
            or any(stride < 0 or stride * self.itemsize % _ALIGNMENT for stride in strides)
            or any(not 0 < each.length < 2**31 for each in self.dimensions)
        ):
            raise NoBox

    def address(self, writer: Writer) -> str:
        return f"{writer.buffer(self.tensor)} + {self.start}"

    def boxes(self, writer: Writer, origin: Mapping[Index, Index], apart: int = 0) -> Iterator[Box]:
        """Those of the tile that starts at these values of the loops. They lie `apart`, if not back to back."""
        for number in range(self._boxes):
            block, at = Block(writer), {**origin, self._along: origin[self._along] + number * self._width}
            corner = [block.index(each.coordinate.substitute(at)) for each in self.dimensions]
            yield Box(number * (apart or self.box_bytes), str(block), corner)


def is_guarded(operand: Operand, loop: Var) -> bool:
    return bool(_guards_on(operand, loop))


def _guards_on(operand: Operand, loop: Var) -> list[Guard]:
    return [guard for guard in operand.guards if loop in guard.position.variables]


def _dimension(operand: Operand, loop: Var, span: int) -> Dimension:
    """A guard on the loop, as for a convolution's padding, becomes the bounds of its dimension."""
    guards = _guards_on(operand, loop)
    position, length = guards[0] if guards else (loop, loop.size)
    step, distance = fixed(position.stride(loop) or 0), fixed(operand.offset.stride(loop) or 0)
    if not 0 < step <= _LONGEST_STEP or distance <= 0 or distance % step or span * step > _LONGEST_SIDE:
        raise NoBox
    reached = min(fixed(as_index(length).constant), fixed(position.high) + 1)  # the buffer may end there
    return Dimension(position, reached, distance // step, span, step)
