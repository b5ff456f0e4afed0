"""How a product with packed weights is cut up."""

from __future__ import annotations

from typing import Literal, NamedTuple

from axfuse.graph.lengths import Size, ceil_div, greatest, least, typical
from axfuse.passes.lowered.packed import GROUP, PANEL, ROW_TILE, PackedProduct
from axfuse.passes.target import Target
from axfuse.passes.tiling.cpu_tiles import rows_in_registers

_LEFT_BYTES = 300_000  # of a work-item's own copy of its rows, which should stay in the second-level cache
LONGEST_SUM = 2**16  # so that one row of that copy fits, and no sum of bytes overflows
FEW_ROWS = 8  # up to which the weights stream past the rows, and no large tile pays
_MOST_ROWS = 64
_LOADS_AS_ROWS = 0.5
_MOST_STREAMS = 4
_MOST_THREADS = 512
_WARPS = 16  # for which a unit has registers, on tensor cores
_WIDE = 1024  # columns
_LEAST_WORK = 2**17  # multiply-adds that repay a work-item

TILE_ROWS = 16  # of an AMX tile

# How weights meet the left operand: as floats, or four bytes at once, or in pairs, or in AMX's tiles of bfloat16
Method = Literal[
    "floats",
    "quads",
    "signed_quads",
    "paired_quads",
    "chained_quads",
    "byte_pairs",
    "short_pairs",
    "bfloat16_pairs",
    "tiles",
]
LEFT_TYPES = {
    "floats": ("float", 4),
    "quads": ("char", 1),
    "signed_quads": ("uchar", 1),
    "paired_quads": ("char", 1),
    "chained_quads": ("uchar", 1),
    "byte_pairs": ("char", 1),
    "short_pairs": ("short", 2),
    "bfloat16_pairs": ("ushort", 2),
    "tiles": ("ushort", 2),
}


class PackedTile(NamedTuple):
    """`rows` by `panels` of sums stay in registers. A work-item has a share of the `tiles`, by `block_strips`."""

    method: Method
    rows: int
    panels: int  # of a strip
    most_rows: int  # of a work-item
    tiles: Size
    row_blocks: Size
    block_strips: Size
    streams: bool  # there is one row, and a strip's panels lie far apart, each just after one of the strip before


