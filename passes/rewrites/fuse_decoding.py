"""On a GPU, attention for a few queries becomes one launch, before its products would become plain sums."""

from __future__ import annotations

from functools import partial

from axfuse.graph.dtypes import HALVES
from axfuse.graph.lengths import ceil_div
from axfuse.graph.tensor import Tensor
from axfuse.passes.analysis.scores import require
from axfuse.passes.context import Context
from axfuse.passes.lowered.attention import AnyTile, RowTile, Zeroed
from axfuse.passes.powers import power_below
from axfuse.passes.rewrites.fuse_attention import Forward, fuse
from axfuse.passes.target import Target

_MOST_ROWS, _WIDEST, _MOST_THREADS = 8, 256, 512
_MOST_READS = 2**18  # for each unit, which take about as long as the launches that are spared


def fuse_decoding(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    target, in_bulk = context.target, 0
    if not target.has.work_groups:
        return roots, 0
    if target.tensor_cores == "bulk":
        roots, in_bulk = fuse(roots, context, partial(_bulk_tile, set(roots)), narrows=HALVES)
    roots, by_rows = fuse(roots, context, partial(_row_tile, target))
    return roots, in_bulk + by_rows


def _bulk_tile(roots: set[Tensor], forward: Forward) -> AnyTile:
    require(forward.size.rows <= _MOST_ROWS)
    require(forward.shares_keys(tile := forward.tile(), roots))
    return tile


def _row_tile(target: Target, forward: Forward) -> RowTile:
    batch, rows, keys, features, columns = forward.size
    widest = max(features, columns)
    require(0 < rows <= _MOST_ROWS and min(features, columns) > 0 and widest <= _WIDEST)
    require(ceil_div(batch * rows, target.units) * keys * (features + columns) <= _MOST_READS)
    require(forward.softmax.zeroed is not Zeroed.ANY and forward.has_fixed_rows)
    lanes = 1 << (ceil_div(widest, 8) - 1).bit_length()
    most = min(_MOST_THREADS, target.max_group, target.local_bytes // 64, max(keys * lanes, 32))
    require(lanes <= most)
    return RowTile(power_below(most), lanes)
