"""Tiles for GPUs, and a small model of which is fastest."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from axfuse.graph.lengths import ceil_div
from axfuse.passes.analysis.loop_nest import Extents
from axfuse.passes.target import HOPPER_LOCAL_BYTES, Target
from axfuse.passes.tiling.bulk_costs import Load, bulk_cycles, comparable_cycles
from axfuse.passes.tiling.bulk_tiles import BULK_TILES, BulkTile


@dataclass(frozen=True)
class GpuTile:
    """A work-group covers `rows` by `columns`, `depth` terms at a time, and each of its work-items a patch of that."""

    rows: int
    columns: int
    depth: int
    patch_rows: int
    patch_columns: int
    parts: int = 1  # of the sum
    teams: int = 1  # that share out the terms of a slice, so that a small product takes few steps

    @property
    def threads(self) -> int:
        return self.teams * self.rows * self.columns // (self.patch_rows * self.patch_columns)

    @property
    def local_bytes(self) -> int:
        return 2 * 4 * self.depth * (self.rows + self.columns + 8)


@dataclass(frozen=True)
class TensorTile:
    """A tile for tensor cores, of which each warp takes `warp_rows` by `warp_columns`. A slice is 128 bytes deep."""

    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    stages: int  # slices in local memory at once
    instruction: str = "mma"  # or "wgmma"
    depth: int = 64
    parts: int = 1
    bulk: str = ""  # the tile with bulk copies to take instead, if the operands allow: a name, or "best"

    @property
    def threads(self) -> int:
        return 32 * self.rows * self.columns // (self.warp_rows * self.warp_columns)

    @property
    def local_bytes(self) -> int:
        return self.stages * 128 * (self.rows + self.columns)


AnyTile = TypeVar("AnyTile", GpuTile, TensorTile)

_GPU_TILES = (
    GpuTile(128, 128, 16, 8, 16),
    GpuTile(128, 128, 8, 8, 8),
    GpuTile(128, 64, 8, 8, 8),
    GpuTile(128, 64, 16, 8, 8),
    GpuTile(64, 128, 16, 8, 8),
    GpuTile(64, 64, 16, 8, 8),
    GpuTile(64, 64, 16, 8, 4),
    GpuTile(64, 64, 16, 4, 4),
    GpuTile(128, 32, 16, 8, 4),
    GpuTile(32, 128, 16, 4, 8),
    GpuTile(128, 16, 16, 8, 4),
    GpuTile(16, 128, 16, 4, 8),
    GpuTile(128, 8, 16, 4, 4),
    GpuTile(64, 32, 16, 4, 4),
    GpuTile(32, 64, 16, 4, 4),
    GpuTile(32, 32, 16, 4, 4),
    GpuTile(16, 16, 16, 4, 4),
    # What the teams find has to fit in the two slices of the longer side.
    GpuTile(64, 32, 32, 8, 4, teams=2),
    GpuTile(32, 32, 32, 4, 4, teams=2),
    GpuTile(32, 32, 64, 8, 4, teams=4),
    GpuTile(32, 32, 64, 4, 4, teams=4),
    GpuTile(16, 32, 64, 4, 4, teams=8),
    GpuTile(16, 16, 64, 4, 4, teams=4),
    GpuTile(16, 16, 128, 4, 4, teams=16),
    GpuTile(4, 4, 4, 4, 4),
)
# Without local memory only the caches are shared, so small work-groups lose little. A patch is always 4 by 4.
_DIRECT_TILES = tuple(
    GpuTile(rows, columns, 4, 4, 4)
    for rows, columns in ((64, 32), (32, 64), (32, 32), (64, 16), (16, 64), (128, 8), (8, 128), (16, 16), (4, 4))
)
_MMA_TILES = (
    TensorTile(128, 128, 64, 64, 3),
    TensorTile(128, 64, 64, 32, 2),
    TensorTile(64, 64, 32, 32, 3),
    TensorTile(64, 32, 16, 32, 3),
)
_WGMMA_TILES = tuple(
    TensorTile(rows, columns, warp_rows, columns, stages, "wgmma")
    for rows, columns, warp_rows, stages in (
        (128, 256, 16, 4),
        (256, 128, 32, 4),
        (128, 128, 16, 3),
        (128, 128, 16, 2),
        (256, 64, 32, 2),
        (128, 64, 16, 4),
        (128, 64, 16, 3),
        (64, 128, 16, 3),
        (64, 64, 16, 4),
        (128, 32, 16, 3),
        (64, 32, 16, 6),
    )
)
_NVIDIA_PATCH, _WARP = 128, 32
_MOST_PARTIAL_SUMS = 2**26
_LAUNCH_CYCLES, _NVIDIA_LAUNCH_CYCLES = 14000, 7000
_STAGE_CYCLES = 3500  # in place of a launch, in a relay
_STAGE_PATCH = 32  # a larger one is short of registers there


def gpu_tiles(extents: Extents, target: Target) -> list[GpuTile]:
    tiles = _GPU_TILES if target.hardware.local_memory else _DIRECT_TILES
    fitting = [tile for tile in tiles if tile.threads <= target.max_group and tile.local_bytes <= target.local_bytes]
    is_large = min(extents[1:]) >= 1024  # only then does a patch that takes all of NVIDIA's registers pay
    most = _NVIDIA_PATCH if target.cuda_capability >= 70 and is_large else target.hardware.patch
    fitting = [tile for tile in fitting if tile.patch_rows * tile.patch_columns <= most]
    fitting = [tile for tile in fitting if tile.threads >= target.hardware.least_group] or fitting
    in_relay = target.has_gpu_relays and target.finds_slight(2 * math.prod(extents))
    return sorted(_with_parts(fitting, extents, target), key=lambda tile: _gpu_cycles(tile, extents, target, in_relay))


def tensor_tiles(extents: Extents, itemsize: int, target: Target, may_be_boxes: bool = True) -> list[TensorTile]:
    hopper = target.tensor_cores in ("wgmma", "bulk")
    tiles = _WGMMA_TILES if hopper else [tile for tile in _MMA_TILES if tile.local_bytes <= target.local_bytes]
    tiles = [replace(tile, depth=128 // itemsize) for tile in tiles]

    def cycles(tile: TensorTile) -> float:
        return tensor_cycles(tile, extents, target) + _adding_cycles(tile.parts, extents, target)

    ranked = sorted(_with_parts(tiles, extents, target), key=cycles)
    if target.tensor_cores != "bulk":
        return ranked
    best, (batch, m, n, k) = ranked[0], extents
    whole = next((tile for tile in ranked if tile.parts == 1), best)
    if best.parts > whole.parts and batch == 1 and k % best.depth == 0 and may_be_boxes:
        # Bulk copies can probably read these operands, and they keep fewer work-groups busy enough.
        loads = {x: Load(ceil_div(m, x.rows) * ceil_div(n, x.columns), k / best.depth) for x in BULK_TILES}
        fastest = min(bulk_cycles(*each, target)[0] for each in loads.items())
        if fastest < 0.9 * comparable_cycles(cycles(best), 0, target):
            best = whole
    return [*(replace(best, bulk=name) for name in ("best", *(tile.name for tile in BULK_TILES))), *ranked]


def filter_gradient_tiles(extents: Extents, target: Target) -> list[TensorTile]:
    """For 16-bit operands that bulk copies can probably read. The sum has as many parts as suit those best.

    The parts alone fill the device, so that the kernel without bulk copies can take over.
    """
    batch, m, n, k = extents

    def cycles(bulk: BulkTile, parts: int) -> float:
        tiles = batch * ceil_div(m, bulk.rows) * ceil_div(n, bulk.columns) * parts
        load = Load(tiles, ceil_div(k, 64) / parts, bytes_moved=4 if parts > 1 else 2)
        # The optimiser's kernel usually adds up the parts, which is cheaper than a kernel of their own.
        return bulk_cycles(bulk, load, target, may_share=False)[0] + 0.75 * _adding_cycles(parts, extents, target)

    _, parts = min((cycles(x, parts), parts) for x in BULK_TILES for parts in _part_counts(x, extents, target))
    tiles = (replace(tile, parts=parts) for tile in _WGMMA_TILES)
    best = min(tiles, key=lambda tile: tensor_cycles(tile, extents, target))
    return [replace(best, bulk=name) for name in ("best", *(tile.name for tile in BULK_TILES))]


def _with_parts(tiles: Iterable[AnyTile], extents: Extents, target: Target) -> Iterator[AnyTile]:
    return (replace(tile, parts=parts) for tile in tiles for parts in _part_counts(tile, extents, target))


def _part_counts(tile: GpuTile | TensorTile | BulkTile, extents: Extents, target: Target) -> list[int]:
    batch, m, n, k = extents
    groups: int = batch * ceil_div(m, tile.rows) * ceil_div(n, tile.columns)
    # A longer serial sum would lose precision. But several open lengths make `k` huge, whatever the call has.
    least = min(ceil_div(k, 2**14), max(_MOST_PARTIAL_SUMS // (batch * m * n), 64))
    filling = {1, 2, 3, 4, *(max(waves * target.units // groups, 1) for waves in (1, 2, 3, 4, 6, 8))}
    return sorted({max(parts, least) for parts in filling if parts == 1 or 64 * parts <= k})


def _load(tile: GpuTile | TensorTile, extents: Extents, target: Target) -> tuple[int, int]:
    """The work-groups of the busiest compute unit, and the slices of each."""
    batch, m, n, k = extents
    groups = batch * tile.parts * ceil_div(m, tile.rows) * ceil_div(n, tile.columns)
    return ceil_div(groups, target.units), ceil_div(ceil_div(k, tile.depth), tile.parts)


def _adding_cycles(parts: int, extents: Extents, target: Target, in_relay: bool = False) -> float:
    """For the kernel that adds up the parts."""
    launch = _STAGE_CYCLES if in_relay else _NVIDIA_LAUNCH_CYCLES if target.cuda_capability else _LAUNCH_CYCLES
    return launch + math.prod(extents[:3]) * parts / (3 * target.units) if parts > 1 else 0


# Both models set the time that a compute unit is busy against the time that its work-groups would take if nothing
# hid their waits. Their constants are fitted to timings on an H200, where the best-ranked tile was on average
# within 10% of the fastest one tried. Other GPUs differ only by their row of passes/gpu_families.py.


def _gpu_cycles(tile: GpuTile, extents: Extents, target: Target, in_relay: bool) -> float:
    turns, slices = _load(tile, extents, target)
    patch, unit = tile.patch_rows * tile.patch_columns, target.hardware
    most = target.most_local_bytes // tile.local_bytes if tile.teams > 1 else unit.unit_groups  # their slices are deep
    waves = ceil_div(turns, min(unit.unit_registers // (tile.threads * (patch + 64)), most))
    loads = 0.15 * (tile.patch_rows + tile.patch_columns) / patch + 8 / tile.rows + 14 / tile.columns
    busy = (
        turns * tile.rows * tile.columns * (slices * tile.depth * (1 + loads) + tile.threads / 8) / unit.unit_products
    )
    stepping = tile.depth // tile.teams * (35 + 0.15 * patch)
    alone = waves * (slices * (450 + stepping) + 700 + 90 * patch / tile.teams)
    breaks_relay = "no_command_buffers" in target.quirks and tile.threads < _WARP  # so it costs a further launch
    launch = _NVIDIA_LAUNCH_CYCLES * breaks_relay
    cycles = math.hypot(busy * tile.teams**0.17, alone) * (1.35 if in_relay and patch > _STAGE_PATCH else 1)
    return cycles + launch + _adding_cycles(tile.parts, extents, target, in_relay)


def tensor_cycles(tile: TensorTile, extents: Extents, target: Target) -> float:
    turns, slices = _load(tile, extents, target)
    area, patch = tile.rows * tile.columns, tile.warp_rows * tile.warp_columns // 32
    local_bytes = tile.local_bytes * min(slices, tile.stages) // tile.stages + 2048
    waves = ceil_div(turns, max(min(65536 // (tile.threads * (patch + 56)), HOPPER_LOCAL_BYTES // local_bytes), 1))
    busy = turns * (slices * max(area / 45, 3 * (tile.rows + tile.columns)) + 0.25 * area)
    alone = waves * (500 + slices * (1300 / (tile.stages - 1) + area / 64) + 100 * patch)
    return math.hypot(busy, alone)
