"""The hooks of attention/bulk.cl.j2: attention in a half type on Hopper, fed by the copy engine."""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np

from axfuse.codegen.attention.description import AttentionKernel
from axfuse.codegen.attention.gpu import GpuAttention
from axfuse.codegen.attention.survey import Survey
from axfuse.codegen.contraction.boxes import Cut, NoBox, TensorMap, fixed, is_guarded, plainest
from axfuse.codegen.contraction.staged import StagedEpilogue
from axfuse.codegen.emit.block import Block
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import declare
from axfuse.graph.dtypes import FLOAT16, FLOAT32
from axfuse.graph.lengths import Size
from axfuse.graph.primitives import scalar
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.attention import AttentionSize, AttentionTile
from axfuse.passes.lowered.values import Apply, Literal, Product, Value
from axfuse.passes.tiling.bulk_tiles import bulk_attention_tile

_CACHED_BYTES = 2**24  # of keys and values, which stay in the second-level cache while their queries pass
_MOST_PARTS = 16  # of the keys
_FEWEST_TILES = 3  # of keys, in a part


def gpu_attention(group: Group, writer: Writer, tile: AttentionTile) -> BulkAttention | GpuAttention:
    if tile.tensor_cores and writer.target.tensor_cores == "bulk":
        with suppress(NoBox):
            return BulkAttention(group, writer)
    return GpuAttention(group, writer, tile)


class BulkAttention(AttentionKernel):
    work_items: Size

    def __init__(self, group: Group, writer: Writer) -> None:
        super().__init__(group, writer)
        self.survey = Survey(self._score)
        self.size = size = AttentionSize(*(fixed(self.lengths[name]) for name in ("batch", "m", "key", "feature", "n")))
        if (tile := bulk_attention_tile(size, writer.target)) is None:
            raise NoBox
        q, k, v = (operand.at(self.position()) for operand in self._operands)
        rows, (q,) = plainest(self._loops["m"], [q], "row")
        columns, (v,) = plainest(self._loops["n"], [v], "column")
        summed = [*self._loops["key"], *self._loops["feature"]]
        guarded = any(is_guarded(operand, loop) for operand in (q, k, v) for loop in summed)
        if guarded or len(summed) < 2 or len(columns) > 1:
            raise NoBox
        self.tile = tile
        self.row_cut, column_cut = Cut.consecutive(rows, tile.rows), Cut(columns, [tile.columns])
        self.key_cut, features = Cut(summed[:1], [tile.keys]), Cut(summed[1:], [tile.features])
        self.maps = [
            TensorMap(q, features, self.row_cut),
            TensorMap(k, features, self.key_cut),
            TensorMap(v, column_cut, self.key_cut),
        ]
        self.origin = self.row_cut.origin | column_cut.origin | self.key_cut.origin | features.origin
        self.epilogue = StagedEpilogue(writer, self._stores, self.position, self.row_cut, column_cut)

        self.type = "f16" if v.tensor.dtype == FLOAT16 else "bf16"
        self.pair = writer.helper(f"to_{v.tensor.dtype}_x", 2)
        self.score_width = 2 - size.keys % 2
        self.scale = _scale_of(self.survey.plain_score)
        self.tile_rows, blocks = math.prod(self.row_cut.spans), size.batch * self.row_cut.tiles
        self.parts = max(min(writer.target.units // blocks, self.key_cut.tiles // _FEWEST_TILES, _MOST_PARTS), 1)
        self.items = blocks * self.parts
        self.groups = min(self.items, writer.target.units)
        self.group_size, self.work_items = tile.threads, self.groups * tile.threads

    def body(self) -> str:
        return render("attention/bulk", kernel=self, tile=self.tile, index=self.writer.index_type)

    def decode_item(self) -> str:
        """Under a mask, blocks of rows differ in their work. It usually rises or falls along the rows, so the blocks
        are dealt out in order, forwards and backwards by turns, and a section of the batch at a time.
        """
        kind, batch, blocks = self.writer.index_type, self.size.batch, self.row_cut.tiles
        if self.survey.made:
            each = 2 * self.size.keys * (self.size.features + self.size.columns)
            section = max(n for n in range(1, max(_CACHED_BYTES // each, 1) + 1) if batch % n == 0)
            counts = {"section": batch // section, "place": blocks, "in_section": section, "part": self.parts}
            lines = [
                declare(self.writer, "item", counts),
                f"const {kind} batch = section * {section} + in_section;",
                f"const {kind} row_block = ({batch // section} - section) & 1 ? {blocks - 1} - place : place;",
            ]
        else:
            lines = [declare(self.writer, "item", {"batch": batch, "row_block": blocks, "part": self.parts})]
        lines.append(declare(self.writer, "row_block", self.row_cut.blocks))
        first_row = Block(self.writer).index(self.row_cut.flat(self.row_cut.origin))
        return "\n".join([*lines, f"const {kind} first_row = {first_row};"])

    def score(self, plain: bool) -> str:
        """Sets `score`."""
        value = self.survey.plain_score if plain else self.survey.score
        block = self._in_row("key", self.score_width, [value])
        score = block.widened(value, self.score_width)
        return f"{block}\nscore = {score};"


def _scale_of(score: Value) -> float | None:
    """The factor, if the score is the product times a number that keeps its order and cannot make it overflow."""
    if isinstance(score, Product):
        return 1.0
    if not isinstance(score, Apply) or score.dtype != FLOAT32:
        return None
    if score.op is scalar.CAST:
        return _scale_of(score.operands[0])
    for scaled, factor in (score.operands, score.operands[::-1]) if score.op is scalar.MULTIPLY else ():
        scale, number = _scale_of(scaled), _number(factor)
        if scale and number and 2**-20 < number <= 1:
            return scale * number
    return None


def _number(value: Value) -> float | None:
    if isinstance(value, Literal):
        return float(value.number)
    operands = [_number(operand) for operand in value.operands]
    if not isinstance(value, Apply) or value.dtype != FLOAT32 or None in operands:
        return None
    with np.errstate(all="ignore"):
        return float(value.op.numpy(*map(np.float32, operands)))
