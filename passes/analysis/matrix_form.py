"""A contraction, seen as rows of terms times a matrix of weights, which has columns by terms."""

from __future__ import annotations

from collections.abc import Container, Sequence
from copy import copy

from axfuse.graph.axes import numbered
from axfuse.graph.index import Guard, Index, IndexLike, Var, assign, counter, flatten, needed, unflatten
from axfuse.graph.lengths import ceil_div, typical
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.elementwise import where
from axfuse.graph.primitives.leaves import formula
from axfuse.graph.primitives.views import view
from axfuse.graph.tensor import Tensor, count, is_open, sizes
from axfuse.passes.analysis.access import Access, own_loops
from axfuse.passes.analysis.inverse import extent, variables
from axfuse.passes.analysis.loop_nest import LoopNest, swap_operands

_LEFT_OF_SPEED = 0.7  # once the rows are copied


def matrix_form(node: Tensor, original: Tensor, fixed: Container[Tensor]) -> MatrixForm | None:
    """`fixed` has nodes of the graph that `original` is in."""
    if not isinstance(node.op, Contract) or node.op.sums_right or not all(map(count, node.inputs)):
        return None
    forms = (form_with_weights(node, position) for position in (1, 0) if original.inputs[position] in fixed)
    return next(filter(None, forms), None)


def form_with_weights(node: Tensor, position: int) -> MatrixForm | None:
    """The input of that `position` is the matrix."""
    nest = LoopNest(node if position else swap_operands(node))
    read = nest.operand(1)
    is_matrix = nest.extent(nest.batch) == 1 and not (read.guards or is_open(read.base) or is_open(nest.node.inputs[1]))
    return MatrixForm(nest) if is_matrix else None


class MatrixForm:
    def __init__(self, nest: LoopNest) -> None:
        self.nest, self.data, self.weights = nest, nest.operand(0), nest.operand(1)
        self.rows = nest.at([*nest.batch, *nest.rows])
        # A convolution's channels go innermost, as they lie in its input and in its result.
        self.columns = variables(nest.at(sorted(nest.columns, key=nest.op.channels.__contains__)))
        self.column = counter("column", extent(self.columns))
        self._sum_over(sorted(variables(nest.at(nest.summed)), key=lambda loop: loop in self.data.index))

    def _sum_over(self, loops: Sequence[Var], padding: Guard | None = None) -> None:
        self.summed, self.term, self.padding = tuple(loops), counter("term", extent(loops)), padding
        self._flat = _spread(self.column, self.columns) | _spread(self.term, self.summed)

    def has_runs_of(self, length: int) -> bool:
        """Whether terms lie side by side. An image's few channels would be gathered one by one."""
        return len(self.summed) < 2 or typical(self.summed[-1].size) % length == 0

    def in_runs_of(self, length: int, speed: float) -> MatrixForm | None:
        """With a row of a window's taps and their channels as one padded run, if the channels alone make none.

        The padding must not eat up the gain of instructions that are `speed` times as fast as those for floats.
        """
        if self.has_runs_of(length):
            return self
        *outer, tap, channel = self.summed
        index, taken = self.data.index, tap.typical * channel.typical
        window = [axis for axis, form in enumerate(index) if tap in form.variables]
        channels = [axis for axis, form in enumerate(index) if channel in form.variables]
        if len(window) != 1 or index[window[0]].stride(tap) != 1 or [index[axis] for axis in channels] != [channel]:
            return None
        run, width = Var("run", ceil_div(taken, length) * length), sizes(self.data.base)[window[0]]
        guards = [guard for guard in self.data.guards if guard != Guard(index[window[0]], width)]
        if any({tap, channel} & guard.position.variables for guard in guards):
            return None
        if run.typical >= taken * speed * _LEFT_OF_SPEED:
            return None

        others = [axis for axis in range(len(index)) if axis not in (*window, *channels)]
        along, own = counter("along", width * channel.size), own_loops(self.data.base)
        merged = Access(self.data.base, own).substitute(
            {own[window[0]]: along // channel.size, own[channels[0]]: along % channel.size}
        )
        start = (index[window[0]] - tap) * channel.size + run
        joined = copy(self)
        joined.data = Access(
            positional(merged, [*(own[axis] for axis in others), along]),
            (*(index[axis] for axis in others), start),
            needed([*guards, Guard(start, width * channel.size)]),
        )
        joined.weights = self.weights.substitute(_spread(run % taken, [tap, channel]))
        joined._sum_over([*outer, run], Guard(run, taken))
        return joined

    def left(self, read: Access) -> Tensor:
        """`data`, or another read at the same loops, as (rows..., terms)."""
        loops = [*self.rows, self.term]
        left = positional(read.substitute(self._flat), loops)
        if self.padding is None:
            return left
        # As a guard, this would have each element loaded alone.
        place = self.padding.position.substitute(self._flat).substitute(assign(loops, own_loops(left)))
        return where(formula(place, left.axes) < self.padding.length, left, 0)

    def matrix(self, x: Tensor) -> Tensor:
        """`x`, which has the shape of the weights' base, as (columns, terms)."""
        return positional(Access(x, self.weights.substitute(self._flat).index), [self.column, self.term])

    def result(self, product: Tensor) -> Tensor:
        """What stands for the contraction, given its sums as (rows..., columns)."""
        node, column = self.nest.node, flatten(self.columns, [loop.size for loop in self.columns])
        return self.nest.with_bias(Access(product, (*self.rows, column)).as_node(own_loops(node), node.axes))


def positional(read: Access, loops: Sequence[Index]) -> Tensor:
    """With numbered axes, so that the operators, which go by names, match these nodes by position."""
    node = read.as_node(loops)
    return view(node, numbered(sizes(node)), own_loops(node))


def _spread(flat: Index, loops: Sequence[Var]) -> dict[Index, IndexLike]:
    return assign(loops, unflatten(flat, [loop.size for loop in loops]))
