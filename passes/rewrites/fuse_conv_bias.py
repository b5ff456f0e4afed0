"""A convolution or dot plus a value that varies only along its output channels becomes one op."""

from __future__ import annotations

from dataclasses import replace

from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.loops import scopes
from axfuse.graph.primitives.scalar import Map, applies
from axfuse.graph.tensor import Tensor
from axfuse.graph.walk import in_order, readers, rewrite
from axfuse.passes.analysis.access import beneath_views, own_loops
from axfuse.passes.analysis.channels import per_channel_operands
from axfuse.passes.context import Context


def fuse_conv_bias(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    nodes = in_order(roots)
    read_by, kept, inside = readers(nodes), set(roots), scopes(nodes)

    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        if not applies(node, scalar.ADD):
            return None
        for match in per_channel_operands(node, original, read_by, kept):
            plain, product, bias = match.contraction, original.inputs[match.side], original.inputs[1 - match.side]
            # A bias that changes with a loop's trip would draw the product into that loop.
            if (
                isinstance(plain.op, Contract)
                and not plain.op.biased
                and inside[bias] <= inside[beneath_views(product)]
            ):
                inputs = [*plain.inputs, match.value.as_node(own_loops(plain), plain.axes)]
                biased = Tensor(replace(plain.op, biased=True), inputs, plain.axes, plain.dtype, plain.origin)
                return match.replaced_by(biased)
        return None

    return rewrite(roots, rule, only=Map)
