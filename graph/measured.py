"""Lengths that the data decides. A program reads each one back from the device, and then goes on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from axfuse.graph.lengths import Unknown
from axfuse.graph.tensor import Tensor, open_lengths
from axfuse.graph.walk import post_order

TYPICAL_MEASURE = 256


class Measured(Unknown):
    """The value of `source`, an integer without axes. A call in which that is negative fails."""

    __slots__ = ("source",)

    def __init__(self, source: Tensor) -> None:
        super().__init__(round=1)
        self.source = source


def measured_by(node: Tensor) -> list[Measured]:
    """Those that have to be known before `node` can be computed, beside those that its inputs wait for."""
    found = {each for size in open_lengths(node) for each in size.unknowns if isinstance(each, Measured)}
    return sorted(found, key=lambda each: each.name)


def with_measures(roots: Iterable[Tensor]) -> list[Tensor]:
    """The graph's nodes in order, and before each the sources of its measured lengths."""
    return post_order(roots, _needs)


def _needs(node: Tensor) -> Sequence[Tensor]:
    return [*node.inputs, *(length.source for length in measured_by(node))] if open_lengths(node) else node.inputs
