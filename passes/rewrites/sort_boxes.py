"""On a GPU, boxes are sorted before they suppress each other, so that a work-group can decide many at once."""

from __future__ import annotations

from axfuse.graph.primitives.sorting import keys_of, sorted_keys
from axfuse.graph.primitives.suppression import Suppress
from axfuse.graph.tensor import Tensor, with_inputs
from axfuse.graph.walk import rewrite
from axfuse.passes.context import Context
from axfuse.passes.rewrites.lengthen_runs import sorts_together


def sort_boxes(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    if not sorts_together(context.target):
        return roots, 0

    def rule(node: Tensor, original: Tensor) -> Tensor:
        ranks, *others = node.inputs
        return with_inputs(node, [sorted_keys(keys_of(ranks)), *others])

    return rewrite(roots, rule, only=Suppress)
