"""The hooks of attention/bulk.cl.j2: attention in a half type on Hopper, fed by the copy engine."""

from __future__ import annotations

import math
from contextlib import suppress

from axfuse.codegen.attention.description import AttentionKernel
from axfuse.codegen.attention.factors import fixed_number
from axfuse.codegen.attention.gpu import GpuAttention
from axfuse.codegen.attention.survey import Survey
from axfuse.codegen.contraction.boxes import Cut, NoBox, TensorMap, is_guarded, plainest
from axfuse.codegen.contraction.staged import StagedEpilogue
from axfuse.codegen.emit.block import Block
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import declare
from axfuse.graph.dtypes import FLOAT16, FLOAT32
from axfuse.graph.index import Var
from axfuse.graph.lengths import Size, fixed_factor, greatest, least, typical
from axfuse.graph.primitives import scalar
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.attention import AttentionTile
from axfuse.passes.lowered.values import Apply, Lookup, Product, Read, Value, walk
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
        self.size = size = self.expected_size
        if (tile := bulk_attention_tile(size, writer.target)) is None:
            raise NoBox
        q, k, v = (operand.at(self.position()) for operand in self._operands)
        rows, (q,) = plainest(self._loops["m"], [q], "row") if self._loops["m"] else ([Var("row0", 1)], [q])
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
        self.score_width = fixed_factor(self.lengths["key"], 2)
        self.reads_by_score = any(isinstance(x, (Read, Lookup)) for x in walk([self.survey.score]))
        self.scale = _scale_of(self.survey.plain_score)
        self.tile_rows, blocks = math.prod(self.row_cut.spans), self.lengths["batch"] * self.row_cut.tiles
        units, self.ragged = writer.target.units, self.lengths["key"] % tile.keys != 0
        shares = least(least(units // greatest(blocks, 1), self.key_cut.tiles // _FEWEST_TILES), _MOST_PARTS)
        few_rows = isinstance(self.lengths["m"], int) or typical(blocks) < units
        self.parts = greatest(shares, 1) if few_rows else 1
        self.items = blocks * self.parts
        self.groups = least(self.items, units)
        self.most_groups = self.groups if isinstance(self.groups, int) else units
        self.group_size, self.work_items = tile.threads, self.groups * tile.threads

    def body(self) -> str:
        return render("attention/bulk", kernel=self, tile=self.tile, index=self.writer.index_type)

    def decode_item(self) -> str:
        each = 2 * self.size.keys * (self.size.features + self.size.columns) if self.survey.made else 0
        lines = deal_out(self.writer, self.lengths["batch"], "row_block", self.row_cut.tiles, self.parts, each)
        lines.append(declare(self.writer, "row_block", self.row_cut.blocks))
        first_row = Block(self.writer).index(self.row_cut.flat(self.row_cut.origin))
        return "\n".join([*lines, f"const {self.writer.index_type} first_row = {first_row};"])

    def score(self, plain: bool) -> str:
        """Sets `score`."""
        return self._set_score(self.survey.plain_score if plain else self.survey.score, self.score_width)


def deal_out(
    writer: Writer, batch: Size, name: str, blocks: Size, parts: Size, shared_bytes: int, rising: bool = True
) -> list[str]:
    """Declares `batch`, `part` and the block `name` of `item`. Under a mask, a batch's blocks have `shared_bytes`.

    They then differ in their work, which usually rises or falls steadily. So they are dealt out in order, forwards and
    backwards by turns, and a section of the batch at a time.
    """
    if not shared_bytes:
        return [declare(writer, "item", {"batch": batch, name: blocks, "part": parts})]
    kind = writer.index_type
    section = max(n for n in range(1, max(_CACHED_BYTES // shared_bytes, 1) + 1) if batch % n == 0)
    counts = {"section": batch // section, "place": blocks, "in_section": section, "part": parts}
    sections_left = f"{writer.size(batch // section + (not rising))} - section"
    return [
        declare(writer, "item", counts),
        f"const {kind} batch = section * {section} + in_section;",
        f"const {kind} {name} = ({sections_left}) & 1 ? {writer.size(blocks - 1)} - place : place;",
    ]


def _scale_of(score: Value) -> float | None:
    """The factor, if the score is the product times a number that keeps its order and cannot make it overflow."""
    if isinstance(score, Product):
        return 1.0
    if not isinstance(score, Apply) or score.dtype != FLOAT32:
        return None
    if score.op is scalar.CAST:
        return _scale_of(score.operands[0])
    for scaled, factor in (score.operands, score.operands[::-1]) if score.op is scalar.MULTIPLY else ():
        scale, number = _scale_of(scaled), fixed_number(factor)
        if scale and number and 2**-20 < number <= 1:
            return scale * number
    return None
