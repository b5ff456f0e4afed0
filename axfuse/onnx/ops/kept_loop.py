"""A `Loop` whose shapes stay the same becomes a loop of the graph, so its body is compiled once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import axfuse as af
from axfuse._positional import scalar
from axfuse.graph.axes import Axis
from axfuse.graph.dtypes import BOOL, INT64
from axfuse.graph.index import counters
from axfuse.graph.lengths import Size, Trip, typical, unknowns_in
from axfuse.graph.ops.control import repeat_while
from axfuse.graph.ops.randomness import rewinder
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.leaves import formula
from axfuse.graph.primitives.views import IndexMap, view
from axfuse.graph.tensor import Tensor, open_lengths, sizes, typical_bytes
from axfuse.graph.walk import in_order
from axfuse.onnx.model import Graph
from axfuse.onnx.ops.counting import Counting, fewest, without_copies
from axfuse.onnx.ops.stacks import TRIP, Stacked, alike, placed
from axfuse.onnx.registry import Call

_MOST_TRIPS = 2**24
_MOST_RESERVED = 2**28  # bytes, for the rows of all the trips that a loop may make

Carries = dict[int, Any]  # by their places among the body's arguments


class KeptLoop:
    def __init__(
        self, call: Call, trips: Tensor | None, condition: Tensor | None, carried: Sequence[Any], body: Graph
    ) -> None:
        self._call, self._body, self._has_condition = call, body, condition is not None
        self._trips = None if trips is None else scalar(trips)
        self._going = af.full((), True, BOOL) if condition is None else scalar(condition)
        self._firsts: list[Any] = [af.full((), 0, INT64), self._going, *carried]
        self._counting = Counting(call, body, self._firsts)
        others = {place: x for place, x in enumerate(carried, 2) if place not in self._counting.steps}
        self._collected = [place for place, x in others.items() if isinstance(x, list) and self._collects(place)]
        self._carries = {place: x for place, x in others.items() if place not in self._collected}
        self._rewind = rewinder(call.random)  # a loop that is counted first must draw the same when it runs again

    def results(self) -> tuple[Any, ...] | None:
        """None if it cannot be kept."""
        attempt, folder = self._call.attempt, self._call.folder
        total = self._total_from_shapes()
        # Trying a short scan first spares a loop that cannot be kept the measuring of its length.
        if (sample := attempt(lambda: self._scanned(1))) is None:
            if total is None or folder.formulas(total) is None:
                return None
            return self._counted_scan(total, shapes_follow_trip=True)
        if total is None:
            stacks = [*sample[len(self._firsts) - 2 :], *(x.items for x in sample if isinstance(x, Stacked))]
            limit = self._room_for(stacks)
            if (ended := attempt(lambda: self._until_ended(limit))) is None:
                return None
            total, lasts, rows = ended
            if limit or not stacks:
                return self._results(total, lasts, [_first_rows(x, folder.length(total)) for x in rows])
        return self._counted_scan(total)

    def _counted_scan(self, total: Tensor, shapes_follow_trip: bool = False) -> tuple[Any, ...] | None:
        if typical(count := self._call.folder.length(total)) > _MOST_TRIPS:
            raise af.Error(f"it makes {count:,} trips, and the limit is {_MOST_TRIPS:,}.")
        found: tuple[Any, ...] | None = self._call.attempt(lambda: self._scanned(count, shapes_follow_trip))
        return found

    def _total_from_shapes(self) -> Tensor | None:
        """How many trips it makes, if that is known before the first."""
        limits = self._counting.limits() if self._has_condition else []
        if limits is None or (limits and typical(fewest(limits)) > _MOST_TRIPS):
            return None
        bounds = [formula(fewest(limits), (), INT64)] if limits else []
        bounds += [] if self._trips is None else [af.maximum(self._trips, 0)]
        return af.where(self._going, reduce(af.minimum, bounds), 0) if bounds else None

    def _room_for(self, stacks: Sequence[Tensor]) -> int | None:
        """The most trips, if their rows can be stacked before their number is known. Otherwise it is counted first."""
        folder = self._call.folder
        if not stacks or self._trips is None or self._counting.decides_the_end or folder.keeps_gradients:
            return None
        most = 0 if (found := folder.literal(self._trips)) is None else int(found)
        return most if most > 0 and most * sum(map(typical_bytes, stacks)) <= _MOST_RESERVED else None

    def _scanned(self, count: Size, shapes_follow_trip: bool = False) -> tuple[Any, ...]:
        """With `shapes_follow_trip`, the trip's number is a formula, so a slice from it to the next has length 1."""

        def step(carries: Carries, number: Tensor) -> tuple[Carries, list[Any]]:
            if not shapes_follow_trip:
                return self._trip(number, carries)[1:]
            (trip,) = {x for size in open_lengths(number) for x in size.unknowns if isinstance(x, Trip)}
            _, carries, rows = self._trip(formula(trip, (), INT64), carries)
            _check_shapes([*carries.values(), *rows], trip)
            return carries, rows

        lasts, stacks = af.scan(step, self._carries, af.iota({TRIP: count}, TRIP, INT64), TRIP)
        return self._results(formula(count, (), INT64), lasts, stacks)

    def _until_ended(self, limit: int | None) -> tuple[Tensor, Carries, list[Tensor]]:
        """The number of trips and the last carries. With a `limit`, also stacks of that many rows."""

        def step(state: Any) -> tuple[Any, list[Any]]:
            again, carries, rows = self._trip(state[0], state[2])
            return (state[0] + 1, scalar(again), carries), rows if limit else []

        def goes_on(state: Any) -> Any:
            return state[1] if self._trips is None else state[1] & (state[0] < self._trips)

        (total, _, lasts), stacks = repeat_while(goes_on, step, (*self._firsts[:2], self._carries), limit)
        return total, lasts, stacks

    def _trip(self, number: Tensor, carries: Carries) -> tuple[Any, Carries, list[Any]]:
        """The condition, the next carries, and the rows: first the collected items."""
        given: Carries = (
            {1: af.full((), True, BOOL)} | {place: [] for place in self._collected} | self._counted(number) | carries
        )
        self._rewind()
        again, *results = self._call.run(self._body, [given[place] for place in range(len(self._firsts))])
        following = map(without_copies, alike([results[place - 2] for place in carries], [*carries.values()]))
        items = [results[place - 2][0] for place in self._collected]  # type: ignore[index]
        return again, dict(zip(carries, following)), [*items, *results[len(self._firsts) - 2 :]]

    def _counted(self, trips: Tensor) -> dict[int, Any]:
        """The values that only count or never change, after so many trips."""
        firsts, steps = self._firsts, self._counting.steps
        moved = {at: firsts[at] + cast(trips * step, firsts[at].dtype) for at, step in steps.items() if step and at}
        return {place: firsts[place] for place in steps} | moved | {0: trips}

    def _results(self, total: Tensor, lasts: Carries, stacks: Sequence[Tensor]) -> tuple[Any, ...]:
        sequences = {place: Stacked.after(self._firsts[place], rows) for place, rows in zip(self._collected, stacks)}
        values = self._counted(total) | sequences | lasts
        carried = (values[place] for place in range(2, len(self._firsts)))
        return *carried, *(placed(x, 0) for x in stacks[len(sequences) :])

    def _collects(self, place: int) -> bool:
        """Whether each trip only appends to the carried sequence, whose items are joined after the loop."""
        body, call = self._body, self._call
        grown, result = body.outputs[place - 1].name, "".join(call.node.outputs[place - 2 : place - 1])
        appender, joiner = body.only_reader(body.inputs[place].name), call.graph.only_reader(result)
        if not appender or not joiner or (appender.full_op, joiner.full_op) != ("SequenceInsert", "ConcatFromSequence"):
            return False
        at_the_end = not any(appender.inputs[2:])
        return at_the_end and appender.outputs == [grown] and all(grown not in node.reads for node in body.nodes)


def _first_rows(stack: Tensor, count: Size) -> Tensor:
    return view(stack, [Axis(TRIP, count), *stack.axes[1:]], counters([count, *sizes(stack)[1:]]))


def _check_shapes(results: Sequence[Tensor], trip: Trip) -> None:
    """Memory is planned, and lengths are checked, before the first trip."""
    for node in in_order(results):
        checked = [side for each in node.op.requirements for side in each[:2]] if isinstance(node.op, IndexMap) else []
        if any(trip in unknowns_in(size) for size in (*sizes(node), *checked)):
            raise af.AxisError("a shape changes from trip to trip.")
