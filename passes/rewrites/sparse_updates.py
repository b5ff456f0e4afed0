"""An update that changes a few rows of a variable touches only those.

Such updates are `set_slice`, `scatter`, and `table - rate * gradient` where the gradient is scattered.
"""

from __future__ import annotations

from dataclasses import dataclass

from axfuse.graph.axes import numbered
from axfuse.graph.origin import Origin, inheriting
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.indexing import Gather, Scatter
from axfuse.graph.primitives.leaves import Fill, iota
from axfuse.graph.primitives.scalar import Map, applies
from axfuse.graph.primitives.slicing import Patched
from axfuse.graph.tensor import Tensor, sizes, typical_count
from axfuse.graph.walk import in_order, readers
from axfuse.passes.analysis.access import Access, access, contiguous, own_loops
from axfuse.passes.context import Context


@dataclass(frozen=True)
class ScatterOver(Scatter):
    """A scatter that may be written over its base, and so keeps the order of that."""

    @property
    def label(self) -> str:
        return "scatter"


@dataclass(frozen=True)
class ScatterInPlace(ScatterOver):
    """A scatter into a variable's own buffer. The runtime launches it last, once the call has succeeded."""

    @property
    def label(self) -> str:
        return "scatter_in_place"


def sparse_updates(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    if not any(isinstance(node.op, (Scatter, Patched)) for node in in_order(roots if context.updated else ())):
        return roots, 0
    read_by, first = readers(in_order(roots)), len(roots) - len(context.updated)
    result = list(roots)
    for position, variable in enumerate(context.updated, first):
        new = roots[position]
        with inheriting(new.origin):
            sparse = _in_place(new, variable, alone=not read_by[new] and sum(root is new for root in roots) == 1)
        result[position] = new if sparse is None else sparse
    return result, sum(new is not old for new, old in zip(result, roots))


def _in_place(new: Tensor, variable: Tensor, alone: bool) -> Tensor | None:
    """What else reads a patched value goes on to compute it, as far as it needs it."""
    op = new.op
    if isinstance(op, Patched) and new.inputs[1] is variable and new.dtype == variable.dtype:
        return _scattered(
            new, ScatterInPlace(op.batch, op.rows, None), variable, new.inputs[2], new.inputs[3], new.origin
        )
    if alone and type(op) is Scatter and new.inputs[0] is variable:
        return _scattered(
            new, ScatterInPlace(op.batch, op.rows, op.combine), variable, new.inputs[1], new.inputs[2], new.origin
        )
    return _descent(new, variable) if alone else None


def _descent(new: Tensor, variable: Tensor) -> Tensor | None:
    if not (applies(new, scalar.SUBTRACT) and new.inputs[0] is variable and applies(new.inputs[1], scalar.MULTIPLY)):
        return None
    for gradient, rate in (new.inputs[1].inputs, new.inputs[1].inputs[::-1]):
        op, scale = gradient.op, access(rate)
        if not isinstance(op, Scatter) or not op.adds or op.batch or gradient.inputs[0].op != Fill(0.0):
            continue
        _, indices, updates = gradient.inputs
        if scale.variables and not isinstance(rate.op, Fill):
            continue
        if isinstance(rate.op, Fill):
            rate = Tensor(rate.op, (), updates.axes, rate.dtype)
        else:
            rate = Access(scale.base, scale.index).as_node(own_loops(updates))
        steps = Tensor(Map(scalar.MULTIPLY), [updates, rate], updates.axes, updates.dtype)
        steps = Tensor(Map(scalar.NEGATIVE), [steps], updates.axes, updates.dtype)
        return _scattered(new, ScatterInPlace(0, op.rows, scalar.ADD), variable, indices, steps, gradient.origin)
    return None


def _scattered(
    new: Tensor, op: Scatter, variable: Tensor, indices: Tensor, rows: Tensor, origin: Origin
) -> Tensor | None:
    """Both operands are stored first: looking the rows up checks them, and their values may come from the variable."""
    if not 0 < typical_count(rows) < typical_count(variable):
        return None
    every = iota(numbered(sizes(variable)[op.batch : op.batch + 1]), "d0", "int64")
    checked = Tensor(Gather(0, op.rows), [every, indices], indices.axes, every.dtype, origin)
    return Tensor(op, [variable, contiguous(checked), contiguous(rows)], new.axes, new.dtype, new.origin)
