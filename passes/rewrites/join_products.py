"""Products of one operand with several fixed weights, as for queries, keys and values, become one product.

That reads the operand once and fills the device better. A slice of the joint result cannot have an epilogue of its own,
so this is only for results that go straight into another product or an attention.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from axfuse.graph.axes import numbered
from axfuse.graph.index import Var
from axfuse.graph.lengths import Size
from axfuse.graph.origin import inheriting
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.joining import concat
from axfuse.graph.primitives.scalar import applies
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor, sizes
from axfuse.graph.walk import in_order, readers, replace_nodes
from axfuse.passes.analysis.access import Access, access, own_loops
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.context import Context
from axfuse.passes.lowered.attention import Attention

_WHOLE_VECTORS = 8  # columns, so that every slice stays aligned


class _Layer(NamedTuple):
    node: Tensor
    column: int  # the loop, which is also the result's axis
    weights: Tensor
    bias: Tensor | None  # along the columns alone


def join_products(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    nodes = in_order(roots)
    read_by, fixed, kept = readers(nodes), context.fixed(nodes), set(roots)
    alike: dict[Hashable, list[_Layer]] = defaultdict(list)
    for node in nodes:
        if isinstance(node.op, Contract) and _only_multiplied(node, read_by, kept) and (layer := _layer(node, fixed)):
            data = access(node.inputs[0])
            alike[node.op, node.dtype, data.base, data.index, data.guards, sizes(node.inputs[0])].append(layer)
    slices: dict[Tensor, Tensor] = {}
    for layers in (each for each in alike.values() if len(each) > 1):
        with inheriting(layers[0].node.origin):
            slices |= _joined(layers)
    return (replace_nodes(roots, slices) if slices else roots), len(slices)


def _only_multiplied(node: Tensor, read_by: Mapping[Tensor, Sequence[Tensor]], roots: set[Tensor]) -> bool:
    return node not in roots and all(
        isinstance(reader.op, (Contract, Attention))
        or (isinstance(reader.op, View) and _only_multiplied(reader, read_by, roots))
        for reader in read_by[node]
    )


def _layer(node: Tensor, fixed: set[Tensor]) -> _Layer | None:
    nest, (data, weights, *biases) = LoopNest(node), node.inputs
    if len(nest.columns) != 1 or None in weights.shape:
        return None
    stored = access(weights, through=lambda x: isinstance(x.op, View) or applies(x, scalar.CAST)).base
    if stored.inputs or stored.dtype.itemsize < weights.dtype.itemsize:  # a joint copy would be larger than they are
        return None
    (column,) = nest.columns
    if data in fixed or not fixed.issuperset([weights, *(access(bias).base for bias in biases)]) or nest.op.sums_right:
        return None
    bias, loop = access(biases[0]) if biases else None, own_loops(node)[column]
    if nest.lengths[column] % _WHOLE_VECTORS or (bias and not bias.variables <= {loop}):
        return None
    return _Layer(node, column, weights, bias.as_node([loop]) if bias else None)


def _joined(layers: Sequence[_Layer]) -> dict[Tensor, Tensor]:
    """A slice of one product for each layer's result."""
    first, column = layers[0].node, layers[0].column
    assert isinstance(first.op, Contract)

    def side_by_side(parts: Sequence[Tensor], axis: int) -> Tensor:
        renamed = [Tensor(View(own_loops(x)), [x], numbered(sizes(x)), x.dtype) for x in parts]
        return concat(renamed, renamed[0].axes.names[axis])

    lengths = list(sizes(first))
    lengths[column] = sum(sizes(layer.node)[column] for layer in layers)
    inputs = [first.inputs[0], side_by_side([layer.weights for layer in layers], first.op.right.index(column))]
    if biases := [layer.bias for layer in layers if layer.bias is not None]:
        loops = [Var(f"i{axis}", length) for axis, length in enumerate(lengths)]
        inputs.append(Access(side_by_side(biases, 0), (loops[column],)).as_node(loops))
    whole = Tensor(first.op, inputs, numbered(lengths), first.dtype)
    slices = {}
    start: Size = 0
    for node, *_ in layers:
        index = list(own_loops(node))
        index[column] += start
        slices[node] = Access(whole, tuple(index)).as_node(own_loops(node), node.axes)
        start += sizes(node)[column]
    return slices
