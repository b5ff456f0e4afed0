"""The hooks of contraction/packed_gpu.cl.j2 and packed_mma.cl.j2: a GPU's products with quantised weights."""

from __future__ import annotations

from collections.abc import Iterable

from axfuse.codegen.contraction.packed import PackedKernel
from axfuse.codegen.emit.block import Block, lane_of
from axfuse.codegen.emit.c_types import Term, literal, memory_type
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import declare
from axfuse.graph.dtypes import FLOAT32
from axfuse.graph.index import Guard, Index, assign, counter
from axfuse.graph.lengths import ceil_div, product
from axfuse.graph.tensor import count
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.packed import GROUP, PANEL, ROW_TILE, PackedProduct
from axfuse.passes.lowered.values import Product, Read, Value, plain_reads, reads, transform
from axfuse.passes.tiling.packed_tiles import mma_tile, stream_tile


def gpu_packed(group: Group, writer: Writer, op: PackedProduct) -> Streamed | OnTensorCores:
    return (OnTensorCores if op.in_tiles and writer.target.byte_dots == "mma" else Streamed)(group, writer, op)


class _GpuPacked(PackedKernel):
    def _launch(self, threads: int, rows: int, panels: int) -> None:
        """Work-groups that read the same weights run at the same time."""
        self._items = {"column_block": ceil_div(self.panels, panels), "row_block": ceil_div(self.m, rows)}
        self.group_size, self.work_items = threads, product(self._items.values()) * threads

    def decode_item(self) -> str:
        return declare(self.writer, "item", self._items)

    def left_bytes(self) -> str:
        """The buffer of a left operand in tiles."""
        return self._buffer_of(self._left)

    def left_steps(self) -> str:
        return self._buffer_of(self._further[0])

    def _buffer_of(self, value: Value) -> str:
        (read,) = reads([value])
        self.writer.reaches(count(read.tensor))
        return self.writer.buffer(read.tensor)


class OnTensorCores(_GpuPacked):
    def __init__(self, group: Group, writer: Writer, op: PackedProduct) -> None:
        super().__init__(group, writer, op)
        self.tile = tile = mma_tile(self.m, self.n, self.k, writer.target)
        self.row_tiles, self.store_width = ceil_div(self.m, ROW_TILE), 1 if self.n % 4 else 4
        rows = tile.down * tile.row_tiles * ROW_TILE
        self._launch(32 * tile.across * tile.down * tile.slices, rows, tile.across * tile.panels)

    def body(self) -> str:
        return render("contraction/packed_mma", kernel=self, index=self.writer.index_type)

    def factors(self, part: int, panel: int) -> str:
        """Declares `zero`, `scale` and `shift` of this work-item's two columns, with both numbers."""
        position = self._factor_position(part, counter("place", 8) * 2 + lane_of(2), f"panel{panel}")
        return self._factors_at(Block(self.writer, width=2), f"{part}_{panel}", *position)


class Streamed(_GpuPacked):
    def __init__(self, group: Group, writer: Writer, op: PackedProduct) -> None:
        super().__init__(group, writer, op)
        self.tile = tile = stream_tile(op, self.m, self.n, self.k, writer.target)
        self.eps = literal(op.norm or 0.0, FLOAT32)
        self._launch(4 * tile.slices * tile.panels, tile.rows, tile.panels)
        prepared = all(words in writer.prepared for words in self._words)
        self.weights_first = tile.stages and prepared and bool(writer.target.cuda_capability)
        writer.streams_weights = self.weights_first and writer.target.cuda_capability >= 80

        self._parts, self._lanes = range(GROUP // op.block), counter("place", 4) * 4 + lane_of(4)
        whole = self.n % PANEL == 0 and self.k % GROUP == 0
        early = [x for x in plain_reads(self._factors.values()) if whole and self._comes_with_words(x)]
        # These reads are made ahead, and the factors get a stand-in for each.
        self._early: dict[Read, Value] = {read: Product(read.dtype, ()) for read in early}
        self._factors = dict(zip(self._factors, transform(self._factors.values(), self._stand_in)))

    def _stand_in(self, value: Value) -> Value:
        return self._early.get(value, value) if isinstance(value, Read) else value

    def _comes_with_words(self, read: Read) -> bool:
        return read.tensor in self.writer.prepared and Block(self.writer, width=4).is_run(self._offset(read, 0))

    def _offset(self, read: Read, part: int) -> Index:
        return read.index[0].substitute(self._factor_position(part, self._lanes)[0])

    def _fetched(self, slot: int, parts: Iterable[int]) -> list[tuple[str, Read, int]]:
        return [(f"factor{n}_{part}_{slot}", read, part) for n, read in enumerate(self._early) for part in parts]

    def body(self) -> str:
        return render("contraction/packed_gpu", kernel=self, index=self.writer.index_type)

    def row_quad(self, turn: int) -> str:
        """Declares four terms of the only row, and of what its norm is taken of."""
        block, term = Block(self.writer, width=4), counter(f"quad{turn}", self.groups * 8) * 4 + lane_of(4)
        for name, value in zip(("x", "normed"), [self._left, *self._further]):
            self._declare(block, f"row{turn}_{name}", value, assign([self._term], [term]), Guard(term, self.k))
        return str(block)

    def load_words(self) -> str:
        return self.writer.helper("load_once_x", 4) if self.writer.streams_weights else "*"

    def declare_factors(self, slot: int) -> str:
        return "\n".join(f"{memory_type(read.dtype, 4)} {name};" for name, read, _ in self._fetched(slot, self._parts))

    def fetch_factors(self, slot: int) -> str:
        """As they lie in memory, since a conversion would wait for them."""
        block = Block(self.writer, width=4)
        for name, read, part in self._fetched(slot, self._parts):
            offset = block.at_lane(self._offset(read, part), 0)
            block.lines.append(f"{name} = {block.load(read.tensor, offset, 4, once=self.writer.streams_weights)};")
        return str(block)

    def factors(self, part: int, slot: int) -> str:
        """Declares `zero`, `scale` and `shift` of this work-item's columns, for one block of the group."""
        known = {
            self._early[read]: Term(f"({Block(self.writer).from_memory(name, read.dtype, 4)})", 4)
            for name, read, _ in self._fetched(slot, [part])
        }
        return self._factors_at(Block(self.writer, None, 4, known), "", *self._factor_position(part, self._lanes))
