"""The hooks of contraction/bulk.cl.j2: tensor cores fed by Hopper's copy engine, where the operands allow that."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from axfuse.codegen.contraction.boxes import LINE_BYTES, Cut, NoBox, TensorMap, fixed, is_guarded, plainest
from axfuse.codegen.contraction.description import Contraction, Operand
from axfuse.codegen.contraction.epilogue import Epilogue
from axfuse.codegen.contraction.handed import HandedEpilogue
from axfuse.codegen.contraction.sideways import SidewaysMap, cut_across, cut_terms, overruns
from axfuse.codegen.contraction.staged import StagedEpilogue
from axfuse.codegen.contraction.tensor import TensorContraction
from axfuse.codegen.contraction.turned import TurnedEpilogue, turned
from axfuse.codegen.emit.block import Block
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import declare
from axfuse.codegen.program import RELAY_FLOATS, RELAY_GROUP, RELAY_TABLE_BYTES
from axfuse.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32
from axfuse.graph.index import Guard, Var, counter
from axfuse.graph.lengths import Size, ceil_div, least, typical
from axfuse.graph.tensor import typical_count
from axfuse.passes.analysis.inverse import extent
from axfuse.passes.fusion.groups import Group
from axfuse.passes.target import HOPPER_LOCAL_BYTES
from axfuse.passes.tiling.bulk_costs import Load, bulk_cycles, comparable_cycles, epilogue_cycles
from axfuse.passes.tiling.bulk_tiles import BULK_TILES, BulkTile
from axfuse.passes.tiling.gpu_tiles import TensorTile, tensor_cycles

_WIDEST_BAND = 2048  # columns that go together down the rows, so that tiles which run at once share their operands
_WORKING_REGISTERS = 48  # that a work-item needs besides its sums
_FEWEST_STAGES, _ENOUGH_STAGES = 3, 4
_BROKEN_RELAY = 7000  # cycles, for the launches that it takes
_MOST_PADDING = 1.6
_IDLE_WARPS = 3  # beside the one that orders the copies


def tensor_contraction(group: Group, writer: Writer, tile: TensorTile) -> BulkContraction | TensorContraction:
    """The fastest skeleton for `tile`. Only now is it known how the operands lie, and what the epilogue costs."""
    options: list[BulkContraction] = []
    for shape in BULK_TILES:
        if tile.bulk in ("best", shape.name) and shape.threads <= writer.target.max_group:
            with suppress(NoBox):
                options.append(BulkContraction(group, writer, shape))
    best = min(options, key=lambda option: option.cycles, default=None)
    if best is not None and (tile.bulk != "best" or best.beats(tile)):
        return best
    return TensorContraction(group, writer, tile)


class BulkContraction(Contraction):
    work_items: Size

    def __init__(self, group: Group, writer: Writer, tile: BulkTile) -> None:
        super().__init__(group, writer)
        self.batch = extent(self.batch_loops)
        dtype = self.left.tensor.dtype
        self.type = {FLOAT16: "f16", BFLOAT16: "bf16", FLOAT32: "tf32"}[dtype]
        terms, operands = plainest(self.summed, [self.left, self.right], "term")
        rows, operands = plainest(self.rows, operands, "row")
        columns, operands = plainest(self.columns, operands, "column")
        left, right = (operand.at(self.in_batch) for operand in operands)
        if dtype == FLOAT32 and right.offset.stride(terms[-1]) != 1:
            tile = turned(tile)
        depth = _depth(terms[-1], left, right)
        # The copy engine is slow to fill a line with zeros, and the tensor cores skip what remains of them.
        self.tile = tile = replace(tile, line_bytes=next((n for n in (32, 64) if depth <= n), LINE_BYTES))
        self.steps = min(ceil_div(depth, 32), 4)
        self.terms = cut_terms(terms, (left, right), tile.line_bytes // dtype.itemsize)
        row_cut = (Cut.fewest if left.offset.stride(terms[-1]) == 1 else cut_across)(rows, tile.rows)
        self.row_cut, self.column_cut = row_cut, Cut.along_last(columns, tile.columns)
        self.slices = fixed(self.terms.tiles)  # a sum of no terms would have no array to describe
        if self.slices < self.parts:
            raise NoBox
        self.a, self.b = _Side(left, rows, row_cut, self.terms), _Side(right, columns, self.column_cut, self.terms)
        if dtype == FLOAT32 and not self.a.along_k:
            raise NoBox
        self.summing_warps, self.summed_chunks = self._column_sums() if self.bias_gradient else (0, 0)
        self.origin = row_cut.origin | self.column_cut.origin | self.terms.origin
        self.epilogue = self._epilogue()
        self.multiplied_columns = ceil_div(self.epilogue.used_columns, 8) * 8 if self.b.along_k else tile.columns
        if self.multiplied_columns < tile.columns:
            self.b = _Side(right, columns, Cut.along_last(columns, self.multiplied_columns), self.terms)
        self._share_out(self.batch * self.parts * row_cut.tiles * fixed(self.column_cut.tiles))

    def _share_out(self, tiles: Size) -> None:
        """Among the work-groups, with an estimate of the cycles that they will take."""
        writer = self.writer
        self.tile = tile = self._keeping_weights() if typical(tiles) > writer.target.units else self.tile
        self.load = self._load(typical(tiles))
        may_share = isinstance(tiles, int) and not self.bias_gradient  # whose shares nothing would add up
        self.cycles, self.shares = bulk_cycles(tile, self.load, writer.target, may_share)
        if self.bias_gradient and tile.teams > 1 and typical(tiles) <= writer.target.units:
            self.cycles = math.inf  # the second team would be idle
        self.cycles += _BROKEN_RELAY * self._would_break_a_relay()
        self.items = tiles * self.shares
        self.groups = least(self.items, writer.target.units)
        writer.reaches(self.items + writer.target.units)
        self.weights_first = self.b.map.tensor in writer.prepared and typical(self.items) <= writer.target.units
        self.group_size, self.work_items = tile.threads, self.groups * tile.threads

    def _epilogue(self) -> Epilogue:
        tile, given = self.tile, (self.writer, self.stores, self.position, self.row_cut, self.column_cut)
        if tile.turned:
            return TurnedEpilogue(*given)
        if not tile.finishers:
            staged = StagedEpilogue(*given)
            staged.read_early(tile.blocks, tile.registers - tile.sums - _WORKING_REGISTERS)
            return staged
        handed = HandedEpilogue(*given)
        handed.share_out(128 * tile.finishers, tile.finisher_registers)
        self.tile = replace(tile, handed_bytes=handed.dtype.itemsize)
        if self.tile.stages < _FEWEST_STAGES:
            raise NoBox
        return handed

    def _keeping_weights(self) -> BulkTile:
        """The tile with room for all of the right operand, if a work-group meets the same columns every time."""
        columns, tile = fixed(self.column_cut.tiles), self.tile
        in_step = self.writer.target.units % columns == 0 and columns * tile.columns <= _WIDEST_BAND
        keeping = replace(tile, kept_bytes=self.slices * self.multiplied_columns * tile.line_bytes)
        whole = self.batch == 1 and self.parts == 1 and not self.bias_gradient
        return keeping if in_step and whole and keeping.stages >= min(tile.stages, _ENOUGH_STAGES) else tile

    def _would_break_a_relay(self) -> bool:
        tile, (batch, m, n, k) = self.tile, self.nest.extents
        fits = tile.threads <= RELAY_GROUP and tile.sums <= RELAY_FLOATS
        fits &= tile.local_bytes + RELAY_TABLE_BYTES <= HOPPER_LOCAL_BYTES
        largest = max(typical_count(self.left.tensor), batch * m * n) * self.left.tensor.dtype.itemsize
        return not fits and self.writer.target.finds_slight(2 * batch * m * n * k, largest)

    def _column_sums(self) -> tuple[int, int]:
        """The warps that sum a bias's gradient, and the chunks of 8 columns that each takes."""
        share = ceil_div(self.tile.columns // 8, fixed(self.row_cut.tiles))
        if self.b.along_k or self.tile.turned or share > 4 * _IDLE_WARPS:
            raise NoBox
        chunks = next(n for n in (1, 2, 4) if n * _IDLE_WARPS >= share)
        return ceil_div(share, chunks), chunks

    def _load(self, tiles: int) -> Load:
        (batch, m, n, k), epilogue = self.nest.extents, self.epilogue
        operands = min(typical_count(self.left.tensor), batch * m * k) + min(
            typical_count(self.right.tensor), batch * n * k
        )
        return Load(
            tiles=tiles,
            slices=self.slices / self.parts,
            padding=self.slices * math.prod(self.terms.spans) / k,
            memory_bytes=operands * self.left.tensor.dtype.itemsize + batch * m * n * self.parts * epilogue.bytes_moved,
            work=epilogue.work,
            bytes_moved=epilogue.bytes_moved,
            late_reads=epilogue.late_reads,
            used_columns=epilogue.used_columns / self.tile.columns,
            multiplied=self.steps / 4 * self.multiplied_columns / self.tile.columns,
        )

    def beats(self, other: TensorTile) -> bool:
        """Whether this is faster than that tile without bulk copies, which can fill a slice from several taps."""
        target, load = self.writer.target, self.load
        has_taps = len(self.terms.loops) > 1
        if self.tile.turned:
            return True  # that one would gather the right operand
        if has_taps and load.padding > _MOST_PADDING:
            return False
        # That one takes twice what its model says to gather short runs, and starts afresh for each of many tiles.
        gathers = has_taps and self.tile.line_bytes < LINE_BYTES
        if load.tiles > 4 * target.units and (gathers or self.tile.kept_bytes):
            return True
        theirs = comparable_cycles(tensor_cycles(other, self.nest.extents, target), load.memory_bytes, target)
        results = math.prod(self.nest.extents[:3]) / target.units
        return self.cycles < theirs + results * epilogue_cycles(load)

    def body(self) -> str:
        return render("contraction/bulk", kernel=self, tile=self.tile, index=self.writer.index_type)

    def decode_item(self) -> str:
        rows, columns = self.row_cut, self.column_cut
        band = max(n for n in range(1, _WIDEST_BAND // self.tile.columns + 1) if fixed(columns.tiles) % n == 0)
        counts = {"batch": self.batch, "part": self.parts, "band": columns.tiles // band}
        counts |= {"row_block": rows.tiles, "in_band": band, "share": self.shares}
        lines = [
            declare(self.writer, "item", counts),
            f"const {self.writer.index_type} column_block = band * {band} + in_band;",
            declare(self.writer, "row_block", rows.blocks),
            declare(self.writer, "column_block", columns.blocks),
        ]
        return "\n".join(lines)

    def decode_slice(self) -> str:
        return declare(self.writer, "slice", self.terms.blocks)

    def locate_column(self) -> str:
        """Declares `n` for the tile's `column`, and `inside`, which says that there is one."""
        block, cut, last = Block(self.writer), self.column_cut, self.column_cut.loops[-1]
        at = {**cut.origin, last: cut.origin[last] + counter("column", self.tile.columns)}
        n, inside = block.index(cut.flat(at)), block.condition([Guard(at[last], last.size)])
        return f"{block}\nconst {self.writer.index_type} n = {n};\nconst bool inside = {inside};"

    def widened(self, bits: str, width: int) -> str:
        return Block(self.writer).from_memory(bits, self.right.tensor.dtype, width)


def _depth(term: Var, left: Operand, right: Operand) -> int:
    """The bytes that a line has to hold, which are few only if both operands run along a short last loop of the sum."""
    is_run = left.offset.stride(term) == right.offset.stride(term) == 1
    return term.size * left.tensor.dtype.itemsize if is_run and isinstance(term.size, int) else LINE_BYTES


class _Side:
    """One operand's slice in a stage. Its lines run along the sum, or else along its `own` side."""

    def __init__(self, operand: Operand, loops: Sequence[Var], own: Cut, terms: Cut) -> None:
        self.along_k = operand.offset.stride(terms.loops[-1]) == 1
        if is_guarded(operand, terms.loops[-1]) if self.along_k else overruns(terms, operand):
            raise NoBox
        line_bytes = terms.spans[-1] * operand.tensor.dtype.itemsize
        self.map = (
            TensorMap(operand, terms, own, line_bytes) if self.along_k else SidewaysMap(operand, loops, own, terms)
        )
