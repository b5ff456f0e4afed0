"""The hooks of contraction/staged.cl.j2: an epilogue for sums that lie as `wgmma` leaves them.

A work-item has pairs of columns, which would go to memory in small pieces. So each warp passes 8 rows of 64 columns at
a time through local memory, and takes them back as vectors that together fill whole cache lines.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from axfuse.codegen.contraction.boxes import Cut, NoBox
from axfuse.codegen.contraction.description import Position
from axfuse.codegen.emit.block import Block, Term, lane_of
from axfuse.codegen.emit.c_types import memory_type, vector
from axfuse.codegen.emit.kernel import Writer
from axfuse.graph.index import Guard, Index, counter, unflatten
from axfuse.passes.lowered.values import Apply, Product, Read, Store, Value, plain_reads, reads, walk


class EarlyRead(NamedTuple):
    """A vector of the epilogue's that is loaded before the sum begins, so that nothing waits for it afterwards."""

    name: str
    read: Read
    words: int
    each_row: bool  # or the same in every row, as a bias is


class StagedEpilogue:
    """`position(m=, n=)` gives the loops of `stores`. The C code has `line` and `column`, within the tile."""

    def __init__(
        self, writer: Writer, stores: Sequence[Store], position: Callable[..., Position], rows: Cut, columns: Cut
    ) -> None:
        self.writer, self.stores, self._position, self.rows, self.columns = writer, stores, position, rows, columns
        widest = min(16 // min(store.tensor.dtype.itemsize for store in stores), 8)
        self.width = next((width for width in (8, 4, 2) if width <= widest and self._stores_vectors(width)), 1)
        last = columns.loops[-1]
        plain = position(m=rows.flat(), n=columns.flat())
        if all(store.index[0].substitute(plain).stride(last) != 1 for store in stores) and self.width == 1:
            raise NoBox  # the results lie across the tile
        self.early: list[EarlyRead] = []
        self.ahead: list[EarlyRead] = []  # for want of registers, these are loaded only one piece ahead

    @property
    def work(self) -> int:
        """For each result, in additions."""
        return sum(value.op.cost for value in walk(self._values) if isinstance(value, Apply))

    @property
    def bytes_moved(self) -> int:
        """For each result."""
        return sum(read.dtype.itemsize for read in self._whole_reads) + sum(
            x.tensor.dtype.itemsize for x in self.stores
        )

    @property
    def late_reads(self) -> int:
        """Those that each result has to wait for."""
        return len(set(self._whole_reads).difference(early.read for early in self.early))

    @property
    def _whole_reads(self) -> list[Read]:
        block = self._block(1)
        return [read for read in reads(self._values) if self._follows_rows(block.place(read.index[0]))]

    @property
    def _values(self) -> list[Value]:
        return [store.value for store in self.stores]

    def _follows_rows(self, offset: Index) -> bool:
        return not offset.variables.isdisjoint(self.rows.loops)

    def _block(self, width: int, known: dict[Value, Term] | None = None) -> Block:
        last = self.columns.loops[-1]
        in_vector = counter(f"{last.name}_vector", last.size // width) * width + lane_of(width)
        at = self._position(m=self.rows.flat(), n=self.columns.flat({**self.columns.origin, last: in_vector}))
        return Block(self.writer, at, width, known)

    def _stores_vectors(self, width: int) -> bool:
        if self.columns.loops[-1].size % width:
            return False
        block = self._block(width)
        if any(block.varies(guard.position) for store in self.stores for guard in block.guards(store.guards)):
            return False
        return any(block.is_run(block.place(store.index[0])) for store in self.stores)

    def read_early(self, row_blocks: int, registers: int) -> None:
        """Choose the reads that fit in so many registers, for a work-item with `row_blocks` of 64 rows."""
        block, chunks = self._block(self.width), self.columns.spans[-1] // 64
        for read in plain_reads(store.value for store in self.stores if not store.guards):
            offset, words = block.place(read.index[0]), self.width * read.dtype.itemsize // 4
            aligned = block.is_run(offset) and block.at_lane(offset, 0).is_multiple_of(self.width)
            each_row = self._follows_rows(offset)
            needed = words * chunks * (row_blocks * 32 // self.width if each_row else 1)
            if aligned and words and needed <= registers:
                self.early.append(EarlyRead(f"early{len(self.early)}", read, words, each_row))
                registers -= needed
            elif aligned and words and each_row:
                self.ahead.append(EarlyRead(f"ahead{len(self.ahead)}", read, words, each_row))

    def locate(self, tile_rows: int, with_row: bool = True) -> str:
        """Declares the loops' values at `line` and `column`, and `inside`, which says that there is such a result."""
        block, kind, last = Block(self.writer), self.writer.index_type, self.columns.loops[-1]
        column = self.columns.origin[last] + counter("column", self.columns.spans[-1])
        block.lines.append(f"const {kind} {last.name}_vector = (u{kind})({block.index(column)}) / {self.width};")
        guards = [Guard(column, last.size)]
        if with_row:
            line, spans = counter("line", tile_rows), self.rows.spans
            guards.append(Guard(line, math.prod(spans)))
            for loop, within in zip(self.rows.loops, unflatten(line, spans)):
                at = self.rows.origin[loop] + within
                block.lines.append(f"const {kind} {loop.name} = {block.index(at)};")
                guards.append(Guard(at, loop.size))
        inside = block.condition(guards)
        return f"{block}\nconst bool inside = {inside};"

    def load(self, early: EarlyRead) -> str:
        """Sets `words`."""
        block = self._block(self.width)
        loaded = block.load(early.read.tensor, block.at_lane(block.place(early.read.index[0]), 0), self.width)
        return f"{block}\nwords = as_{vector('uint', early.words)}({loaded});"

    def address(self, early: EarlyRead) -> str:
        """Declares `address`."""
        block = self._block(self.width)
        offset = block.index(block.at_lane(block.place(early.read.index[0]), 0))
        return f"{block}\nglobal const void *address = {self.writer.buffer(early.read.tensor)} + ({offset});"

    def store_results(self) -> str:
        """The epilogue for `product`."""
        width, converter = self.width, Block(self.writer)
        known: dict[Value, Term] = {x: Term("product", width) for x in walk(self._values) if isinstance(x, Product)}
        for name, read, _, each_row in (*self.early, *self.ahead):
            bits = f"as_{memory_type(read.dtype, width)}({name}_now[{'turn' if each_row else 0}])"
            known[read] = Term(f"({converter.from_memory(bits, read.dtype, width)})", width)
        block = self._block(width, known)
        for store in self.stores:
            block.store(store)
        return str(block)
