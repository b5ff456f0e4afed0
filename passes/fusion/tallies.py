"""A sum down the columns joins a kernel that reduces the same rows, as for the gradients of a norm's scale and bias.

That kernel then takes a run of rows at a time, and keeps a *tally* for each column as it goes.
"""

from __future__ import annotations

from collections import defaultdict

from axfuse.graph.index import assign, counter, flatten
from axfuse.graph.lengths import Size
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.tensor import Tensor, sizes, typical_bytes
from axfuse.graph.walk import post_order
from axfuse.passes.analysis.inverse import extent
from axfuse.passes.fusion.groups import Group
from axfuse.passes.fusion.merging import Refusal, check_kinds, check_size, connect
from axfuse.passes.lowered.values import Choose, Store, Tally, Value, substituted, transform
from axfuse.passes.target import Target


def wants_a_host(node: Tensor) -> bool:
    return _rows_of(node) is not None


def _rows_of(node: Tensor) -> Size | None:
    return node.op.rows if isinstance(node.op, Reduce) else None


def join_tallies(groups: list[Group], target: Target) -> list[Group]:
    """`groups` are in an order in which they can run, and so is the result."""
    guests = [group for group in groups if group.inner and wants_a_host(group.nodes[-1])]
    if not guests:
        return groups
    made_by = {x: group for group in groups for x in group.outputs}
    read_by: dict[Tensor, list[Group]] = defaultdict(list)
    for group in groups:
        for x in group.inputs:
            read_by[x].append(group)

    def sources(group: Group) -> list[Group]:
        return [made_by[x] for x in group.inputs if x in made_by]

    for guest in guests:
        shared: dict[Group, int] = defaultdict(int)
        for x in guest.inputs:
            for group in [*read_by[x], *([made_by[x]] if x in made_by else [])]:
                shared[group] += typical_bytes(x)
        for host in sorted((x for x in shared if x.inner and x not in guests), key=lambda x: -shared[x]):
            before_guest = post_order((x for x in sources(guest) if x is not host), sources)
            if host not in before_guest and guest not in post_order([host], sources) and _joined(host, guest, target):
                made_by[guest.outputs[0]] = host
                break
    return post_order((x for x in groups if x not in guests or made_by[x.outputs[0]] is x), sources)


def _without_idle_choice(value: Value) -> Value:
    return value.operands[0] if isinstance(value, Choose) and not value.guards else value


def _joined(host: Group, guest: Group, target: Target) -> bool:
    """Whether `host` now does the work of `guest`, whose terms have the axes part, row and column."""
    ((store,), node) = guest.stores, guest.nodes[-1]
    parts, run, columns = sizes(node.inputs[0])
    if host.anchor is not None or extent(host.inner) != columns or extent(host.outer) != _rows_of(node):
        return False
    if not isinstance(run, int) or len(guest.outer) != 2 or host.run not in (0, run):
        return False
    row, column = (flatten(loops, [loop.size for loop in loops]) for loops in (host.outer, host.inner))
    at = assign([*guest.outer, *guest.inner], [row // run, column, row % run])
    tally = Tally(node.dtype, tuple(transform(substituted(store.value.operands, at), _without_idle_choice)))
    try:
        check_kinds(host, guest)
        check_size(host, guest, target)
        host.stores = [*host.stores, connect(host.stores, Store(node, (counter("part", parts), column), tally))]
    except Refusal:
        return False
    host.run, host.nodes = run, list(dict.fromkeys([*host.nodes, *guest.nodes]))
    host.boundaries += guest.boundaries
    return True
