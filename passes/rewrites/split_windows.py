"""Pooling over a large window takes its axes in turn: 13 by 13 terms become twice 13."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from axfuse.graph.axes import numbered
from axfuse.graph.index import assign, counters
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor, sizes, typical_count
from axfuse.graph.walk import rewrite
from axfuse.passes.analysis.access import beneath_views, contiguous, own_loops
from axfuse.passes.context import Context

_STORING = 16  # terms that cost as much as one element's way to memory and back
_A_KERNEL = 2**16  # terms for each unit


def split_windows(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    def terms(node: Tensor) -> int:
        return typical_count(node.inputs[0])

    def cost(second: Tensor) -> int:
        first = beneath_views(second.inputs[0]).inputs[0]
        return terms(first) + _STORING * typical_count(first) + terms(second) + _A_KERNEL * context.target.units

    def rule(node: Tensor, original: Tensor) -> Tensor:
        while (best := min(_in_two_steps(node), key=cost, default=None)) is not None and cost(best) < terms(node):
            node = best
        return node

    return rewrite(roots, rule, only=Reduce)


def _in_two_steps(node: Tensor) -> Iterator[Tensor]:
    """For each axis that the window slides along: the same reduction, of one that has taken that axis alone."""
    op, (patches,) = node.op, node.inputs
    assert isinstance(op, Reduce)
    if not isinstance(window := patches.op, View) or len(op.over) < 2 or op.combine is scalar.MULTIPLY:
        return
    (source,), loops = patches.inputs, own_loops(patches)
    padding = window.fill.value if window.fill else 0
    if window.guards or (window.conditions(source.axes) and padding != op.identity(node.dtype)):
        return
    for axis, form in enumerate(window.index):
        own = sorted((x for x, loop in enumerate(loops) if loop in form.variables), key=op.over.__contains__)
        others = {loop for other, each in enumerate(window.index) if other != axis for loop in each.variables}
        if [x in op.over for x in own] != [False, True] or not others.isdisjoint(form.variables):
            continue
        (position, tap), lengths = own, list(sizes(source))
        lengths[axis : axis + 1] = sizes(patches)[position], sizes(patches)[tap]
        at = counters(lengths)
        index = (
            *at[:axis],
            form.substitute(assign([loops[position], loops[tap]], at[axis : axis + 2])),
            *at[axis + 2 :],
        )
        line = Tensor(replace(window, index=index), [source], numbered(lengths), node.dtype)
        del lengths[axis + 1]
        first = contiguous(Tensor(replace(op, over=(axis + 1,)), [line], numbered(lengths), node.dtype), "window")

        axes = patches.axes.without(patches.axes[tap].name)
        index = (*window.index[:axis], loops[position], *window.index[axis + 1 :])
        moved = assign([*loops[:tap], *loops[tap + 1 :]], counters(axes.extents))
        rest = Tensor(replace(window, index=tuple(x.substitute(moved) for x in index)), [first], axes, node.dtype)
        over = tuple(x - (x > tap) for x in op.over if x != tap)
        yield Tensor(replace(op, over=over), [rest], node.axes, node.dtype)
