"""The loops of a stencil. A work-item takes a strip of neighbouring results, whose common parts are written once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, reduce

from axfuse.codegen.emit.kernel import Writer
from axfuse.codegen.emit.loops import Reshaper, all_forms, flat_stores
from axfuse.codegen.loop.arrangement import Arrangement, Overlap, in_memory_order, offsets_of
from axfuse.codegen.loop.lanes import Lanes
from axfuse.graph.dtypes import as_scalar
from axfuse.graph.index import Guard, Var, assign, counter, needed
from axfuse.graph.lengths import ceil_div
from axfuse.graph.tensor import sizes
from axfuse.passes.analysis.inverse import extent, typical_extent, variables
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.values import (
    Blend,
    Choose,
    Literal,
    Lookup,
    Read,
    Store,
    Value,
    is_conditional,
    reads,
    substitute_stores,
    walk,
)
from axfuse.passes.target import Target

_MOST_VALUES = 4800  # in a whole strip, which bounds the time to write and build it
_FILLS_A_UNIT = 2048  # strips


def arrange_stencil(group: Group, writer: Writer) -> Arrangement:
    target = writer.target
    stores = flat_stores(_without_branches(group.stores))
    values = [store.value for store in stores]
    streams = [read for read in reads(values) if read.index[0].variables.issuperset(group.outer)]
    loops = in_memory_order(group.outer, offsets_of([*streams, *stores], largest_first=False))
    longest = min(8, _MOST_VALUES // len(walk(values)))
    if target.has.work_groups:
        # A wide window gains more from a long strip, but loses much in a call that is smaller than the typical one.
        filling = _FILLS_A_UNIT // 2 if is_wide(group) and isinstance(extent(loops), int) else _FILLS_A_UNIT
        longest = min(longest, typical_extent(loops) // (filling * target.units))
    unrolled: list[Var] = []
    overlap = None
    if strip := _best_strip(loops[:-1], stores, longest, writer):
        loop, length = strip
        coarse, unrolled = counter("strip", ceil_div(loop.size, length)), [Var("in_strip", length)]
        first = coarse * length
        if loop.size % length and writer.may_assume and writer.assume(loop.size, length):
            overlap = Overlap("strip_start", first, loop.size - length)
            first = counter(overlap.name, overlap.last + 1)
        loops = list(variables(coarse if each == loop else each for each in loops))
        if overlap or not loop.size % length:
            stores = substitute_stores(stores, {loop: first + unrolled[0]})
        else:  # the last strip reaches past the end, so the reads get their bounds afresh
            bounded = [replace(x, guards=(*x.guards, Guard(loop, loop.size))) for x in group.stores]
            stores = flat_stores(_without_branches(substitute_stores(bounded, {loop: first + unrolled[0]})))
    reshaper = Reshaper(all_forms([], stores))
    loops = reshaper.merge(loops)
    stores = reduce(substitute_stores, reshaper.changes, stores)
    return Arrangement(loops, [], unrolled, stores, _lanes(loops[-1], target), overlap)


def is_wide(group: Group) -> bool:
    """Whether a window is as large as 5 by 5."""
    elements = {(read.tensor, read.index) for read in reads(group.values)}
    return max(Counter(tensor for tensor, _ in elements).values(), default=0) >= 25


def running_results(stores: Sequence[Store]) -> list[Value]:
    """The longest chain of values that leads to each store, from its start: a window's result after each term."""
    results = []
    for value in (store.value for store in reversed(stores)):
        while value.operands and not is_conditional(value):
            results.append(value)
            value = max(value.operands, key=lambda operand: operand.depth)
    return results[::-1]


def _lanes(loop: Var, target: Target) -> Lanes:
    if target.has.work_groups:
        return Lanes(loop, next(width for width in (4, 2, 1) if loop.size % width == 0))
    return Lanes(loop, max(width for width in (2, 4, 8, 16) if width <= min(loop.typical, target.vector_width)))


def _best_strip(loops: Sequence[Var], stores: Sequence[Store], longest: int, writer: Writer) -> tuple[Var, int] | None:
    """The loop and the length of the shortest strip that saves about as many reads as any, if that is many."""
    elements = {(read.tensor, read.index[0]) for read in reads(store.value for store in stores)}
    looks_up = any(isinstance(value, Lookup) for value in walk(store.value for store in stores))
    may_overhang = writer.target.has.predication and not looks_up  # a stray lookup would report a fault

    def reads_each(strip: tuple[Var, int]) -> float:
        loop, length = strip
        first = counter("strip", loop.size // length) * length
        steps = [assign([loop], [first + step]) for step in range(length)]
        return len({(tensor, offset.substitute(at)) for tensor, offset in elements for at in steps}) / length

    def fits(loop: Var, length: int) -> bool:
        is_long = not isinstance(loop.size, int) and 2 * length <= loop.typical
        return (is_long and (writer.may_assume or may_overhang)) or loop.size % length == 0

    strips = [(loop, n) for loop in reversed(loops) for n in range(2, longest + 1) if fits(loop, n)]
    costs = {strip: cost for strip in strips if (cost := reads_each(strip)) <= 0.85 * len(elements)}
    if writer.target.has.caches:  # a long strip is more streams for the hardware to prefetch
        costs = {strip: cost + 2 * (strip[1] > 4) for strip, cost in costs.items()}
    good = [strip for strip, cost in costs.items() if cost <= 1.15 * min(costs.values())]
    return min(good, key=lambda strip: strip[1], default=None)


def _without_branches(stores: Sequence[Store]) -> list[Store]:
    """What is computed inside a branch cannot be shared. So each read guards itself, and padding is blended in."""

    @cache
    def safe(value: Value) -> Value:
        if isinstance(value, Read):
            return _guarded(value, (), Literal(value.dtype, (), as_scalar(0, value.dtype)))
        if isinstance(value, Lookup):
            return value
        if isinstance(value, Choose) and isinstance(fill := value.operands[1], Literal):
            inside = value.operands[0]
            if isinstance(inside, Read):
                return _guarded(inside, value.guards, fill)
            if not any(isinstance(each, Lookup) for each in walk([inside])):  # a stray lookup would report a fault
                return Blend(value.dtype, (safe(inside), fill), value.guards)
        return replace(value, operands=tuple(map(safe, value.operands))) if value.operands else value

    return [replace(store, value=safe(store.value)) for store in stores]


def _guarded(read: Read, guards: Sequence[Guard], fill: Value) -> Value:
    return Blend(read.dtype, (read, fill), needed([*guards, *map(Guard, read.index, sizes(read.tensor))]))
