"""A graph as text that is the same in every process, so that graphs can be compared and looked up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

from axfuse.graph.primitives.leaves import Constant, Leaf
from axfuse.graph.tensor import Op, Tensor


def describe_nodes(nodes: Sequence[Tensor]) -> list[str]:
    """A line for each of `nodes`, which are in order. The values of leaves and the source lines are left out."""
    numbers = {node: number for number, node in enumerate(nodes)}
    leaves: dict[Op, int] = {}
    text: Callable[..., str] = cache(repr)  # layers repeat
    lines = []
    for node in nodes:
        if isinstance(op := node.op, Leaf):
            reduced = isinstance(op, Constant) and op.has_reduced_range  # the one fact of its values that counts
            attributes = repr((op.label, leaves.setdefault(op, len(leaves)), reduced))
        else:
            attributes = repr(op) if op.transparent else text(op)  # a user's rule may have no hash
        kind = text((node.axes.names, node.axes.extents, node.dtype.type))
        lines.append(f"{attributes} {kind} {[numbers[source] for source in node.inputs]}")
    return lines
