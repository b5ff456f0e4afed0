"""Reading the nodes between an attention's products: its softmax, and the maps that it applies to each score."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from axfuse.graph.dtypes import FLOAT32
from axfuse.graph.index import Index, Var
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.leaves import Fill
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map, ScalarOp, applies
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor
from axfuse.graph.walk import post_order
from axfuse.passes.analysis.access import Access, access, only_rearranges, own_loops, reindex
from axfuse.passes.analysis.inverse import invert
from axfuse.passes.lowered.attention import Step, Zeroed
from axfuse.passes.rewrites.round_operands import TO_TF32


class Mismatch(Exception):
    """These nodes are not an attention."""


class Softmax(NamedTuple):
    scores: Access
    zeroed: Zeroed
    weights: Tensor  # before any rounding
    top: Access  # each row's greatest score
    total: Access  # and the sum of its powers


class ScoreSteps(NamedTuple):
    positions: list[tuple[Index, ...]]  # at which each product is read
    extras: list[Access]  # what else the steps read
    steps: tuple[Step, ...]
    slots: list[int]  # of the values that were asked for


def require(condition: object) -> None:
    if not condition:
        raise Mismatch


def rearranged(node: Tensor, at: Sequence[Index]) -> Access:
    """`node` through its views, which must show every element once."""
    read = access(node, at, through=lambda each: isinstance(each.op, View) and only_rearranges(each))
    require(not isinstance(read.base.op, View))
    return read


def _operands(node: Tensor, op: ScalarOp) -> tuple[Tensor, ...]:
    require(applies(node, op))
    return node.inputs


def _is_number(node: Tensor, number: float) -> bool:
    return isinstance(node.op, Fill) and node.op.value == number


def _unless_equal(node: Tensor, number: float) -> tuple[Tensor, Tensor]:
    """`x` and `y` of `where(x == number, 0, y)`."""
    test, zero, otherwise = _operands(node, scalar.WHERE)
    tested, special = _operands(test, scalar.EQUAL)
    require(_is_number(zero, 0) and _is_number(special, number))
    return tested, otherwise


def before_exponentials(nodes: Sequence[Tensor]) -> list[Tensor]:
    """Those contractions of `nodes` from which maps and views lead to an exponential, as from scores they do."""
    exponentials = [node for node in nodes if applies(node, scalar.EXP)]
    before = set(post_order(exponentials, lambda node: node.inputs if isinstance(node.op, (Map, View)) else ()))
    return [node for node in nodes if node in before and isinstance(node.op, Contract)]


def softmax_in(weights: Access, key: Var) -> Softmax:
    """What `weights` is the softmax of, along exactly the axes that `key` runs through."""
    rounded = scrubbed = False
    while not applies(node := weights.base, scalar.MULTIPLY):
        if applies(node, scalar.CAST, TO_TF32) and not rounded:
            rounded = True
        else:
            test, zero, kept = _operands(node, scalar.WHERE)
            require(_operands(test, scalar.NOT_EQUAL)[0] is test.inputs[1] is kept and _is_number(zero, 0))
            scrubbed = True
        weights = rearranged(node.inputs[-1], weights.index)

    powers, spread_factor = node.inputs
    scores, spread_shift = _operands(_operands(powers, scalar.EXP)[0], scalar.SUBTRACT)
    factor, shift = access(spread_factor), access(spread_shift)
    inverse, top, masked = factor.base, shift.base, applies(factor.base, scalar.WHERE)
    if masked:
        (tested_total, inverse), (tested_top, top) = _unless_equal(inverse, 0), _unless_equal(top, -math.inf)
        require(tested_top is top and tested_total is _operands(inverse, scalar.DIVIDE)[1])
    one, total = _operands(inverse, scalar.DIVIDE)
    require(_is_number(one, 1) and node.dtype == FLOAT32)

    over = tuple(axis for axis, form in enumerate(weights.index) if key in form.variables)
    require(all(weights.index[axis].variables == {key} for axis in over))
    for read, reduced, combine, source in ((factor, total, scalar.ADD, powers), (shift, top, scalar.MAXIMUM, scores)):
        op = reduced.op
        if not isinstance(op, Reduce) or op.combine is not combine or reduced.inputs[0] is not source:
            raise Mismatch
        loops, reduced_axes = own_loops(node), op.over
        require(tuple(axis for axis in op.over if loops[axis].terms) == over and not read.guards)
        require(read.index == tuple(loop for axis, loop in enumerate(loops) if axis not in op.over))
    zeroed = Zeroed.ANY if scrubbed else Zeroed.MASKED if masked else Zeroed.NONE
    row = tuple(form for axis, form in enumerate(weights.index) if axis not in reduced_axes)
    return Softmax(rearranged(scores, weights.index), zeroed, node, Access(top, row), Access(total, row))


def score_steps(wanted: Sequence[Access], products: Sequence[Tensor], between: Sequence[Tensor]) -> ScoreSteps:
    """How each of `wanted` follows from one element of each product. `between` is in order, and has the products."""
    inside, at = set(between), dict[Tensor, tuple[Index, ...]]()
    sources: dict[Tensor, Tensor] = {}  # beneath the views
    extras: dict[tuple[Tensor, Tensor], Access] = {}  # by the reader and its input
    for read in wanted:
        require(read.base in inside and at.setdefault(read.base, read.index) == read.index)
    for node in (node for node in reversed(between) if node in at):
        is_product = any(node is product for product in products)
        require(is_product or isinstance(node.op, Map))
        for x in node.inputs[2:] if is_product else node.inputs:
            if x in inside:
                read = rearranged(x, at[node])
                require(not is_product and at.setdefault(read.base, read.index) == read.index)
                sources[x] = read.base
            else:
                extras[node, x] = access(x, at[node])
    require(all(product in at for product in products))

    steps: list[Step] = []

    def apply(step: Step) -> int:
        steps.append(step)
        return len(products) + len(extras) + len(steps) - 1

    extra_slots, slots = {place: slot for slot, place in enumerate(extras, len(products))}, {}
    for slot, product in enumerate(products):
        for bias in product.inputs[2:]:
            wide = apply(Step(scalar.CAST, FLOAT32, (extra_slots[product, bias],)))
            slot = apply(Step(scalar.ADD, FLOAT32, (slot, wide)))
        slots[product] = apply(Step(scalar.CAST, product.dtype, (slot,)))
    for node in between:
        if node in at and isinstance(node.op, Map):
            operands = tuple(slots[sources[x]] if x in sources else extra_slots[node, x] for x in node.inputs)
            slots[node] = apply(Step(node.op.scalar, node.dtype, operands))
    return ScoreSteps([at[x] for x in products], list(extras.values()), tuple(steps), [slots[x.base] for x in wanted])


def in_place_of(old: Access, new: Tensor, loops: Sequence[Index]) -> Tensor:
    """A view of `new`, whose axes are `loops`, that stands for the node which `old` reads in those loops."""
    inverse = invert(tuple(loops), old.index, own_loops(old.base))
    require(not inverse.free and not inverse.guards and old.variables.issubset(loops))
    return reindex(new, old.base.axes, inverse.of(loops))
