"""The hooks of contraction/turned.cl.j2, for a right operand in TF32 that lies along its columns.

From local memory, `wgmma` reads that type only along the sum. Its first operand may come from registers, though, and
those can be loaded in any order. So the operands change sides, and the tensor cores compute the product's transpose.
"""

from __future__ import annotations

from dataclasses import replace

from axfuse.codegen.contraction.boxes import NoBox
from axfuse.codegen.contraction.epilogue import Epilogue
from axfuse.passes.tiling.bulk_tiles import BulkTile


def turned(tile: BulkTile) -> BulkTile:
    if tile.finishers or tile.blocks > 1:
        raise NoBox
    return replace(tile, rows=tile.columns, columns=tile.rows, turned=True)


class TurnedEpilogue(Epilogue):
    """A work-item's pairs of columns lie beside those of its neighbours, so they need no trip through local memory."""

    widths = (2,)
