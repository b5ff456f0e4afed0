"""What the epilogues of Hopper's kernels share. Their sums go through local memory, and come back as whole vectors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from axfuse.codegen.contraction.boxes import Cut, NoBox
from axfuse.codegen.contraction.description import Position
from axfuse.codegen.emit.block import Block, lane_of
from axfuse.codegen.emit.c_types import Term, component, vector
from axfuse.codegen.emit.kernel import Writer
from axfuse.graph.index import Guard, Index, counter, unflatten
from axfuse.passes.lowered.values import Apply, Lookup, Product, Read, Store, Value, plain_reads, reads, walk


class EarlyRead(NamedTuple):
    """A vector of the epilogue's that is loaded before the sum begins, so that nothing waits for it afterwards."""

    name: str
    read: Read
    words: int
    each_row: bool  # or the same in every row, as a bias is


class Epilogue:
    """`position(m=, n=)` gives the loops of `stores`. The C code has `line` and `column`, within the tile."""

    widths: tuple[int, ...] = (8, 4, 2, 1)  # of the vectors that it can store

    def __init__(
        self, writer: Writer, stores: Sequence[Store], position: Callable[..., Position], rows: Cut, columns: Cut
    ) -> None:
        self.writer, self.stores, self._position, self.rows, self.columns = writer, stores, position, rows, columns
        widest = min(16 // min(store.tensor.dtype.itemsize for store in stores), 8)
        self.width = next((n for n in self.widths if n == 1 or (n <= widest and self._stores_vectors(n))), 0)
        if not self.width:
            raise NoBox
        last = columns.loops[-1]
        plain = position(m=rows.flat(), n=columns.flat())
        if all(store.index[0].substitute(plain).stride(last) != 1 for store in stores) and self.width == 1:
            raise NoBox  # the results lie across the tile
        self.staged: list[Value] = [x for x in walk(self._values) if isinstance(x, Product)]
        self.used_columns = min(columns.spans[-1], last.size) if isinstance(last.size, int) else columns.spans[-1]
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

    def _vector_reads(self, values: Iterable[Value], width: int) -> Iterator[tuple[Read, int, bool]]:
        """The reads that are aligned vectors of whole words, with their words, and whether they differ by row."""
        block = self._block(width)
        for read in plain_reads(values):
            offset, words = block.place(read.index[0]), width * read.dtype.itemsize // 4
            if words and block.is_run(offset) and block.at_lane(offset, 0).is_multiple_of(width):
                yield read, words, self._follows_rows(offset)

    def locate(self, tile_rows: int, with_row: bool = True, width: int = 0, also: str = "1") -> str:
        """Declares the loops' values at `line` and `column`, and `inside`, which says that there is such a result."""
        block, kind, last = Block(self.writer), self.writer.index_type, self.columns.loops[-1]
        column = self.columns.origin[last] + counter("column", self.columns.spans[-1])
        block.lines.append(
            f"const {kind} {last.name}_vector = (u{kind})({block.index(column)}) / {width or self.width};"
        )
        guards = [Guard(column, last.size)]
        if with_row:
            line, spans = counter("line", tile_rows), self.rows.spans
            guards.append(Guard(line, math.prod(spans)))
            for loop, within in zip(self.rows.loops, unflatten(line, spans)):
                at = self.rows.origin[loop] + within
                block.lines.append(f"const {kind} {loop.name} = {block.index(at)};")
                guards.append(Guard(at, loop.size))
        inside = block.condition(guards)
        return f"{block}\nconst bool inside = {inside} && {also};"

    def load(self, early: EarlyRead) -> str:
        """Sets `words`."""
        block = self._block(width := early.words * 4 // early.read.dtype.itemsize)
        loaded = block.load(early.read.tensor, block.at_lane(block.place(early.read.index[0]), 0), width)
        return f"{block}\nwords = as_{vector('uint', early.words)}({loaded});"

    def address(self, early: EarlyRead) -> str:
        """Declares `address`."""
        block = self._block(self.width)
        address = block.address(early.read.tensor, block.at_lane(block.place(early.read.index[0]), 0))
        return f"{block}\nglobal const void *address = {address};"

    def _held(self, words: str, read: Read, width: int) -> Term:
        """A read that was made earlier, into `words`."""
        return Term(f"({Block(self.writer).from_words(words, read.dtype, width)})", width)

    def store_results(self) -> str:
        """The epilogue for `product`, which holds the staged value, where that is `inside`."""
        width = self.width
        known = dict.fromkeys(self.staged, Term("product", width))
        for name, read, _, each_row in (*self.early, *self.ahead):
            known[read] = self._held(f"{name}_now[{'turn' if each_row else 0}]", read, width)
        block = self._block(width, known)
        if not any(isinstance(x, (Read, Lookup)) and x not in known for x in walk(self._values)):
            # Without a branch around it, one vector's arithmetic fills the waits in another's.
            for store in self.stores:
                bits = block.to_memory(block.widened(store.value, width), store.tensor.dtype, width)
                if words := width * store.tensor.dtype.itemsize // 4:
                    packed = block.let(vector("uint", words), f"as_{vector('uint', words)}({bits})")
                    inputs = ", ".join(f'"r"({component(packed, words, n)})' for n in range(words))
                    block.lines.append(f'asm volatile("" :: {inputs});')
        block.lines.append("if (inside) {")
        for store in self.stores:
            block.store(store)
        return f"{block}\n}}"
