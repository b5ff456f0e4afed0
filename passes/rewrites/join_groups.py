"""On tensor cores, a convolution's narrow groups are joined into wide ones, whose fixed weights are mostly zeros.

A tile is 64 channels by 64 filters at the least, so the zeros cost less than the tiles that they save.
"""

from __future__ import annotations

from dataclasses import replace

from axfuse.graph.axes import numbered
from axfuse.graph.index import Guard, Index, Var, counter
from axfuse.graph.primitives.contraction import Contract, contract
from axfuse.graph.tensor import Tensor
from axfuse.graph.walk import in_order, rewrite
from axfuse.passes.analysis.access import Access, access, contiguous
from axfuse.passes.analysis.inverse import variables
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.context import Context
from axfuse.passes.tiling.choice import uses_tensor_cores

_WIDTH = 64


def join_groups(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    if not context.target.tensor_cores:
        return roots, 0
    fixed = context.fixed(in_order(roots))

    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        op = node.op
        if not isinstance(op, Contract) or op.filter_gradient or op.sums_right or original in fixed:
            return None
        nest = LoopNest(node)
        weights = access(original.inputs[op.weight]).base
        return _joined(nest) if op.channels and weights in fixed and uses_tensor_cores(nest, context) else None

    return rewrite(roots, rule)


def _joined(nest: LoopNest) -> Tensor | None:
    node, op = nest.node, nest.op
    groups, filters = variables(nest.at(nest.batch)), variables(nest.at(nest.columns if op.weight else nest.rows))
    if len(groups) != 1 or len(filters) != 1:
        return None
    (group,), (own,), data, weights = groups, filters, nest.operand(1 - op.weight), nest.operand(op.weight)
    summed = variables(nest.at(nest.summed))
    channel = next((loop for loop in summed if _continues(group, loop, data)), None)
    if channel is None or not all(isinstance(loop.size, int) for loop in (group, own, channel)):
        return None
    fitting = range(1, _WIDTH // max(channel.typical, own.typical) + 1)
    if (together := max((n for n in fitting if group.typical % n == 0), default=1)) == 1:
        return None

    wide = counter("wide", group.typical // together)
    filter_in_wide, channel_in_wide = Var("filter", together * own.size), Var("channel", together * channel.size)
    member = filter_in_wide // own.size
    results: dict[Index, Index] = {group: wide * together + member, own: filter_in_wide % own.size}
    in_member = channel_in_wide - member * channel.size
    weights = weights.substitute({**results, channel: in_member})
    weights = replace(weights, guards=(*weights.guards, Guard(in_member, channel.size)))

    positions = [loop for loop in variables(nest.loops[: nest.rank]) if loop not in (group, own)]
    terms = [*(loop for loop in summed if loop != channel), channel_in_wide]
    outer = variables([wide])
    left, right = [*positions, *outer, *terms], [*outer, filter_in_wide, *terms]
    kept = [*positions, *outer, filter_in_wide]
    data = data.substitute({group: wide * together, channel: channel_in_wide})
    operands = data.as_node(left), left, contiguous(weights.as_node(right)), right
    product = contract(*operands, numbered(loop.size for loop in kept), kept, [*outer, filter_in_wide])
    biases = [access(bias, nest.loops[: nest.rank]).substitute(results).as_node(kept) for bias in node.inputs[2:]]
    joined = Tensor(replace(product.op, biased=op.biased), [*product.inputs, *biases], product.axes, node.dtype)  # type: ignore[call-arg]
    at = (*positions, *[group // together] * len(outer), group % together * own.size + own)
    return Access(joined, at).as_node(nest.loops[: nest.rank], node.axes)


def _continues(group: Var, loop: Var, data: Access) -> bool:
    """Whether the next group's channels follow where `loop` ends."""
    forms = [*data.index, *(guard.position for guard in data.guards)]
    strides = [(form.stride(group), form.stride(loop)) for form in forms]
    follows = all(fine is not None and coarse == fine * loop.size for coarse, fine in strides)
    return follows and any(fine for _, fine in strides)
