"""The sum of a delta over all but its channels becomes a second result of the filter gradient that reads the delta.

This runs before views are composed, while both still lead to the very node that is the delta.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import carried
from axfuse.graph.index import Index, Var
from axfuse.graph.origin import inheriting
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import BiasGradient, Contract
from axfuse.graph.primitives.loops import scopes
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.tensor import Tensor, count, with_op
from axfuse.graph.walk import in_order, replace_nodes
from axfuse.passes.analysis.access import Access, access, only_rearranges, own_loops
from axfuse.passes.analysis.inverse import invert, variables
from axfuse.passes.analysis.loop_nest import LoopNest, swap_operands
from axfuse.passes.analysis.widening import widens
from axfuse.passes.context import Context


class _Summed(NamedTuple):
    """A delta, and the axes of it that are summed."""

    delta: Tensor
    axes: frozenset[int]


def detect_dbias(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    nodes = in_order(roots)
    sums: dict[_Summed, list[Tensor]] = defaultdict(list)
    for node in nodes:
        if isinstance(node.op, Reduce) and node.op.combine is scalar.ADD and count(node.inputs[0]):
            loops = own_loops(node.inputs[0])
            if key := _summed(_delta(node.inputs[0], loops), [loops[axis] for axis in node.op.over]):
                sums[key].append(node)
    gradients = [(node, key) for node in nodes if (key := _summed_by_filter_gradient(node)) and key in sums]

    # A filter gradient whose data depends on one of the sums cannot produce it.
    after_a_sum = {total for _, key in gradients for total in sums[key]}
    for node in nodes:
        if not after_a_sum.isdisjoint(node.inputs):
            after_a_sum.add(node)

    inside = scopes(nodes if gradients else ())
    replacements: dict[Tensor, Tensor] = {}
    claimed = 0
    for node, key in gradients:
        assert isinstance(node.op, Contract)
        if key in sums and node.inputs[1 - node.op.weight] not in after_a_sum and inside[node] == inside[sums[key][0]]:
            both = replacements[node] = with_op(node if node.op.weight else swap_operands(node), sums_right=True)
            with inheriting(sums[key][0].origin):
                replacements |= _as_second_result(sums.pop(key), LoopNest(both))
            claimed += 1
    return replace_nodes(roots, replacements), claimed


def _delta(node: Tensor, at: Iterable[Index]) -> Access:
    return access(node, tuple(at), through=lambda each: only_rearranges(each) or widens(each))


def _summed(read: Access, summed_loops: Iterable[Index]) -> _Summed | None:
    summed: set[Var] = set(variables(summed_loops))
    axes = frozenset(axis for axis, form in enumerate(read.index) if form.variables & summed)
    return _Summed(read.base, axes) if all(read.index[axis].variables <= summed for axis in axes) else None


def _summed_by_filter_gradient(node: Tensor) -> _Summed | None:
    op = node.op
    if not isinstance(op, Contract) or not op.filter_gradient or op.sums_right or not all(map(count, node.inputs)):
        return None
    nest, loops = LoopNest(node), (op.left, op.right)[op.weight]
    if any(loop < nest.rank and loop not in op.channels and nest.size([loop]) > 1 for loop in loops):
        return None
    if any(loop not in loops and not isinstance(nest.lengths[loop], int) for loop in range(nest.rank)):
        return None  # in a call where the filter is empty, its kernel does not run
    return _summed(_delta(node.inputs[op.weight], nest.at(loops)), nest.at(nest.summed))


def _as_second_result(totals: list[Tensor], nest: LoopNest) -> dict[Tensor, Tensor]:
    right = nest.node.inputs[1]
    kept = sorted(loop for loop in nest.op.right if loop < nest.rank)
    axes = numbered(nest.lengths[loop] for loop in kept)
    second = Tensor(BiasGradient(), [nest.node, right], axes, carried(right.dtype))
    in_contraction = _delta(right, nest.at(nest.op.right)).index
    replacements = {}
    for total in totals:
        assert isinstance(total.op, Reduce)
        loops = own_loops(total.inputs[0])
        inverse = invert(nest.at(nest.op.right), in_contraction, _delta(total.inputs[0], loops).index)
        remaining = [loop for axis, loop in enumerate(loops) if axis not in total.op.over]
        if not inverse.free:
            replacements[total] = Access(second, inverse.of(nest.at(kept))).as_node(remaining, total.axes)
    return replacements
