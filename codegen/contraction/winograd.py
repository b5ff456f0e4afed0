"""The hooks of contraction/winograd.cl.j2."""

from __future__ import annotations

from collections.abc import Sequence

from axfuse.codegen.contraction.description import Position
from axfuse.codegen.emit.block import Block, lane_of
from axfuse.codegen.emit.c_types import Term
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.lookahead import large_accesses, large_reads, prefetch
from axfuse.codegen.emit.loops import declare, flat_stores, with_offsets
from axfuse.codegen.emit.products import store_product
from axfuse.graph.dtypes import FLOAT32
from axfuse.graph.index import Index, IndexLike, Var, assign, counter
from axfuse.graph.lengths import ceil_div, product, typical
from axfuse.graph.tensor import count, sizes
from axfuse.passes.analysis.access import own_loops
from axfuse.passes.context import BEYOND_CACHE
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.transform import Matrix, weighted_terms
from axfuse.passes.lowered.values import Blend, Choose, Product, Read, Store, Value, substituted, walk
from axfuse.passes.lowered.winograd import Winograd
from axfuse.passes.tiling.winograd_tiles import lanes_for


class WinogradKernel:
    """The template names a `patch`, a `row` and a `column` in that, and the `start` of a vector there."""

    group_size, dtype = 1, FLOAT32

    def __init__(self, group: Group, writer: Writer, op: Winograd) -> None:
        assert group.anchor is not None
        self.writer, self.op, self.tile, target = writer, op, op.tile, writer.target
        patches, self._weights = group.anchor.inputs
        self._of_patches, self._of_results = own_loops(patches), own_loops(group.anchor)
        self._places = {f"place{axis}": length for axis, length in enumerate(sizes(patches)[:-3])}
        self._data, self._stores = with_offsets(group.operands[:1])[0], flat_stores(group.stores)
        self.channels, self.filters = typical(sizes(patches)[-1]), typical(sizes(group.anchor)[-1])
        self.span, self.size, self.panels = len(op.into), len(op.back), ceil_div(self.filters, op.tile.columns)
        self.width = min(target.vector_width, op.tile.columns)
        self.mix_width, self.store_width = (lanes_for(n, target) for n in (self.channels, self.filters))
        self.padded_channels = ceil_div(self.channels, self.mix_width) * self.mix_width
        widths = (n for n in (16, 8, 4) if n <= self.mix_width and not self._straddles_a_join(n))
        self.load_width = next(widths, self.mix_width)

        self.patches = product(self._places.values())
        blocks = ceil_div(self.patches, op.tile.block * target.units) * target.units
        self.block = ceil_div(self.patches, blocks * op.tile.rows) * op.tile.rows
        self.work_items = ceil_div(self.patches, self.block)
        self.next_data = large_reads([self._data], BEYOND_CACHE)
        self.streams = large_accesses(self._stores)

    def body(self) -> str:
        return render("contraction/winograd", kernel=self, index=self.writer.index_type)

    def _straddles_a_join(self, width: int) -> bool:
        block = Block(self.writer, assign(self._of_patches[-1:], [_lanes(self.channels, width)]), width)
        guards = (guard for value in walk([self._data]) if isinstance(value, Choose) for guard in value.guards)
        return any(block.varies(guard.position) for guard in block.guards(guards))

    def _in_patch(self, row: IndexLike, column: IndexLike, channel: Index) -> Position:
        return assign(self._of_patches, [*(counter(*each) for each in self._places.items()), row, column, channel])

    def _in_results(self, row: IndexLike, column: IndexLike, of_filter: Index) -> Position:
        *outer, across = (counter(*each) for each in self._places.items())
        return assign(self._of_results, [*outer, row, across, column, of_filter])

    # Hooks

    def find_patch(self) -> str:
        return declare(self.writer, "patch", self._places)

    def weights(self) -> str:
        self.writer.reaches(count(self._weights))
        return self.writer.buffer(self._weights)

    def load_column(self) -> str:
        """Declares `x` with the number of each row."""
        width, value = self.load_width, self._data
        if isinstance(value, Choose) and isinstance(value.operands[0], Read):
            value = Blend(value.dtype, value.operands, value.guards)
        block, channel = Block(self.writer, width=width), _lanes(self.channels, width)
        for row in range(self.span):
            (placed,) = substituted([value], self._in_patch(row, Var("column", self.span), channel))
            block.lines.append(f"const float{width} x{row} = {block.widened(placed, width)};")
        return str(block)

    def mix(self, matrix: Matrix, width: int) -> str:
        """Declares `y` with the number of each of the matrix's rows, from each `x`."""
        terms: dict[Value, Term] = {Product(FLOAT32, ()): Term(f"x{number}", width) for number in range(self.span)}
        block = Block(self.writer, width=width, known=terms)
        for number, weights in enumerate(matrix):
            block.lines.append(
                f"const float{width} y{number} = {block.widened(weighted_terms(weights, list(terms)), width)};"
            )
        return str(block)

    def store(self, column: int) -> str:
        """The epilogue for the `y` of that number."""
        width = self.store_width
        at = self._in_results(Var("row", self.size), column, _lanes(self.filters, width))
        return store_product(self.writer, self._stores, at, Term(f"y{column}", width))

    def prefetch_data(self) -> str:
        """The part of a patch that none before it has read."""
        row, column = (Var(name, self.size) + self.span - self.size for name in ("row", "column"))
        at = self._in_patch(row, column, Var("line", self.channels))
        return self._prefetches(self.next_data, at)

    def prefetch_results(self) -> str:
        at = self._in_results(Var("row", self.size), Var("column", self.size), Var("line", self.filters))
        return self._prefetches(self.streams, at)

    def _prefetches(self, accesses: Sequence[Read | Store], at: Position) -> str:
        block = Block(self.writer, at, 16)
        for each in accesses:
            prefetch(block, each)
        return str(block)


def _lanes(length: int, width: int) -> Index:
    vector = counter("start", length - width + 1) if length % width else counter("vector", length // width) * width
    return vector + lane_of(width)
