"""The hooks of attention/cpu.cl.j2.

Vectors run along the queries. So a softmax never combines lanes, and the keys and values are read where they lie.
"""

from __future__ import annotations

from axfuse.codegen.attention.description import AttentionKernel
from axfuse.codegen.emit.block import Block, lane_of
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import declare
from axfuse.graph.index import Index, counter
from axfuse.graph.lengths import ceil_div, fixed_factor, greatest, product, surely_at_least
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.attention import CpuAttentionTile


class CpuAttention(AttentionKernel):
    group_size = 1

    def __init__(self, group: Group, writer: Writer, tile: CpuAttentionTile) -> None:
        super().__init__(group, writer)
        self.tile, self.width = tile, writer.target.vector_width
        self._items = {"batch": self.lengths["batch"], "row_block": ceil_div(self.lengths["m"], tile.rows)}
        self.work_items = product(self._items.values())
        self.load_width = fixed_factor(self.lengths["feature"], self.width)
        self.store_width = self._widest_store(self.width)
        # Where there are fewer rows than lanes, the spare lanes repeat some.
        self.may_be_short = not surely_at_least(self.lengths["m"], self.width)
        self.last_start = greatest(self.lengths["m"] - self.width, 0)
        self.exp = writer.helper("exp_x", self.width)

    def body(self) -> str:
        return render("attention/cpu", kernel=self, tile=self.tile, index=self.writer.index_type)

    def _counter(self, side: str, suffix: int | str = "") -> Index:
        return counter(f"{side}{suffix}", self.lengths[side])

    def _read(self, operand: int, destination: str, width: int, **at: Index) -> str:
        block = Block(self.writer, width=width)
        value = block.widened(self._operands[operand].at(self.position(**at)).value, width)
        return f"{block}\n{destination} = {value};"

    # Hooks

    def decode_item(self) -> str:
        return declare(self.writer, "item", self._items)

    def query(self, destination: str) -> str:
        width = self.load_width
        features = counter("feature_vector", self.lengths["feature"] // width) * width + lane_of(width)
        return self._read(0, destination, width, m=self._counter("m"), feature=features)

    def key(self, number: int, destination: str) -> str:
        return self._read(1, destination, 1, key=self._counter("key", number), feature=self._counter("feature"))

    def value(self, number: int, destination: str) -> str:
        return self._read(2, destination, 1, key=self._counter("key"), n=self._counter("n", number))

    def score(self, destination: str) -> str:
        rows = counter("start", self.last_start + 1) + lane_of(self.width)
        rows = rows % self.lengths["m"] if self.may_be_short else rows
        block = self._with_product(self.position(m=rows, key=self._counter("key")), self.width, [self._score])
        score = block.widened(self._score, self.width)
        return f"{block}\n{destination} = {score};"
