"""Whether one group can run inside another's loops, and the group that does both."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from axfuse.graph.dtypes import HALVES
from axfuse.graph.index import Index, Var, needed
from axfuse.graph.primitives.accumulation import Accumulate
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.loops import Repeat
from axfuse.graph.primitives.sorting import Lowest, MergeRuns
from axfuse.graph.primitives.suppression import Suppress
from axfuse.graph.tensor import typical_count
from axfuse.passes.analysis.access import LONGEST_INDEX
from axfuse.passes.analysis.inverse import extent, invert, variables
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.context import BEYOND_CACHE
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.attention import Attention
from axfuse.passes.lowered.attention_gradient import AttentionGradient
from axfuse.passes.lowered.packed import Packed, PackedProduct
from axfuse.passes.lowered.values import (
    Read,
    Store,
    Total,
    Value,
    is_conditional,
    plain_reads,
    reads,
    substitute_stores,
    transform,
    walk,
)
from axfuse.passes.lowered.winograd import Winograd
from axfuse.passes.target import Target
from axfuse.passes.tiling.choice import TensorTile

_DEEPEST = 80
_MOST_NODES = 256
_MOST_TOTALS = 6
_WITH_EPILOGUES = Contract | PackedProduct | Winograd | Attention | MergeRuns | Accumulate


class Refusal(Exception):
    """Why a guest does not join a host, worded as the reason of a `Boundary`."""


def check_kinds(host: Group, guest: Group) -> None:
    """Refuses what no arrangement of loops could mend."""
    if host.hoisted and not guest.hoisted:
        raise Refusal("runs in every call, and that kernel only after a variable has changed")
    if guest.hoisted and not host.hoisted:
        raise Refusal("runs only after a variable has changed, and that kernel in every call")
    if host.late != guest.late:
        raise Refusal("is not on that kernel's side of the call's success, for which an update in place has to wait")
    if host.scope != guest.scope:
        raise Refusal("is not in the same loop or branch as that kernel")
    if host.round != guest.round:
        raise Refusal("waits for other lengths to be read back than that kernel does")
    if guest.unrolled or guest.anchor is not None:
        raise Refusal(f"is {_kind(guest)}, which always starts a kernel of its own")
    if host.anchor is not None and not isinstance(host.anchor.op, _WITH_EPILOGUES):
        raise Refusal(f"would have to follow {_kind(host)}, whose results are not final until that kernel ends")
    if _is_tiled(host) and guest.inner:
        raise Refusal(f"is a reduction, and that kernel is {_kind(host)}, which has only one tile at hand at a time")
    if host.stencil and guest.inner:
        raise Refusal("is a reduction, and that kernel is a sliding window, which has no loop to reduce in")
    if guest.stencil and not host.stencil:
        raise Refusal("is a sliding window, which only joins a kernel that is a sliding window too")


def _kind(tiled: Group) -> str:
    if tiled.anchor is None:
        return "a Winograd transform"
    kinds = {
        Contract: "a contraction",
        PackedProduct: "a contraction",
        Winograd: "a contraction",
        Attention: "an attention",
        AttentionGradient: "an attention's gradient",
        Repeat: "a loop",
        Accumulate: "a running total",
        MergeRuns: "a step of a sort",
        Lowest: "a search for the lowest ranks",
        Suppress: "a suppression of boxes",
    }
    return kinds.get(type(tiled.anchor.op), "a scatter")


def check_size(host: Group, guest: Group, target: Target) -> None:
    if len(host.nodes) + len(guest.nodes) > _MOST_NODES:
        raise Refusal(f"would make that kernel longer than {_MOST_NODES} ops")
    most_buffers = min(target.max_arguments // 2 - 1, 48)  # a buffer comes with an offset
    if len({*host.inputs, *host.outputs, *guest.inputs}) >= most_buffers:
        raise Refusal("would give that kernel too many arguments")


def merge(host: Group, guest: Group, target: Target) -> Group:
    """`host` with the one store of `guest` added. The caller has checked their kinds, and ruled out a cycle."""
    check_size(host, guest, target)
    if target.has.caches and host.anchor is not None and isinstance(host.anchor.op, MergeRuns):
        raise Refusal("would lose its vectors in that kernel, which is a step of a sort")
    if (
        target.has.caches
        and not host.hoisted
        and any(isinstance(x.op, Packed) for x in (*host.outputs, *guest.outputs))
    ):
        raise Refusal("stays apart from that kernel, since one of them packs an operand, in an order of its own")
    if host.inner and guest.inner:
        refusal = Refusal("is a reduction, and that kernel already reduces in other loops")
    else:
        refusal = Refusal("has loops that do not match that kernel's one for one, as after a broadcast or a slice")
    for placed, store in _placements(host, guest):
        try:
            stores = [*placed.stores, connect(placed.stores, store)]
        except Refusal as reason:
            refusal = reason
            continue
        if stores[-1].value.depth > _DEEPEST:
            raise Refusal(f"would make a chain of over {_DEEPEST} steps in that kernel")
        if any(form.mentions > LONGEST_INDEX for value in walk([store.value]) for form in value.forms):
            raise Refusal("would need too long an index in that kernel")
        if placed.inner and _totals(stores) > _MOST_TOTALS:
            raise Refusal(f"would give that kernel more than {_MOST_TOTALS} reductions")
        if target.has.caches and _scatters(host, store):
            raise Refusal("has a layout that would spread each tile of that kernel over many cache lines")
        if _turns_filter_gradient(host, store):
            raise Refusal("has a layout that runs across that kernel's tiles, which would cost it its bulk copies")
        if target.has.caches and host.inner and _transposes(placed, store):
            raise Refusal("has a layout that runs across the rows of that kernel's reduction")
        return replace(placed, stores=stores, nodes=list(dict.fromkeys([*host.nodes, *guest.nodes])))
    raise refusal


def _is_tiled(group: Group) -> bool:
    return group.anchor is not None or group.unrolled


def _scatters(host: Group, store: Store) -> bool:
    """Whether an epilogue has a large tensor that is contiguous along neither side of a tile, as a filter may be."""
    if host.anchor is None or not isinstance(host.anchor.op, Contract | Winograd):
        return False
    accesses: list[Read | Store] = [store, *reads([store.value])]
    if isinstance(host.anchor.op, Winograd):  # its vectors always run along the filters
        whole = (each for each in accesses if typical_count(each.tensor) >= typical_count(store.tensor))
        return any(_innermost(each).isdisjoint(_innermost(host.stores[0])) for each in whole)
    least = max(typical_count(host.anchor), BEYOND_CACHE)
    if not (large := [each for each in accesses if typical_count(each.tensor) >= least]):
        return False
    nest = LoopNest(host.anchor)
    sides = [loop for side in (nest.rows, nest.columns) for loop in variables(nest.at(side))[-1:]]
    return not _innermost(host.stores[0]).isdisjoint(sides) and any(_innermost(x).isdisjoint(sides) for x in large)


def _turns_filter_gradient(host: Group, store: Store) -> bool:
    if host.anchor is None or not isinstance(op := host.anchor.op, Contract) or not op.filter_gradient:
        return False
    in_bulk = isinstance(op.tile, TensorTile) and bool(op.tile.bulk) and host.anchor.inputs[0].dtype in HALVES
    return in_bulk and _innermost(store).isdisjoint(_innermost(host.stores[0]))


def _transposes(host: Group, store: Store) -> bool:
    """Whether `store` is large, and is contiguous along no loop that the host's large operands are."""
    large = [read for read in plain_reads(host.values) if typical_count(read.tensor) >= BEYOND_CACHE]
    across = all(_innermost(read).isdisjoint(_innermost(store)) for read in large)
    return bool(large) and across and typical_count(store.tensor) >= BEYOND_CACHE


