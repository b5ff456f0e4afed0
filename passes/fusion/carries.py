"""Scatters that lead from a loop's carry to its next value write into the carry, once all else has read it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from axfuse.graph.primitives.loops import Carried, Repeat, Role, Scope, handovers
from axfuse.graph.tensor import Op, Tensor
from axfuse.graph.walk import post_order
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.values import reads
from axfuse.passes.rewrites.sparse_updates import ScatterOver


def mark_carries(groups: Sequence[Group]) -> list[Group]:
    """Gives the groups that are still needed. Where a carry has to stay as it is, the scatters copy it."""
    if not any(group.anchor is not None and type(group.anchor.op) is ScatterOver for group in groups):
        return list(groups)
    flow = _Flow(groups)
    for loop in groups:
        if loop.anchor is None or not isinstance(op := loop.anchor.op, Repeat):
            continue
        firsts = handovers(loop.anchor, Role.FIRST)
        for key, end in handovers(loop.anchor, Role.NEXT).items():
            # The first value is overwritten too, so each run of the loop needs its own.
            owns_first = flow.read_by[firsts[key]] == [loop] and flow.made_by[firsts[key]].scope == loop.scope
            if owns_first and (chain := _chain(end, Carried(op.trip, key))):
                flow.overwrite(chain, end, loop.scope | {op.trip})
    return [group for group in groups if group.outputs]


def _chain(end: Tensor, carried: Op) -> list[Tensor]:
    """The carry and the scatters that lead from it to `end`, or nothing."""
    chain = [end.inputs[0]]
    while isinstance(chain[0].op, ScatterOver):
        chain.insert(0, chain[0].inputs[0])
    return chain if len(chain) > 1 and chain[0].op == carried else []


class _Flow:
    def __init__(self, groups: Sequence[Group]) -> None:
        self.made_by = {x: group for group in groups for x in group.outputs}
        self.read_by: dict[Tensor, list[Group]] = defaultdict(list)
        for group in groups:
            for x in group.inputs:
                self.read_by[x].append(group)

    def overwrite(self, chain: Sequence[Tensor], end: Tensor, scope: Scope) -> None:
        writers, copier = [self.made_by[x] for x in chain[1:]], self.made_by[end]
        for writer, old in zip(writers, chain):
            others = [group for group in self.read_by[old] if group is not writer]
            before = post_order(others, lambda group: [self.made_by[x] for x in group.inputs if x in self.made_by])
            in_inner_loop = not all(group.scope <= scope for group in others)
            if in_inner_loop or writer in before or any(read.tensor is old for read in reads(writer.operands)):
                for undone in writers:
                    undone.follows = []
                return
            writer.follows = [x for group in others for x in group.outputs]
        for writer in writers:
            writer.overwrites_carry = True
        copier.stores = [store for store in copier.stores if store.tensor is not end]
        writers[-1].results.append(end)
        self.made_by[end] = writers[-1]
