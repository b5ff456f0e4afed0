"""A computation's graph, bound to the lengths of a call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from axfuse.graph.axes import Requirement
from axfuse.graph.tensor import Tensor


@dataclass(frozen=True)
class BoundGraph:
    """What the compiler takes."""

    roots: Sequence[Tensor]
    inputs: Sequence[Tensor]
    lengths: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # for each open one, an input and an axis
    assumptions: Sequence[Requirement] = ()  # where one fails, the call needs another graph
    checks: Sequence[Requirement] = ()  # where one fails, the call is wrong
