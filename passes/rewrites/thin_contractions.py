"""A contraction that reuses nothing becomes a plain sum: depthwise convolution, matrix by vector, outer products.

So does one in a type that the tiled kernels lack.
"""

from __future__ import annotations

from collections.abc import Callable

from axfuse.graph.axes import Axes, numbered
from axfuse.graph.dtypes import FLOAT32, carried
from axfuse.graph.index import Var, assign
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import BiasGradient, Contract
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.tensor import Tensor
from axfuse.graph.walk import rewrite
from axfuse.passes.analysis.access import Access
from axfuse.passes.analysis.inverse import typical_extent, variables
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.analysis.matrix_form import positional
from axfuse.passes.context import Context

_VECTOR = 16  # lanes


def thin_contractions(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        if _is_thin(nest := LoopNest(node)):
            return _as_sum(nest)
        return _as_depthwise(nest, *channels) if (channels := _multiplied_channels(nest)) else None

    return rewrite_contractions(roots, rule)


def rewrite_contractions(
    roots: list[Tensor], rule: Callable[[Tensor, Tensor], Tensor | None]
) -> tuple[list[Tensor], int]:
    """`rule` sees each contraction. Where it replaces one that has a second result, that becomes a plain sum."""

    def of_either(node: Tensor, original: Tensor) -> Tensor | None:
        if isinstance(node.op, Contract):
            return rule(node, original)
        if isinstance(node.inputs[0].op, Contract):
            return None
        nest = LoopNest(original.inputs[0])
        delta = Access(cast(node.inputs[1], node.dtype), nest.at(nest.op.right))
        return _sum_to(delta.as_node(nest.at(sorted(nest.op.right))), node.axes)

    return rewrite(roots, of_either, only=(Contract, BiasGradient))


def _is_thin(nest: LoopNest) -> bool:
    return 1 in nest.extents[1:] or carried(nest.node.dtype) != FLOAT32


def _as_sum(nest: LoopNest) -> Tensor:
    node, wide = nest.node, carried(nest.node.dtype)
    factors = [cast(nest.operand(position).as_node(nest.loops), wide) for position in (0, 1)]
    return _finished(nest, _sum_to(Tensor(Map(scalar.MULTIPLY), factors, numbered(nest.lengths), wide), node.axes))


def _multiplied_channels(nest: LoopNest) -> tuple[Var, Var] | None:
    """The channel and the filter of a depthwise convolution that has a few filters for each of many channels."""
    op, data = nest.op, nest.operand(1 - nest.op.weight)
    channels, filters = (variables(nest.at(x)) for x in (nest.batch, nest.columns if op.weight else nest.rows))
    if op.filter_gradient or len(channels) != 1 or len(filters) != 1 or not isinstance(filters[0].size, int):
        return None
    sliding = {loop for form in data.index if len(form.variables) > 1 for loop in form.variables}
    plain = channels[0] in data.index and sliding.issuperset(variables(nest.at(nest.summed)))
    return (
        (*channels, *filters) if plain and filters[0].size < _VECTOR <= typical_extent([*channels, *filters]) else None
    )


def _as_depthwise(nest: LoopNest, channel: Var, own: Var) -> Tensor:
    """One loop runs over all the filters, so that it fills vectors."""
    node, joined = nest.node, Var("joined", channel.size * own.size)
    kept = [joined if loop == channel else loop for loop in nest.loops[: nest.rank] if loop != own]
    loops, at = [*kept, *nest.loops[nest.rank :]], assign([channel, own], [joined // own.size, joined % own.size])
    left, right = (cast(positional(nest.operand(side).substitute(at), loops), FLOAT32) for side in (0, 1))
    total = _sum_to(left * right, left.axes[: len(kept)])
    index = tuple(loop.substitute({joined: channel * own.size + own}) for loop in kept)
    return _finished(nest, Access(total, index).as_node(nest.loops[: nest.rank], node.axes))


def _finished(nest: LoopNest, total: Tensor) -> Tensor:
    node = nest.node
    if nest.op.biased:
        total = Tensor(Map(scalar.ADD), [total, cast(node.inputs[2], total.dtype)], node.axes, total.dtype)
    return cast(total, node.dtype)


def _sum_to(terms: Tensor, axes: Axes) -> Tensor:
    return Tensor(Reduce(scalar.ADD, tuple(range(len(axes), len(terms.axes)))), [terms], axes, terms.dtype)
