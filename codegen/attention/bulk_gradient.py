"""The hooks of attention/bulk_gradient.cl.j2: attention's gradients in a half type on Hopper."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from axfuse.codegen.attention.bulk import deal_out
from axfuse.codegen.attention.gpu_gradient import GpuAttentionGradient
from axfuse.codegen.attention.tensor_gradient import OnTensorCores, Sum, TensorAttentionGradient
from axfuse.codegen.contraction.boxes import Cut, NoBox, TensorMap, is_guarded, plainest
from axfuse.codegen.contraction.description import Position
from axfuse.codegen.contraction.staged import StagedEpilogue
from axfuse.codegen.emit.block import Block
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import declare
from axfuse.graph.dtypes import FLOAT32
from axfuse.graph.index import Index, flatten
from axfuse.graph.lengths import Size, least
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.attention import AttentionTile, expected
from axfuse.passes.lowered.values import Product, Store
from axfuse.passes.tiling.gradient_tiles import bulk_gradient_tile


def gpu_attention_gradient(
    group: Group, writer: Writer, tile: AttentionTile
) -> BulkAttentionGradient | TensorAttentionGradient | GpuAttentionGradient:
    if not tile.tensor_cores:
        return GpuAttentionGradient(group, writer, tile)
    if writer.target.tensor_cores == "bulk":
        with suppress(NoBox):
            return BulkAttentionGradient(group, writer)
    return TensorAttentionGradient(group, writer, tile)


class ResultTile(NamedTuple):
    rows: int
    columns: int
    epilogue: StagedEpilogue


class BulkAttentionGradient(OnTensorCores):
    work_items: Size

    def __init__(self, group: Group, writer: Writer) -> None:
        super().__init__(group, writer)
        self.size = size = self.expected_size
        if (tile := bulk_gradient_tile(size, self.own == "key", writer.target)) is None:
            raise NoBox
        q, k, v, u = (operand.at(self.position()) for operand in self._operands)
        rows, (q, u) = plainest(self._loops["m"], [q, u], "row")
        summed = [*self._loops["key"], *self._loops["feature"], *self._loops["n"]]
        guarded = any(is_guarded(operand, loop) for operand in (q, k, v, u) for loop in (*summed, *rows))
        if guarded or len(summed) < 3 or rows[-1].typical < 32:
            raise NoBox
        self.tile, lines, operands = tile, {"m": rows, "key": summed[:1]}, {"m": (q, u), "key": (k, v)}
        self.cuts = {
            self.own: Cut.along_last(lines[self.own], tile.rows),
            self.other: Cut.along_last(lines[self.other], tile.span),
            "feature": Cut(summed[1:2], [tile.features]),
            "n": Cut(summed[2:], [tile.columns]),
        }
        self.maps = [
            TensorMap(operand, self.cuts[along], self.cuts[side])
            for side in (self.own, self.other)
            for operand, along in zip(operands[side], ("feature", "n"))
        ]
        self.origin = {loop: at for cut in self.cuts.values() for loop, at in cut.origin.items()}
        self.result_tiles = [self._result_tile(each) for each in self.sums]
        self.ragged = bool(lines[self.other][-1].size % tile.span)
        if self.ragged and self.own == "key":  # the tests for the end take the last registers
            self.tile = replace(tile, overlaps=False)
        self.items = self.lengths["batch"] * self.cuts[self.own].tiles
        self.groups = least(self.items, writer.target.units)
        self.group_size, self.work_items = tile.threads, self.groups * tile.threads

    def _result_tile(self, result: Sum) -> ResultTile:
        def position(m: Index, n: Index) -> Position:
            return self.position(**{self.own: m, result.side: n})

        loops = [loop for name in ("batch", self.own, result.side) for loop in self._loops[name]]
        store = Store(self.results[result.name], (flatten(loops, [x.size for x in loops]),), Product(FLOAT32, ()))
        columns = self.cuts[result.side]
        epilogue = StagedEpilogue(self.writer, [store], position, self.cuts[self.own], columns)
        return ResultTile(self.tile.rows, columns.spans[0], epilogue)

    def body(self) -> str:
        return render("attention/bulk_gradient", kernel=self, tile=self.tile, index=self.writer.index_type)

    def decode_item(self) -> str:
        size, blocks = self.size, self.cuts[self.own].tiles
        each = 2 * expected(self.lengths[self.other]) * (size.features + size.columns) if self.survey.made else 0
        lines = deal_out(self.writer, self.lengths["batch"], "own_block", blocks, 1, each, rising=self.own == "m")
        return "\n".join([*lines, self.locate(self.own, "own")])

    def locate(self, side: str, name: str) -> str:
        """From `<name>_block`, declares the cut's blocks, `first_<name>`, and `<name>_count`, the lines that exist."""
        cut, block, kind = self.cuts[side], Block(self.writer), self.writer.index_type
        last = cut.loops[-1]
        first, left = block.index(cut.flat(cut.origin)), block.index(last.size - cut.origin[last])
        return (
            f"{declare(self.writer, f'{name}_block', cut.blocks)}\nconst {kind} first_{name} = {first};\n"
            f"const int {name}_count = min(({kind})({left}), ({kind}){cut.spans[-1]});"
        )
