"""Updates that overwrite their variables, once the call has succeeded.

Their operands, such as a gradient, have to be kept until then, and are stored and loaded once more. So an update waits
only where it would otherwise need spare copies of twice their size, as momentum's does. A gradient that the ranks have
exchanged is kept in any case.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from axfuse.graph.primitives.leaves import Fill, Iota, Leaf, Placeholder
from axfuse.graph.primitives.loops import Result
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor, count, typical_bytes, typical_count
from axfuse.graph.walk import post_order, readers
from axfuse.passes.analysis.access import beneath_views
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.exchange import Exchange
from axfuse.passes.lowered.values import plain_reads, reads
from axfuse.passes.rewrites.sparse_updates import ScatterInPlace

_LARGE = 2**16  # elements that repay a launch
_LANES = 8  # a vector may not overlap the one before, so a variable should hold whole ones


class LateUpdates(NamedTuple):
    nodes: Collection[Tensor] = ()  # those that wait for the call's success
    operands: Collection[Tensor] = ()  # and what has to be stored for them


def keeps_vectors_in_place(x: Tensor) -> bool:
    """Or is too small for that to matter."""
    return isinstance(n := count(x), int) and (n % _LANES == 0 or n < _LARGE)


def late_updates(
    nodes: Sequence[Tensor], roots: Sequence[Tensor], updated: Collection[Tensor], outputs: int
) -> LateUpdates:
    """The first `outputs` of the roots go to the caller."""
    large = {x for x in updated if typical_count(x) >= _LARGE and keeps_vectors_in_place(x)}
    if not large:
        return LateUpdates()
    first, read_by = len(roots) - len(updated), readers(nodes)
    variable_of = dict(zip(roots[first:], updated))
    # These are not there any more, or not as they were, once the call has returned.
    fleeting = {*roots[:outputs], *(x for x in nodes if isinstance(x.op, (Placeholder, Result)))}
    fleeting |= {x for x in roots[outputs:first] if not isinstance(x.op, Exchange)}
    fleeting |= {variable for new, variable in variable_of.items() if isinstance(new.op, ScatterInPlace)}
    fleeting |= {new for new in variable_of if isinstance(new.op, Exchange)}
    late = _elementwise_tails(nodes, read_by, large, variable_of, fleeting)

    def neighbours(node: Tensor) -> list[Tensor]:
        return [x for x in (*node.inputs, *read_by[node]) if x in late or (x in large and node in late)]

    waiting, kept, seen = set[Tensor](), set[Tensor](), set[Tensor]()
    for start in (new for new in variable_of if new in late and new not in seen):
        connected = post_order([start], neighbours)
        seen.update(connected)
        members = late.intersection(connected)
        operands = {beneath_views(x, fleeting) for node in members for x in node.inputs if x not in late}
        computed = {x for x in operands if not isinstance(x.op, (Leaf, Fill, Iota, Exchange))}
        spare = sum(typical_bytes(new) for new in members if new in variable_of)
        if fleeting.isdisjoint(operands) and spare >= 2 * sum(map(typical_bytes, computed)):
            waiting |= members
            kept |= computed
    return LateUpdates(waiting, kept)


def _elementwise_tails(
    nodes: Sequence[Tensor],
    read_by: Mapping[Tensor, Sequence[Tensor]],
    variables: set[Tensor],
    variable_of: Mapping[Tensor, Tensor],
    fleeting: set[Tensor],
) -> set[Tensor]:
    """The maps that lead from `variables` to nothing but their next values, with those that only prepare an operand."""

    def is_step(node: Tensor, onward: set[Tensor]) -> bool:
        leads_on = variable_of[node] in variables if node in variable_of else node not in fleeting
        if not leads_on or not onward.issuperset(read_by[node]) or not isinstance(node.op, (Map, View)):
            return False
        return count(node) == count(node.inputs[0])

    tails: set[Tensor] = set()
    for node in reversed(nodes):
        if is_step(node, tails):
            tails.add(node)
    late: set[Tensor] = set()
    for node in nodes:
        if node in tails and any(x in late or x in variables for x in node.inputs):
            late.add(node)
    for node in reversed(nodes):
        if node in tails and read_by[node] and late.issuperset(read_by[node]):
            bases = {beneath_views(x, fleeting) for x in node.inputs if not isinstance(x.op, (Fill, Iota))}
            if fleeting.isdisjoint(bases) and sum(count(x) == count(node) for x in bases) == 1:
                late.add(node)
    return late


def mark_overwrites(groups: Sequence[Group], variable_of: Mapping[Tensor, Tensor]) -> None:
    """A late kernel overwrites a variable if no other late one reads it, and it reads only the elements it writes."""
    late = [group for group in groups if group.late]
    kernels_reading = Counter(x for group in late for x in group.inputs)
    for group in late:
        plain = set(plain_reads(group.values))
        for store in (store for store in group.stores if store.tensor in variable_of):
            variable = variable_of[store.tensor]
            own = [read for read in reads(group.values) if read.tensor is variable]
            if kernels_reading[variable] == bool(own) and all(x in plain and x.index == store.index for x in own):
                group.overwrites[variable] = store.tensor