def _innermost(access: Read | Store) -> frozenset[Var]:
    return next((form.variables for form in reversed(access.index) if form.terms), frozenset())


def _totals(stores: Iterable[Store]) -> int:
    return sum(isinstance(value, Total) for value in walk(store.value for store in stores))


def _placements(host: Group, guest: Group) -> Iterator[tuple[Group, Store]]:
    """Ways to put both on one set of loops, under which every element of the guest is visited once."""
    host_loops, guest_loops = (*host.outer, *host.inner), (*guest.outer, *guest.inner)
    if set(host_loops) == set(guest_loops) and not _is_tiled(host):
        if not guest.inner or host.inner == guest.inner:
            yield host, guest.stores[0]
        elif not host.inner:
            yield replace(host, outer=guest.outer, inner=guest.inner), guest.stores[0]

    written = {store.tensor: store for store in host.stores}
    shared = {} if _is_tiled(host) else {read.tensor: read for read in plain_reads(host.values)}
    for read in sorted(
        plain_reads(guest.values), key=lambda read: (read.tensor not in written, -typical_count(read.tensor))
    ):
        pivot = written.get(read.tensor) or shared.get(read.tensor)
        if pivot is None:
            continue
        if guest.inner and not host.inner:
            solution = _one_for_one(host_loops, pivot.index, guest_loops, read.index)
            if solution is not None:
                stores = substitute_stores(host.stores, solution)
                yield replace(host, outer=guest.outer, inner=guest.inner, stores=stores), guest.stores[0]
        elif _is_tiled(host) and isinstance(pivot, Store):
            yield from ((host, store) for store in _as_epilogue(guest, read, pivot))
        else:
            levels = [host_loops] if guest.inner else [host_loops, host.outer]
            for solution in (_one_for_one(guest_loops, read.index, level, pivot.index) for level in levels):
                if solution is not None and (not guest.inner or _keeps_levels(solution, guest, host)):
                    yield host, substitute_stores(guest.stores, solution)[0]


