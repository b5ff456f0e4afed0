"""Write short loops and small branches out, and drop from the others each carry and stack that nothing reads."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from axfuse.graph.lengths import Trip, typical
from axfuse.graph.primitives.indexing import Gather, Scatter
from axfuse.graph.primitives.loops import Carried, Handover, Repeat, Result, Role, Within, handovers, scopes
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor
from axfuse.graph.unrolling import unrolled
from axfuse.graph.walk import in_order, post_order, rewrite
from axfuse.passes.context import Context
from axfuse.passes.lowered.work import flops

_MOST_UNROLLED = 3  # trips
_SLIGHT = 2**16  # operations, which take less time than reading a branch's condition back


def trim_loops(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    return trimmed(roots)


def trimmed(roots: list[Tensor]) -> tuple[list[Tensor], int]:
    if not any(isinstance(node.op, Repeat) for node in in_order(roots)):
        return roots, 0
    roots, written_out = unrolled(roots, _brief_loops(in_order(roots)))
    loops = {node.op.trip: node for node in in_order(roots) if isinstance(node.op, Repeat)}

    def carry(loop: Tensor, key: int) -> list[Tensor]:
        return [handovers(loop, role)[key] for role in (Role.FIRST, Role.NEXT)]

    def needs(node: Tensor) -> Sequence[Tensor]:
        op = node.op
        if isinstance(op, Result):
            (loop,) = node.inputs
            return [loop, handovers(loop, Role.ROW)[op.key]] if op.stacked else [loop, *carry(loop, op.key)]
        if isinstance(op, Repeat):
            return carry(node, 0) if op.guarded else ()
        return carry(loops[op.trip], op.key) if isinstance(op, Carried) else node.inputs

    live = set(post_order(roots, needs))

    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        if not isinstance(node.op, Repeat):
            return None
        firsts, nexts, _ = (handovers(original, role) for role in Role)
        # A first value may live only for another loop, such as the copy of this one that a gradient runs.
        idle = {first for key, first in firsts.items() if nexts[key] not in live}
        own = zip(node.inputs[: node.op.handovers], original.inputs)
        kept = [new for new, old in own if old in live and old not in idle]
        return Tensor(replace(node.op, handovers=len(kept)), kept, node.axes, node.dtype)

    roots, changed = rewrite(roots, rule)
    return roots, written_out + changed


def _brief_loops(nodes: Sequence[Tensor]) -> set[Trip]:
    """A branch that is not taken may hold a bad index or a loop that never ends, so those stay branches."""
    work: dict[Trip, float] = defaultdict(float)
    for node, scope in scopes(nodes).items():
        if scope and not isinstance(node.op, View | Handover | Within | Carried):
            cost = math.inf if isinstance(node.op, Gather | Scatter | Result) else typical(flops(node))
            for trip in scope:
                work[trip] += cost
    loops = [node.op for node in nodes if isinstance(node.op, Repeat) and isinstance(node.op.trip.limit, int)]
    short = [loop for loop in loops if typical(loop.trip.limit or 0) <= _MOST_UNROLLED]
    return {loop.trip for loop in short if not loop.guarded or work[loop.trip] <= _SLIGHT}
