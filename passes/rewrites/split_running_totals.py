"""A long running total starts afresh in each block, and is then combined with that of the blocks before it.

So the blocks run side by side, and rounding errors do not pile up.
"""

from __future__ import annotations

from dataclasses import replace

from axfuse.graph.axes import numbered
from axfuse.graph.index import counters
from axfuse.graph.lengths import bounds, ceil_div, least, typical
from axfuse.graph.primitives.accumulation import Accumulate
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.views import view
from axfuse.graph.tensor import Tensor, sizes, typical_count
from axfuse.graph.walk import rewrite
from axfuse.passes.analysis.sweeps import Sweep, sweep_of
from axfuse.passes.context import Context
from axfuse.passes.target import Target

_MOST_STEPS = 2**15
_CPU_BLOCK, _REPAY_A_PASS = 2**17, 4  # elements, and the cores that make up for going over them twice
_BRIEF_ALONG, _BRIEF_ACROSS = 4, 32  # steps that take a GPU about as long as one more kernel


def split_running_totals(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    return rewrite(roots, lambda node, original: _in_blocks(node, context.target), only=(Accumulate,))


def _in_blocks(node: Tensor, target: Target, cautious: bool = True) -> Tensor | None:
    """An open length may be far above its typical value. Where one level more costs little, `cautious` adds it."""
    op, lengths = node.op, sizes(node)
    assert isinstance(op, Accumulate)
    if not typical_count(node):
        return None
    place, before, after = op.axis, lengths[: op.axis], lengths[op.axis + 1 :]
    sweep = sweep_of(node, target)
    length, size = lengths[place], _block_size(sweep, target)
    is_long = typical(length) > 2 * size
    if not is_long and not (cautious and sweep.leaves_a_gpu_idle(target) and bounds(length)[1] > 2 * size):
        return None
    count, width = ceil_div(length, size), size if is_long else least(length, size)

    axes = numbered([*before, count, width, *after])
    at = counters(axes.extents)
    index = [*at[:place], at[place] * size + at[place + 1], *at[place + 2 :]]
    blocks = view(node.inputs[0], axes, index, op.identity(node.dtype))
    within = Tensor(replace(op, axis=place + 1), [blocks], axes, node.dtype)

    axes = numbered([*before, count, *after])
    at = counters(axes.extents)
    totals = view(within, axes, [*at[: place + 1], 0 if op.reverse else width - 1, *at[place + 1 :]])
    starts = Tensor(op, [op.preceding(totals)], axes, node.dtype)
    if (split := _in_blocks(starts, target, cautious and is_long)) is not None:
        starts = split

    at = counters(lengths)
    block, inside = (*at[:place], at[place] // size), at[place] % size
    earlier = view(starts, node.axes, [*block, *at[place + 1 :]])
    own = view(within, node.axes, [*block, inside, *at[place + 1 :]])
    return Tensor(Map(op.combine), [earlier, own], node.axes, node.dtype)


def _block_size(sweep: Sweep, target: Target) -> int:
    if sweep.leaves_a_gpu_idle(target):
        return sweep.step * (_BRIEF_ALONG if sweep.along else _BRIEF_ACROSS)
    if not target.has.work_groups and sweep.along and sweep.totals * _REPAY_A_PASS <= target.units:
        return _CPU_BLOCK
    return sweep.step * _MOST_STEPS
