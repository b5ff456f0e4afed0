"""A graph as text that is the same in every process, so that graphs can be compared and looked up."""

from __future__ import annotations

from collections.abc import Sequence

from axfuse.graph.primitives.leaves import Constant, Leaf
from axfuse.graph.tensor import Op, Tensor


def describe_nodes(nodes: Sequence[Tensor]) -> list[str]:
    """A line for each of `nodes`, which are in order. The values of leaves and the source lines are left out."""
    numbers = {node: number for number, node in enumerate(nodes)}
    leaves: dict[Op, int] = {}
    lines = []
    for node in nodes:
        op = node.op
        attributes = (op.label, leaves.setdefault(op, len(leaves))) if isinstance(op, Leaf) else op
        reduced = isinstance(op, Constant) and op.has_reduced_range  # the one fact of its values that counts
        sources = [numbers[source] for source in node.inputs]
        lines.append(
            f"{attributes!r} {node.axes.names} {node.axes.extents} {node.dtype.type} {sources}" + "<" * reduced
        )
    return lines
