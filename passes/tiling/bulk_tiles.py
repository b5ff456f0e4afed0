"""Tiles for Hopper's kernels with bulk copies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from axfuse.graph.lengths import ceil_div
from axfuse.passes.lowered.attention import AttentionSize
from axfuse.passes.target import HOPPER_LOCAL_BYTES, Target

_SPARE_BYTES = 1024 + 256  # for alignment and barriers
_STAGING_BYTES = 8 * 288  # of a warp: see codegen/contraction/staged.cl.j2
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
    handed_bytes: int = 2  # of each result that is handed to those
    line_bytes: int = 128  # the depth of a slice
    kept_bytes: int = 0  # of the right operand, if all of it stays in local memory, and a stage has only the left
    turned: bool = False  # the tensor cores compute its transpose, so the warp groups share its columns

    @property
    def most_stages(self) -> int:
        return 12 if self.stage_bytes <= 2**14 else super().most_stages

    @property
    def name(self) -> str:
        further = f"+{self.finishers}" if self.finishers else ""
        return f"{self.rows}x{self.columns}/{self.warp_groups}x{self.teams}{further}"

    @property
    def multipliers(self) -> int:
        return self.warp_groups * self.teams

    @property
    def blocks(self) -> int:
        """Of 64 rows, for each warp group."""
        return self.rows * self.columns // self.breadth // (64 * self.warp_groups)

    @property
    def breadth(self) -> int:
        """The columns of the product that the tensor cores compute."""
        return self.rows if self.turned else self.columns

    @property
    def sums(self) -> int:
        """Of each work-item."""
        return self.blocks * self.breadth // 2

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
