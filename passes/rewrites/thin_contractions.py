"""A contraction that reuses nothing becomes a plain sum: depthwise convolution, matrix by vector, outer products.

So does one in a type that the tiled kernels lack.
"""

from __future__ import annotations

from axfuse.graph.axes import Axes, numbered
from axfuse.graph.dtypes import FLOAT32, carried
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import BiasGradient, Contract
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.tensor import Tensor
from axfuse.graph.walk import rewrite
from axfuse.passes.analysis.access import Access
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.context import Context


def thin_contractions(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        if isinstance(node.op, Contract) and _is_thin(nest := LoopNest(node)):
            return _as_sum(nest)
        if isinstance(node.op, BiasGradient) and not isinstance(node.inputs[0].op, Contract):
            return separate_bias_gradient(node, LoopNest(original.inputs[0]))
        return None

    return rewrite(roots, rule, only=(Contract, BiasGradient))


def separate_bias_gradient(node: Tensor, nest: LoopNest) -> Tensor:
    """A contraction's second result as a plain sum, for when that contraction has been replaced."""
    delta = Access(cast(node.inputs[1], node.dtype), nest.at(nest.op.right))
    return _sum_to(delta.as_node(nest.at(sorted(nest.op.right))), node.axes)


def _is_thin(nest: LoopNest) -> bool:
    return 1 in nest.extents[1:] or carried(nest.node.dtype) != FLOAT32


def _as_sum(nest: LoopNest) -> Tensor:
    node, wide = nest.node, carried(nest.node.dtype)
    factors = [cast(nest.operand(position).as_node(nest.loops), wide) for position in (0, 1)]
    total = _sum_to(Tensor(Map(scalar.MULTIPLY), factors, numbered(nest.lengths), wide), node.axes)
    if nest.op.biased:
        total = Tensor(Map(scalar.ADD), [total, cast(node.inputs[2], wide)], node.axes, wide)
    return cast(total, node.dtype)


def _sum_to(terms: Tensor, axes: Axes) -> Tensor:
    return Tensor(Reduce(scalar.ADD, tuple(range(len(axes), len(terms.axes)))), [terms], axes, terms.dtype)
