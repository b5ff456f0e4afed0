"""How much arithmetic a node is."""

from __future__ import annotations

from axfuse.graph.lengths import Size, product
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.indexing import Scatter
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.tensor import Tensor, count, sizes
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.lowered.attention import Attention, AttentionLoopNest
from axfuse.passes.lowered.attention_gradient import AttentionGradient, GradientLoopNest
from axfuse.passes.lowered.packed import PackedProduct
from axfuse.passes.lowered.winograd import Winograd


def flops(node: Tensor) -> Size:
    """Two for each term of a contraction, and one for each element of any other op."""
    if isinstance(node.op, Contract):
        return 2 * product(LoopNest(node).lengths)
    if isinstance(node.op, Attention):
        return AttentionLoopNest(node).flops
    if isinstance(node.op, PackedProduct):
        return 2 * count(node) * sizes(node.inputs[0])[-1]
    if isinstance(node.op, Winograd):
        return 2 * count(node.inputs[0]) * sizes(node)[-1]
    if isinstance(node.op, AttentionGradient):
        return GradientLoopNest(node).flops
    if isinstance(node.op, Scatter):
        return count(node.inputs[2])
    return count(node.inputs[0] if isinstance(node.op, Reduce) else node)
