"""Tiles for Hopper's kernels with bulk copies, and a small model of which is fastest."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from axfuse.graph.lengths import ceil_div
from axfuse.passes.lowered.attention import AttentionSize
from axfuse.passes.target import HOPPER_LOCAL_BYTES, Target

_SPARE_BYTES = 1024 + 256  # for alignment and barriers
_STAGING_BYTES = 8 * 288  # of a warp: see codegen/contraction/staged.cl.j2
_START = 9300  # cycles that any launch takes
_MOST_JOINED = 256  # floats that a work-item reads, to add up the shares of a sum
# By the number of warp groups that multiply: the registers of their work-items, and of those that copy.
_REGISTERS = {1: (255, 255), 2: (232, 40), 3: (160, 32), 4: (112, 32)}


class WarpRoles(ABC):
    """A work-group with one group of four warps that copies, and `multipliers` more."""

    @property
    def most_stages(self) -> int:
        return 8

    @property
    @abstractmethod
    def multipliers(self) -> int: ...

    @property
    def threads(self) -> int:
        return 128 * (1 + self.multipliers)

    @property
    def equal_registers(self) -> int:
        """What each work-item starts with."""
        return 2**16 // self.threads // 8 * 8

    @property
    def registers(self) -> int:
        return _REGISTERS[self.multipliers][0]

    @property
    def producer_registers(self) -> int:
        return _REGISTERS[self.multipliers][1]

    @property
    def staging_bytes(self) -> int:
        return 4 * self.multipliers * _STAGING_BYTES

    @property
    @abstractmethod
    def stage_bytes(self) -> int: ...

    @property
    def other_bytes(self) -> int:
        return self.staging_bytes + _SPARE_BYTES

    @property
    def stages(self) -> int:
        return min((HOPPER_LOCAL_BYTES - self.other_bytes) // self.stage_bytes, self.most_stages)

    @property
    def local_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.other_bytes


@dataclass(frozen=True)
class BulkTile(WarpRoles):
    """Each of `teams` takes a tile of its own, with `warp_groups` sharing its rows."""

    rows: int
    columns: int
    warp_groups: int
    teams: int
    finishers: int = 0  # further warp groups, which run the epilogue
    line_bytes: int = 128  # the depth of a slice
    handed_bytes: int = 2  # of each result that is handed to those
    kept_bytes: int = 0  # of the right operand, if all of it stays in local memory, and a stage has only the left

    @property
    def most_stages(self) -> int:
        return 12 if self.stage_bytes <= 2**14 else super().most_stages

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns}/{self.warp_groups}x{self.teams}" + f"+{self.finishers}" * bool(
            self.finishers
        )

    @property
    def multipliers(self) -> int:
        return self.warp_groups * self.teams

    @property
    def blocks(self) -> int:
        """Of 64 rows, for each warp group."""
        return self.rows // (64 * self.warp_groups)

    @property
    def sums(self) -> int:
        """Of each work-item."""
        return self.blocks * self.columns // 2

    @property
    def stage_bytes(self) -> int:
        return self.line_bytes * (self.rows + self.columns * (not self.kept_bytes))

    @property
    def other_bytes(self) -> int:
        return super().other_bytes + self.kept_bytes

    @property
    def threads(self) -> int:
        return super().threads + 128 * self.finishers

    @property
    def registers(self) -> int:
        return self.sums + 40 if self.finishers else super().registers

    @property
    def producer_registers(self) -> int:
        return 32 if self.finishers else super().producer_registers

    @property
    def finisher_registers(self) -> int:
        left = self.equal_registers * self.threads // 128 - self.producer_registers - self.multipliers * self.registers
        return min(left // self.finishers // 8 * 8, 168)

    @property
    def widest(self) -> int:
        """The columns of one instruction, whose sums have to fit in the registers that a work-item starts with."""
        return self.columns if self.columns // 2 + 26 <= self.equal_registers else 128

    @property
    def staging_pitch(self) -> int:
        """The bytes from one line that is handed over to the next."""
        return (self.columns + 8) * self.handed_bytes

    @property
    def staging_bytes(self) -> int:
        return self.rows * self.staging_pitch if self.finishers else super().staging_bytes


BULK_TILES = (
    BulkTile(128, 256, 2, 1),
    BulkTile(256, 128, 2, 1),
    BulkTile(128, 192, 2, 1),
    BulkTile(128, 128, 2, 1),
    BulkTile(128, 128, 1, 2),
    BulkTile(256, 64, 2, 2),
    BulkTile(128, 64, 2, 1),
    BulkTile(64, 128, 1, 2),
    BulkTile(64, 128, 1, 1),
    BulkTile(64, 64, 1, 1),
    BulkTile(192, 64, 3, 1),
    BulkTile(192, 128, 3, 1),
    BulkTile(192, 192, 3, 1),
    BulkTile(256, 128, 2, 1, 2),
    BulkTile(128, 192, 2, 1, 2),
    BulkTile(128, 192, 2, 1, 1),
    BulkTile(192, 128, 3, 1, 1),
    BulkTile(128, 128, 1, 1, 3),
    BulkTile(256, 64, 2, 1, 2),
)


@dataclass(frozen=True)
class RowOwners(WarpRoles):
    """Each warp group has 64 rows of its own."""

    warp_groups: int

    @property
    def multipliers(self) -> int:
        return self.warp_groups

    @property
    def rows(self) -> int:
        return 64 * self.warp_groups


@dataclass(frozen=True)
class BulkAttentionTile(RowOwners):
    """The rows are queries. A stage holds either keys or values."""

    keys: int
    features: int
    columns: int

    @property
    def stage_bytes(self) -> int:
        return 2 * self.keys * max(self.features, self.columns)

    @property
    def query_bytes(self) -> int:
        return 2 * self.rows * self.features

    @property
    def query_stages(self) -> int:
        return 2 if self.features == 64 else 1

    @property
    def other_bytes(self) -> int:
        return super().other_bytes + self.query_stages * self.query_bytes


class Load(NamedTuple):
    """What a contraction asks of the device. The defaults suit a plain product whose operands are in the cache."""

    tiles: int
    slices: float  # of each tile
    padding: float = 1  # the terms that the slices hold, for each that is real
    memory_bytes: int = 0
    work: int = 0  # of the epilogue, in additions for each result
    bytes_moved: int = 2  # by the epilogue, for each result
    late_reads: int = 0  # of the epilogue, which it has no registers to make early
    used_columns: float = 1  # as a share of a tile's
    multiplied: float = 1  # the share of a slice's products that are not skipped


# The constants are fitted to 37 products and convolutions on an H200, where the kernel that they pick was on average
# within 3% of the fastest one tried.


def _cycles(tile: BulkTile, load: Load, target: Target) -> float:
    turns, area = ceil_div(load.tiles, target.units), tile.rows * tile.columns
    lines = 2 * tile.rows + (0 if tile.kept_bytes else 1.4 * tile.columns * load.used_columns)
    zeros = (1 - 1 / load.padding) * tile.line_bytes / 128  # the copy engine is slow to fill them in
    copying = lines * (1 + 1.8 * zeros)
    summing = load.slices * _longer(area * load.multiplied / 31.5, copying)
    working = (_with_finishers if tile.finishers else _without_finishers)(tile, load, turns, summing)
    return _START + _longer(working, load.memory_bytes / (17.5 * target.units))


def _without_finishers(tile: BulkTile, load: Load, turns: int, summing: float) -> float:
    each = (60 + 4.7 * load.work + 22 * load.bytes_moved + 58 * load.late_reads) * (2 / tile.multipliers) ** 0.42
    storing = tile.rows * tile.columns * each / 1000
    hidden = 0.13 * min(summing, storing) * (turns - 1) if tile.teams > 1 else 0
    return float(turns * (summing + storing) - hidden)


def _with_finishers(tile: BulkTile, load: Load, turns: int, summing: float) -> float:
    """Their arithmetic slows the tensor cores by half of the time that it takes."""
    area, waits = tile.rows * tile.columns, load.late_reads * (47 if tile.finisher_registers >= 80 else 78)
    summing = summing * (1.06 if tile.stages < 4 else 1) * (1.03 if tile.widest < tile.columns else 1) + area * 0.057
    storing = area * load.used_columns * (7 + 5 * load.work + 12.5 * load.bytes_moved + waits) / 1000
    return turns * _longer(summing + storing / 2, storing * (1.9 if tile.finishers == 1 else 1.1)) + storing / 2


def bulk_cycles(tile: BulkTile, load: Load, target: Target, may_share: bool = True) -> tuple[float, int]:
    """The least cycles, and how many work-groups share the sum of each tile for that."""
    if (tile.finishers or (tile.teams > 1 and may_share)) and load.tiles <= target.units:
        return math.inf, 1  # there is no next tile for an epilogue to run beside
    if not may_share:
        return _cycles(tile, load, target), 1
    options = [(_cycles(tile, load, target), 1)]
    for shares in range(2, min(target.units // load.tiles, int(load.slices), _MOST_JOINED // tile.sums) + 1):
        shared = load._replace(tiles=load.tiles * shares, slices=math.ceil(load.slices / shares))
        options.append((_cycles(tile, shared, target) + 2300 + shares * tile.rows * tile.columns / 14, shares))
    return min(options)


def epilogue_cycles(load: Load) -> float:
    """For each result, what a kernel without bulk copies spends beyond storing it. Other work-groups hide some."""
    return 0.7 * (10 * load.work + 33 * max(load.bytes_moved - 2, 0) + 185 * load.late_reads) / 1000


def comparable_cycles(cycles_without_bulk: float, memory_bytes: int, target: Target) -> float:
    """What `tensor_cycles` says of a kernel, on the scale of `bulk_cycles`. It knows nothing of launches or memory."""
    return _START + _longer(0.73 * cycles_without_bulk, memory_bytes / (16 * target.units))


def _longer(first: float, second: float) -> float:
    """The time of two things that mostly overlap."""
    return float((first**4 + second**4) ** 0.25)


def bulk_attention_tile(size: AttentionSize, target: Target) -> BulkAttentionTile | None:
    """None where a tile would be mostly padding, or there is too little work to repay setting up the copies."""
    features, columns = (ceil_div(length, 64) * 64 for length in (size.features, size.columns))
    keys = 16 * ceil_div(size.keys, 16 * ceil_div(size.keys, 128))
    slight = max(size.features, size.columns) <= 32 or size.batch * ceil_div(size.rows, 64) <= target.units
    if target.max_group < 512 or columns > 128 or size.keys < 64 or (size.keys <= 256 and slight):
        return None

    def cycles(warp_groups: int) -> float:
        return ceil_div(size.batch * ceil_div(size.rows, 64 * warp_groups), target.units) * (warp_groups + 2.2)

    most = 3 if columns == 64 else 2  # a third has no registers for more
    return BulkAttentionTile(min(range(1, most + 1), key=cycles), keys, features, columns)
