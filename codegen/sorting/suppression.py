"""The hooks for suppressing boxes. A class has a work-group if its boxes are sorted, and otherwise one work-item."""

from __future__ import annotations

from axfuse.codegen.emit.block import Block
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import with_offsets
from axfuse.graph.index import assign, counter
from axfuse.graph.lengths import ceil_div, greatest, typical
from axfuse.graph.tensor import count, sizes
from axfuse.passes.analysis.access import own_loops
from axfuse.passes.fusion.groups import Group

_LANES = 16
_MOST_BLOCKS = 1024
_LARGEST_WINDOW = 256


class SuppressionKernel:
    lanes, most_blocks = _LANES, _MOST_BLOCKS

    def __init__(self, group: Group, writer: Writer) -> None:
        assert group.anchor is not None
        ranks, top, *_ = group.anchor.inputs
        images, self.classes, self.length = sizes(ranks)
        self.writer, self.slots = writer, sizes(group.anchor)[-1]
        self.ranks, self.kept = writer.buffer(ranks), writer.buffer(group.anchor, written=True)
        *self._sides, self._limit, self._wanted = with_offsets(group.operands[1:])
        self._box = assign(own_loops(top), [counter("image", images), counter("box", self.length)])
        self._together = ranks.dtype.itemsize == 8
        self.group_size = min(_LARGEST_WINDOW, 1 << writer.target.max_group.bit_length() - 1) if self._together else 1
        self.work_items = images * self.classes * self.group_size
        # Finding the next box looks through one block and through the best of each, so those are about as many.
        balanced = _LANES << max(typical(self.length).bit_length() // 2 - 4, 0)
        self.block = greatest(balanced, ceil_div(self.length, _LANES * _MOST_BLOCKS) * _LANES)
        writer.reaches(count(ranks) + count(group.anchor) + 2 * self.block + _LARGEST_WINDOW)

    def body(self) -> str:
        name = "together" if self._together else "alone"
        return render(f"sorting/suppress_{name}", kernel=self, index=self.writer.index_type)

    def limits(self) -> str:
        """Declares `limit` and `wanted`."""
        block = Block(self.writer)
        limit, wanted = (block.value(each).text for each in (self._limit, self._wanted))
        most = f"min(({self.writer.index_type}){wanted}, ({self.writer.index_type}){self.writer.size(self.slots)})"
        return f"{block}\nconst float limit = {limit};\nconst int wanted = {most};"

    def sides(self) -> str:
        """Declares `sides`: the top, left, bottom and right of the one at the position `box`."""
        block = Block(self.writer, self._box)
        sides = ", ".join(block.value(each).text for each in self._sides)
        return f"{block}\nconst float4 sides = (float4)({sides});"
