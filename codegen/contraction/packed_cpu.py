"""The hooks of contraction/packed_cpu.cl.j2: a CPU's product with quantised weights, decoded in registers."""

from __future__ import annotations

from functools import cached_property, reduce
from itertools import chain, zip_longest

from axfuse.codegen.contraction.packed import PackedKernel
from axfuse.codegen.emit.block import Block, lane_of
from axfuse.codegen.emit.c_types import memory_type
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.lookahead import large_accesses, prefetch
from axfuse.codegen.emit.loops import Reshaper, all_forms, declare
from axfuse.graph.index import Index, Var, as_index, assign, counter, counters
from axfuse.graph.lengths import Size, bind, ceil_div, least, typical, unknowns_in
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.packed import GROUP, PANEL, PackedProduct
from axfuse.passes.lowered.values import substituted
from axfuse.passes.tiling.packed_tiles import FEW_ROWS, LEFT_TYPES, fits_staged, packed_tile

_LINES_AHEAD = 32  # about what arrives while one request is on its way
_SHORT_SUM, _LONG_EPILOGUE = 1024, 10  # terms and steps, at which an epilogue's time counts


def _may_be_few(rows: Size) -> bool:
    """As a count of tokens or sequences may, unlike that of an image's positions."""
    return not isinstance(rows, int) and bind(rows, dict.fromkeys(unknowns_in(rows), 1)) == 1


class CpuPacked(PackedKernel):
    group_size = 1

    def __init__(self, group: Group, writer: Writer, op: PackedProduct) -> None:
        super().__init__(group, writer, op)
        self.width = writer.target.vector_width
        usual, few = max(typical(self.m), 1), False
        if op.bits and (op.bits < 8 or op.left == "float") and _may_be_few(self.m):
            # Staging decoded weights would take a few rows up to three times as long, so they get the second body.
            few = not writer.assume(self.m, FEW_ROWS + 1, even_if_unusual=True)
            usual = min(usual, FEW_ROWS) if few else max(usual, 2 * FEW_ROWS)
        self.tile = packed_tile(op, self.m, usual, self.n, self.k, writer.target)
        self.left_type = LEFT_TYPES[self.tile.method][0]
        self.strips = ceil_div(self.panels, self.tile.panels)
        self._items = {
            "row_block": least(self.m, self.tile.row_blocks),
            "column_block": ceil_div(self.strips, self.tile.block_strips),
        }
        self.work_items = self._items["row_block"] * self._items["column_block"]
        self.row_tiles = max(ceil_div(usual, self.tile.rows) // typical(self.tile.row_blocks), 1)
        # Several tiles of rows share the work of decoding a panel, unless the instructions take the codes as they lie.
        shared = self.tile.most_rows > self.tile.rows and op.bits and (op.bits < 8 or "quads" not in self.tile.method)
        self.stages = shared and not few and fits_staged(self.k, self.tile.panels)
        self.far_accesses = large_accesses(self._stores) if self.n >= PANEL and self.tile.rows > 1 else []
        streams = self.tile.panels if self.tile.streams else 1
        self.lines_ahead = 0 if streams > 1 and writer.target.streams_unaided else _LINES_AHEAD // streams
        # Pairs of bytes add up in 16 bits, for so many quads.
        self.chain = min(2**15 // (2 * 128 * max(2**op.bits - 1, 1)), op.block // 4)
        self.group_loops, self.group = self._group_loops()

    def _group_loops(self) -> tuple[list[Var], Index]:
        """Loops through a row's groups that need no divisions, as over a window's taps, and the group they give."""
        whole = Var("group", self.groups)
        reshaper = Reshaper(all_forms(substituted([self._left], self._left_at(whole * GROUP + lane_of(GROUP)))))
        return reshaper.split([whole]), reduce(Index.substitute, reshaper.changes, as_index(whole))

    def body(self) -> str:
        return render("contraction/packed_cpu", kernel=self, index=self.writer.index_type)

    # Hooks

    def panel(self, place: int | str) -> str:
        """The number of one of the strip's panels. Those that stream may lie past the end."""
        return f"(strip + {place} * {self.strips})" if self.tile.streams else f"(strip * {self.tile.panels} + {place})"

    def dot(self, method: str) -> str:
        for needed in ("byte_pairs", "short_pairs") if method == "paired_quads" else ():
            self.dot(needed)
        return self.writer.helper(f"dot_{method.removeprefix('signed_')}_x", self.width)

    def chains(self) -> str:
        """Whether the panel's pairs of products may be added in 16 bits, in this group."""
        block, at = Block(self.writer), [counter("strip", self.panels), counter("group", self.groups)]
        self._declare(block, "chains", self._further[0], assign(counters([self.panels, self.groups]), at))
        return str(block)

    def float_weights(self, term: str, vector: int) -> str:
        """Those for a term, where the plane has floats."""
        panel, vector = divmod(vector, PANEL // self.width)
        pointer = f"(global const {memory_type(self.weight_type)} *)words0_{panel} + ({term}) * 16"
        text = f"{self.writer.unaligned('load', self.weight_type, self.width)}({vector}, {pointer})"
        return Block(self.writer).from_memory(text, self.weight_type, self.width)

    @cached_property
    def woven_rows(self) -> int:
        """How many rows' epilogues take turns step by step. One alone is a long chain of steps that wait."""
        steps = self.store(PANEL).splitlines() if self.n % PANEL == 0 and self.k <= _SHORT_SUM else []
        is_chain = len(steps) >= _LONG_EPILOGUE and not any("{" in step for step in steps)
        return next(count for count in (4, 3, 2, 1) if self.tile.rows % count == 0) if is_chain else 1

    def woven_stores(self) -> str:
        rows = [self.store(PANEL, f"_{row}").splitlines() for row in range(self.woven_rows)]
        return "\n".join(chain.from_iterable(zip_longest(*rows, fillvalue="")))

    def prefetch_epilogue(self) -> str:
        """Each row has a line of its own in the large tensors, which the hardware does not see coming."""
        block = Block(self.writer, self._result_at(PANEL), PANEL)
        for each in self.far_accesses:
            prefetch(block, each)
        return str(block)

    def decode_item(self) -> str:
        return declare(self.writer, "item", self._items)

    def factors(self, part: int, vector: int) -> str:
        """Declares `zero`, `scale` and `shift` with the vector's number, for one block of the group."""
        panel, first = divmod(vector * self.width, PANEL)
        position = self._factor_position(part, first + lane_of(self.width), f"panel{panel}")
        return self._factors_at(Block(self.writer, width=self.width), str(vector), *position)
