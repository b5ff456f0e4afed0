"""The hooks of attention/row.cl.j2: a GPU's attention for so few queries that each has a work-group."""

from __future__ import annotations

from typing import NamedTuple

from axfuse.codegen.attention.description import AttentionKernel
from axfuse.codegen.emit.block import Block, lane_of
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import declare, with_offsets
from axfuse.graph.dtypes import FLOAT32
from axfuse.graph.index import Guard, Index, Var, counter
from axfuse.graph.lengths import Size, ceil_div, greatest, least, product, surely_at_least, typical
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.attention import RowTile
from axfuse.passes.lowered.values import Choose, Literal, Value, choose, substituted, walk

_MOST_QUADS = 16  # that a work-item loads at once
_FEWEST_TURNS, _MOST_PARTS = 2, 16  # joining the parts takes about as long as two turns of loads


class Run(NamedTuple):
    """Keys that come from one part of a concatenation."""

    start: Size
    length: Size


class RowAttention(AttentionKernel):
    store_width = 1

    def __init__(self, group: Group, writer: Writer, tile: RowTile) -> None:
        super().__init__(group, writer)
        self.tile, self.group_size = tile, tile.threads
        self._values = with_offsets(group.operands[:3])
        keys = self.lengths["key"]
        cut = next((cut for key in self._loops["key"] for cut in self._cuts(key)), None)
        self.runs = [Run(0, keys)] if cut is None else [Run(0, cut), Run(cut, keys - cut)]
        self.runs.sort(key=lambda run: -typical(run.length))  # the loads of the first wait together with the query's
        self.parts = self._parts()
        self._items = {"part": self.parts, "batch": self.lengths["batch"], "m": self.lengths["m"]}
        self.work_items = product(self._items.values()) * tile.threads

    def _parts(self) -> Size:
        """How many work-groups share the longest run. Only on Hopper can a kernel keep memory for their results."""
        target, keys, run = self.writer.target, self.runs[0].length, self.runs[0]
        fewest_keys = _FEWEST_TURNS * self.at_once(run) * self.group_size // self.tile.lanes
        if target.tensor_cores != "bulk" or self.lengths["n"] % 32 or surely_at_least(3 * fewest_keys, keys):
            return 1
        queries = greatest(self.lengths["batch"] * self.lengths["m"], 1)
        return greatest(least(least(target.units // queries, keys // fewest_keys), _MOST_PARTS), 1)

    def _cuts(self, key: Var) -> list[Size]:
        """Where the keys change their source. A branch at each load would keep the loads from waiting together."""
        guards = [guard for value in walk(self._values[1:]) if isinstance(value, Choose) for guard in value.guards]
        cuts = [guard.length for guard in reversed(guards) if guard.position == key]
        return [cut for cut in cuts if surely_at_least(cut, 0) and surely_at_least(key.size, cut)]

    def body(self) -> str:
        return render("attention/row", kernel=self, index=self.writer.index_type)

    def quads(self, side: str) -> range:
        """Of features or of columns, that a work-item has."""
        return range(ceil_div(typical(self.lengths[side]), 4 * self.tile.lanes))

    def at_once(self, run: Run) -> int:
        most = max(_MOST_QUADS // (len(self.quads("feature")) + len(self.quads("n"))), 1)
        teams = self.group_size // self.tile.lanes
        return max(min(ceil_div(run.length, teams), most), 1) if isinstance(run.length, int) else most

    # Hooks

    def decode_item(self) -> str:
        return declare(self.writer, "item", self._items)

    def query(self, quad: int) -> str:
        return self._quad(f"q{quad}", self._values[0], "feature", quad, m=self._counter("m"))

    def key_and_value(self, run: Run, step: int) -> str:
        return "\n".join(
            self._quad(f"{name}{step}_{quad}", value, side, quad, key=self._key(run, step))
            for name, value, side in zip("kv", self._values[1:], ("feature", "n"))
            for quad in self.quads(side)
        )

    def score(self, run: Run, step: int) -> str:
        block = self._with_product(self.position(m=self._counter("m"), key=self._key(run, step)), 1, [self._score])
        block.lines.append(f"score{step} = {block.value(self._score).text};")
        return str(block)

    def _key(self, run: Run, step: int) -> Index:
        return counter(f"key{step}", run.length) + run.start

    def _quad(self, name: str, value: Value, side: str, quad: int, **at: Index) -> str:
        along = (counter("place", self.tile.lanes) + quad * self.tile.lanes) * 4 + lane_of(4)
        (placed,) = substituted([value], self.position(**at, **{side: along}))
        block = Block(self.writer, width=4)
        text = block.widened(choose([Guard(along, self.lengths[side])], placed, Literal(FLOAT32, (), 0.0)), 4)
        return f"{block}\nconst float4 {name} = {text};"
