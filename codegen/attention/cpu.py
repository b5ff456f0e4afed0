"""The hooks of attention/cpu.cl.j2.

Vectors run along the queries. So a softmax never combines lanes, and the keys and values need no transposing.
"""

from __future__ import annotations

from collections.abc import Callable

from axfuse.codegen.attention.description import AttentionKernel, adds_mask, can_hide
from axfuse.codegen.emit.block import lane_of
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import declare
from axfuse.graph.index import Index, counter
from axfuse.graph.lengths import Size, ceil_div, fixed_factor, greatest, product, surely_at_least, typical
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.attention import CpuAttentionTile


class RowVectors:
    """The last vector of rows overlaps the one before. Where there are fewer rows than lanes, some are repeated."""

    def __init__(self, rows: Size, width: int) -> None:
        self._rows, self._width = rows, width
        self.may_be_short, self.last_start = not surely_at_least(rows, width), greatest(rows - width, 0)

    def at_lanes(self, statements: Callable[[Index], str], differ: bool, writer: Writer) -> str:
        """Repeated rows are read one by one. So if rows `differ`, only the calls that are that short repeat them."""
        lanes = counter("start", self.last_start + 1) + lane_of(self._width)
        usual = statements(lanes % self._rows if self.may_be_short else lanes)
        if not (self.may_be_short and differ) or isinstance(self._rows, int):
            return usual
        return f"if ({writer.size(self._rows)} >= {self._width}) {{\n{statements(lanes)}\n}} else {{\n{usual}\n}}"


class CpuAttention(AttentionKernel):
    group_size = 1
    rows_fetched_early = 256  # of the next head. More would push this one's out of the cache

    def __init__(self, group: Group, writer: Writer, tile: CpuAttentionTile) -> None:
        super().__init__(group, writer)
        self.tile, self.width = tile, writer.target.vector_width
        self._items = {"batch": self.lengths["batch"], "row_block": ceil_div(self.lengths["m"], tile.rows)}
        self.work_items = product(self._items.values())
        self.vectors, self.blocks = ceil_div(self.lengths["m"], self.width), self._items["row_block"]
        self.fillings = self._fillings()
        self.widths = {side: fixed_factor(self.lengths[side], self.width) for side in ("feature", "n")}
        self.store_width = self._widest_store(self.width)
        self.rows, self.can_hide = RowVectors(self.lengths["m"], self.width), can_hide([self._score])
        self.adds_mask = adds_mask(self._score)
        self.copies_values = not tile.in_pairs and self._values_crowd_the_cache()
        self.exp = writer.helper("decay_x", self.width)
        self.depth = typical(self.lengths["feature"])  # the steps of a score's sum
        if tile.in_pairs:
            self.depth = self.depth // (2 * self.width) * self.width + min(self.depth % (2 * self.width), self.width)
            self.dot, self.pair = (writer.helper(x, self.width) for x in ("dot_bfloat16_pairs_x", "bfloat16_pairs_x"))

    def _fillings(self) -> range:
        """How many vectors a block may have, since the blocks share those out evenly."""
        if isinstance(self.vectors, int) and isinstance(self.blocks, int):
            return range(self.vectors // self.blocks, ceil_div(self.vectors, self.blocks) + 1)
        most = self.tile.rows // self.width
        return range(ceil_div(most, 2), most + 1)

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

    def features(self, line: str, destination: str) -> str:
        """A piece of the query "m", or of the "key"."""
        width = self.widths["feature"]
        at = {line: self._counter(line), "feature": self._vector("feature", width)}
        return self._read(("m", "key").index(line), destination, width, **at)

    def key(self, number: int, destination: str) -> str:
        if self.tile.in_pairs:
            return f"{destination} = ((float *)keys[key{number} - first])[feature];"
        return self._read(1, destination, 1, key=self._counter("key", number), feature=self._counter("feature"))

    def value(self, number: int, destination: str) -> str:
        if self.tile.in_pairs or self.copies_values:
            return f"{destination} = ((float *)values[key - first])[n{number}];"
        return self._read(2, destination, 1, key=self._counter("key"), n=self._counter("n", number))

    def fetch_ahead(self) -> str:
        """The key `later`, and the values of the key `soon`."""
        later, soon = (counter(name, self.lengths["key"]) for name in ("later", "soon"))
        key = self._fetch_line(1, "feature", "prefetch_near_x", key=later)
        return f"{key}\n{self._fetch_line(2, 'n', 'prefetch_near_x', key=soon)}"

    def fetch_next_head(self) -> str:
        """The query "m", and the "key" with its values."""
        lines = (0, "feature", "m"), (1, "feature", "key"), (2, "n", "key")
        return "\n".join(self._fetch_line(x, side, "prefetch_x", **{row: self._counter(row)}) for x, side, row in lines)

    def values(self, destination: str) -> str:
        width = self.widths["n"]
        return self._read(2, destination, width, key=self._counter("key"), n=self._vector("n", width))

    def score(self) -> str:
        """Declares `score`."""

        def assigned(rows: Index) -> str:
            block = self._with_product(self.position(m=rows, key=self._counter("key")), self.width, [self._score])
            score = block.widened(self._score, self.width)
            return f"{block}\nscore = {score};"

        differ = self._differ_by_row([self._score])
        return f"float{self.width} score;\n{self.rows.at_lanes(assigned, differ, self.writer)}"
