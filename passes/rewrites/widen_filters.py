"""A convolution with few filters, as an image's last layer has, would leave most of each vector or tile empty.

So each tap along one axis counts as a filter of its own, and a short sum then adds the shifted results.
"""

from __future__ import annotations

from typing import NamedTuple

from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import FLOAT32
from axfuse.graph.index import Var
from axfuse.graph.lengths import Size, ceil_div, typical
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import Contract, contract
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.tensor import Tensor
from axfuse.graph.walk import rewrite
from axfuse.passes.analysis.access import Access
from axfuse.passes.analysis.inverse import variables
from axfuse.passes.analysis.loop_nest import LoopNest, Loops
from axfuse.passes.context import Context
from axfuse.passes.target import Target
from axfuse.passes.tiling.choice import uses_tensor_cores

_WORTH_A_LAUNCH = 2**21  # multiply-adds, on a CPU or on each unit of a GPU


class _Window(NamedTuple):
    """The data is read at `position + step * tap`."""

    position: Var
    tap: Var
    step: int

    @property
    def span(self) -> Size:
        return self.position.size + abs(self.step) * (self.tap.size - 1)


def widen_filters(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    def rule(node: Tensor, _: Tensor) -> Tensor | None:
        nest = LoopNest(node)
        if nest.op.filter_gradient or node.dtype != FLOAT32:
            return None
        if uses_tensor_cores(nest, context) or nest.size(nest.batch) > 1 or not (window := _last_window(nest)):
            return None
        return _widened(nest, window) if _pays(nest, window, context.target) else None

    return rewrite(roots, rule, only=Contract)


def _sides(nest: LoopNest) -> tuple[Loops, Loops]:
    """The loops over positions, and those over filters."""
    return (nest.rows, nest.columns) if nest.op.weight else (nest.columns, nest.rows)


def _last_window(nest: LoopNest) -> _Window | None:
    data = nest.operand(1 - nest.op.weight)
    forms = [*data.index, *(guard.position for guard in data.guards)]
    for position in reversed(variables(nest.at(_sides(nest)[0]))):
        for tap in variables(nest.at(nest.summed)):
            strides = {(form.stride(position), form.stride(tap)) for form in forms} - {(0, 0)}
            along, step = strides.pop() if len(strides) == 1 else (None, None)
            slides = along == 1 and isinstance(tap.size, int) and nest.size(nest.summed) > tap.size
            if slides and isinstance(step, int) and 0 < abs(step) <= position.typical:
                return _Window(position, tap, step)
    return None


def _pays(nest: LoopNest, window: _Window, target: Target) -> bool:
    """Times are counted in multiply-adds for one position. A narrow product also loads more for each of them."""

    def each_term(columns: int) -> float:
        if target.has.work_groups:
            return (16 * ceil_div(columns, 16) if columns > 8 else 8) + 10
        return max(ceil_div(columns, target.vector_width), 1.8) * target.vector_width

    positions, filters = map(nest.size, _sides(nest))
    terms, columns = nest.size(nest.summed), filters * window.tap.typical
    direct = terms * each_term(filters)
    longer = typical(window.span) / window.position.typical
    widened = (terms / window.tap.typical * each_term(columns) + 60 * columns) * longer
    saved = (direct - widened) * positions
    return widened < 0.8 * direct and saved >= _WORTH_A_LAUNCH * (target.units if target.has.costly_launches else 1)


def _widened(nest: LoopNest, window: _Window) -> Tensor:
    node, (position, tap, step) = nest.node, window
    place, lowest = Var("place", window.span), min(step * (tap.typical - 1), 0)
    positions, filters = (variables(nest.at(side)) for side in _sides(nest))
    places = [place if loop == position else loop for loop in positions]
    summed = [loop for loop in variables(nest.at(nest.summed)) if loop != tap]

    data = nest.operand(1 - nest.op.weight).substitute({position: place + lowest, tap: 0})
    left, right, kept = [*places, *summed], [*summed, tap, *filters], [*places, tap, *filters]
    weights = nest.operand(nest.op.weight).as_node(right)
    product = contract(data.as_node(left), left, weights, right, numbered(loop.size for loop in kept), kept)

    shifted = Access(product, tuple(kept)).substitute({place: position + step * tap - lowest})
    terms = shifted.as_node([*nest.loops[: nest.rank], tap])
    return nest.with_bias(Tensor(Reduce(scalar.ADD, (nest.rank,)), [terms], node.axes, node.dtype))
