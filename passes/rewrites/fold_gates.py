"""A gate that scales each image's channels before a product scales a copy of the weights for that image instead.

That spares squeeze and excitation a pass over the image, where the weights are much smaller.
"""

from __future__ import annotations

from dataclasses import replace

from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import is_float
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.scalar import Map, applies
from axfuse.graph.tensor import Tensor, typical_count
from axfuse.graph.walk import in_order, readers, rewrite
from axfuse.passes.analysis.access import access
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.context import BEYOND_CACHE, Context

_FEWEST_PIXELS = 128  # of an image, which has to fill the rows of a tile


def fold_gates(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    if not context.target.has.work_groups:  # a CPU would have to pack each copy
        return roots, 0
    nodes = in_order(roots)
    read_by, kept, fixed = readers(nodes), set(roots), context.fixed(nodes)

    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        op = node.op
        if not isinstance(op, Contract) or op.weight != 1 or original.inputs[1] not in fixed:
            return None
        gated = access(original.inputs[0]).base
        alone = all(x not in kept and len(read_by[x]) == 1 for x in (original.inputs[0], gated))
        large = typical_count(gated) >= BEYOND_CACHE and is_float(gated.dtype)
        return _folded(LoopNest(node)) if alone and large and applies(gated, scalar.MULTIPLY) else None

    return rewrite(roots, rule)


def _folded(nest: LoopNest) -> Tensor | None:
    node, op, read = nest.node, nest.op, nest.operand(0)
    gate, data = sorted((access(x, read.index) for x in read.base.inputs), key=lambda x: typical_count(x.base))
    images = [loop for loop in nest.rows if nest.loops[loop] in gate.variables]
    pixels = nest.size(nest.rows) // nest.size(images)
    if read.guards or gate.guards or not images or typical_count(read.base) > typical_count(data.base):
        return None
    if pixels < max(_FEWEST_PIXELS, 2 * nest.size(nest.columns)) or nest.operand(1).guards:
        return None
    loops = nest.at([*images, *op.right])
    factors = [each.as_node(loops) for each in (nest.operand(1), gate)]
    weights = Tensor(Map(scalar.MULTIPLY), factors, numbered(factors[0].axes.extents), read.base.dtype)
    inputs = [data.as_node(nest.at(op.left)), weights, *node.inputs[2:]]
    return Tensor(replace(op, right=(*images, *op.right)), inputs, node.axes, node.dtype)
