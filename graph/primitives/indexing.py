"""Reading and writing at chosen positions. An index out of range fails the call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from axfuse.graph.axes import Axes
from axfuse.graph.dtypes import BOOL, INT32, INTEGERS, carried, promote
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.index import counters, flatten
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.elementwise import cast, maximum, where
from axfuse.graph.primitives.leaves import Fill, formula, full, iota
from axfuse.graph.primitives.reductions import attains
from axfuse.graph.primitives.scalar import Map, ScalarOp
from axfuse.graph.primitives.views import View, align, order, view_by_name
from axfuse.graph.tensor import Op, Operand, Tensor, check_tensors


@dataclass(frozen=True)
class Gather(Op):
    """table (batch..., rows, features...) at indices (batch..., picks...) gives (batch..., picks..., features...)."""

    batch: int  # how many batch axes
    rows: str  # the axis's name, for errors

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor:
        table, indices = node.inputs
        if len(indices.axes) > self.batch:
            op = Scatter(self.batch, self.rows, scalar.ADD)
            wide = cast(upstream, carried(table.dtype))
            return cast(
                Tensor(op, [full(table.axes, 0, wide.dtype), indices, wide], table.axes, wide.dtype), table.dtype
            )
        # With one pick from each row this is a mask, which fuses.
        return where(one_hot(table.axes, indices, table.axes[self.batch].name), upstream, 0)


@dataclass(frozen=True)
class Scatter(Op):
    """Inputs (base, indices, updates), laid out as Gather's table, indices and result.

    Updates are applied in the order of the picks, so results repeat exactly and the last overwrite wins.
    The pass `sort_picks` may add a fourth input, which lists the picks by their rows. They may then combine in parts.
    """

    batch: int
    rows: str
    combine: ScalarOp | None  # with what is there; None overwrites it

    @property
    def adds(self) -> bool:
        return self.combine is scalar.ADD

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor:
        base, indices, updates = node.inputs
        gather = Gather(self.batch, self.rows)
        picked = Tensor(gather, [upstream, indices], updates.axes, updates.dtype)
        if self.adds:
            return upstream if position == 0 else picked
        if self.combine:
            slope = self._product_of_others if self.combine is scalar.MULTIPLY else self._share_of_extreme
            return slope(node, position, picked if position else upstream)
        picks = slice(self.batch, None)
        serial = flatten(counters(indices.axes.extents)[picks], indices.axes.extents[picks])
        turn, slots = formula(serial, indices.axes), base.axes[: self.batch + 1]
        winners = Tensor(self, [full(slots, -1, INT32), indices, turn], slots, INT32)
        if position == 0:
            return where(winners < 0, upstream, 0)
        return where(Tensor(gather, [winners, indices], indices.axes, INT32) == turn, picked, 0)

    def _share_of_extreme(self, node: Tensor, position: int, upstream: Tensor) -> Tensor:
        """Those that tie share it evenly."""
        ties = [attains(node.inputs[each], self._seen_from(node, each, node)) for each in (0, 2)]
        counts = self._seen_from(node, position, self._joined(node, scalar.ADD, ties))
        return where(ties[position // 2], upstream / maximum(counts, 1), 0)

    def _product_of_others(self, node: Tensor, position: int, upstream: Tensor) -> Tensor:
        """Zeros are kept apart, so nothing is divided by one. Their sum is 0, but brings the second derivative."""
        x, factors = node.inputs[position], node.inputs[::2]
        rest, zeros, vanishing = (
            self._seen_from(node, position, self._joined(node, combine, parts))
            for combine, parts in (
                (scalar.MULTIPLY, [where(each == 0, 1, each) for each in factors]),
                (scalar.ADD, [each == 0 for each in factors]),
                (scalar.ADD, [where(each == 0, each, 0) for each in factors]),
            )
        )
        zeros, vanishing = zeros - cast(x == 0, x.dtype), vanishing - where(x == 0, x, 0)
        return upstream * (rest / where(x == 0, 1, x)) * where(zeros == 0, 1, where(zeros == 1, vanishing, 0))

    def _joined(self, node: Tensor, combine: ScalarOp, parts: Sequence[Tensor]) -> Tensor:
        base, updates = (cast(part, node.dtype) for part in parts)
        return Tensor(Scatter(self.batch, self.rows, combine), [base, node.inputs[1], updates], node.axes, node.dtype)

    def _seen_from(self, node: Tensor, position: int, table: Tensor) -> Tensor:
        """For each element of the base or of the updates, the entry of `table` in which it lands."""
        if not position:
            return table
        return Tensor(Gather(self.batch, self.rows), [table, node.inputs[1]], node.inputs[2].axes, table.dtype)


def is_sorted_scatter(node: Tensor | None) -> bool:
    return node is not None and isinstance(node.op, Scatter) and len(node.inputs) > 3


def take(table: Tensor, indices: Tensor, over: str) -> Tensor:
    """The entries of `table` at `indices` along `over`. Axes that both have are batch axes.

    The result has the order of `table`, with the new axes of `indices` where `over` stood.
    """
    arranged, indices, batch = _arrange(table, indices, over, "take along")
    axes = Axes([*indices.axes, *arranged.axes[batch + 1 :]])
    picked = Tensor(Gather(batch, over), [arranged, indices], axes, table.dtype)
    place, names = table.axes.position(over), table.axes.names
    return order(picked, [*names[:place], *indices.axes.names[batch:], *names[place + 1 :]])


def scatter(base: Tensor, indices: Tensor, updates: Operand, over: str, add: bool = False) -> Tensor:
    """`base` with `updates` written, or added, where `take(base, indices, over)` reads. The last write wins."""
    return scatter_with(scalar.ADD if add else None, base, indices, updates, over)


def scatter_with(combine: ScalarOp | None, base: Tensor, indices: Tensor, updates: Operand, over: str) -> Tensor:
    """`combine` is a sum, a product, a maximum or a minimum."""
    check_tensors("scatter into", base)
    if not isinstance(updates, Tensor):
        updates = where(full({}, True, BOOL), updates, full({}, 0, base.dtype))  # a number, promoted as in arithmetic
    arranged, indices, batch = _arrange(base, indices, over, "scatter along")
    axes = Axes([*indices.axes, *arranged.axes[batch + 1 :]])
    if stray := updates.axes.without(axes.names):
        raise AxisError(f"cannot scatter {updates.axes} into {base.axes} at {indices.axes}: {stray} has no place.")
    dtype = promote([base.dtype, updates.dtype, *([INT32] if combine and base.dtype == bool else [])])
    wide = carried(dtype) if combine else dtype
    inputs = [cast(arranged, wide), indices, align(cast(updates, wide), axes, "scatter")]
    return order(cast(Tensor(Scatter(batch, over, combine), inputs, arranged.axes, wide), dtype), base.axes.names)


def one_hot(axes: Axes, indices: Tensor, over: str) -> Tensor:
    """A mask on `axes` that holds where the position along `over` is the index."""
    checked = take(iota([axes[over]], over), indices, over)  # looking an index up checks its range
    return iota(axes, over) == checked


def _arrange(table: Tensor, indices: Tensor, over: str, action: str) -> tuple[Tensor, Tensor, int]:
    """Both operands in the primitive's order, and the number of batch axes."""
    check_tensors(action.split()[0], table, indices)
    table.axes.position(over, action)
    if indices.dtype not in INTEGERS:
        raise Error(f'indices into "{over}" must be integers, but got {indices.dtype} made at {indices.origin}.')
    for axis in table.axes[table.axes.position(over) + 1 :]:  # these are better moved as part of a row
        if axis in indices.axes and (axis.length or 0) > 1 and _repeats_along(indices, axis.name):
            indices = view_by_name(indices, indices.axes.without(axis.name), {axis.name: 0})
    batch = Axes(axis for axis in table.axes.without(over) if axis.name in indices.axes)
    features = table.axes.without([*batch.names, over])
    indices = align(indices, Axes([*batch, *indices.axes.without(batch.names)]), "index")
    return order(table, [*batch.names, over, *features.names]), indices, len(batch)


def _repeats_along(x: Tensor, name: str) -> bool:
    """Whether `x` is made from broadcasts along that axis, as indices are for PyTorch's `gather` and `scatter`."""
    waiting = [(x, x.axes.position(name))]
    seen = set(waiting)
    while waiting:
        node, axis = waiting.pop()
        if isinstance(node.op, View):
            loop = counters(node.axes.extents)[axis]
            if any(loop in guard.position.variables for guard in node.op.conditions(node.inputs[0].axes)):
                return False
            sources = [(node.inputs[0], place) for place, form in enumerate(node.op.index) if loop in form.variables]
        elif isinstance(node.op, Map | Fill):
            sources = [(operand, axis) for operand in node.inputs]
        else:
            return False
        waiting += set(sources) - seen
        seen.update(sources)
    return True
