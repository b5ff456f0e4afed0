"""Write very short loops out, and drop from the others each carry and stack that nothing reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from axfuse.graph.primitives.loops import Carried, Repeat, Result, Role, handovers
from axfuse.graph.tensor import Tensor
from axfuse.graph.unrolling import unrolled
from axfuse.graph.walk import in_order, post_order, rewrite
from axfuse.passes.context import Context

_MOST_UNROLLED = 3  # trips


def trim_loops(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    if not any(isinstance(node.op, Repeat) for node in in_order(roots)):
        return roots, 0
    roots, written_out = unrolled(roots, _MOST_UNROLLED)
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

    roots, trimmed = rewrite(roots, rule)
    return roots, written_out + trimmed
