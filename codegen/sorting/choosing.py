"""The hooks of the templates that choose among a row's ranks: the lowest, or the boxes that no better one overlaps."""

from __future__ import annotations

from axfuse.codegen.emit.block import Block
from axfuse.codegen.emit.c_types import memory_type
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import with_offsets
from axfuse.graph.index import assign, counter
from axfuse.graph.lengths import ceil_div, greatest, product, typical
from axfuse.graph.tensor import count, sizes
from axfuse.passes.analysis.access import own_loops
from axfuse.passes.fusion.groups import Group
from axfuse.passes.powers import power_below

_LANES = 16
_LARGEST_WINDOW = 256


class LowestKernel:
    template, group_size, most_blocks = "lowest", 1, 1024

    def __init__(self, group: Group, writer: Writer) -> None:
        assert group.anchor is not None
        self.writer, self._ranks, self._chosen = writer, group.anchor.inputs[0], group.anchor
        *rows, self._length = sizes(self._ranks)
        self.work_items, self.slots = product(rows), sizes(self._chosen)[-1]
        # Each draw looks through one block and through the best of each, so those are about as many.
        balanced = _LANES << max(typical(self._length).bit_length() // 2 - 4, 0)
        self.block = greatest(balanced, ceil_div(self._length, _LANES * self.most_blocks) * _LANES)
        writer.reaches(count(self._ranks) + count(self._chosen) + 2 * self.block + _LARGEST_WINDOW)

    def body(self) -> str:
        return render(f"sorting/{self.template}", kernel=self, index=self.writer.index_type)

    def declare_row(self) -> str:
        """Its `length`, its `keys`, and where the places of those that are `chosen` go."""
        writer = self.writer
        return (
            f"const int length = {writer.size(self._length)};\n"
            f"global const {memory_type(self._ranks.dtype)} *keys = {writer.buffer(self._ranks)} + row * length;\n"
            f"global int *chosen = {writer.buffer(self._chosen, written=True)} + row * {writer.size(self.slots)};"
        )


class SuppressionKernel(LowestKernel):
    """A row is one class of one image. It has a work-group if its boxes are sorted."""

    template = "suppress_alone"

    def __init__(self, group: Group, writer: Writer) -> None:
        super().__init__(group, writer)
        images, self._classes, _ = sizes(self._ranks)
        *self._sides, self._limit, self._wanted = with_offsets(group.operands[1:])
        self._box = assign(own_loops(self._chosen.inputs[1]), [counter("image", images), counter("box", self._length)])
        if self._ranks.dtype.itemsize == 8:
            self.template = "suppress_together"
            self.group_size = min(_LARGEST_WINDOW, power_below(writer.target.max_group))
            self.work_items *= self.group_size

    def declare_row(self) -> str:
        """Also its `image`, the `limit` of an overlap, and how many boxes are `wanted`."""
        block, size, index = Block(self.writer), self.writer.size, self.writer.index_type
        limit, wanted = (block.value(each).text for each in (self._limit, self._wanted))
        return (
            f"{super().declare_row()}\n{block}\nconst {index} image = row / {size(self._classes)};\n"
            f"const float limit = {limit};\nconst int wanted = min({wanted}, (int){size(self.slots)});"
        )

    def sides(self) -> str:
        """Declares `sides`: the top, left, bottom and right of the one at the position `box`."""
        block = Block(self.writer, self._box)
        sides = ", ".join(block.value(each).text for each in self._sides)
        return f"{block}\nconst float4 sides = (float4)({sides});"
