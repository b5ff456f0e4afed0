"""The gradient of a loop is a loop in the other direction, which reads what the first saved."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TypeAlias

from axfuse.graph.dtypes import BOOL, carried, is_float
from axfuse.graph.errors import Error
from axfuse.graph.index import as_index, counters
from axfuse.graph.lengths import Trip
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.leaves import full, zeros_like
from axfuse.graph.primitives.loops import (
    Carried,
    Loop,
    Repeat,
    Result,
    Role,
    at_trip,
    handovers,
    outer_values,
    result_of,
)
from axfuse.graph.primitives.scalar import applies
from axfuse.graph.primitives.views import Fold, View, view
from axfuse.graph.tensor import Op, Tensor, count, open_lengths, sizes, typical_count, with_inputs
from axfuse.graph.walk import in_order

Backpropagate: TypeAlias = Callable[[Mapping[Tensor, Tensor], Sequence[Tensor], Sequence[Tensor]], list[Tensor]]


def loop_gradients(
    node: Tensor, upstreams: Mapping[Op, Tensor], positions: Sequence[int], backpropagate: Backpropagate
) -> list[Tensor | None]:
    """To the inputs of a loop at `positions`, given those of its results."""
    op = node.op
    assert isinstance(op, Repeat)
    if op.trip.limit is None or (op.guarded and op.trip.limit != 1):
        raise Error(f"the while_loop made at {node.origin} has no gradient. Use scan, or stop_gradient on its results.")
    firsts, nexts, rows = (handovers(node, role) for role in Role)
    outer, back = outer_values(node), Loop(op.trip.limit, not op.trip.reverse)
    body = in_order([*nexts.values(), *rows.values()], outer)
    current = {x.op.key: x for x in body if isinstance(x.op, Carried) and x.op.trip == op.trip}
    floats = [key for key, x in nexts.items() if is_float(x.dtype)]
    wanted = [node.inputs[position] for position in positions if position >= op.handovers]

    if op.guarded:
        back.carry(firsts[0].inputs[0])
    seeds = {nexts[k]: back.carry(_like(upstreams.get(Result(k, False)), nexts[k])) for k in floats}
    seeds |= {
        x: _like(back.row(upstreams[Result(k, True)]), x) for k, x in rows.items() if Result(k, True) in upstreams
    }
    found = backpropagate(seeds, [*(current[key] for key in floats), *wanted], body)
    sums = _Sums(op.trip, stacks_allowed=not op.guarded, terminal={*outer, *body, *seeds.values()})
    totals = [sums.of(each) for each in found[len(floats) :]]

    known = {x: x for x in (*outer, *seeds.values())}
    saved = {x.inputs[0]: x for x in rows.values() if x.inputs[0] not in known}
    known |= {value: _like(back.row(result_of(node, row)), value) for value, row in saved.items()}
    moved = iter(at_trip([*found[: len(floats)], *sums.added, *sums.stacked], op.trip, back.trip, known))
    steps = [full((), False, BOOL)] * op.guarded + [next(moved) for _ in floats]
    for term in sums.added:
        wide = carried(term.dtype)
        steps.append(back.carry(full(term.axes, 0, wide)) + cast(next(moved), wide))
    lasts, sums.stacks = back.close(steps, list(moved), op.guarded)
    sums.totals = lasts[op.guarded + len(floats) :]
    gradients = dict(zip([firsts[key] for key in floats], lasts[op.guarded :]))
    gradients |= {x: total() for x, total in zip(wanted, totals)}
    return [gradients.get(node.inputs[position]) for position in positions]


def _like(x: Tensor | None, other: Tensor) -> Tensor:
    """`x` under the axis names of `other`, or zeros."""
    if x is None:
        return zeros_like(other)
    return x if x.axes == other.axes else view(x, other.axes, counters(sizes(other)))


class _Sums:
    """Sums over all trips. Each is planned first, and made once the loop has `totals` and `stacks` for it."""

    def __init__(self, trip: Trip, stacks_allowed: bool, terminal: set[Tensor]) -> None:
        self._trip, self._stacks_allowed, self._terminal = trip, stacks_allowed, terminal
        self.added: list[Tensor] = []
        self.stacked: list[Tensor] = []
        self.totals: list[Tensor] = []
        self.stacks: list[Tensor] = []
        self.of = cache(self._planned)

    def _planned(self, term: Tensor) -> Callable[[], Tensor]:
        op = term.op
        if self._stacks_allowed and term not in self._terminal:
            if isinstance(op, Fold) and op.index == (as_index(self._trip), *counters(sizes(term.inputs[0]))):
                rows = self._stack(term.inputs[0])
                return lambda: _like(rows(), term)
            if applies(term, scalar.ADD) or self._only_moves(term):
                parts = [self.of(x) for x in term.inputs]
                return lambda: with_inputs(term, [part() for part in parts])
            # A weight's gradient is one product over all trips. Each trip's own would write all of it for a few terms.
            if isinstance(op, Contract) and sum(map(typical_count, term.inputs)) <= 4 * typical_count(term):
                sides, use = [self._stack(x) for x in term.inputs], max(*op.left, *op.right, -1) + 1
                whole = replace(op, left=(use, *op.left), right=(use, *op.right))
                return lambda: Tensor(whole, [side() for side in sides], term.axes, term.dtype, term.origin)
        place = len(self.added)
        self.added.append(term)
        return lambda: cast(self.totals[place], term.dtype)

    def _only_moves(self, term: Tensor) -> bool:
        linear = isinstance(term.op, Fold) or (isinstance(term.op, View) and term.op.fill is None)
        steady = not any(isinstance(x, Trip) for size in open_lengths(term) for x in size.unknowns)
        source = term.inputs[0] if linear and steady else None
        return source is not None and (count(source) == count(term) or typical_count(source) < typical_count(term))

    def _stack(self, x: Tensor) -> Callable[[], Tensor]:
        place = len(self.stacked)
        self.stacked.append(x)
        return lambda: self.stacks[place]
