"""How a CPU cuts up a product with packed weights."""

from __future__ import annotations

from typing import Literal, NamedTuple

from axfuse.graph.lengths import ceil_div
from axfuse.passes.lowered.packed import PANEL, PackedProduct
from axfuse.passes.target import Target

_LEFT_BYTES = 300_000  # of a work-item's own copy of its rows, which should stay in the second-level cache
LONGEST_SUM = 2**16  # so that one row of that copy fits, and no sum of bytes overflows
FEW_ROWS = 8  # up to which a GPU streams the weights past its rows, and needs no tiles of them
_MOST_ROWS = 48
_LEAST_WORK = 2**17  # multiply-adds that repay a work-item

# How codes meet the left operand: as floats, or four bytes at once, or as pairs of bytes, or as pairs of shorts
Method = Literal["floats", "quads", "byte_pairs", "short_pairs"]
LEFT_TYPES = {"floats": ("float", 4), "quads": ("char", 1), "byte_pairs": ("char", 1), "short_pairs": ("short", 2)}


class PackedTile(NamedTuple):
    """`rows` by one panel of sums stay in registers. A work-item has `block_rows` by `block_panels`."""

    method: Method
    rows: int
    block_rows: int
    block_panels: int


def packed_tile(op: PackedProduct, rows: int, columns: int, terms: int, target: Target) -> PackedTile:
    method = _method(op, target)
    fitting = max(_LEFT_BYTES // (terms * LEFT_TYPES[method][1]), 1)
    spare = 4 if method == "floats" or op.left == "integer" else 8  # for the codes, and the factors of a block
    in_registers = min((target.vector_registers - spare) // (PANEL // target.vector_width), 8, fitting)
    tile_rows = ceil_div(rows, ceil_div(rows, in_registers))
    tiles, panels = ceil_div(rows, tile_rows), ceil_div(columns, PANEL)
    row_blocks = ceil_div(tiles, max(min(fitting, _MOST_ROWS) // tile_rows, 1))
    # Each block of columns prepares its rows again, so there are only as many as keep the cores evenly busy.
    wanted = min(max(rows * columns * terms // _LEAST_WORK, 1), 4 * target.units)
    wanted = wanted if wanted < target.units else wanted // target.units * target.units
    column_blocks = min(ceil_div(wanted, row_blocks), panels)
    return PackedTile(method, tile_rows, ceil_div(tiles, row_blocks) * tile_rows, ceil_div(panels, column_blocks))


def _method(op: PackedProduct, target: Target) -> Method:
    if op.left == "float":
        return "floats"
    if target.integer_dots != "pairs":
        return "quads"
    return "byte_pairs" if op.bits < 8 else "short_pairs"  # a pair of full bytes would saturate
