"""Put kernels in the order that keeps the least memory alive."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence

from axfuse.graph.tensor import Tensor, typical_bytes
from axfuse.graph.walk import post_order
from axfuse.passes.fusion.groups import Group


def _sources(groups: Sequence[Group]) -> list[list[int]]:
    """For each kernel, the positions of those whose results it reads."""
    made_by = {tensor: number for number, group in enumerate(groups) for tensor in group.outputs}
    return [list(dict.fromkeys(made_by[x] for x in group.inputs if x in made_by)) for group in groups]


def schedule(groups: Sequence[Group], roots: Sequence[Tensor]) -> list[Group]:
    """Go depth first, but run a kernel as soon as it is ready if that frees no less than it takes."""
    sources, followers = _sources(groups), defaultdict(set)
    places = {number: place for place, number in enumerate(_shallowest_first(sources))}
    groups, sources = [groups[n] for n in places], [[places[source] for source in sources[n]] for n in places]
    for number, needed in enumerate(sources):
        for source in needed:
            followers[source].add(number)
    inputs = [group.inputs for group in groups]
    temporary = {tensor for group in groups for tensor in group.outputs} - set(roots)
    unread: dict[Tensor, set[int]] = defaultdict(set)
    for number, tensors in enumerate(inputs):
        for tensor in temporary.intersection(tensors):
            unread[tensor].add(number)

    def is_urgent(number: int) -> bool:
        freed = sum(typical_bytes(x) / len(unread[x]) for x in inputs[number] if x in temporary)
        return freed > 0 and freed >= sum(typical_bytes(x) for x in groups[number].outputs if x in temporary)

    waiting = {number: len(needed) for number, needed in enumerate(sources)}
    ready = [(1, number) for number, degree in waiting.items() if not degree]
    ordered: dict[int, Group] = {}
    while ready:
        _, number = heapq.heappop(ready)
        if number in ordered:
            continue
        ordered[number] = groups[number]
        affected = followers.pop(number, set())
        for follower in affected:
            waiting[follower] -= 1
        for tensor in temporary.intersection(inputs[number]):
            unread[tensor].remove(number)
            affected |= unread[tensor] if len(unread[tensor]) <= 2 else set()
        for other in affected:
            if not waiting[other]:
                heapq.heappush(ready, (0 if is_urgent(other) else 1, other))
    return list(ordered.values())


def _shallowest_first(sources: Sequence[Sequence[int]]) -> list[int]:
    """Finish the results with the shortest history first, so that each filter gradient follows its delta at once.

    Of a kernel's operands, the one with the longest history comes first, so that the quick ones do not wait for it.
    """
    depth: list[int] = []
    for needed in sources:
        depth.append(1 + max((depth[source] for source in needed), default=0))
    read = {source for needed in sources for source in needed}
    ends = sorted((number for number in range(len(sources)) if number not in read), key=depth.__getitem__)
    return post_order(ends, lambda number: sorted(sources[number], key=lambda source: -depth[source]))
