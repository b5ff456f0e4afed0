"""Writing a loop out trip by trip."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from axfuse.graph.axes import Axes, Axis
from axfuse.graph.errors import Error
from axfuse.graph.index import counters
from axfuse.graph.lengths import Trip
from axfuse.graph.primitives.elementwise import where
from axfuse.graph.primitives.joining import concat
from axfuse.graph.primitives.leaves import zeros_like
from axfuse.graph.primitives.loops import Carried, Repeat, Result, Role, Within, at_trip, handovers, outer_values
from axfuse.graph.primitives.views import view
from axfuse.graph.tensor import Tensor, sizes
from axfuse.graph.walk import in_order, rewrite


def unrolled(roots: Sequence[Tensor], chosen: Collection[Trip]) -> tuple[list[Tensor], int]:
    """Without the `chosen` loops, whose limits are numbers, and how many results they had. A branch always runs."""
    written: dict[Tensor, tuple[dict[int, Tensor], dict[int, list[Tensor]]]] = {}

    def rule(node: Tensor, _: Tensor) -> Tensor | None:
        op = node.op
        if isinstance(op, Repeat) and op.trip in chosen:
            assert isinstance(op.trip.limit, int)
            written[node] = _trips(node, op, op.trip.limit)
        elif isinstance(op, Result) and node.inputs[0] in written:
            lasts, rows = written[node.inputs[0]]
            return _stacked(rows[op.key], node) if op.stacked else lasts[op.key]
        return node.inputs[0] if isinstance(op, Within) and op.trip in chosen else None

    return rewrite(roots, rule)


def without_counted_loops(roots: Sequence[Tensor]) -> list[Tensor]:
    """For ranks that exchange values between trips. Only the loops that the data ends are left."""
    trips = {node.op.trip for node in in_order(roots) if isinstance(node.op, Repeat)}
    if not trips:
        return list(roots)
    straight = unrolled(roots, {trip for trip in trips if isinstance(trip.limit, int)})[0]
    for node in in_order(straight):
        if isinstance(node.op, Repeat) and node.op.trip.limit is not None:
            raise Error(f"shard= writes a scan out, but the length of the one made at {node.origin} is not known.")
    return straight


def _trips(node: Tensor, op: Repeat, count: int) -> tuple[dict[int, Tensor], dict[int, list[Tensor]]]:
    firsts, nexts, rows = ({key: x.inputs[0] for key, x in handovers(node, role).items()} for role in Role)
    ends, outer = [*nexts.values(), *rows.values()], {x: x for x in outer_values(node)}
    carried = {x: x.op.key for x in in_order(ends, outer) if isinstance(x.op, Carried) and x.op.trip == op.trip}
    state, stacks, step = firsts, {key: list[Tensor]() for key in rows}, -1 if op.trip.reverse else 1
    for position in range(count)[::step]:
        made = iter(at_trip(ends, op.trip, position, outer | {x: state[key] for x, key in carried.items()}))
        state = {key: _chosen(state[0], new, state[key]) if op.guarded else new for key, new in zip(nexts, made)}
        for key in rows:
            stacks[key].append(next(made))
    return state, {key: parts[::step] for key, parts in stacks.items()}


def _chosen(going: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return where(going, new, view(old, new.axes, counters(sizes(new))))


def _stacked(parts: Sequence[Tensor], whole: Tensor) -> Tensor:
    axes = Axes([Axis(whole.axes[0].name, 1), *whole.axes[1:]])
    rows = [view(part, axes, counters(axes.extents)[1:]) for part in parts]
    return concat(rows, axes[0].name) if rows else zeros_like(whole)
