"""Turn a graph into one rank's share of it. This runs first, while the axes still have the user's names.

Leaves that have the sharded axis are cut along it, and the cut is followed through each op. No choice here depends on
the rank, so all ranks make the same exchanges.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple

from axfuse.graph.errors import AxisError
from axfuse.graph.origin import inheriting
from axfuse.graph.primitives.loops import Repeat
from axfuse.graph.tensor import Tensor
from axfuse.graph.unrolling import unrolled, without_counted_loops
from axfuse.graph.walk import in_order, rewrite
from axfuse.passes.rewrites.trim_loops import trimmed
from axfuse.passes.sharding.collectives import with_rounds
from axfuse.passes.sharding.loops import ExchangeInLoop, LoopSharder
from axfuse.passes.sharding.sharder import PieceOfVariable
from axfuse.passes.sharding.splits import Partition, Split
from axfuse.passes.sharding.state import wanted_pieces


class Share(NamedTuple):
    roots: list[Tensor]
    inputs: list[Tensor]


def shard(
    roots: Sequence[Tensor],
    wanted: Sequence[Split | None],
    inputs: Sequence[Tensor],
    partition: Partition,
    piece_of_variable: PieceOfVariable,
    updated: Collection[Tensor],
) -> Share:
    """The rank's graph. Each root is whole, or the piece that `wanted` gives. Inputs that have the axis are pieces."""

    def share_of(roots: Sequence[Tensor]) -> Share:
        roots = _without_repeats(trimmed(list(roots))[0])
        nodes = in_order([*inputs, *roots])
        uses = Counter([*roots, *(source for node in nodes for source in set(node.inputs))])
        enough = wanted_pieces(roots, [partition.state.get(variable) for variable in updated])
        sharder = LoopSharder(nodes, partition, piece_of_variable, uses, enough)
        for node in nodes:
            with inheriting(node.origin):
                sharder.add(node)
        local = [sharder.form(root, split) for root, split in zip(roots, wanted, strict=True)]
        return Share(with_rounds(local), [sharder.fed[node] for node in inputs])

    loops = [node.op for node in in_order(roots) if isinstance(node.op, Repeat) and node.op.trip.limit is not None]
    if loops:
        without_branches, _ = unrolled(roots, {loop.trip for loop in loops if loop.guarded})
        with suppress(ExchangeInLoop, AxisError):
            return share_of(without_branches)
    return share_of(without_counted_loops(roots))


def _without_repeats(roots: Sequence[Tensor]) -> list[Tensor]:
    """Gradient rules repeat sums and leave it to `simplify` to merge them. Each repeat would be exchanged."""
    seen: dict[Hashable, Tensor] = {}

    def rule(node: Tensor, _: Tensor) -> Tensor:
        if node.op.transparent:
            return node.inputs[0]
        return seen.setdefault((node.op, *map(id, node.inputs), node.axes, node.dtype), node)

    return rewrite(roots, rule)[0]
