"""Merging sorted runs, the one step from which all sorting is built, and finding only the first of an order."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from axfuse.graph.dtypes import as_dtype
from axfuse.graph.index import Resolve
from axfuse.graph.lengths import Size, ceil_div, doublings
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.leaves import iota
from axfuse.graph.primitives.loops import Loop
from axfuse.graph.tensor import Op, Tensor

_UINT64 = as_dtype("uint64")
BLOCK_LEVELS = 11
BLOCK = 2**BLOCK_LEVELS  # keys that fit a GPU's local memory, and twice in a core's first cache


@dataclass(frozen=True)
class MergeRuns(Op):
    """The input is uint64, and sorted in runs of `2 ** level` along its last axis. They are merged in pairs.

    Runs of one key are instead sorted in whole blocks of `2 ** block_levels`. All other runs are at least `BLOCK` long.
    """

    level: Size
    block_levels: int = BLOCK_LEVELS

    @property
    def label(self) -> str:
        return "merge_runs"

    def bind(self, resolve: Resolve) -> Self:
        return replace(self, level=resolve(self.level))

    def open_lengths(self) -> Iterable[Size]:
        return (self.level,)


@dataclass(frozen=True)
class Lowest(Op):
    """The int32 positions of the lowest uint32 ranks along the last axis, in order. Of equals, the earlier is first."""


def keys_of(ranks: Tensor) -> Tensor:
    """Ranks of 32 bits, each with its position along the last axis in the low half, so that no two are equal."""
    return cast(ranks, _UINT64) << 32 | iota(ranks.axes, ranks.axes[-1].name, _UINT64)


def sorted_keys(keys: Tensor) -> Tensor:
    """uint64 `keys` in rising order along their last axis."""
    blocks, count = Tensor(MergeRuns(0), [keys], keys.axes, keys.dtype), ceil_div(keys.axes[-1].extent, BLOCK)
    if isinstance(levels := doublings(count), int):  # a loop would copy its first and its last value
        for level in range(levels):
            blocks = Tensor(MergeRuns(level + BLOCK_LEVELS), [blocks], keys.axes, keys.dtype)
        return blocks
    loop = Loop(levels)
    merged = Tensor(MergeRuns(loop.trip + BLOCK_LEVELS), [loop.carry(blocks)], keys.axes, keys.dtype)
    return loop.close([merged])[0][0]
