"""Tiles for attention's backward pass on Hopper."""

from __future__ import annotations

from dataclasses import dataclass

from axfuse.graph.lengths import ceil_div
from axfuse.passes.lowered.attention import AttentionSize
from axfuse.passes.target import Target
from axfuse.passes.tiling.bulk_tiles import RowOwners

_NOTE_BYTES = 16
_TERMS_BYTES = 32  # of a row: see codegen/attention/factors.py
_SPARE_REGISTERS = 36  # for addresses, counters and what one score needs


@dataclass(frozen=True)
class BulkGradientTile(RowOwners):
    """Each warp group owns 64 lines, of the queries or else the keys. A stage holds `span` lines of the others."""

    span: int
    features: int
    columns: int
    owns_keys: bool
    overlaps: bool  # one tile's results are added while the next one's factors are worked out
    in_registers: bool  # the own lines, which local memory would be too slow to supply for every tile

    @property
    def operand_bytes(self) -> int:
        return 2 * self.span * (self.features + self.columns)

    @property
    def note_bytes(self) -> int:
        return _NOTE_BYTES + _TERMS_BYTES * self.span * self.owns_keys

    @property
    def stage_bytes(self) -> int:
        return self.operand_bytes + self.note_bytes

    @property
    def own_bytes(self) -> int:
        return 2 * self.rows * (self.features + self.columns)

    @property
    def own_stages(self) -> int:
        return 2 if self.features + self.columns == 128 and not self.in_registers else 1

    @property
    def other_bytes(self) -> int:
        return super().other_bytes + self.own_stages * self.own_bytes

    @property
    def fits(self) -> bool:
        sums = (self.features + self.columns * self.owns_keys) // 2
        factors = self.span // 4 * (1 + self.owns_keys)
        own = (self.features + self.columns) // 4 * self.in_registers
        return sums + self.span + factors + own + _SPARE_REGISTERS <= self.registers and self.stages >= 4


def bulk_gradient_tile(size: AttentionSize, owns_keys: bool, target: Target) -> BulkGradientTile | None:
    if target.max_group < 512 or min(size.rows, size.keys) < 64:
        return None
    features, columns = (ceil_div(length, 64) * 64 for length in (size.features, size.columns))
    own = size.keys if owns_keys else size.rows
    warp_groups = 2 if own > 64 and size.batch * ceil_div(own, 64) > target.units else 1
    narrow = features == columns == 64  # only then are there registers to overlap in
    ways = ((64, True), (64, False), (32, False))
    tiles = [BulkGradientTile(warp_groups, span, features, columns, owns_keys, narrow, held) for span, held in ways]
    return next((tile for tile in tiles if tile.fits), None)
