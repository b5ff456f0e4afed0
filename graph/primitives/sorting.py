"""Merging sorted runs, the one step from which all sorting is built."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from axfuse.graph.index import Resolve
from axfuse.graph.lengths import Size, doublings
from axfuse.graph.primitives.loops import Loop
from axfuse.graph.tensor import Op, Tensor


@dataclass(frozen=True)
class MergeRuns(Op):
    """The input is uint64, and sorted in runs of `2 ** level` along its last axis. Each pair of runs becomes one."""

    level: Size

    @property
    def label(self) -> str:
        return "merge_runs"

    def bind(self, resolve: Resolve) -> Self:
        return replace(self, level=resolve(self.level))

    def open_lengths(self) -> Iterable[Size]:
        return (self.level,)


def sorted_keys(keys: Tensor) -> Tensor:
    """uint64 `keys` in rising order along their last axis."""
    loop = Loop(doublings(keys.axes[-1].extent))
    merged = Tensor(MergeRuns(loop.trip), [loop.carry(keys)], keys.axes, keys.dtype)
    return loop.close([merged])[0][0]
