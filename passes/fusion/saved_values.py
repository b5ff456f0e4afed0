"""Which values the forward pass saves for the backward pass: a minimum cut through the maps, weighted by bytes.

What lies beyond the cut is computed again inside the kernels that read it, so no launch is added.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from axfuse.graph.primitives.leaves import Fill, Iota, Leaf
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor, typical_bytes, typical_count
from axfuse.graph.walk import post_order
from axfuse.passes.analysis.access import beneath_views
from axfuse.passes.context import BEYOND_CACHE
from axfuse.passes.fusion.tallies import wants_a_host

_WORK_FOR_A_BYTE = 4  # additions that surely cost less than a byte's trip to memory and back
_MOST_NODES = 256  # that are cut together, which bounds the time to plan
_WORTH_A_CUT = 2**22  # bytes that might be spared
_SOURCE, _SINK = "forward", "backward"

# For each node: the bytes that saving it moves, the numbers of its operands, and whether the backward pass reads it.
_Network = tuple[tuple[int, tuple[int, ...], bool], ...]


class _Cost(NamedTuple):
    """Of the backward pass, given what is saved."""

    nodes: list[Tensor]  # that it reads or computes
    saved: int  # bytes
    loaded: int  # bytes, if another kernel asks for each value
    work: int


def cheaper_to_save(nodes: Sequence[Tensor], stored: set[Tensor], settled: Collection[Tensor]) -> dict[Tensor, bool]:
    """For the maps that should change, whether to store them. Nothing that is `settled` can be computed again."""
    backward = backward_nodes(nodes)
    wanted = dict.fromkeys(x for node in nodes if node in backward for x in _large_operands(node) if x not in backward)
    if not wanted:
        return {}
    unmovable = _read_repeatedly(nodes, stored).union(settled)

    def sources(node: Tensor) -> list[Tensor]:
        return _large_operands(node) if isinstance(node.op, Map) and node not in unmovable else []

    linked: dict[Tensor, list[Tensor]] = defaultdict(list)
    for node in post_order(wanted, sources):
        for source in sources(node):
            linked[node].append(source)
            linked[source].append(node)
    changes: dict[Tensor, bool] = {}
    seen: set[Tensor] = set()
    for start in (node for node in linked if node not in seen):
        part = post_order([start], linked.__getitem__)
        seen.update(part)
        read_later = dict.fromkeys(x for x in part if x in wanted)
        changes |= _changes({node: sources(node) for node in part}, read_later, stored, unmovable)
    return changes


def backward_nodes(nodes: Sequence[Tensor]) -> set[Tensor]:
    """A gradient's maps of forward values alone do not count, since a forward kernel may compute them."""
    found: set[Tensor] = set()
    for node in nodes:
        starts = node.origin.gradient_of and node.inputs and not isinstance(node.op, (Map, View))
        if (starts and not node.op.transparent) or not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def _read_repeatedly(nodes: Sequence[Tensor], stored: set[Tensor]) -> set[Tensor]:
    """Through a window or a broadcast, so that they would be computed for each repeat."""
    found: set[Tensor] = set()
    only_padded = {node.inputs[0] for node in nodes if wants_a_host(node)}
    for node in reversed(nodes):
        repeats = isinstance(node.op, View) and typical_count(node) > typical_count(node.inputs[0])
        if (repeats and node not in only_padded) or (node in found and node not in stored):
            found.update(node.inputs)
    return found


def _large_operands(node: Tensor) -> list[Tensor]:
    bases = dict.fromkeys(map(beneath_views, node.inputs))
    return [x for x in bases if not isinstance(x.op, (Leaf, Fill, Iota)) and typical_count(x) >= BEYOND_CACHE]


def _changes(
    sources: Mapping[Tensor, Sequence[Tensor]], wanted: Collection[Tensor], stored: set[Tensor], unmovable: set[Tensor]
) -> dict[Tensor, bool]:
    if len(sources) > _MOST_NODES:
        return {}
    before = _cost(sources, wanted, stored)
    if sum(typical_bytes(node) for node in before.nodes if node in stored and sources[node]) < _WORTH_A_CUT:
        return {}
    numbers = {node: number for number, node in enumerate(sources)}
    # A value that is written in any case only has to be read.
    trips = {node: 1 if node in stored and node in unmovable else 2 for node in sources}
    network = tuple(
        (typical_bytes(node) * trips[node], tuple(map(numbers.__getitem__, sources[node])), node in wanted)
        for node in sources
    )
    cut = set(itertools.compress(sources, _minimum_cut(network)))
    after = _cost(sources, wanted, cut)
    spared = before.saved - after.saved
    if spared <= 0 or after.loaded - before.loaded > spared or after.work - before.work > _WORK_FOR_A_BYTE * spared:
        return {}
    return {node: node in cut for node in after.nodes if node not in unmovable}


def _cost(sources: Mapping[Tensor, Sequence[Tensor]], wanted: Collection[Tensor], saved: set[Tensor]) -> _Cost:
    def behind(starts: Collection[Tensor]) -> list[Tensor]:
        return post_order(starts, lambda node: () if node in saved else sources[node])

    nodes = behind(wanted)
    return _Cost(
        nodes,
        sum(map(typical_bytes, saved.intersection(nodes))),
        sum(typical_bytes(x) for start in wanted for x in saved.intersection(behind([start]))),
        sum(x.op.scalar.cost * typical_count(x) for x in nodes if x not in saved and isinstance(x.op, Map)),
    )


@lru_cache(maxsize=64)  # layers repeat
def _minimum_cut(network: _Network) -> tuple[bool, ...]:
    """Whether each node is saved. Of equal cuts, this is the one that leaves the least to be computed again."""
    import networkx  # it takes 0.16 s

    flow = networkx.DiGraph()  # an edge without a capacity cannot be cut
    flow.add_nodes_from([_SOURCE, _SINK])
    for number, (size, operands, is_wanted) in enumerate(network):
        flow.add_edge((number, "made"), (number, "read"), capacity=size)
        makers: list[object] = [(operand, "read") for operand in operands] or [_SOURCE]
        flow.add_edges_from((maker, (number, "made")) for maker in makers)
        if is_wanted:
            flow.add_edge((number, "read"), _SINK)
    _, (forward, backward) = networkx.minimum_cut(flow, _SOURCE, _SINK)
    return tuple((n, "made") in forward and (n, "read") in backward for n in range(len(network)))
