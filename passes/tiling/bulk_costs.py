"""A small model of which of Hopper's tiles with bulk copies is fastest for a contraction."""

from __future__ import annotations

import math
from typing import NamedTuple

from axfuse.graph.lengths import ceil_div
from axfuse.passes.target import Target
from axfuse.passes.tiling.bulk_tiles import BulkTile

_START = 9300  # cycles that any launch takes
_MOST_JOINED = 256  # floats that a work-item reads, to add up the shares of a sum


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
    left, right = (1.4, 2) if tile.turned else (2, 1.4)
    lines = left * tile.rows + (0 if tile.kept_bytes else right * tile.columns * load.used_columns)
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
