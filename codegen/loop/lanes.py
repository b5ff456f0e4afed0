"""Choosing the loop that vectors run along."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from axfuse.codegen.emit.block import lane_of, whole_vectors
from axfuse.codegen.emit.loops import all_forms
from axfuse.graph.dtypes import DType
from axfuse.graph.index import Guard, Index, Var, assign, counter
from axfuse.graph.lengths import typical
from axfuse.passes.analysis.inverse import typical_extent
from axfuse.passes.lowered.values import Apply, Choose, Lookup, Read, Store, walk
from axfuse.passes.target import Target

_HEAVY, _FEW = 48, 64  # so much work for each result, on so few work-items of a unit, is done sooner by more of them
_WAYS, _WAY_BYTES = 8, 4096  # of a CPU's first-level cache


class Lanes(NamedTuple):
    loop: Var | None = None
    width: int = 1
    across: Var | None = None  # a second loop, along which some reads are contiguous
    masked: bool = False  # lanes may differ in a guard, which takes a lot of code
    transposes: bool = False  # those reads are loaded as vectors, and transposed in registers


class _Traffic(NamedTuple):
    offset: Index
    dtype: DType
    weight: float
    read: bool


def choose_lanes(
    outer: Sequence[Var], inner: Sequence[Var], stores: Sequence[Store], target: Target, unrolled: Sequence[Var]
) -> Lanes:
    values = walk(store.value for store in stores)

    def weight(offset: Index) -> float:
        return 1 if not inner or offset.variables.intersection(inner) else 1 / typical_extent(inner)

    traffic = [_Traffic(v.index[0], v.dtype, weight(v.index[0]), True) for v in values if isinstance(v, Read)]
    traffic += [_Traffic(s.index[0], s.tensor.dtype, 2 * weight(s.index[0]), False) for s in stores]
    guards = [guard for value in values if isinstance(value, Choose) for guard in value.guards]
    fixed = [guard.position for store in stores for guard in store.guards]  # lanes are stored all or none
    lookups = [value for value in values if isinstance(value, Lookup)]
    picks = all_forms(value.operands[0] for value in lookups)
    loops = [x for x in (*reversed(inner), *reversed(outer)) if not any(x in form.variables for form in fixed)]
    if not loops:
        return Lanes()

    def edges(loop: Var, width: int) -> list[Index]:
        at: dict[Index, Index] = {loop: counter("step", loop.size // width) * width + lane_of(width)}
        forms = {whole_vectors(Guard(g.position.substitute(at), g.length), width).position for g in guards}
        return [form for form in forms if lane_of(width) in form.variables]

    def is_masked(loop: Var, width: int) -> bool:
        return bool(edges(loop, width)) or any(loop in form.variables for form in picks)

    def share_taken_apart(loop: Var, width: int) -> float:
        """Of the vectors, which lie across an edge."""
        found = edges(loop, width)
        if any(loop in form.variables for form in picks) or any(x.stride(lane_of(width)) is None for x in found):
            return 1
        return min(len(found) * width / loop.typical, 1)

    if target.has.work_groups:
        # Neighbouring work-items take neighbouring steps, so this loop decides whether accesses coalesce.
        loop = min(loops, key=lambda loop: sum(each.weight * _spread(each.offset, loop) for each in traffic))
        streams = [each for each in traffic if each.weight >= 1 and each.offset.variables.issuperset(loops[-1:])]
        large = [each.dtype.itemsize for each in streams if loop in each.offset.variables]
        widths = [2] if unrolled else [8, 4, 2] if max(large, default=4) <= 2 else [4, 2]
        # Even with gathered reads, a work-item with several elements shares its index arithmetic among them.
        width = next((n for n in widths if loop.size % n == 0 and not any(loop in f.variables for f in picks)), 1)
        burden = sum(value.op.cost for value in values if isinstance(value, Apply))
        while width > 1 and burden >= _HEAVY and not inner and typical_extent(outer) < _FEW * width * target.units:
            width //= 2
    else:
        work = sum(value.op.cost for value in values if isinstance(value, Apply)) / 2

        def cost(loop: Var, width: int) -> float:
            lanes = min(width, 8)
            moves = sum(each.weight / (lanes if each.offset.stride(loop) in (0, 1) else 1) for each in traffic)
            short = len(inner) > 0 and loop in inner and 12 / typical_extent(inner)  # adding up the lanes at the end
            by_lane = (x for x in lookups if any(loop in form.variables for form in all_forms(x.operands[:1])))
            moves += sum(max(map(weight, all_forms([lookup]))) for lookup in by_lane)
            whole = moves + work / lanes
            return whole + min(share_taken_apart(loop, width) * guarded_steps, whole) + short

        guarded_steps = len(walk(value for value in values if isinstance(value, Choose)))
        options = [(loop, max(n for n in (2, 4, 8, 16) if n <= loop.typical)) for loop in loops]
        options += [(x, n) for x, most in options for n in (8, 4) if n < most and x.size % n == 0 and edges(x, most)]
        loop, width = min(options, key=lambda option: cost(*option))
        short_of_registers = unrolled and not _evict_each_other(traffic, unrolled)
        width = min(width, target.vector_width * (1 if short_of_registers or is_masked(loop, width) else 2))
    if inner or width < 4 or unrolled:
        return Lanes(loop, width, masked=is_masked(loop, width))
    strided = [each.offset for each in traffic if each.read and each.offset.stride(loop) not in (0, 1)]
    square = min(width, 4 if target.has.work_groups else 8)
    crossing = [loop for loop in loops if any(offset.stride(loop) == 1 for offset in strided)]
    if crossing and not guards:
        transposes = crossing[0].size % square == 0
        return Lanes(loop, square if transposes else width, crossing[0], transposes=transposes)
    return Lanes(loop, width, masked=target.has.work_groups and is_masked(loop, width))


def _evict_each_other(traffic: Sequence[_Traffic], unrolled: Sequence[Var]) -> bool:
    """Whether more accesses share a set of the cache than it has ways. Each then has to use up its line at once."""
    steps = [assign(unrolled, at) for at in itertools.product(*(range(loop.typical) for loop in unrolled))]
    places = {(each.offset.substitute(at), each.dtype.itemsize) for each in traffic for at in steps}
    sets = Counter((x.terms, x.constant * size % _WAY_BYTES) for x, size in places if isinstance(x.constant, int))
    return max(sets.values(), default=0) > _WAYS


def _spread(offset: Index, loop: Var) -> float:
    stride = offset.stride(loop)
    return 3 if stride is None else 1.5 if stride == 0 else min(abs(typical(stride)), 8) + 4 / loop.typical
