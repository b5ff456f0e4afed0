"""Keeping the best of boxes that overlap. Each choice depends on those before it, so as a loop it would be slow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from axfuse.graph.axes import Axis
from axfuse.graph.dtypes import INT32
from axfuse.graph.tensor import Op, Tensor

NO_RANK = 2**32 - 1  # of a box that takes no part


@dataclass(frozen=True)
class Suppress(Op):
    """Takes each class's boxes by rising rank, and keeps those that overlap no kept one by more than a limit.

    The inputs are the uint32 ranks (image, class, box); the boxes' top, left, bottom and right sides in float32 (image,
    box); the limit for the intersection over the union; and how many to keep at most, as an int32. The result (image,
    class, slot) has the positions of the kept boxes in their order, and then -1.

    A pass may put the `sorted_keys` of the ranks in their place.
    """


def suppress(ranks: Tensor, sides: Sequence[Tensor], limit: Tensor, wanted: Tensor, slots: Axis) -> Tensor:
    return Tensor(Suppress(), [ranks, *sides, limit, wanted], [*ranks.axes[:2], slots], INT32)
