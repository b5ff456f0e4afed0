"""A contraction with fixed weights, seen as rows of terms times a matrix of columns by terms."""

from __future__ import annotations

from collections.abc import Container, Sequence

from axfuse.graph.axes import numbered
from axfuse.graph.index import Index, IndexLike, Var, assign, counter, flatten, unflatten
from axfuse.graph.lengths import typical
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.views import view
from axfuse.graph.tensor import Tensor, count, is_open, sizes
from axfuse.passes.analysis.access import Access, own_loops
from axfuse.passes.analysis.inverse import extent, variables
from axfuse.passes.analysis.loop_nest import LoopNest, swap_operands


def matrix_form(node: Tensor, original: Tensor, fixed: Container[Tensor]) -> MatrixForm | None:
    """`fixed` has nodes of the graph that `original` is in."""
    if not isinstance(node.op, Contract) or node.op.sums_right or not all(map(count, node.inputs)):
        return None
    for position in (1, 0):
        if original.inputs[position] in fixed:
            nest = LoopNest(node if position else swap_operands(node))
            read = nest.operand(1)
            if nest.extent(nest.batch) == 1 and not (read.guards or is_open(read.base) or is_open(nest.node.inputs[1])):
                return MatrixForm(nest)
    return None


class MatrixForm:
    def __init__(self, nest: LoopNest) -> None:
        self.nest, self.data, self.weights = nest, nest.operand(0), nest.operand(1)
        self.rows = nest.at([*nest.batch, *nest.rows])
        # A convolution's channels go innermost, as they lie in its input and in its result.
        self.columns = variables(nest.at(sorted(nest.columns, key=nest.op.channels.__contains__)))
        self.summed = tuple(sorted(variables(nest.at(nest.summed)), key=lambda loop: loop in self.data.index))
        self.column, self.term = counter("column", extent(self.columns)), counter("term", extent(self.summed))
        self._flat = _spread(self.column, self.columns) | _spread(self.term, self.summed)

    def has_runs_of(self, length: int) -> bool:
        """Whether terms lie side by side. An image's few channels would be gathered one by one."""
        return len(self.summed) < 2 or typical(self.summed[-1].size) % length == 0

    def left(self, read: Access) -> Tensor:
        """`data`, or another read at the same loops, as (rows..., terms)."""
        return positional(read.substitute(self._flat), [*self.rows, self.term])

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
