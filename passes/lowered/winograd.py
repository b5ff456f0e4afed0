"""All three steps of Winograd's method as one op, whose transforms never leave a CPU's cache."""

from __future__ import annotations

from dataclasses import dataclass

from axfuse.graph.tensor import Op
from axfuse.passes.lowered.transform import Matrix


@dataclass(frozen=True)
class WinogradTile:
    """`rows` patches by `columns` filters stay in registers. A work-item takes up to `block` patches."""

    rows: int
    columns: int
    block: int


@dataclass(frozen=True)
class Winograd(Op):
    """Patches (..., down, across, offset, offset, channel) give the results (..., down, row, across, column, filter).

    The second input has the transformed weights, as (point, point, panel, channel, filter in the panel).
    """

    into: Matrix  # from offsets to points
    back: Matrix  # from points to rows or columns
    tile: WinogradTile
