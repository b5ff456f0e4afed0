"""A fixed per-channel scale and shift after a contraction go into its fixed weights and its bias."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from axfuse.graph.dtypes import FLOAT32, HALVES, is_float
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.leaves import Fill
from axfuse.graph.primitives.scalar import Map, applies
from axfuse.graph.tensor import Tensor
from axfuse.graph.walk import in_order, readers, rewrite
from axfuse.passes.analysis.access import access, own_loops
from axfuse.passes.analysis.channels import PerChannel, per_channel_operands
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.context import Context

_SCALES = (scalar.MULTIPLY, scalar.DIVIDE)
_SHIFTS = (scalar.ADD, scalar.SUBTRACT)
_COMMUTING = (scalar.MULTIPLY, scalar.ADD)


def fold_batch_norm(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    nodes = in_order(roots)
    read_by, kept, fixed = readers(nodes), set(roots), context.fixed(nodes)
    folded: set[Tensor] = set()

    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        if original in fixed:
            fixed.add(node)
        elif applies(node, scalar.CAST) and node.dtype == FLOAT32 and _is_rescaled(original, read_by, kept, fixed):
            return _unrounded(node)
        elif applies(node, *_SCALES, *_SHIFTS) and is_float(node.dtype):
            for match in per_channel_operands(node, original, read_by, kept):
                nest = LoopNest(match.contraction)
                parameters = [nest.node.inputs[nest.op.weight], match.value.base]
                # A plain bias is left to fuse_conv_bias.
                plain_bias = applies(node, scalar.ADD) and not nest.op.biased and nest.node not in folded
                if plain_bias or nest.operand(nest.op.weight).guards:  # scaling would hide the masks of phases
                    continue
                if fixed.issuperset(parameters) and (match.side == 0 or applies(node, *_COMMUTING)):
                    result = _fold(node, match, nest)
                    fixed.add(result.inputs[nest.op.weight])
                    folded.add(result)
                    return match.replaced_by(result)
        return None

    return rewrite(roots, rule)


def _is_rescaled(
    widened: Tensor, read_by: Mapping[Tensor, Sequence[Tensor]], roots: set[Tensor], fixed: set[Tensor]
) -> bool:
    """Whether a contraction of half operands and fixed weights is widened only to meet a fixed scale or shift."""
    chain = [widened, widened.inputs[0], access(widened.inputs[0]).base]
    op = chain[-1].op
    if not isinstance(op, Contract) or chain[-1].dtype not in HALVES or chain[-1].inputs[op.weight] not in fixed:
        return False
    if any(link in roots or len(read_by[link]) != 1 for link in chain):
        return False
    (reader,) = read_by[widened]
    others = [x for x in reader.inputs if x is not widened and not isinstance(x.op, Fill)]
    return applies(reader, *_SCALES, *_SHIFTS) and bool(others) and access(others[0]).base in fixed


def _unrounded(widened: Tensor) -> Tensor:
    read = access(widened.inputs[0])
    half = read.base
    inputs = [*half.inputs[:2], *(cast(bias, FLOAT32) for bias in half.inputs[2:])]
    wide = Tensor(half.op, inputs, half.axes, FLOAT32, half.origin)
    return replace(read, base=wide).as_node(own_loops(widened), widened.axes)


def _fold(node: Tensor, match: PerChannel, nest: LoopNest) -> Tensor:
    def applied(*operands: Tensor) -> Tensor:
        return Tensor(node.op, operands, operands[0].axes, node.dtype)

    contraction, op = nest.node, nest.op
    operands, bias = list(contraction.inputs[:2]), contraction.inputs[2:]
    value = match.value.as_node(own_loops(contraction), contraction.axes)
    if applies(node, *_SCALES):
        scale = match.value.as_node(nest.at((op.left, op.right)[op.weight]))
        operands[op.weight] = cast(applied(cast(operands[op.weight], node.dtype), scale), operands[op.weight].dtype)
    if bias:
        bias = (applied(bias[0], value),)
    elif applies(node, *_SHIFTS):
        adds = applies(node, scalar.ADD)
        bias = (value if adds else Tensor(Map(scalar.NEGATIVE), [value], value.axes, value.dtype),)
    return Tensor(replace(op, biased=bool(bias)), [*operands, *bias], contraction.axes, node.dtype, contraction.origin)
