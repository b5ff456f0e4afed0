"""The hooks of attention/cpu.cl.j2.

Vectors run along the queries. So a softmax never combines lanes, and the keys and values need no transposing.
"""

from __future__ import annotations

from axfuse.codegen.attention.description import AttentionKernel, can_hide
from axfuse.codegen.emit.block import lane_of
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import declare
from axfuse.graph.index import counter
from axfuse.graph.lengths import Size, ceil_div, fixed_factor, greatest, product, surely_at_least
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.attention import CpuAttentionTile


class RowVectors:
    """The last vector of rows overlaps the one before. Where there are fewer rows than lanes, some are repeated."""

    def __init__(self, rows: Size, width: int) -> None:
        self.may_be_short, self.last_start = not surely_at_least(rows, width), greatest(rows - width, 0)
        lanes = counter("start", self.last_start + 1) + lane_of(width)
        self.lanes = lanes % rows if self.may_be_short else lanes


class CpuAttention(AttentionKernel):
    group_size = 1

    def __init__(self, group: Group, writer: Writer, tile: CpuAttentionTile) -> None:
        super().__init__(group, writer)
        self.tile, self.width = tile, writer.target.vector_width
        self._items = {"batch": self.lengths["batch"], "row_block": ceil_div(self.lengths["m"], tile.rows)}
        self.work_items = product(self._items.values())
        self.widths = {side: fixed_factor(self.lengths[side], self.width) for side in ("feature", "n")}
        self.store_width = self._widest_store(self.width)
        self.rows, self.can_hide = RowVectors(self.lengths["m"], self.width), can_hide([self._score])
        self.copies_values = self._values_crowd_the_cache()
        self.exp = writer.helper("decay_x", self.width)

    def _values_crowd_the_cache(self) -> bool:
        """Whether the lines of a tile's values fall into so few sets that each pass over them loads them again."""
        key, column = self._counter("key"), self._counter("n")
        offset = self._operands[2].at(self.position(key=key, n=column)).offset
        step = offset.stride(key)
        return offset.stride(column) == 1 and isinstance(step, int) and step > 0 and step % 512 == 0

    def body(self) -> str:
        return render("attention/cpu", kernel=self, tile=self.tile, index=self.writer.index_type)

    # Hooks

    def decode_item(self) -> str:
        return declare(self.writer, "item", self._items)

    def query(self, destination: str) -> str:
        width = self.widths["feature"]
        return self._read(0, destination, width, m=self._counter("m"), feature=self._vector("feature", width))

    def key(self, number: int, destination: str) -> str:
        return self._read(1, destination, 1, key=self._counter("key", number), feature=self._counter("feature"))

    def value(self, number: int, destination: str) -> str:
        return self._read(2, destination, 1, key=self._counter("key"), n=self._counter("n", number))

    def values(self, destination: str) -> str:
        width = self.widths["n"]
        return self._read(2, destination, width, key=self._counter("key"), n=self._vector("n", width))

    def score(self, destination: str) -> str:
        at = self.position(m=self.rows.lanes, key=self._counter("key"))
        block = self._with_product(at, self.width, [self._score])
        score = block.widened(self._score, self.width)
        return f"{block}\n{destination} = {score};"
