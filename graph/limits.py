"""The limits on a graph. They lie far above real use, and make a runaway graph fail at once and with a reason."""

from __future__ import annotations

from collections.abc import Sequence

from axfuse.graph.errors import Error
from axfuse.graph.tensor import Tensor, typical_count

MOST_AXES = 32
MOST_ELEMENTS = 2**44  # of any value, stored or not
MOST_NODES = 2_000_000


def check_limits(nodes: Sequence[Tensor]) -> None:
    """Check a whole graph. A node that has an unknown length is counted once that is bound."""
    if len(nodes) > MOST_NODES:
        raise Error(f"the graph has {len(nodes):,} nodes, and the limit is {MOST_NODES:,}. Run it in several parts.")
    for node in nodes:
        if len(node.axes) > MOST_AXES:
            raise Error(f"the op made at {node.origin} has {len(node.axes)} axes, and the limit is {MOST_AXES}.")
        if typical_count(node) > MOST_ELEMENTS and None not in node.shape:
            raise Error(
                f"{node!r}, made at {node.origin}, has {typical_count(node):,} elements, "
                f"and the limit is {MOST_ELEMENTS:,}."
            )
