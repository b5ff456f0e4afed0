"""Tiles for CPUs, and a small model of which is fastest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from axfuse.graph.lengths import ceil_div
from axfuse.passes.analysis.loop_nest import Extents
from axfuse.passes.target import Target

_MANY_ROWS, _MOST_ROWS = 32, 288
_WHOLE_TILES = math.lcm(*range(1, 9))  # rows
_PANEL_FLOATS = 3 * 2**14  # of a block's right operand: under half of a small second-level cache
_STACK_BYTES = 2_000_000  # a thread may have only 2 MiB


@dataclass(frozen=True)
class CpuTile:
    """`rows` by `columns` sums stay in registers. A work-item covers a block of tiles, `depth` terms at a time."""

    rows: int
    columns: int
    block_rows: int
    block_columns: int
    depth: int
    parts: int = 1  # of the sum

    @property
    def stack_bytes(self) -> int:
        """At most, for the sums, the panels and a band of rows."""
        return 4 * (self.block_rows * (self.block_columns + 16) + (self.depth + 64) * (self.block_columns + 48))


@lru_cache(maxsize=1024)
def cpu_tiles(extents: Extents, target: Target, open_rows: bool = False) -> list[CpuTile]:
    """No tile divides open rows better than another. So their size classes get one width, and share packed weights."""
    batch, m, n, k = extents
    ranked_for = (batch, _WHOLE_TILES, n, k) if open_rows and m >= _MANY_ROWS else extents
    # A row needs a pointer too, and general registers run out past 8, and a large product has more rows to prefetch.
    shapes = register_shapes(ranked_for, target, most_rows=6 if _is_large(extents) else 8)
    tiles = [_blocked(rows, columns, extents, target) for rows, columns in shapes[:4]]
    return [_for_open_rows(tile, extents) for tile in tiles] if open_rows else tiles


def register_shapes(extents: Extents, target: Target, most_rows: int = 12) -> list[tuple[int, int]]:
    """Rows and columns, the fastest first."""
    possible = _register_shapes(most_rows, extents[2], target)
    return sorted(possible, key=lambda shape: _register_cycles(shape, extents, target))


def _for_open_rows(tile: CpuTile, extents: Extents) -> CpuTile:
    """`block_rows` is then only the most. Each call shares its rows out evenly, in tiles or in whole vectors."""
    step = math.lcm(tile.rows, 8)
    most = tile.block_rows if _is_large(extents) else _MOST_ROWS // 2  # more blocks, so that cores end together
    return replace(tile, block_rows=max(most // step, 1) * step)


def _is_large(extents: Extents) -> bool:
    return min(extents[1:]) >= 1000


def _register_shapes(most_rows: int, columns: int, target: Target) -> Iterator[tuple[int, int]]:
    """Few columns get a short vector, of which many cores start more at a time."""
    width = next(n for n in (4, 8, 16) if n >= min(columns, target.vector_width))
    for vectors in range(1, 5 if width == target.vector_width else 2):
        for rows in range(1, rows_in_registers(vectors, most_rows, target) + 1):
            yield rows, vectors * width


def rows_in_registers(vectors: int, most: int, target: Target) -> int:
    if target.multiplies_by_lane:  # compilers then load all rows' factors ahead, each into a register of its own
        return min((target.vector_registers - vectors) // (vectors + 1), most)
    return min((target.vector_registers - vectors - 1) // vectors, most)


def _register_cycles(shape: tuple[int, int], extents: Extents, target: Target) -> float:
    """A cycle starts two multiply-adds, which take four, and two loads, or about one if vectors are 16 wide.

    Arm's large cores start four, so they need twice as many sums under way.
    """
    (rows, columns), (_, m, n, _) = shape, extents
    vectors = ceil_div(columns, target.vector_width)
    loading, waiting = (0.9 if target.vector_width >= 16 else 0.5), (8 if target.multiplies_by_lane else 4)
    step = max(rows * vectors / 2, (rows + vectors) * loading, waiting) + 0.05 * rows + 0.2 * vectors
    return ceil_div(m, rows) * ceil_div(n, columns) * step


def _largest_block(extents: Extents, target: Target) -> tuple[int, int, int]:
    """Rows, columns and depth. In a large product, packing again costs more than letting the sums leave the cache."""
    if not _is_large(extents):
        terms = extents[3]
        if target.vector_width < 16 and 320 < terms <= 768:  # in one pass, so that no sum is put aside
            return _MOST_ROWS, _PANEL_FLOATS // terms, 768
        return _MOST_ROWS, 128 if terms > 128 else 256, 256
    # Cores with 16-wide vectors have twice the cache.
    return (2052, 128, 1024) if target.vector_width >= 16 else (528, 256, 256)


def _blocked(rows: int, columns: int, extents: Extents, target: Target) -> CpuTile:
    """The blocks that finish first, among those whose operands stay in the second-level cache."""
    batch, m, n, k = extents
    row_tiles, column_tiles = ceil_div(m, rows), ceil_div(n, columns)
    # Cycles to load a term. A large product's come from beyond the cache, and nothing hides the packing of its columns.
    per_row, per_column = (target.vector_width / 32, target.vector_width / 8) if _is_large(extents) else (1 / 4, 1 / 4)

    def sizes(tiles: int, step: int, most: int) -> set[int]:
        fewest = ceil_div(tiles * step, most)
        counts = [*range(fewest, fewest + 2 * target.units + 1), *(fewest << doubling for doubling in range(8))]
        return {ceil_div(tiles, count) * step for count in counts}

    def cycles(tile: CpuTile) -> float:
        items = batch * tile.parts * ceil_div(m, tile.block_rows) * ceil_div(n, tile.block_columns)
        terms, area = ceil_div(k, tile.parts), tile.block_rows * tile.block_columns
        loading = tile.block_rows * per_row + tile.block_columns * per_column
        each = terms * (area / (2 * target.vector_width) + loading) + area / 4 + 500
        # Cores do not run evenly, so on average one waits for part of the last block.
        return (ceil_div(items, target.units) + 0.3 * (target.units > 1)) * each + (tile.parts > 1) * (
            batch * m * n * tile.parts / (2 * target.units) + 20000
        )

    fewest_parts = ceil_div(k, 2**20)  # a longer sum would lose precision
    splits = {max(parts, fewest_parts) for parts in (1, *(target.units << n for n in range(4))) if k >= 2048 * parts}
    most_rows, most_columns, depth = _largest_block(extents, target)
    options = itertools.product(
        sorted(sizes(row_tiles, rows, most_rows)),
        sorted(sizes(column_tiles, columns, most_columns)),
        sorted(splits or {1}),
    )
    tiles = (CpuTile(rows, columns, down, across, depth, parts) for down, across, parts in options)
    return min((tile for tile in tiles if tile.stack_bytes <= _STACK_BYTES), key=cycles)
