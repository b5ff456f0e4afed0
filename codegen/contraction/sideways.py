"""Boxes for operands that lie across the sum, as both of a filter gradient's do."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from axfuse.codegen.contraction.boxes import LINE_BYTES, Box, Cut, TensorMap, fixed, is_guarded
from axfuse.codegen.contraction.description import Operand
from axfuse.codegen.emit.kernel import Writer
from axfuse.codegen.emit.loops import spread
from axfuse.graph.index import Index, Var, as_index
from axfuse.passes.analysis.inverse import extent

LINE = LINE_BYTES // 2  # elements of 16 bits


def cut_terms(terms: Sequence[Var], operands: Sequence[Operand], depth: int) -> Cut:
    """A slice may take a few steps of each loop, such as 4 by 4 pixels of 4 images, unless lines run along the sum."""
    plain = Cut.along_last(terms, depth)
    if any(operand.offset.stride(terms[-1]) == 1 for operand in operands):
        return plain
    spans: list[int] = []
    for loop in reversed(terms[1:]):
        spans.insert(0, math.gcd(fixed(loop.size), depth // math.prod(spans)))
    block = Cut(terms, [depth // math.prod(spans), *spans])
    return min(plain, block, key=lambda cut: (any(overruns(cut, operand) for operand in operands), cut.tiles))


def overruns(terms: Cut, operand: Operand) -> bool:
    """Whether a slice would hold anything but zeros past the end of a loop."""
    return any(loop.size % span and is_guarded(operand, loop) for loop, span in zip(*terms))


def cut_across(loops: Sequence[Var], span: int) -> Cut:
    """Where the innermost loop holds whole lines but no whole tiles, a tile goes on into the next tap."""
    length = fixed(loops[-1].size)
    if len(loops) == 1 or length % LINE or length % span == 0:
        return Cut.along_last(loops, span)
    return Cut([Var(f"{loops[0].name}_all", extent(loops))], [span])


class SidewaysMap(TensorMap):
    """A tile whose lines run along `loops`, of which `own` may have made one."""

    def __init__(self, operand: Operand, loops: Sequence[Var], own: Cut, terms: Cut) -> None:
        super().__init__(operand, Cut.along_last(loops, LINE_BYTES // operand.tensor.dtype.itemsize), terms)
        self._loops, self._own, self._lines = loops, own, range(own.spans[-1] // self._width)
        self.bytes *= len(self._lines)

    def boxes(self, writer: Writer, origin: Mapping[Index, Index], apart: int = 0) -> Iterator[Box]:
        last = self._own.loops[-1]
        for line in self._lines:
            at: dict[Index, Index] = {last: origin[last] + line * self._width}
            if last not in self._loops:
                at = {loop: as_index(value) for loop, value in spread(at[last], self._loops).items()}
            (box,) = super().boxes(writer, {**origin, **at})
            yield box._replace(place=line * self.box_bytes)
