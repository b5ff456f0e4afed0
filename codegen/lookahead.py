"""Prefetching on a CPU: a loop that finds its data in the cache asks memory for what comes next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from axfuse.codegen.block import Block
from axfuse.codegen.loops import extent
from axfuse.graph.index import Var
from axfuse.graph.tensor import count
from axfuse.passes.context import BEYOND_CACHE
from axfuse.passes.values import Read, Store, plain_reads

_LONGEST_ROW = 2**14


def large_accesses(stores: Sequence[Store]) -> list[Read | Store]:
    """One for each tensor that the cache cannot hold. Those inside a branch are left out."""
    accesses: list[Read | Store] = [*plain_reads(store.value for store in stores), *stores]
    return list({each.tensor: each for each in accesses if count(each.tensor) >= BEYOND_CACHE}.values())


def next_rows(stores: Sequence[Store], inner: Sequence[Var], along: Var, rows: Var) -> list[Read | Store]:
    """For each large tensor that is contiguous `along` a row, its access one step of `rows` later."""
    ahead = [
        replace(each, index=(each.index[0] + step,))
        for each in large_accesses(stores)
        if each.index[0].stride(along) == 1 and (step := each.index[0].stride(rows))
    ]
    return ahead if extent(inner) <= _LONGEST_ROW else []


def prefetch(block: Block, access: Read | Store) -> None:
    """A hint may point past the end of its buffer."""
    name = block.writer.buffer(access.tensor, written=isinstance(access, Store))
    offset = block.index(block.at_lane(block.place(access.index[0]), 0))
    block.lines.append(f"{block.writer.helper('prefetch_x', block.width)}({name} + ({offset}));")
