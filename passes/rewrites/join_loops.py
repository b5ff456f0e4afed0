"""Scans of one length that do not need each other become one, as the two directions of a recurrent layer do.

A small trip is mostly waiting, which they then share.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from axfuse.graph.index import counters
from axfuse.graph.lengths import Size, Trip, bind
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.loops import Carried, Handover, Repeat, Result, scopes
from axfuse.graph.primitives.views import View, view
from axfuse.graph.tensor import Op, Tensor, sizes, typical_count
from axfuse.graph.walk import in_order, readers, replace_nodes
from axfuse.passes.analysis.access import beneath_views
from axfuse.passes.context import BEYOND_CACHE, Context

_MOST_TOGETHER = 4
_SMALL_FOR_A_CPU, _SMALL_FOR_A_GPU = 2**12, 2**18  # elements


def join_loops(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    nodes = in_order(roots)
    loops = [node for node in nodes if isinstance(node.op, Repeat)]
    if len(loops) < 2:
        return roots, 0
    inside, read_by, turns = scopes(nodes), readers(nodes), _loops_awaited(nodes)
    bodies: dict[Trip, list[Tensor]] = defaultdict(list)
    for node in nodes:
        for trip in inside[node]:
            bodies[trip].append(node)
    alike: dict[Hashable, list[Tensor]] = defaultdict(list)
    for loop in loops:
        op = _op(loop)
        if not op.guarded and _is_small(bodies[op.trip], context):
            alike[turns[loop], op.trip.limit, inside[loop]].append(loop)
    instead: dict[Tensor, Tensor] = {}
    teams = [
        same[at : at + _MOST_TOGETHER] for same in alike.values() for at in range(0, len(same) - 1, _MOST_TOGETHER)
    ]
    for team in teams:
        instead |= _joined(team, bodies, read_by)
    return (replace_nodes(roots, instead), len(teams)) if teams else (roots, 0)


def _op(loop: Tensor) -> Repeat:
    assert isinstance(loop.op, Repeat)
    return loop.op


def _loops_awaited(nodes: Sequence[Tensor]) -> dict[Tensor, int]:
    """The most on any way to each node. Loops with equal counts cannot need each other."""
    counts: dict[Tensor, int] = {}
    for node in nodes:
        counts[node] = max(map(counts.__getitem__, node.inputs), default=0) + isinstance(node.op, Repeat)
    return counts


def _is_small(body: Sequence[Tensor], context: Context) -> bool:
    """It holds no loop and no large value. On a CPU, one core's cache has room for all that its products read."""
    if any(isinstance(node.op, Repeat) for node in body):
        return False
    largest = max((typical_count(node) for node in body if not isinstance(node.op, View)), default=0)
    if not context.target.has.caches:
        return largest <= _SMALL_FOR_A_GPU
    read = {beneath_views(x) for node in body if isinstance(node.op, Contract) for x in node.inputs}
    return largest <= _SMALL_FOR_A_CPU and sum(map(typical_count, read)) <= BEYOND_CACHE * 3 // 4


def _joined(
    team: Sequence[Tensor], bodies: Mapping[Trip, Sequence[Tensor]], read_by: Mapping[Tensor, Sequence[Tensor]]
) -> dict[Tensor, Tensor]:
    """The others' handovers and results get keys after the first's."""
    trip, ends, moved, shifts = _op(team[0]).trip, list(team[0].inputs), dict[Tensor, Tensor](), {}
    for loop in team[1:]:
        shifts[loop] = shift = 1 + max(x.op.key for x in ends if isinstance(x.op, Handover))
        moved |= _moved(_op(loop).trip, trip, shift, bodies)
        for end in loop.inputs:
            assert isinstance(end.op, Handover)
            ends.append(moved[end] if end.op.trip else _like(end, replace(end.op, key=end.op.key + shift), end.inputs))
    whole = _like(team[0], replace(_op(team[0]), handovers=len(ends)), ends)
    instead = {team[0]: whole}
    for loop, shift in shifts.items():
        for old in read_by[loop]:
            assert isinstance(old.op, Result)
            new = _like(old, replace(old.op, key=old.op.key + shift), [whole])
            if old.op.stacked and _op(loop).trip.reverse != trip.reverse:
                position, *others = counters(sizes(old))
                new = view(new, old.axes, [sizes(old)[0] - 1 - position, *others])
            instead[old] = new
    return instead


def _moved(old: Trip, new: Trip, shift: int, bodies: Mapping[Trip, Sequence[Tensor]]) -> dict[Tensor, Tensor]:
    """Each node of a body, as one of another loop."""
    position: Size = new if old.reverse == new.reverse else (new.limit or 0) - 1 - new
    moved: dict[Tensor, Tensor] = {}
    for node in bodies[old]:
        op = node.op
        if isinstance(op, Carried | Handover) and op.trip == old:
            op = replace(op, trip=new, key=op.key + shift)
        else:
            op = op.bind(lambda size: bind(size, {old: position}))
        moved[node] = _like(node, op, [moved.get(x, x) for x in node.inputs])
    return moved


def _like(node: Tensor, op: Op, inputs: Sequence[Tensor]) -> Tensor:
    return Tensor(op, inputs, node.axes, node.dtype, node.origin)
