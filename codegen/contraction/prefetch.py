"""What a CPU contraction asks memory for ahead of its use, and the hooks that do so."""

from __future__ import annotations

from typing import TYPE_CHECKING

from axfuse.codegen.contraction.description import Operand
from axfuse.codegen.emit.block import Block
from axfuse.codegen.emit.lookahead import large_accesses, prefetch
from axfuse.graph.dtypes import FLOAT32
from axfuse.graph.index import counter
from axfuse.graph.lengths import ceil_div, typical
from axfuse.graph.tensor import typical_count
from axfuse.passes.context import BEYOND_CACHE
from axfuse.passes.lowered.values import Read, Store

if TYPE_CHECKING:
    from axfuse.codegen.contraction.cpu import CpuContraction

_LARGE = BEYOND_CACHE // 4  # elements that the other operands push out of the cache
_BURST = 96  # lines that a tile asks for at most


class Prefetching:
    def __init__(self, kernel: CpuContraction) -> None:
        self._kernel, tile, left, right = kernel, kernel.tile, kernel.left, kernel.right
        large = typical_count(right.tensor) >= _LARGE and right.tensor.dtype == FLOAT32
        self.next_panel = (
            large and not kernel.packs and typical(kernel.m) <= 1024 and kernel.run >= 16 and kernel.unroll == 4
        )
        streams = kernel.packs and not kernel.gathers and not right.guards and right.decoded is None
        self._far_columns = streams and typical_count(right.tensor) >= BEYOND_CACHE
        self._far_rows = kernel.side_by_side and not left.guards and typical_count(left.tensor) >= _LARGE
        self.panels_ahead = self._far_columns * tile.block_columns // tile.columns
        self.lines_ahead = self._far_rows * ceil_div(tile.block_rows, 16)
        self.terms_for_each_tile = self._share_of_next_terms()
        self.sums = kernel.revisits and tile.block_rows * tile.block_columns >= _LARGE
        self.streams = self._epilogue_streams()
        self.tile = self.sums or bool(self.streams)

        # The hardware does not see a jump to the next row coming, so each panel asks for some of the next tile's.
        long_run = kernel.run >= 64
        in_place = left.tensor.dtype == FLOAT32 and kernel.stride == 1 and not kernel.taps and not left.guards
        jumps = long_run and in_place and not kernel.flat and typical_count(left.tensor) >= _LARGE
        self.next_rows = ceil_div(tile.rows, tile.block_columns // tile.columns) if jumps else 0
        self.in_laps = long_run and bool(self.next_rows or self.tile)

    def _share_of_next_terms(self) -> int:
        """While one batch of segments is multiplied, each tile asks for so many terms of the next."""
        kernel, tile = self._kernel, self._kernel.tile
        tiles = tile.block_rows // tile.rows * (tile.block_columns // tile.columns)
        share = ceil_div(kernel.batch_of * kernel.run, tiles)
        lines = share * (self.panels_ahead * ceil_div(tile.columns, 16) + self.lines_ahead)
        return share if kernel.revisits and 0 < lines <= _BURST else 0

    def _epilogue_streams(self) -> list[Read | Store]:
        """The large tensors whose tile is fetched while the sum runs. A short sum leaves no time for that."""
        kernel = self._kernel
        if kernel.stores_down or kernel.store_width < kernel.width or typical(kernel.k) < 64:
            return []
        block = self._at_result()
        return [each for each in large_accesses(kernel.stores) if block.is_run(block.place(each.index[0]))]

    def _at_result(self) -> Block:
        kernel = self._kernel
        return Block(kernel.writer, kernel.store_position("n", kernel.width), kernel.width)

    # Hooks

    def line(self) -> str:
        return self._kernel.writer.helper("prefetch_x", 16)

    def epilogue(self) -> str:
        block = self._at_result()
        for access in self.streams:
            prefetch(block, access)
        return str(block)

    def point_at_next_rows(self) -> str:
        kernel, block = self._kernel, Block(self._kernel.writer)
        for row in range(self.next_rows):
            start = kernel.start_of(kernel.row(kernel.position(m=counter(f"next{row}", kernel.m))), block)
            block.lines.append(f"global const float *next_row{row} = {start};")
        return str(block)

    def later_term(self) -> str:
        """Rows that lie side by side would all miss the same new line at each step."""
        kernel = self._kernel
        stride = kernel.width if kernel.packs_left else kernel.stride
        if typical(stride) < 16:
            return ""
        return f"{kernel.writer.helper('prefetch_near_x', 16)}(a0 + (k + 6) * {kernel.writer.size(stride)});"

    def columns(self, later: int) -> str:
        """Those of one panel, so many terms from now."""
        return self._lines(self._kernel.panel(), later, self._kernel.tile.columns) if self._far_columns else ""

    def rows(self, later: int) -> str:
        """The same for rows that lie side by side. The next term may be a page away, where no hardware looks."""
        return self._lines(self._kernel.across_rows(), later, 1) if self._far_rows else ""

    def _lines(self, operand: Operand, later: int, elements: int) -> str:
        block, k = Block(self._kernel.writer, width=self._kernel.width), counter("k", self._kernel.run)
        if later and self._kernel.run < 16:
            return ""
        start = block.address(operand.tensor, block.at_lane(operand.at({k: k + later}).offset, 0))
        block.lines += [f"{self.line()}({start} + {line});" for line in range(0, elements, 16)]
        return str(block)
