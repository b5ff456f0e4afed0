"""How a CPU cuts up a product with packed weights."""

from __future__ import annotations

from typing import Literal, NamedTuple

from axfuse.graph.lengths import Size, ceil_div, greatest, least, typical
from axfuse.passes.lowered.packed import PANEL, PackedProduct
from axfuse.passes.target import Target

_LEFT_BYTES = 300_000  # of a work-item's own copy of its rows, which should stay in the second-level cache
LONGEST_SUM = 2**16  # so that one row of that copy fits, and no sum of bytes overflows
FEW_ROWS = 8  # up to which a GPU streams the weights past its rows, and needs no tiles of them
_MOST_ROWS = 48
_WIDE = 1024  # columns
_LEAST_WORK = 2**17  # multiply-adds that repay a work-item

TILE_ROWS = 16  # of an AMX tile

# How weights meet the left operand: as floats, or four bytes at once, or in pairs, or in AMX's tiles of bfloat16
Method = Literal["floats", "quads", "paired_quads", "byte_pairs", "short_pairs", "bfloat16_pairs", "tiles"]
LEFT_TYPES = {
    "floats": ("float", 4),
    "quads": ("char", 1),
    "paired_quads": ("char", 1),
    "byte_pairs": ("char", 1),
    "short_pairs": ("short", 2),
    "bfloat16_pairs": ("ushort", 2),
    "tiles": ("ushort", 2),
}


class PackedTile(NamedTuple):
    """`rows` by one panel of sums stay in registers. A work-item has `block_rows` by `block_panels`."""

    method: Method
    rows: int
    most_rows: int  # that `block_rows` can be
    block_rows: Size
    block_panels: Size


def packed_tile(op: PackedProduct, rows: Size, columns: int, terms: int, target: Target) -> PackedTile:
    method, usual = _method(op, target), max(typical(rows), 1)
    fitting = max(_LEFT_BYTES // (terms * LEFT_TYPES[method][1]), 1)
    spare = 8 if op.left == "rounded" else 4  # for the codes, and the factors of a block
    most = 8 if op.left == "rounded" else 12
    in_registers = min((target.vector_registers - spare) // (PANEL // target.vector_width), most, fitting)
    tile_rows = ceil_div(usual, ceil_div(usual, in_registers))
    if method == "tiles":  # three for sums, three for rows, and two that take turns for the weights
        tile_rows = TILE_ROWS * max(min(ceil_div(usual, TILE_ROWS), fitting // TILE_ROWS, 3), 1)
    tiles, most_tiles = greatest(ceil_div(rows, tile_rows), 1), max(min(fitting, _MOST_ROWS) // tile_rows, 1)
    most_tiles = min(most_tiles, tiles) if isinstance(tiles, int) else most_tiles

    # Each block of columns prepares its rows again, so a core gets several only if they are wide.
    wanted = target.units * min(max(columns // (_WIDE * target.units), 1), 4)
    wanted = min(wanted, max(usual * columns * terms // _LEAST_WORK, 1))
    panels, least_row_blocks = ceil_div(columns, PANEL), ceil_div(tiles, most_tiles)
    column_blocks = least(greatest(wanted // least_row_blocks, 1), panels)
    side_by_side = greatest(least(wanted, target.units) // column_blocks, 1)
    row_blocks = ceil_div(least_row_blocks, side_by_side) * side_by_side
    block_rows = ceil_div(tiles, row_blocks) * tile_rows
    return PackedTile(method, tile_rows, most_tiles * tile_rows, block_rows, ceil_div(panels, column_blocks))


def _method(op: PackedProduct, target: Target) -> Method:
    if op.left == "float":
        return "floats"
    if op.left == "bfloat16":
        return "tiles" if target.bfloat16_dots == "tiles" else "bfloat16_pairs"
    if target.integer_dots != "pairs":
        return "quads"
    if op.bits < 8:
        return "byte_pairs"
    return "paired_quads" if op.reduced_range else "short_pairs"  # a pair of full bytes would saturate
