"""A large activation that only a filter gradient still needs is made again, beside its own gradient.

That kernel reads the activation's argument in any case, so this costs one more store, and the activation is not kept.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from axfuse.graph.origin import inheriting
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.loops import scopes
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import AFTER, Map
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor, sizes, typical_bytes, typical_count, with_inputs
from axfuse.graph.walk import in_order, post_order, readers, replace_nodes
from axfuse.passes.analysis.access import beneath_views
from axfuse.passes.context import Context
from axfuse.passes.fusion.saved_values import backward_nodes

_LARGE = 2**25  # bytes
Readers = Mapping[Tensor, Sequence[Tensor]]


def recompute_activations(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    nodes = in_order(roots)
    gradients = [node for node in nodes if isinstance(node.op, Contract) and node.op.filter_gradient]
    gradients = [node for node in gradients if any(typical_bytes(beneath_views(x)) >= _LARGE for x in node.inputs)]
    if not gradients or any(scopes(nodes).values()):
        return roots, 0
    read_by, backward, kept = readers(nodes), backward_nodes(nodes), set(roots)
    replacements = {}
    for node in gradients:
        assert isinstance(node.op, Contract)
        position = 1 - node.op.weight
        operand, activation = node.inputs[position], beneath_views(node.inputs[position])
        if not isinstance(activation.op, Map) or activation in backward or activation in kept:
            continue
        if typical_bytes(activation) < _LARGE or _later_readers(activation, read_by, backward) != {node}:
            continue
        with inheriting(activation.origin):
            if (again := _made_again(activation, read_by, backward, node)) is not None:
                inputs = list(node.inputs)
                inputs[position] = again if operand is activation else with_inputs(operand, [again])
                replacements[node] = with_inputs(node, inputs)
    return (replace_nodes(roots, replacements) if replacements else roots), len(replacements)


def _later_readers(node: Tensor, read_by: Readers, backward: set[Tensor]) -> set[Tensor]:
    """Those of the backward pass, also through forward maps and views."""

    def onward(x: Tensor) -> list[Tensor]:
        return [] if x in backward or (x is not node and not isinstance(x.op, (Map, View))) else list(read_by[x])

    return backward.intersection(post_order([node], onward))


def _made_again(activation: Tensor, read_by: Readers, backward: set[Tensor], gradient: Tensor) -> Tensor | None:
    """None unless the backward pass reads each argument only in maps that follow one product."""

    def large(node: Tensor) -> list[Tensor]:
        return [x for x in node.inputs if x.inputs and typical_count(beneath_views(x)) == typical_count(activation)]

    steps = post_order([activation], lambda node: large(node) if isinstance(node.op, Map) else ())
    arguments = [x for x in steps if not isinstance(x.op, Map)]
    users = [_later_readers(x, read_by, backward) - {gradient} for x in arguments]
    if not arguments or not all(users) or not all(isinstance(x.op, Map) for each in users for x in each):
        return None
    behind = post_order(set().union(*users), lambda x: backward.intersection(x.inputs) if isinstance(x.op, Map) else ())
    products = [x for x in behind if not isinstance(x.op, Map)]
    if len(products) != 1 or not isinstance(beneath_views(product := products[0]).op, Contract):
        return None
    if sizes(product) != sizes(activation) or any(_is_reduced(x, read_by) for each in users for x in each):
        return None
    if not _may_wait_for(gradient, beneath_views(product)):
        return None
    copies = {x: Tensor(Map(AFTER), [x, cast(product, x.dtype)], x.axes, x.dtype) for x in arguments}
    for step in (x for x in steps if x not in copies):
        copies[step] = with_inputs(step, [copies.get(x, x) for x in step.inputs])
    return copies[activation]


def _may_wait_for(gradient: Tensor, product: Tensor) -> bool:
    """Whether that has the same delta, and besides only weights."""
    assert isinstance(gradient.op, Contract)
    delta = beneath_views(gradient.inputs[gradient.op.weight])
    others = [x for x in map(beneath_views, product.inputs) if x is not delta]
    return len(others) == 1 and all(not x.inputs or isinstance(x.op, (Map, View)) for x in in_order(others))


def _is_reduced(node: Tensor, read_by: Readers) -> bool:
    """As in a norm, whose gradient is not the product's epilogue."""
    return any(isinstance(x.op, Reduce) for x in read_by[node])
