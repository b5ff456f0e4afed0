"""Reading and writing at chosen positions. An index out of range fails the call."""

from __future__ import annotations

from dataclasses import dataclass

from axfuse.graph.axes import Axes
from axfuse.graph.dtypes import BOOL, INT32, INTEGERS, carried, promote
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.index import counters, flatten
from axfuse.graph.primitives.elementwise import cast, where
from axfuse.graph.primitives.leaves import formula, full, iota
from axfuse.graph.primitives.views import align, order
from axfuse.graph.tensor import Op, Operand, Tensor, check_tensors


@dataclass(frozen=True)
class Gather(Op):
    """table (batch..., rows, features...) at indices (batch..., picks...) gives (batch..., picks..., features...)."""

    batch: int  # how many batch axes
    rows: str  # the axis's name, for errors

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor:
        table, indices = node.inputs
        if len(indices.axes) > self.batch:
            op = Scatter(self.batch, self.rows, adds=True)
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
    """

    batch: int
    rows: str
    adds: bool

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor:
        base, indices, updates = node.inputs
        gather = Gather(self.batch, self.rows)
        picked = Tensor(gather, [upstream, indices], updates.axes, updates.dtype)
        if self.adds:
            return upstream if position == 0 else picked
        picks = slice(self.batch, None)
        serial = flatten(counters(indices.axes.extents)[picks], indices.axes.extents[picks])
        turn, slots = formula(serial, indices.axes), base.axes[: self.batch + 1]
        winners = Tensor(self, [full(slots, -1, INT32), indices, turn], slots, INT32)
        if position == 0:
            return where(winners < 0, upstream, 0)
        return where(Tensor(gather, [winners, indices], indices.axes, INT32) == turn, picked, 0)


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
    check_tensors("scatter into", base)
    if not isinstance(updates, Tensor):
        updates = where(full({}, True, BOOL), updates, full({}, 0, base.dtype))  # a number, promoted as in arithmetic
    arranged, indices, batch = _arrange(base, indices, over, "scatter along")
    axes = Axes([*indices.axes, *arranged.axes[batch + 1 :]])
    if stray := updates.axes.without(axes.names):
        raise AxisError(f"cannot scatter {updates.axes} into {base.axes} at {indices.axes}: {stray} has no place.")
    dtype = promote([base.dtype, updates.dtype, *([INT32] if add and base.dtype == bool else [])])
    wide = carried(dtype) if add else dtype
    inputs = [cast(arranged, wide), indices, align(cast(updates, wide), axes, "scatter")]
    return order(cast(Tensor(Scatter(batch, over, add), inputs, arranged.axes, wide), dtype), base.axes.names)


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
    batch = Axes(axis for axis in table.axes.without(over) if axis.name in indices.axes)
    features = table.axes.without([*batch.names, over])
    indices = align(indices, Axes([*batch, *indices.axes.without(batch.names)]), "index")
    return order(table, [*batch.names, over, *features.names]), indices, len(batch)
