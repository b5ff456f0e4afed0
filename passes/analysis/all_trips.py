"""A value of a loop's body for all trips at once, along a further first axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from axfuse.graph.axes import Axes, Axis
from axfuse.graph.index import Guard, Index, assign, counters
from axfuse.graph.lengths import Trip, separate, unknowns_in
from axfuse.graph.primitives.accumulation import Accumulate
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.indexing import Gather
from axfuse.graph.primitives.joining import Concat
from axfuse.graph.primitives.leaves import Iota
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.views import Fold, IndexMap, View
from axfuse.graph.tensor import Op, Tensor, open_lengths
from axfuse.passes.analysis.access import own_loops


def operands(node: Tensor) -> Sequence[Tensor]:
    """The inputs that its value depends on."""
    return node.inputs[:1] if node.op.transparent else node.inputs


def for_all_trips(node: Tensor, trip: Trip, stacks: Mapping[Tensor, Tensor]) -> Tensor | None:
    """`stacks` has those of its operands that change with the trip. None if its op cannot take the further axis."""
    op, axes = node.op, _with_trips(node.axes, trip)
    if op.transparent:
        return _stack(node.inputs[0], trip, stacks)
    if isinstance(op, IndexMap | Iota):
        counted = node.inputs[0] if isinstance(op, Fold) else node
        inputs = [_stack(x, trip, stacks) if x is counted else stacks.get(x, x) for x in node.inputs]
        op = _along_first_axis(
            op, counted, trip, indexes_trips=not stacks.keys().isdisjoint(node.inputs) or isinstance(op, Fold)
        )
        moved = Tensor(op, inputs, axes, node.dtype, node.origin)
        return None if any(trip in size.unknowns for size in open_lengths(moved)) else moved
    if isinstance(op, Contract):
        left, right = ((0,) * (x in stacks) + _later(own) for x, own in zip(node.inputs, (op.left, op.right)))
        op = replace(op, left=left, right=right, channels=_later(op.channels))
        return Tensor(op, [stacks.get(x, x) for x in node.inputs], axes, node.dtype, node.origin)
    if isinstance(op, Reduce):
        op = replace(op, over=_later(op.over))
    elif isinstance(op, Concat | Accumulate):
        op = replace(op, axis=op.axis + 1)
    elif isinstance(op, Gather):
        op = replace(op, batch=op.batch + 1)
    elif not isinstance(op, Map):
        return None
    return Tensor(op, [_stack(x, trip, stacks) for x in node.inputs], axes, node.dtype, node.origin)


def _with_trips(axes: Axes, trip: Trip) -> Axes:
    return Axes([Axis(axes.fresh_name("trip"), trip.limit or 0), *axes])


def _stack(x: Tensor, trip: Trip, stacks: Mapping[Tensor, Tensor]) -> Tensor:
    if x in stacks:
        return stacks[x]
    axes = _with_trips(x.axes, trip)
    return Tensor(View(counters(axes.extents)[1:]), [x], axes, x.dtype, x.origin)


def _later(places: Sequence[int]) -> tuple[int, ...]:
    return tuple(place + 1 for place in places)


def _along_first_axis(op: IndexMap | Iota, counted: Tensor, trip: Trip, indexes_trips: bool) -> Op:
    """With that axis's counter wherever a multiple of the trip is added. `op` has the counters of `counted`."""
    position, *others = counters(_with_trips(counted.axes, trip).extents)
    shifted = assign(own_loops(counted), others)

    def moved(form: Index) -> Index:
        times = separate(form.constant, trip)[0] if trip in unknowns_in(form.constant) else 0
        return form.substitute(shifted) - times * trip + position * times

    if isinstance(op, Iota):
        return Iota(moved(op.formula))
    index = (*[position] * indexes_trips, *map(moved, op.index))
    return replace(op, index=index, guards=tuple(Guard(moved(at), length) for at, length in op.guards))