def packed_tile(op: PackedProduct, rows: Size, usual: int, columns: int, terms: int, target: Target) -> PackedTile:
    """It serves any number of `rows`, and suits the `usual` one."""
    method = _method(op, target)
    fitting = max(_LEFT_BYTES // (terms * LEFT_TYPES[method][1]), 1)
    spare = 8 if op.left == "rounded" or method == "chained_quads" else 4  # for the codes, and the factors of a block
    most = 8 if op.left == "rounded" else 12
    streams = rows == 1 and method not in ("tiles", "chained_quads")
    panels = _streams(columns, target) if streams else _panels_in_strip(op, method, usual, columns, terms, target)
    vectors = panels * PANEL // target.vector_width
    if panels > 1 and not streams:
        most = (target.vector_registers - 8) // vectors // (2 if op.left == "rounded" else 1)
    most = rows_in_registers(vectors, most, target) if target.multiplies_by_lane else most
    in_registers = max(min((target.vector_registers - spare) // vectors, most, fitting), 1)
    tile_rows = ceil_div(usual, ceil_div(usual, in_registers))
    if method == "tiles":  # three for sums, three for rows, and two that take turns for the weights
        tile_rows = TILE_ROWS * max(min(ceil_div(usual, TILE_ROWS), fitting // TILE_ROWS, 3), 1)

    # Each block of columns prepares its rows again, so a core gets several only if they are wide.
    wanted = target.units * min(max(columns // (_WIDE * target.units), 1), 4)
    wanted = min(wanted, max(usual * columns * terms // _LEAST_WORK, 1))
    strips = ceil_div(columns, panels * PANEL)

    def with_rows(count: int) -> PackedTile:
        tiles, most_tiles = greatest(ceil_div(rows, count), 1), max(min(fitting, _MOST_ROWS) // count, 1)
        most_tiles = min(most_tiles, tiles) if isinstance(tiles, int) else most_tiles
        least_row_blocks = ceil_div(tiles, most_tiles)
        column_blocks = least(greatest(wanted // least_row_blocks, 1), strips)
        side_by_side = greatest(least(wanted, target.units) // column_blocks, 1)
        row_blocks = least(ceil_div(least_row_blocks, side_by_side) * side_by_side, tiles)
        block_strips = ceil_div(strips, column_blocks)
        return PackedTile(method, count, panels, most_tiles * count, tiles, row_blocks, block_strips, streams)

    def longest_share(tile: PackedTile) -> float:
        """The time of the busiest core. A tile's loads of the weights cost about a part of a row."""
        side_by_side = min(typical(tile.row_blocks), target.units)
        return ceil_div(typical(tile.tiles), side_by_side) * (tile.rows + _LOADS_AS_ROWS)

    usual_tile = with_rows(tile_rows)
    if method == "tiles" or not isinstance(rows, int) or tile_rows < 4:
        return usual_tile
    lower = with_rows(tile_rows - 1)  # which may leave fewer rows over
    return min(usual_tile, lower, key=longest_share) if lower.block_strips == usual_tile.block_strips else usual_tile


def _streams(columns: int, target: Target) -> int:
    """A core reads memory up to half as fast again from several places at once. All cores should get equal shares."""
    most = min(_MOST_STREAMS, target.vector_registers // 2 * target.vector_width // PANEL)
    share = ceil_div(columns, PANEL * target.units)
    return min(range(max(most, 1), 0, -1), key=lambda count: ceil_div(share, count) * (count + 1))


def _panels_in_strip(op: PackedProduct, method: Method, rows: int, columns: int, terms: int, target: Target) -> int:
    """Where a panel is one vector, each product needs a load of its own, unless a row's value meets several panels."""
    if target.vector_width < PANEL or method in ("tiles", "chained_quads") or rows <= FEW_ROWS:
        return 1
    widest = 3 if op.left == "rounded" else 4  # its blocks have factors, which need registers too
    if op.left == "float":
        widest = max(count for count in range(1, widest + 1) if count == 1 or fits_staged(terms, count))
    return max(count for count in range(1, widest + 1) if ceil_div(columns, PANEL) % count == 0)


def fits_staged(terms: int, panels: int) -> bool:
    """Whether a work-item has room for a decoded strip."""
    return terms * panels * PANEL * 4 <= 2**20


class StreamTile(NamedTuple):
    """A GPU's work-group has `rows` by `panels`, and cuts each sum into `slices`."""

    rows: int
    panels: int
    slices: int
    ahead: int  # groups of terms for which a work-item has ordered the weights
    stages: bool  # the only row is computed once, into local memory


def stages_row(left: str, rows: Size, terms: int, target: Target) -> bool:
    """Whether a GPU has room for the only row, beside the partial sums."""
    each_group = GROUP + 4 if left == "rounded" else 4 * GROUP + 16
    fits = ceil_div(terms, GROUP) * each_group + 28 * min(target.max_group, _MOST_THREADS) < target.local_bytes
    return rows == 1 and fits and target.max_group >= 8


def stream_tile(op: PackedProduct, rows: Size, columns: int, terms: int, target: Target) -> StreamTile:
    """Each work-group prepares the row, so there are few, with as many loads under way as they have registers for."""
    stages = not op.in_tiles and stages_row(op.left, rows, terms, target)
    own_rows = ROW_TILE if op.in_tiles else max(min(typical(rows), FEW_ROWS), 1)
    alone = stages and bool(target.cuda_capability)  # it has a whole unit, also as a stage of a relay
    threads = min(target.max_group, target.local_bytes // 32, _MOST_THREADS if alone else _MOST_THREADS // 2)
    groups, all_panels = ceil_div(terms, GROUP), ceil_div(columns, PANEL)
    wanted = ceil_div(all_panels * ceil_div(typical(rows), own_rows), target.units * (1 if alone else 4))
    panels = max(min(wanted, all_panels, threads // 32), 1)
    turns = ceil_div(groups, max(threads // (4 * panels) // 8 * 8, 2))
    slices = min(ceil_div(groups, turns * 8) * 8, threads // 8 * 2)
    ahead = min(2, ceil_div(groups, slices)) if alone else 1  # a third would spill registers
    return StreamTile(own_rows, panels, slices, ahead, stages)


class MmaTile(NamedTuple):
    """A warp has `row_tiles` by `panels`. A work-group has `down` by `across` warps, in each of its `slices`."""

    row_tiles: int
    panels: int
    down: int
    across: int
    slices: int
    unrolled: int  # groups of terms whose loads wait together


def mma_tile(rows: Size, columns: int, terms: int, target: Target) -> MmaTile:
    """Warps that share operands find them in the first-level cache. Slices make up for too few warps."""
    tiles, panels, groups = max(ceil_div(typical(rows), ROW_TILE), 1), ceil_div(columns, PANEL), ceil_div(terms, GROUP)
    own_tiles, own_panels = min(tiles, 4), min(panels, 2)
    down, across = ceil_div(tiles, own_tiles), ceil_div(panels, own_panels)
    most = max(min(target.max_group // 32, _WARPS), 1)
    slices = max(
        n for n in range(1, most + 1) if groups % n == 0 and (n == 1 or n * down * across <= _WARPS * target.units)
    )
    high = min(down, 2, most // slices)
    wide = min(across, most // slices // high, 4)
    return MmaTile(own_tiles, own_panels, high, wide, slices, 2 if own_tiles > 2 else 4)


def _method(op: PackedProduct, target: Target) -> Method:
    if op.left == "float":
        return "floats"
    if op.left == "bfloat16":
        return "tiles" if target.bfloat16_dots == "tiles" else "bfloat16_pairs"
    if op.signed:
        return "chained_quads" if target.integer_dots == "pairs" else "signed_quads"
    if target.integer_dots != "pairs":
        return "quads"
    if op.bits < 8:
        return "byte_pairs"
    return "paired_quads" if op.reduced_range else "short_pairs"  # a pair of full bytes would saturate
