"""The exchanges between ranks, and the order that every rank keeps.

Ranks with uneven slices compile different kernels, so the order comes from the graph alone. An exchange's round is one
more than that of any exchange before it. Those that lead to no other, as gradients do, all belong to the last round,
and travel while the earlier rounds and the kernels between them run. So do gradients that are summed in pieces, in a
round that they share.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from axfuse.graph.errors import Error
from axfuse.graph.tensor import Tensor, with_op
from axfuse.graph.walk import in_order, rewrite
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.exchange import Exchange, rounds_awaited
from axfuse.passes.sharding.splits import Cuts


@dataclass(frozen=True)
class Collective(Exchange):
    turn: tuple[int, int] = (0, 0)  # its depth in the unsharded graph, and a serial number: the order within a round
    leisurely: bool = False  # it travels beside the others, in a lane of its own


@dataclass(frozen=True)
class AllReduce(Collective):
    """Becomes the sum of every rank's value."""

    @property
    def label(self) -> str:
        return "all_reduce"


@dataclass(frozen=True)
class InParts(Collective):
    cuts: Cuts = ()  # of the first axis


@dataclass(frozen=True)
class ReduceScatter(InParts):
    """Each rank's own part becomes that of the sum of every rank's value. The rest means nothing afterwards."""

    @property
    def label(self) -> str:
        return "reduce_scatter"


@dataclass(frozen=True)
class AllGather(InParts):
    """Each rank has filled in its own part, and receives the others."""

    @property
    def label(self) -> str:
        return "all_gather"


class Tangled(Error):
    """A pass has made an exchange depend on one of the same round or a later one."""


def collectives(roots: Sequence[Tensor]) -> list[tuple[Tensor, Collective]]:
    """In the order in which they start."""
    found = [(node, node.op) for node in in_order(roots) if isinstance(node.op, Collective)]
    return sorted(found, key=lambda pair: (pair[1].round, pair[1].turn))


def with_rounds(roots: Sequence[Tensor]) -> list[Tensor]:
    nodes = in_order(roots)
    leads_on: set[Tensor] = set()
    for node in reversed(nodes):
        if node in leads_on or isinstance(node.op, Collective):
            leads_on.update(node.inputs)
    rounds = _earliest_rounds(nodes, 0)
    if scattering := max((rounds[node] for node in nodes if isinstance(node.op, ReduceScatter)), default=0):
        rounds = _earliest_rounds(nodes, scattering)
    last = max(rounds.values(), default=0)

    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        if not isinstance(node.op, Collective):
            return None
        own = rounds[original] if original in leads_on else last
        return with_op(node, round=own, leisurely=own >= (scattering or last))

    return rewrite(roots, rule)[0]


def _earliest_rounds(nodes: Sequence[Tensor], scattering: int) -> dict[Tensor, int]:
    rounds: dict[Tensor, int] = {}
    for node in nodes:
        earliest = max((rounds[x] for x in node.inputs), default=0) + isinstance(node.op, Collective)
        rounds[node] = max(earliest, scattering) if isinstance(node.op, ReduceScatter) else earliest
    return rounds


def between_rounds(groups: Sequence[Group], roots: Sequence[Tensor]) -> list[list[Group]]:
    """The kernels in runs, so that a whole round is written before any of it is read. Few leave their given order.

    What the next round does not need, such as a filter gradient, runs while that round travels. So a rank that is
    ahead has work to do in place of waiting.
    """
    ops = [op for _, op in collectives(roots)]
    last = max((op.round for op in ops), default=0)
    first_leisurely = min((op.round for op in ops if op.leisurely), default=last)
    awaited = rounds_awaited(in_order(roots))
    inputs = {group: group.inputs for group in groups}

    due: dict[Tensor, int] = {}
    latest: dict[Group, int] = {}
    for group in reversed(groups):
        written = [x.op.round - 1 if isinstance(x.op, Exchange) else due.get(x, last) for x in group.outputs]
        latest[group] = min(written)
        due |= {x: min(due.get(x, last), latest[group]) for x in inputs[group]}

    runs: dict[Group, tuple[int, bool]] = {}
    reached = 0
    for group in groups:
        earliest = max((x.op.round if isinstance(x.op, Exchange) else awaited[x] for x in inputs[group]), default=0)
        if earliest > latest[group]:
            raise Tangled(f"the exchange after {group.nodes[-1].origin} has no place in the order of the ranks.")
        if earliest < first_leisurely:
            reached = max(reached, earliest)
        run = min(max(earliest, reached) + 1, latest[group])
        runs[group] = run, earliest == run
    return [list(run) for _, run in itertools.groupby(sorted(groups, key=runs.__getitem__), runs.__getitem__)]
