"""How a map's or a reduction's loops are split, ordered, unrolled and vectorised."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from axfuse.codegen.emit.loops import Reshaper, all_forms, flat_stores
from axfuse.codegen.loop.lanes import Lanes, choose_lanes
from axfuse.codegen.loop.shared_factors import share_factors
from axfuse.graph.index import Index, Var
from axfuse.graph.lengths import Size, fixed_factor
from axfuse.graph.tensor import typical_count
from axfuse.passes.fusion.groups import Group
from axfuse.passes.layout.layouts import spacing
from axfuse.passes.lowered.values import (
    Blend,
    Cases,
    Choose,
    Literal,
    Lookup,
    Read,
    Store,
    Value,
    is_conditional,
    reads,
    substitute_stores,
    transform,
    walk,
)
from axfuse.passes.powers import power_below
from axfuse.passes.target import Target

_MOST_UNROLLED = 400  # values


class Overlap(NamedTuple):
    """The counter `name` is `min(wanted, last)`: in place of a tail, the last piece overlaps the one before."""

    name: str
    wanted: Index
    last: Size


class Arrangement(NamedTuple):
    """The stores' indices are flat offsets over these loops."""

    outer: list[Var]
    inner: list[Var]
    unrolled: list[Var]
    stores: list[Store]
    lanes: Lanes
    strip: Overlap | None = None


def arrange(group: Group, target: Target) -> Arrangement:
    """Split loops need no divisions. But a GPU prefers those to storing element by element, as after a shuffle."""
    split = _arranged(group, target, split=True)
    if not target.has.work_groups or group.inner or split.unrolled or _stores_vectors(split):
        return split
    whole = _arranged(group, target, split=False)
    return whole if _stores_vectors(whole) and not whole.unrolled else split


def _stores_vectors(arranged: Arrangement) -> bool:
    loop, width = arranged.lanes.loop, arranged.lanes.width
    return loop is not None and width > 1 and any(store.index[0].stride(loop) == 1 for store in arranged.stores)


def _arranged(group: Group, target: Target, split: bool) -> Arrangement:
    stores = flat_stores(group.stores)
    accesses: list[Store | Read] = [*stores, *reads(store.value for store in stores)]
    reshaper = Reshaper(all_forms([], stores))
    outer, inner = reshaper.split(group.outer) if split else list(group.outer), reshaper.split(group.inner)
    offsets = [reduce(Index.substitute, reshaper.changes, x) for x in offsets_of(accesses, bool(inner))]
    outer, inner = (reshaper.merge(in_memory_order(loops, offsets)) for loops in (outer, inner))
    stores = reduce(substitute_stores, reshaper.changes, stores)
    cases = [value for value in walk(store.value for store in stores) if isinstance(value, Cases)]
    unrolled = [loop for loop in outer if any(loop in value.which.variables for value in cases)]
    outer = [loop for loop in outer if loop not in unrolled]
    lanes = choose_lanes([] if group.run else outer, inner, stores, target, unrolled)
    if group.run and lanes.loop:  # a tally is whole vectors
        return Arrangement(outer, inner, [], stores, lanes._replace(width=fixed_factor(lanes.loop.size, lanes.width)))
    if inner and not lanes.masked:
        outer, shared = share_factors(outer, inner, stores, lanes.loop)
        stores = _with_predicated_reads(shared) if len(shared) > len(stores) and target.has.predication else shared
    arranged = Arrangement(outer, inner, unrolled, stores, lanes)
    if inner or unrolled:
        return arranged
    return _with_whole_runs(arranged) if target.has.work_groups else _with_full_vectors(arranged, target)


def _with_predicated_reads(stores: list[Store]) -> list[Store]:
    """Padded reads that are in no branch wait for memory together."""

    def blended(value: Value) -> Value:
        padded = tuple(map(type, value.operands)) == (Read, Literal)
        return Blend(value.dtype, value.operands, value.guards) if isinstance(value, Choose) and padded else value

    values = transform([store.value for store in stores], blended)
    return [replace(store, value=value) for store, value in zip(stores, values)]


def _with_whole_runs(plain: Arrangement) -> Arrangement:
    """A work-item takes all of a run of a few masked vectors, so that each lane's place in it is a constant."""
    loop, width = plain.lanes.loop, plain.lanes.width
    if loop is None or width == 1 or not plain.lanes.masked or loop.size not in (2 * width, 3 * width, 4 * width):
        return plain
    piece, within = Var("piece", loop.size // width), Var("within", width)
    stores = substitute_stores(plain.stores, {loop: piece * width + within})
    outer = [within if each == loop else each for each in plain.outer]
    return Arrangement(outer, [], [piece], stores, plain.lanes._replace(loop=within))


def _with_full_vectors(plain: Arrangement, target: Target) -> Arrangement:
    """A last loop of a few steps, as for an image's colours or in upsampling, fills vectors with the one outside it."""
    if len(plain.outer) < 2 or plain.outer[-1].size not in range(2, 8):
        return plain
    (*outer, long, short), stores = plain.outer, plain.stores
    if any(x.guards or (x.index[0].stride(long), x.index[0].stride(short)) != (short.size, 1) for x in stores):
        return plain
    values = walk(store.value for store in stores)
    steps = {x.index[0].stride(long) for x in values if isinstance(x, Read)} - {0}
    is_small = len(values) * short.typical <= _MOST_UNROLLED and not any(isinstance(x, Lookup) for x in values)
    if steps == {1} and is_small and long.typical >= target.vector_width:  # the stores are then interleaved
        return Arrangement([*outer, long], [], [short], stores, Lanes(long, target.vector_width))
    joined = Var("joined", long.size * short.size)
    width = min(target.vector_width, power_below(joined.typical))
    if plain.lanes.loop != short or plain.lanes.across or any(map(is_conditional, values)):
        return plain
    if width <= short.typical or width % short.typical:
        return plain
    stores = substitute_stores(stores, {long: joined // short.size, short: joined % short.size})
    return Arrangement([*outer, joined], [], [], stores, Lanes(joined, width))


def offsets_of(accesses: Sequence[Store | Read], largest_first: bool) -> list[Index]:
    return [each.index[0] for each in sorted(accesses, key=lambda each: -typical_count(each.tensor) * largest_first)]


def in_memory_order(loops: Sequence[Var], offsets: Sequence[Index]) -> list[Var]:
    """Outermost first, as the first offset that uses them has it."""
    return sorted(loops, key=lambda loop: [-spacing(offset, loop) for offset in offsets])
