"""Prefetching on a CPU: a loop that finds its data in the cache asks memory for what comes next."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from axfuse.codegen.emit.block import Block
from axfuse.graph.index import Index, Var, assign
from axfuse.graph.lengths import Trip, bind, ceil_div, typical, unknowns_in
from axfuse.graph.tensor import typical_count
from axfuse.passes.analysis.inverse import extent, typical_extent
from axfuse.passes.context import BEYOND_CACHE
from axfuse.passes.lowered.values import Lookup, Read, Store, Value, plain_reads, walk

_LONGEST_ROW, _LARGEST_BLOCK = 2**14, 2**16
_AHEAD = 512  # elements


def large_accesses(stores: Sequence[Store]) -> list[Read | Store]:
    """One for each tensor that the cache cannot hold. Those inside a branch are left out."""
    accesses: list[Read | Store] = [*plain_reads(store.value for store in stores), *stores]
    return list({each.tensor: each for each in accesses if typical_count(each.tensor) >= BEYOND_CACHE}.values())


def large_reads(values: Iterable[Value], least: int) -> list[Read]:
    """Of tensors with so many elements. Those of a lookup are left out, since the data decides where they go."""
    found = walk(values, lambda value: not isinstance(value, Lookup))
    return [each for each in found if isinstance(each, Read) and typical_count(each.tensor) >= least]


def next_rows(stores: Sequence[Store], inner: Sequence[Var], along: Var, rows: Var) -> list[Read | Store]:
    """For each large tensor that is contiguous `along` a row, its access one step of `rows` later."""
    ahead = [
        replace(each, index=(each.index[0] + step,))
        for each in large_accesses(stores)
        if each.index[0].stride(along) == 1 and (step := each.index[0].stride(rows))
    ]
    return ahead if typical_extent(inner) <= _LONGEST_ROW else []


def next_blocks(stores: Sequence[Store], inner: Sequence[Var], along: Var, progress: Index) -> list[Read | Store]:
    """For each large tensor whose columns are summed in dense blocks, the element `progress` of the next block.

    The sums walk down the columns, which memory serves slowly, while these accesses go in its own order.
    """
    size, start = extent(inner) * along.size, assign([*inner, along], [0] * (len(inner) + 1))
    ahead = [
        replace(each, index=(each.index[0].substitute(start) + size + progress,))
        for each in large_accesses(stores)
        if _is_dense(each.index[0], [*inner, along]) and typical_count(each.tensor) > typical(size)
    ]
    return ahead if typical(size) <= _LARGEST_BLOCK else []


def next_strips(stores: Sequence[Store], within: Var, rows: Sequence[Var]) -> list[Read]:
    """For a stencil's large tensors, the elements that a later strip is the first to read.

    A strip's reads jump between its pixels, so the hardware does not see them coming.
    """
    large = large_reads((store.value for store in stores), 4 * BEYOND_CACHE)
    steps = [assign([within], [step]) for step in range(within.typical)]
    found = {(x.tensor, x.index[0].substitute(at)): x for x in large for at in steps}
    ahead = []
    for (tensor, offset), read in found.items():
        strip = (read.index[0].stride(within) or 0) * within.typical
        later = [strip, *filter(None, map(offset.stride, rows))]
        if isinstance(strip, int) and strip > 0 and not any((tensor, offset + step) in found for step in later):
            ahead.append(replace(read, index=(offset + ceil_div(_AHEAD, strip) * strip,)))
    return ahead


def next_trips(stores: Sequence[Store], along: Var) -> list[Read]:
    """For each large tensor of which a loop reads a row in each trip, its read in the next one.

    The body's other kernels run in between, so the hardware loses the trail at each row.
    """
    ahead = []
    for read in plain_reads(store.value for store in stores):
        offset = read.index[0]
        trips = (x for x in unknowns_in(offset.constant) if isinstance(x, Trip))
        steps = (bind(offset.constant, {x: x - 1 if x.reverse else x + 1}) - offset.constant for x in trips)
        step = min(steps, key=lambda step: abs(typical(step)), default=0)
        if offset.stride(along) == 1 and 0 < abs(typical(step)) <= _LARGEST_BLOCK <= typical_count(read.tensor):
            ahead.append(replace(read, index=(offset + step,)))
    return ahead


def _is_dense(offset: Index, loops: Sequence[Var]) -> bool:
    ordered = sorted(loops, key=lambda loop: typical(offset.stride(loop) or 0))
    return all(offset.stride(loop) == extent(ordered[:place]) for place, loop in enumerate(ordered))


def prefetch(block: Block, access: Read | Store) -> None:
    """A hint may point past the end of its buffer."""
    offset = block.at_lane(block.place(access.index[0]), 0)
    address = block.address(access.tensor, offset, written=isinstance(access, Store))
    block.lines.append(f"{block.writer.helper('prefetch_x', block.width)}({address});")
