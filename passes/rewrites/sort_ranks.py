"""Choices among ranks are made by sorting where that is faster than drawing the best one by one, as on a GPU."""

from __future__ import annotations

import math

from axfuse.graph.axes import Axes, Axis
from axfuse.graph.dtypes import INT32
from axfuse.graph.lengths import Length, ceil_div, typical
from axfuse.graph.primitives.elementwise import cast, where
from axfuse.graph.primitives.indexing import take
from axfuse.graph.primitives.reductions import min as least_of
from axfuse.graph.primitives.sorting import Lowest, keys_of, sorted_keys
from axfuse.graph.primitives.suppression import Suppress
from axfuse.graph.primitives.views import positions, view_by_name
from axfuse.graph.tensor import Tensor, sizes, typical_count, with_inputs
from axfuse.graph.walk import rewrite
from axfuse.passes.context import Context
from axfuse.passes.rewrites.lengthen_runs import sorts_together
from axfuse.passes.target import Target

_LAST_KEY = 2**64 - 1
_BLOCK = 64
_WORTH_TWO_SORTS = 2**17  # keys
_A_DRAW = 40  # steps of a merge, beside its search


def sort_ranks(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        ranks, *others = node.inputs
        if isinstance(node.op, Lowest):
            return None if _draws_sooner(node, context.target) else _by_sorting(node)
        return with_inputs(node, [sorted_keys(keys_of(ranks)), *others]) if sorts_together(context.target) else None

    return rewrite(roots, rule, only=(Lowest, Suppress))


def _draws_sooner(node: Tensor, target: Target) -> bool:
    """One core draws from a row, and several may sort it."""
    if target.has.work_groups or not typical_count(node):
        return False
    length, wanted = (typical(sizes(x)[-1]) for x in (node.inputs[0], node))
    cores = max(min(target.units * wanted // typical_count(node), length // 2**14), 1)
    return cores * (wanted + 1) * (_A_DRAW + math.sqrt(length) / 8) < length * length.bit_length()


def _by_sorting(node: Tensor) -> Tensor:
    """The first `k` lie in the `k` blocks that have the best keys, so only those are sorted."""
    (ranks,), k = node.inputs, sizes(node)[-1]
    ranks = ranks.rename(dict(zip(ranks.axes.names, node.axes.names)))
    keys, (over, length) = keys_of(ranks), (node.axes[-1].name, sizes(ranks)[-1])
    if isinstance(k, int) and k and (size := _block_size(ranks, k)):
        block, lane = node.axes.fresh_name("block"), node.axes.fresh_name("lane")
        axes = Axes([*ranks.axes[:-1], Axis(block, ceil_div(length, size)), Axis(lane, size)])
        at = positions(axes)
        blocks = view_by_name(keys, axes, {over: at[block] * size + at[lane]}, _LAST_KEY)
        best = sorted_keys(least_of(blocks, lane))
        best = view_by_name(best, best.axes.resized({block: k}), {}, _LAST_KEY)
        numbers = where(best == _LAST_KEY, 0, cast(best, INT32) // size)
        found = where(best == _LAST_KEY, _LAST_KEY, take(blocks, numbers, block))
        axes = ranks.axes.resized({over: k * size})
        flat = positions(axes)[over]
        keys = view_by_name(found, axes, {block: flat // size, lane: flat % size})
    return view_by_name(cast(sorted_keys(keys), INT32), node.axes, {})


def _block_size(rows: Tensor, k: int) -> int:
    """The two sorts are least work where they are equally long. 0 if one whole sort is as quick."""
    length = rows.axes[-1].extent
    if isinstance(length, Length) or length > 4 * k * _BLOCK:
        return _BLOCK
    size = 1 << ((length // k).bit_length() - 1) // 2 if length >= k else 0
    return size if size >= 4 and typical_count(rows) >= _WORTH_TWO_SORTS else 0
