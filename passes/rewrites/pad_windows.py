"""On a CPU, a long window that slides along the vectors reads a padded copy, so that no lane needs a test."""

from __future__ import annotations

from dataclasses import replace

from axfuse.graph.axes import numbered
from axfuse.graph.index import Guard, counters
from axfuse.graph.lengths import Trip
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor, sizes, typical_count, with_inputs
from axfuse.graph.walk import rewrite
from axfuse.passes.analysis.access import contiguous, covering, own_loops
from axfuse.passes.context import Context
from axfuse.passes.fusion.stencils import MOST_TERMS

_FEWEST_READS = 4  # of each element of the copy
_DEEPEST = 4  # nodes between the window and the reduction
_A_KERNEL = 2**16  # terms


def pad_windows(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    if not context.target.has.caches:
        return roots, 0

    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        (terms,) = node.inputs
        if typical_count(terms) < _A_KERNEL or not node.axes:
            return None
        if typical_count(terms) <= MOST_TERMS * typical_count(node) and not sizes(node)[-1] % 4:
            return None  # a stencil blends its padding in
        return with_inputs(node, [_from_padded_copies(terms, _DEEPEST)])

    return rewrite(roots, rule, only=Reduce)


def _from_padded_copies(patches: Tensor, depth: int) -> Tensor:
    cut_in_parts = isinstance(patches.op, View) and typical_count(patches) < 2 * typical_count(patches.inputs[0])
    if (isinstance(patches.op, Map) or cut_in_parts) and depth:
        return with_inputs(patches, [_from_padded_copies(x, depth - 1) for x in patches.inputs])
    if not isinstance(window := patches.op, View) or not window.index:
        return patches
    (source,), form = patches.inputs, window.index[-1]
    slides = [form.stride(loop) for loop in own_loops(patches) if loop in form.variables]
    if len(slides) != 2 or 1 not in slides or Guard(form, sizes(source)[-1]) not in window.conditions(source.axes):
        return patches
    if any(isinstance(x, Trip) for size in form.open for x in size.unknowns):
        return patches  # the copy would have another length in each trip
    start, length = covering(form, sizes(source)[-1])
    axes = numbered([*sizes(source)[:-1], length])
    *outer, along = counters(axes.extents)
    padded = Tensor(View((*outer, along + start), fill=window.fill), [source], axes, source.dtype)
    if typical_count(patches) < _FEWEST_READS * typical_count(padded):
        return patches
    shifted = replace(window, index=(*window.index[:-1], form - start))
    return Tensor(shifted, [contiguous(padded)], patches.axes, patches.dtype)