def _one_for_one(
    loops: tuple[Var, ...], index: tuple[Index, ...], other_loops: tuple[Var, ...], other_index: tuple[Index, ...]
) -> dict[Index, Index] | None:
    """`loops` as forms over `other_loops`, if both indices visit the same elements, each once."""
    if extent(loops) != extent(other_loops):
        return None
    if any(not form.variables.issubset(other_loops) for form in other_index):
        return None
    inverse = invert(loops, index, other_index)
    if inverse.free or inverse.guards or invert(other_loops, other_index, index).free:
        return None
    return inverse.solution


def _keeps_levels(solution: dict[Index, Index], guest: Group, host: Group) -> bool:
    levels = ((guest.outer, host.outer), (guest.inner, host.inner))
    return all(solution[loop].variables.issubset(theirs) for own, theirs in levels for loop in own)


def _as_epilogue(guest: Group, read: Read, pivot: Store) -> Iterator[Store]:
    """An epilogue may skip some of the contraction's elements, as long as whole vectors go together."""
    inverse = invert(guest.outer, read.index, pivot.index)
    innermost = _innermost(pivot)
    if not inverse.free and all(guard.position.variables.isdisjoint(innermost) for guard in inverse.guards):
        (store,) = substitute_stores(guest.stores, inverse.solution)
        guards = needed([*pivot.guards, *inverse.guards])
        yield Store(store.tensor, store.index, store.value, guards)


def connect(stores: list[Store], store: Store) -> Store:
    """`store` with its reads of the host's results replaced by their values."""
    written = {each.tensor: each for each in stores}
    conditional = [value for value in walk([store.value]) if is_conditional(value)]
    if conditional and any(read.tensor in written for read in reads(conditional)):
        raise Refusal("reads that kernel's result through padding, a concatenation or a lookup")

    def connected(value: Value) -> Value:
        if not isinstance(value, Read) or value.tensor not in written:
            return value
        source = written[value.tensor]
        if value.index != source.index or not set(source.guards) <= set(store.guards):
            raise Refusal("needs elements that other work-items of that kernel compute")
        return source.value

    return Store(store.tensor, store.index, transform([store.value], connected)[0], store.guards)
