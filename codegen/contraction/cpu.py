"""The hooks of contraction/cpu.cl.j2: register tiles of explicit vectors, with the left operand read where it lies."""

from __future__ import annotations

import math

from axfuse.codegen.contraction.description import Contraction, Operand, Position
from axfuse.codegen.contraction.prefetch import Prefetching
from axfuse.codegen.emit.block import Block, lane_of
from axfuse.codegen.emit.c_types import memory_type
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import Reshaper, all_forms, declare, spread
from axfuse.graph.dtypes import FLOAT32
from axfuse.graph.index import Guard, Index, IndexLike, Var, counter
from axfuse.graph.lengths import Size, ceil_div, fixed_factor, surely_at_least, typical
from axfuse.graph.tensor import count, typical_count
from axfuse.passes.analysis.inverse import extent
from axfuse.passes.analysis.loop_nest import share_of_terms
from axfuse.passes.fusion.groups import Group
from axfuse.passes.layout.layouts import spacing
from axfuse.passes.tiling.choice import CpuTile

_BAND_ROWS, _BAND_FLOATS = 96, 2**15
_LONG_LINE = 16  # tiles
_VERY_SHORT_SUM = 63  # terms. Longer ones prefetch by flat rows, which overlapping tiles do not have


class CpuContraction(Contraction):
    group_size, _in_lines = 1, False

    def __init__(self, group: Group, writer: Writer, tile: CpuTile) -> None:
        super().__init__(group, writer)
        self.tile, self.width = tile, min(writer.target.vector_width, tile.columns)
        self._cut_into_segments()
        self.live = self.skippable(self._term(), {"batch", "tap"})

        self._column_tile = counter("column_tile", ceil_div(self.n, tile.columns))
        self.gathers = self._right_at(self._vector_of_columns(0)).offset.stride(lane_of(self.width)) != 1
        along_terms = self._terms_of_column().offset.stride(lane_of(self.width)) == 1
        self.transposes = self.gathers and along_terms and self.run >= self.width and self.right.decoded is None
        self.packs = self.right.decoded is not None or not self._reads_panels()

        # Long steps cross many pages and fall into few cache sets, and halves are slow to widen: better done once.
        half, reread = self.left.tensor.dtype != FLOAT32, tile.block_columns >= 4 * tile.columns
        crowded = typical(self.stride) >= (8 * max(writer.target.vector_width, 8) if reread else 512)
        self.side_by_side = self.across_rows().offset.stride(lane_of(self.width)) == 1
        self.packs_left = (half or crowded) and self.side_by_side and typical(self.m) >= self.width
        self.band_tiles = max(min(_BAND_ROWS, _BAND_FLOATS // tile.depth) // tile.rows, 1)
        self.copies_left = half and self.stride == 1 and tile.block_columns > tile.columns and not self.packs_left
        self.strip_width = self.batch_of * self.run + 16
        copied = (self.packs_left or self.copies_left) and self.packs
        self.flat = copied and not self.live and self._length % self.run == 0

        self._skips_padding = not self.copies_left and share_of_terms(self.nest, self.nest.operand(0)) < 1

        # Vectors that run down a block must start where blocks do.
        down = math.gcd(8, self.width, 0 if surely_at_least(tile.block_rows, self.m) else tile.block_rows)
        along_n, along_m = self.contiguous_stores("n", self.width), self.contiguous_stores("m", down)
        offset = self.stores[-1].index[0]
        nearer_down = spacing(offset, self.rows[-1]) < spacing(offset, self.columns[-1])
        self.stores_down = along_m > max(along_n, 0) or (along_m >= 0 and along_n == 0 and nearer_down)
        self.store_width = down if self.stores_down else self.width if along_n >= 0 else 1
        along, length = ("m", self.m) if self.stores_down else ("n", self.n)
        rest = fixed_factor(length, self.store_width)
        self.rest_width = rest if rest in (1, self.store_width) or self.contiguous_stores(along, rest) >= 0 else 1
        self.revisits = not surely_at_least(self.batch_of, ceil_div(self.segments, self.parts))
        self.keeps_block = self.revisits or self.stores_down
        # The extra vector keeps a column of the block from falling into a few cache sets.
        self.sums_width = tile.block_columns + 16 if self.keeps_block else tile.columns
        self.ahead = Prefetching(self)
        self.short_sum = surely_at_least(160, self.k)

        self._in_lines = self._keeps_tiles_in_lines()
        column_blocks = ceil_div(self.n, tile.block_columns)
        others = extent(self.batch_loops) * self.parts * column_blocks
        self.block_rows = tile.block_rows if isinstance(self.m, int) else self._even_rows(typical(others))
        self.blocks = {"row_block": ceil_div(self.m, self.block_rows), "column_block": column_blocks}
        self.work_items = others * self.blocks["row_block"]

    def _keeps_tiles_in_lines(self) -> bool:
        """To find each row of a tile that may span two lines of an image is much of the work of a very short sum."""
        line, rows = self.rows[-1], self.tile.rows
        if (
            self.side_by_side
            or self.stores_down
            or not surely_at_least(_VERY_SHORT_SUM, self.k)
            or line.size % rows == 0
        ):
            return False
        wraps = len(Reshaper(all_forms([self.left.value], self.stores)).merge(self.rows[-2:])) > 1
        return wraps and line.typical >= _LONG_LINE * rows and self.writer.assume(line.size, rows)

    @property
    def m(self) -> Size:
        """Where tiles keep within lines, the last of each overlaps the one before, and those rows count twice."""
        return extent(self.rows[:-1]) * self._tiles_in_line * self.tile.rows if self._in_lines else extent(self.rows)

    @property
    def _tiles_in_line(self) -> Size:
        return ceil_div(self.rows[-1].size, self.tile.rows)

    def _even_rows(self, others: int) -> Size:
        """Of each block, such that the fewest blocks keep every core equally busy. `others` work-items share each."""
        units, tile = self.writer.target.units, self.tile
        together = 1 if others >= 8 * units else min(units // math.gcd(units, others), ceil_div(4 * units, others))
        blocks = ceil_div(self.m, tile.block_rows * together) * together
        step = math.lcm(tile.rows, self.store_width) if self.stores_down else tile.rows
        return ceil_div(self.m, blocks * step) * step

    def body(self) -> str:
        return render("contraction/cpu", kernel=self, index=self.writer.index_type)

    def _cut_into_segments(self) -> None:
        """The innermost loop steps pointers, so the left operand must be linear in it, and unmasked along it."""
        inner = self.summed[-1]
        stride = self.left.offset.stride(inner)
        guards, depth = self.left.guards, self.tile.depth
        # A masked row reads a buffer of zeros, whose size is fixed.
        linear = stride is not None and surely_at_least(stride, 0) and (isinstance(stride, int) or not guards)
        steady = linear and not any(inner in guard.position.variables for guard in guards)
        self._inner: Var | None = inner if steady else None
        self.taps = self.summed[:-1] if steady else self.summed
        self._length, self.stride = (inner.size, stride or 0) if steady else (1, 0)
        if isinstance(self._length, int):
            self.run = min(ceil_div(self._length, 16 * ceil_div(self._length, depth)) * 16, self._length)
        else:
            self.run = min(ceil_div(self._length.typical, 16) * 16, depth) if self.taps else depth
        self.leaves_a_rest = bool(self.run % 16 or self._length % 16)
        self._chunks = ceil_div(self._length, self.run)
        self.segments = extent(self.taps) * self._chunks
        self.batch_of = max((depth + 64) // self.run, 1)
        if isinstance(self.segments, int):
            self.batch_of = ceil_div(self.segments, ceil_div(self.segments, self.batch_of))
        # Asked to unroll by a factor that leaves a rest, Intel's compiler unrolls the whole loop.
        self.unroll = self.run if self.run <= 7 else next(n for n in (4, 3, 2, 5, 1) if self.run % n == 0)

    def row(self, row: Position) -> Operand:
        """The left operand in one row."""
        return self.left.at(self._term() | row)

    def _in_tile(self, place: IndexLike, name: str) -> Position:
        """The row that the C variable `name` holds. The rows of whole tiles are found with one division for all."""
        rows, (*outer, line) = self.tile.rows, self.rows
        if self._in_lines:
            start = counter("line_start", line.size - rows + 1)
            return spread(counter("line", extent(outer)), outer) | {line: start + place}
        row = counter(name, self.m) if self.m % rows else counter("tile", self.m // rows) * rows + place
        return spread(row, self.rows)

    def panel(self) -> Operand:
        """The right operand in the tile's first column."""
        return self._right_at(self._column_tile * self.tile.columns)

    def _term(self) -> Position:
        position = self.position() | spread(counter("tap", extent(self.taps)), self.taps)
        if self._inner is not None:
            position[self._inner] = counter("chunk", self._chunks) * self.run + counter("k", self.run)
        return position

    def _right_at(self, column: Index, *extra: Guard) -> Operand:
        return self.right.at(self._term() | self.position(n=column), *extra).given(self.live)

    def _vector_of_columns(self, vector: int) -> Index:
        return self._column_tile * self.tile.columns + vector * self.width + lane_of(self.width)

    def _terms_of_column(self) -> Operand:
        """Neighbouring terms of the right operand."""
        terms = counter("k_vector", max(self.run // self.width, 1)) * self.width + lane_of(self.width)
        return self._right_at(counter("column", self.n)).at({counter("k", self.run): terms})

    def across_rows(self) -> Operand:
        """Neighbouring rows at one term."""
        row = counter("m_vector", ceil_div(self.m, self.width)) * self.width + lane_of(self.width)
        return self.left.at(self._term() | self.position(m=row), Guard(row, self.m)).given(self.live)

    def _reads_panels(self) -> bool:
        """Whether the right operand already lies as the kernel would pack it."""
        columns = self.tile.columns
        panel = self._right_at(self._column_tile * columns + lane_of(columns))
        steps = self.run == 1 or panel.offset.stride(counter("k", self.run)) == columns
        whole = (self.packed or self.n % columns == 0) and not panel.guards
        return whole and steps and panel.offset.stride(lane_of(columns)) == 1 and self.bias_gradient is None

    def _batches_interleave(self) -> bool:
        """Whether neighbouring products share cache lines, as the groups of a convolution do."""
        return any(spacing(self.left.offset, loop) < 64 for loop in self.batch_loops)

    # Hooks

    def decode_item(self) -> str:
        """Neighbouring work-items share a block of the larger operand."""
        blocks = list(self.blocks.items())
        blocks = blocks if typical_count(self.left.tensor) >= typical_count(self.right.tensor) else blocks[::-1]
        counts: list[tuple[str, Size]] = [("part", self.parts), *blocks]
        counts.insert(len(counts) if self._batches_interleave() else 0, ("batch", extent(self.batch_loops)))
        return declare(self.writer, "item", dict(counts))

    def find_line(self) -> str:
        if not self._in_lines:
            return ""
        rows, kind = self.tile.rows, self.writer.index_type
        found = declare(self.writer, "tile", {"line": extent(self.rows[:-1]), "in_line": self._tiles_in_line})
        last = self.writer.size(self.rows[-1].size - rows)
        return f"{found}\nconst {kind} line_start = min(in_line * {rows}, ({kind}){last});"

    def enter_segment(self) -> str:
        block = Block(self.writer)
        block.lines.append(declare(self.writer, "segment", {"tap": extent(self.taps), "chunk": self._chunks}))
        if self.live:
            block.lines.append(f"if (!({block.condition(self.live)})) continue;")
        ragged = f"min({self.run}, (int)({self.writer.size(self._length)} - chunk * {self.run}))"
        block.lines.append(f"const int length = {ragged if self._length % self.run else self.run};")
        return str(block)

    def point_at_rows(self) -> str:
        """A row that padding masks points at zeros, so that the innermost loop tests nothing."""
        block, tensor, inside = Block(self.writer), self.left.tensor, []
        for row in range(self.tile.rows):
            operand = self.row(self._in_tile(row, f"m{row}"))
            pointer = self.start_of(operand, block)
            if guards := operand.given(self.live).guards:
                zeros = self.writer.zeros(self.run * typical(self.stride) + 2, tensor.dtype)
                inside.append(block.condition(guards))
                pointer = f"{inside[-1]} ? {pointer} : {zeros}"
            block.lines.append(f"global const {memory_type(tensor.dtype)} *a{row} = {pointer};")
        if len(inside) == self.tile.rows and self._skips_padding:
            block.lines.append(f"if (!({' || '.join(f'({test})' for test in inside)})) continue;")
        return str(block)

    def point_at_panel(self) -> str:
        block, panel = Block(self.writer), self.panel()
        pointer = self.start_of(panel, block)
        return f"{block}\nglobal const {memory_type(panel.tensor.dtype)} *b = {pointer};"

    def start_of(self, operand: Operand, block: Block) -> str:
        """A pointer to the segment's first element."""
        self.writer.reaches(count(operand.tensor))
        start = block.index(operand.offset.substitute({counter("k", self.run): 0}))
        return f"{self.writer.buffer(operand.tensor)} + ({start})"

    def left_element(self, row: int) -> str:
        if self.packs_left or self.copies_left:
            return f"a{row}[k * {self.width if self.packs_left else 1}]"
        return self.left_in_memory(row)

    def left_in_memory(self, row: int) -> str:
        return Block(self.writer).from_memory(f"a{row}[k * {self.writer.size(self.stride)}]", self.left.tensor.dtype, 1)

    def left_vector(self, row: int) -> str:
        return Block(self.writer).from_memory(f"vload{self.width}(0, a{row} + k)", self.left.tensor.dtype, self.width)

    def right_vector(self, vector: int) -> str:
        position = f"k * {self.tile.columns // self.width} + {vector}"
        if self.packs:
            return f"b[{position}]"
        dtype = self.right.tensor.dtype
        load = self.writer.unaligned("load", dtype, self.width)
        return Block(self.writer).from_memory(f"{load}({position}, b)", dtype, self.width)

    def pack(self, destination: str) -> str:
        block = Block(self.writer, width=self.width)
        per_block = self.tile.block_columns // self.tile.columns
        block.lines.append(f"const {self.writer.index_type} column_tile = column_block * {per_block} + panel;")
        block.lines.append(self.ahead.columns(4))
        for vector in range(self.tile.columns // self.width):
            column = self._vector_of_columns(vector)
            value = self._right_at(column, Guard(column, self.n)).value
            block.lines.append(f"{destination}[{vector}] = {block.widened(value, self.width)};")
        return str(block)

    def terms_of_column(self, destination: str) -> str:
        block = Block(self.writer, width=self.width)
        value = block.widened(self._terms_of_column().value, self.width)
        return f"{block}\n{destination} = {value};"

    def pack_left(self, destination: str) -> str:
        block = Block(self.writer, width=self.width)
        value = block.widened(self.across_rows().value, self.width)
        return f"{self.ahead.rows(10)}\n{block}\n{destination} = {value};"

    def store(self, along: str, width: int) -> str:
        kind = f"float{width}" if width > 1 else "float"
        if along == "m":
            product = f"({kind})({', '.join(f'sums[j + {lane}][column]' for lane in range(width))})"
        else:
            product = f"*(const {kind} *)(results + j)"
        alias = f"const {self.writer.index_type} {along} = {along}_vector;\n" * (width == 1)
        row = self._in_tile(counter("i", self.tile.rows), "m") if along == "n" else {}
        stores = self.store_results(along, width, "product", row)
        return f"{alias}const {kind} product = {product};\n{stores}"
