"""Scatters that lead from a loop's carry to its next value write into the carry, once all else has read it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from axfuse.graph.primitives.loops import Carried, Handover, Repeat, Role, Scope, handovers
from axfuse.graph.tensor import Tensor
from axfuse.graph.walk import post_order
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.values import reads
from axfuse.passes.rewrites.sparse_updates import ScatterOver


def scattered_versions(end: Tensor) -> list[Tensor]:
    """If `end` is a next value that only scatters lead to: the carry, and then those. The last is written as `end`."""
    op = end.op
    if not isinstance(op, Handover) or op.role is not Role.NEXT or op.trip is None:
        return []
    versions = [end.inputs[0]]
    while isinstance(versions[0].op, ScatterOver):
        versions.insert(0, versions[0].inputs[0])
    return versions if len(versions) > 1 and versions[0].op == Carried(op.trip, op.key) else []


def mark_carries(groups: Sequence[Group]) -> list[Group]:
    """Gives the groups in an order in which they can still run. Where a carry has to stay, the scatters copy it."""
    if not any(group.anchor is not None and type(group.anchor.op) is ScatterOver for group in groups):
        return list(groups)
    flow = _Flow(groups)
    for loop in groups:
        if loop.anchor is None or not isinstance(op := loop.anchor.op, Repeat):
            continue
        firsts = handovers(loop.anchor, Role.FIRST)
        for key, end in handovers(loop.anchor, Role.NEXT).items():
            # The first value is overwritten too, so each run of the loop needs its own.
            first, versions = firsts[key], scattered_versions(end)
            if versions and flow.read_by[first] == [loop] and flow.made_by[first].scope == loop.scope:
                flow.overwrite(versions, loop.scope | {op.trip})
    return post_order(groups, flow.sources)


class _Flow:
    def __init__(self, groups: Sequence[Group]) -> None:
        self.made_by = {x: group for group in groups for x in group.outputs}
        self.read_by: dict[Tensor, list[Group]] = defaultdict(list)
        for group in groups:
            for x in group.inputs:
                self.read_by[x].append(group)

    def sources(self, group: Group) -> list[Group]:
        return [self.made_by[x] for x in group.inputs if x in self.made_by]

    def overwrite(self, versions: Sequence[Tensor], scope: Scope) -> None:
        writers = [self.made_by[x] for x in versions[1:]]
        is_safe = all(self._waits_for_readers(writer, old, scope) for writer, old in zip(writers, versions))
        for writer in writers:
            writer.overwrites_carry, writer.follows = is_safe, writer.follows * is_safe

    def _waits_for_readers(self, writer: Group, old: Tensor, scope: Scope) -> bool:
        """Makes it do so, unless one of them is itself, needs its result, or lies in an inner loop."""
        others = [group for group in self.read_by[old] if group is not writer]
        if any(read.tensor is old for read in reads(writer.operands)) or writer in post_order(others, self.sources):
            return False
        writer.follows = [x for group in others for x in group.outputs]
        return all(group.scope <= scope for group in others)
