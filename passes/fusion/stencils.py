"""A reduction over a short sliding window, written out term by term: pooling, depthwise convolution, LRN, resampling.

Without inner loops, a kernel can take several neighbouring results at once, and share what their windows have alike.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from axfuse.graph.index import Index, Var, assign
from axfuse.graph.lengths import product, typical
from axfuse.graph.primitives import scalar
from axfuse.graph.tensor import Tensor, sizes, typical_count
from axfuse.passes.analysis.access import Contiguous, own_loops
from axfuse.passes.analysis.inverse import divisions, extent, invert
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.exchange import Exchange
from axfuse.passes.lowered.values import (
    Apply,
    Literal,
    Lookup,
    Read,
    Store,
    Total,
    Value,
    reads,
    substituted,
    transform,
    walk,
)

MOST_TERMS = 49
_MOST_VALUES = 400
_DEEPEST = 64
_LONGEST_STRIDE = 4
_SPARE_WORK = 80  # additions that cost less than writing an element and reading it again


def as_stencil(group: Group) -> Group:
    """`group` without its inner loops, if they are a short window."""
    terms = extent(group.inner)
    total = group.stores[0].value if group.stores else None
    if not isinstance(total, Total) or not group.outer or not isinstance(terms, int) or not 1 < terms <= MOST_TERMS:
        return group
    values = walk(total.operands)
    if terms * len(values) > _MOST_VALUES or any(isinstance(value, Lookup) for value in values):
        return group
    windows = [form for read in reads(values) for form in read.index if _slides(form, group)]
    slides = all(any(tap in form.variables for form in windows) for tap in group.inner)
    if not (slides or _lanes_share_terms(values, group)) or not _suits_vectors(group.outer[-1], windows):
        return group
    store = replace(group.stores[0], value=_written_out(total, group.inner))
    return replace(group, inner=(), stores=[store], stencil=True)


def _slides(form: Index, group: Group) -> bool:
    steps = [abs(typical(step)) for atom, step in form.terms if not atom.variables.isdisjoint(group.outer)]
    return not form.variables.isdisjoint(group.inner) and min(steps, default=math.inf) <= _LONGEST_STRIDE


def _lanes_share_terms(values: Sequence[Value], group: Group) -> bool:
    """Whether neighbouring results read the very same elements, as those in one block of a cumulative sum do."""
    used = [frozenset().union(*(form.variables for form in read.index)) for read in reads(values)]
    return all(group.outer[-1] not in loops for loops in used if not loops.isdisjoint(group.inner))


def _suits_vectors(innermost: Var, windows: Sequence[Index]) -> bool:
    """Where the window slides along a vector, each group of four lanes must meet the edges and the phases alike."""
    if not any(innermost in form.variables for form in windows):
        return innermost.typical >= 4
    periods = [divisor for operand, divisor in divisions(windows) if innermost in operand.variables]
    return innermost.size % 4 == 0 and all(4 % period == 0 for period in periods)


def _written_out(total: Total, taps: Sequence[Var]) -> Value:
    """The same arithmetic as the loop's, in the same order."""
    dtype, op = total.dtype, total.op
    result: Value = Literal(dtype, (), op.identity(dtype))
    for at in itertools.product(*(range(tap.typical) for tap in taps)):
        (term,) = substituted(total.operands, assign(taps, at))
        if total.sums_products:
            result = Apply(dtype, (*term.operands, result), scalar.FMA)
        else:
            result = Apply(dtype, (result, term), op.combine)
    return result


def recomputing(group: Group, producer: Group) -> Group:
    """The stencil `group`, computing again what it would read from the stencil `producer`, if that is cheaper."""
    if not (group.stencil and producer.stencil) or group.hoisted != producer.hoisted:
        return group
    for store in producer.stores:
        taken = [read for read in reads(group.values) if read.tensor is store.tensor]
        if taken and _is_cheaper_again(store, taken, group) and (value := at_own_loops(store, producer)):
            (whole,) = transform(group.values, lambda each, x=store.tensor, value=value: inlined(each, x, value))  # type: ignore[misc]
            if whole.depth <= _DEEPEST and len(walk([whole])) <= _MOST_VALUES:
                nodes = [node for node in producer.nodes if node not in set(group.nodes)]
                group = replace(group, stores=[replace(group.stores[0], value=whole)], nodes=[*nodes, *group.nodes])
    return group


def _is_cheaper_again(store: Store, taken: Sequence[Read], group: Group) -> bool:
    tensor, values = store.tensor, walk([store.value])
    if store.guards or isinstance(tensor.op, Exchange) or any(isinstance(value, Lookup) for value in values):
        return False
    if isinstance(tensor.op, Contiguous) and tensor.op.purpose:
        return False
    if _bytes({read.tensor for read in reads(values)}) > 2 * _bytes([tensor]):
        return False
    moving = [axis for axis in range(len(tensor.axes)) if len({read.index[axis] for read in taken}) > 1]
    repeats = len(taken) * typical_count(group.stores[0].tensor) / typical_count(tensor)
    # Neighbours along one outer axis share most of their work. Lanes of a vector share none.
    shared = len(moving) == 1 and product(sizes(tensor)[moving[0] + 1 :]) != 1
    work = sum(value.op.cost for value in values if isinstance(value, Apply))
    return work * (repeats - 1) / (4 if shared else 1) <= _SPARE_WORK


def at_own_loops(store: Store, group: Group) -> Value | None:
    """The stored value, as a function of the position in its tensor."""
    inverse = invert(group.outer, store.index, own_loops(store.tensor))
    return None if inverse.free or inverse.guards else substituted([store.value], inverse.solution)[0]


def inlined(read: Value, tensor: Tensor, value: Value) -> Value:
    if isinstance(read, Read) and read.tensor is tensor:
        return substituted([value], assign(own_loops(tensor), read.index))[0]
    return read


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(typical_count(tensor) * tensor.dtype.itemsize for tensor in tensors)
