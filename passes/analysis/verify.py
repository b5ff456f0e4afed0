"""Checks that a graph is well formed. Tests run them after every pass."""

from __future__ import annotations

from collections.abc import Sequence

from axfuse.graph.dtypes import BOOL
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import BiasGradient, Contract
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.views import Fold, View
from axfuse.graph.tensor import Tensor, sizes
from axfuse.graph.walk import in_order
from axfuse.passes.analysis.access import own_loops
from axfuse.passes.analysis.loop_nest import LoopNest


def verify(roots: Sequence[Tensor], before: Sequence[Tensor]) -> None:
    """Raise AssertionError if `roots` is malformed, or differs from `before` in shapes or types."""
    for new, old in zip(roots, before, strict=True):
        assert (sizes(new), new.dtype) == (sizes(old), old.dtype), f"{old!r} became {new!r}"
    for node in in_order(roots):
        assert _is_well_formed(node), f"{node!r} does not fit its inputs {node.inputs}: {node.op}"


def _is_well_formed(node: Tensor) -> bool:
    op = node.op
    if isinstance(op, Map):
        return all(sizes(x) == sizes(node) for x in node.inputs) and _has_fitting_types(node, op)
    if isinstance(op, (View, Fold)):
        viewed, source = (node, node.inputs[0]) if isinstance(op, View) else (node.inputs[0], node)
        forms = [*op.index, *(guard.position for guard in op.guards)]
        bound = all(form.variables.issubset(own_loops(viewed)) for form in forms)
        return bound and len(op.index) == len(source.axes) and source.dtype == viewed.dtype
    if isinstance(op, Reduce):
        return sizes(node) == tuple(n for axis, n in enumerate(sizes(node.inputs[0])) if axis not in op.over)
    if isinstance(op, Contract):
        nest = LoopNest(node)
        shapes = [tuple(nest.lengths[loop] for loop in loops) for loops in (op.left, op.right, range(nest.rank))]
        found = [sizes(node.inputs[0]), sizes(node.inputs[1]), sizes(node)[op.parts > 1 :]]
        shared = all(loop in op.left and loop in op.right for loop in nest.summed)
        return shapes == found and shared and [sizes(x) for x in node.inputs[2:]] == [sizes(node)] * op.biased
    if isinstance(op, BiasGradient):
        return isinstance(node.inputs[0].op, Contract) and node.inputs[0].op.sums_right
    return True


def _has_fitting_types(node: Tensor, op: Map) -> bool:
    types = [x.dtype for x in node.inputs]
    if op.scalar in (scalar.WHERE, scalar.KEEP) and types.pop(0) != BOOL:
        return False
    return op.scalar in (scalar.CAST, scalar.BITS, scalar.BITS_OF_DOUBLE, scalar.FROM_BITS, scalar.ROUND_WITHIN) or (
        len(set(types)) == 1 and node.dtype == (BOOL if op.scalar.compares else types[0])
    )
