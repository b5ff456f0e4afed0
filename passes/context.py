"""What a pass may know besides the graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from axfuse.graph.primitives.leaves import Placeholder
from axfuse.graph.primitives.loops import Handover
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor, is_open
from axfuse.passes.lowered.exchange import Exchange
from axfuse.passes.lowered.packed import Packed, PackedProduct
from axfuse.passes.target import Target

BEYOND_CACHE = 2**18  # elements that no second-level cache of a CPU holds
_CHANGING = Placeholder | Exchange | Handover


@dataclass(frozen=True)
class Context:
    target: Target
    precision: str = "fp32"
    updated: Collection[Tensor] = ()  # the variables whose new values are the last roots, in that order
    convolution: str = "auto"  # or "winograd", wherever it applies
    tiles: Mapping[str, Any] = field(default_factory=dict)  # tuned tiles, by the contraction's signature

    def fixed(self, nodes: Iterable[Tensor]) -> set[Tensor]:
        """Those of `nodes`, given in order, that stay the same from call to call until a variable is assigned."""
        return self.fixed_and_decoded(nodes)[0]

    def fixed_and_decoded(self, nodes: Iterable[Tensor]) -> tuple[set[Tensor], set[Tensor]]:
        """The maps and views of packed weights do not count as fixed, since they are larger than those."""
        either: set[Tensor] = set()
        decoded: set[Tensor] = set()
        updated = set(self.updated)
        for node in nodes:
            if not either.issuperset(node.inputs) or isinstance(node.op, _CHANGING) or node in updated or is_open(node):
                continue
            unpacks = node.inputs and any(x in decoded or isinstance(x.op, Packed) for x in node.inputs)
            if not unpacks or isinstance(node.op, PackedProduct):
                either.add(node)
            elif isinstance(node.op, (Map, View)):
                either.add(node)
                decoded.add(node)
        return either - decoded, decoded
