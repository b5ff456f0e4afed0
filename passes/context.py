"""What a pass may know besides the graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from axfuse.graph.primitives.leaves import Placeholder
from axfuse.graph.tensor import Tensor
from axfuse.passes.lowered.exchange import Exchange

BEYOND_CACHE = 2**18  # elements that no second-level cache of a CPU holds


@dataclass(frozen=True)
class Target:
    """A device, as far as the compiler cares."""

    gpu: bool = False  # work-groups that share local memory, rather than one work-item for each core
    units: int = 1  # compute units
    vector_width: int = 4  # floats in a CPU register
    vector_registers: int = 16
    max_group: int = 256
    local_bytes: int = 32768
    max_arguments: int = 128
    fp64: bool = False
    cuda_capability: int = 0  # 90 on Hopper; 0 without inline PTX
    tensor_cores: str = ""  # "mma" or "wgmma", where the device has them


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
            changes = isinstance(node.op, Placeholder | Exchange) or node in updated
            if not changes and all(source in fixed for source in node.inputs):
                fixed.add(node)
        return fixed
