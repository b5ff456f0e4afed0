"""Blocks for a CPU that runs Winograd's method in one kernel, and what those cost."""

from __future__ import annotations

from typing import NamedTuple

from axfuse.graph.lengths import ceil_div
from axfuse.passes.lowered.winograd import WinogradTile
from axfuse.passes.powers import power_below
from axfuse.passes.target import Target
from axfuse.passes.tiling.cpu_tiles import register_shapes

_FEWEST_PATCHES = 6  # in the cache at once
_PER_FLOAT = 12  # multiply-adds that take as long as transforming it there


class Layer(NamedTuple):
    patches: int
    points: int
    channels: int
    filters: int


def lanes_for(length: int, target: Target) -> int:
    return min(power_below(length), target.vector_width)


def winograd_tile(layer: Layer, target: Target, open_patches: bool) -> WinogradTile | None:
    """None if the channels make no vectors, or if too few patches fit half of the second-level cache."""
    patches, points, channels, filters = layer
    fitting = (2**15 + 2**12 * target.vector_width) // (points * max(channels, filters))
    if not target.has.caches or min(channels, filters) < 4 or fitting < _FEWEST_PATCHES:
        return None
    blocks = ceil_div(patches, fitting * target.units) * target.units
    rows, columns = register_shapes((1, ceil_div(patches, blocks), filters, channels), target)[0]
    return WinogradTile(rows, columns, ceil_div(fitting if open_patches else ceil_div(patches, blocks), rows) * rows)


def blocks_cost(layer: Layer, tile: WinogradTile, per_weight: float, target: Target) -> float:
    """In multiply-adds. Each core fetches all weights from memory, and for its later blocks from the last cache."""
    patches, points, channels, filters = layer
    turns, width = ceil_div(patches, tile.block * target.units), target.vector_width
    weights = points * channels * ceil_div(filters, tile.columns) * max(tile.columns, width)
    each = 1.15 * patches / (turns * target.units) + 0.5 * tile.rows
    products = weights * target.units * (max(each, per_weight) + (turns - 1) * max(each, per_weight / 2))
    floats = points * sum(ceil_div(n, lanes_for(n, target)) * width for n in (channels, filters))
    return products + patches * floats * _PER_FLOAT
