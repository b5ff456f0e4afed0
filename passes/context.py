"""What a pass may know besides the graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from axfuse.graph.primitives.leaves import Placeholder
from axfuse.graph.primitives.loops import Handover
from axfuse.graph.tensor import Tensor, is_open
from axfuse.passes.lowered.exchange import Exchange
from axfuse.passes.target import Target

BEYOND_CACHE = 2**18  # elements that no second-level cache of a CPU holds


@dataclass(frozen=True)
class Context:
    target: Target
    precision: str = "fp32"
    updated: Collection[Tensor] = ()  # the variables whose new values are the last roots, in that order
    convolution: str = "auto"  # or "winograd", wherever it applies
    tiles: Mapping[str, Any] = field(default_factory=dict)  # tuned tiles, by the contraction's signature

    def fixed(self, nodes: Iterable[Tensor]) -> set[Tensor]:
        """Those of `nodes`, given in order, that stay the same from call to call until a variable is assigned."""
        fixed: set[Tensor] = set()
        updated = set(self.updated)
        for node in nodes:
            changes = isinstance(node.op, Placeholder | Exchange | Handover) or node in updated
            if not changes and all(source in fixed for source in node.inputs) and not is_open(node):
                fixed.add(node)
        return fixed
