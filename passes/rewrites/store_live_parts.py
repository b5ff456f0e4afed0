"""A product over a part of a value, whose length the data decides, computes only that part of the value.

Attention over a cache into which this call writes is one: it would otherwise store the whole of the new cache.
"""

from __future__ import annotations

from axfuse.graph.lengths import last_round
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.tensor import Tensor, count, with_inputs
from axfuse.graph.walk import rewrite
from axfuse.passes.analysis.access import access, contiguous
from axfuse.passes.context import Context


def store_live_parts(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    def live(x: Tensor) -> Tensor:
        later = last_round(count(x))
        return (
            contiguous(x)
            if later and isinstance((base := access(x).base).op, Map) and later > last_round(count(base))
            else x
        )

    def rule(node: Tensor, _: Tensor) -> Tensor:
        return with_inputs(node, [*map(live, node.inputs[:2]), *node.inputs[2:]])

    return rewrite(roots, rule, only=Contract)
