"""The points at which values leave the kernels' hands."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import dropwhile

from axfuse.graph.lengths import last_round
from axfuse.graph.tensor import Op, Tensor, is_open, open_lengths


@dataclass(frozen=True)
class Exchange(Op):
    """A copy of the input whose buffer the runtime changes in place before anything reads it, as an all-reduce does.

    It is always stored, in the order of its axes, by a kernel that runs in every call, and nothing fuses past it.
    """

    round: int = 1  # every exchange of a round is written before anything reads one of them


def rounds_measured(nodes: Iterable[Tensor]) -> dict[Tensor, int]:
    """For each of `nodes`, given in order, the last round of lengths that has to be read back before it, or 0."""
    rounds: dict[Tensor, int] = defaultdict(int)
    for node in dropwhile(lambda node: not is_open(node), nodes):
        rounds[node] = max([0, *map(last_round, open_lengths(node)), *(rounds[x] for x in node.inputs)])
    return rounds


def rounds_awaited(nodes: Iterable[Tensor]) -> dict[Tensor, int]:
    """For each of `nodes`, given in order, the last round of exchanges that it needs, or 0.

    Only nodes of one round share a kernel, or ranks that fuse differently could wait for each other for ever.
    """
    awaited: dict[Tensor, int] = defaultdict(int)
    for node in dropwhile(lambda node: not isinstance(node.op, Exchange), nodes):
        awaited[node] = max((x.op.round if isinstance(x.op, Exchange) else awaited[x] for x in node.inputs), default=0)
    return awaited
