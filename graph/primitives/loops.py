"""Loops. A body's nodes stand in the same graph as all others, and belong to the loop whose `Trip` they depend on.

So what does not depend on the trip runs once, before the loop, and every pass works inside bodies as it does outside.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from enum import Enum
from typing import Self, cast

from axfuse.graph.axes import Axes, Axis
from axfuse.graph.dtypes import FLOAT32
from axfuse.graph.index import Resolve, counters
from axfuse.graph.lengths import Atom, Size, Trip, bind
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.views import view
from axfuse.graph.tensor import Op, Tensor, next_serial, open_lengths, with_inputs
from axfuse.graph.walk import in_order, post_order

Scope = frozenset[Trip]  # the loops that a node is in
enclosing_trips: ContextVar[tuple[Trip, ...]] = ContextVar("enclosing_trips", default=())  # of the bodies being built


@dataclass(frozen=True)
class InLoop(Op):
    trip: Trip

    def bind(self, resolve: Resolve) -> Self:
        return replace(self, trip=cast(Trip, resolve(self.trip)))

    def open_lengths(self) -> Iterable[Size]:
        return (self.trip,)


@dataclass(frozen=True)
class Carried(InLoop):
    """A carry, as a trip finds it."""

    key: int


@dataclass(frozen=True)
class Within(InLoop):
    """Its input. What reads it is computed inside the loop, and so not at all if that makes no trip."""

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor:
        return upstream


class Role(Enum):
    FIRST = "first"  # value of a carry
    NEXT = "next"  # value of a carry
    ROW = "row"  # of a stack


@dataclass(frozen=True)
class Handover(Op):
    """A copy of its input, in memory that the loop provides."""

    role: Role
    key: int
    trip: Trip | None  # a first value lies outside the loop

    @property
    def label(self) -> str:
        return self.role.value

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor:
        return upstream

    def bind(self, resolve: Resolve) -> Self:
        return replace(self, trip=self.trip and cast(Trip, resolve(self.trip)))

    def open_lengths(self) -> Iterable[Size]:
        return (self.trip,) if self.trip else ()


@dataclass(frozen=True)
class Repeat(InLoop):
    """A loop, whose own value means nothing. Its inputs are its handovers, and the outer values that its body reads."""

    guarded: bool  # a trip starts only while carry 0 is true
    handovers: int  # how many of the inputs


@dataclass(frozen=True)
class Result(Op):
    """Of its input, a loop: the last value of a carry, or the rows of all trips along a first axis."""

    key: int
    stacked: bool


class Loop:
    """Builds one."""

    def __init__(self, limit: Size | None, reverse: bool = False) -> None:
        self.trip, self._started = Trip(limit, reverse), next_serial()
        self._firsts: list[Tensor] = []
        self._carried: list[Tensor] = []

    @contextmanager
    def body(self) -> Iterator[None]:
        """Random ops that are made meanwhile draw afresh in each trip."""
        token = enclosing_trips.set((*enclosing_trips.get(), self.trip))
        try:
            yield
        finally:
            enclosing_trips.reset(token)

    def carry(self, first: Tensor) -> Tensor:
        key = len(self._firsts)
        self._firsts.append(_handover(first, Role.FIRST, key, None))
        self._carried.append(Tensor(Carried(self.trip, key), (), first.axes, first.dtype))
        return self._carried[-1]

    def row(self, x: Tensor) -> Tensor:
        """This trip's part of `x`, along its first axis."""
        return view(x, x.axes[1:], [self.trip, *counters(x.axes.extents[1:])])

    def made_since(self, roots: Iterable[Tensor]) -> list[Tensor]:
        """The nodes under `roots` that were made after this loop was begun, in order."""

        def recent(nodes: Iterable[Tensor]) -> list[Tensor]:
            return [node for node in nodes if node.serial > self._started]

        return post_order(recent(roots), lambda node: recent(node.inputs))

    def close(
        self, nexts: Sequence[Tensor], rows: Sequence[Tensor] = (), guarded: bool = False
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The carries' last values, and a stack of each of `rows`.

        The carries and the products are stacked too, for a gradient. A pass drops the stacks that nothing reads.
        """
        ends = [_handover(x, Role.NEXT, key, self.trip) for key, x in enumerate(nexts)]
        ends += [_handover(x, Role.ROW, key, self.trip) for key, x in enumerate(rows)]
        level = self._level(self.made_since(ends))
        saved = [*self._carried, *(x for x in level if isinstance(x.op, Contract))] * (self.trip.limit is not None)
        saves = [_handover(x, Role.ROW, key, self.trip) for key, x in enumerate(saved, len(rows))]
        inside, handovers = set(level), [*self._firsts, *ends, *saves]
        outer = dict.fromkeys(x for node in level for x in _from_outside(node) if x not in inside)
        op = Repeat(self.trip, guarded, len(handovers))
        node = Tensor(op, [*handovers, *outer], (), FLOAT32)
        results = [result_of(node, end) for end in ends]
        return results[: len(nexts)], results[len(nexts) :]

    def _level(self, nodes: Sequence[Tensor]) -> list[Tensor]:
        """Those in this loop, and in none inside it."""
        found, inner = scopes(nodes), {node.op.trip for node in nodes if isinstance(node.op, Repeat)}
        return [node for node in nodes if self.trip in found[node] and found[node].isdisjoint(inner)]


def _handover(x: Tensor, role: Role, key: int, trip: Trip | None) -> Tensor:
    return Tensor(Handover(role, key, trip), [x], x.axes, x.dtype)


def _from_outside(node: Tensor) -> list[Tensor]:
    """Its inputs, without those that are inside it."""
    own = node.op.trip if isinstance(node.op, Repeat) else None
    return [x for x in node.inputs if not (own and isinstance(x.op, Handover) and x.op.trip == own)]


def result_of(loop: Tensor, end: Tensor) -> Tensor:
    """What becomes of a next value or a row."""
    assert isinstance(loop.op, Repeat) and isinstance(end.op, Handover)
    stacked = end.op.role is Role.ROW
    axes = Axes([*[Axis(end.axes.fresh_name("trip"), loop.op.trip.limit or 0)] * stacked, *end.axes])
    return Tensor(Result(end.op.key, stacked), [loop], axes, end.dtype)


def handovers(loop: Tensor, role: Role) -> dict[int, Tensor]:
    """By their keys."""
    assert isinstance(loop.op, Repeat)
    own = loop.inputs[: loop.op.handovers]
    return {x.op.key: x for x in own if isinstance(x.op, Handover) and x.op.role is role}


def outer_values(loop: Tensor) -> Sequence[Tensor]:
    assert isinstance(loop.op, Repeat)
    return loop.inputs[loop.op.handovers :]


def scopes(nodes: Iterable[Tensor]) -> dict[Tensor, Scope]:
    """For each of `nodes`, given in order."""
    found: dict[Tensor, Scope] = {}
    outside: Scope = frozenset()
    for node in nodes:
        scope = outside
        for source in node.inputs:
            if inherited := found.get(source):
                scope |= inherited
        for size in open_lengths(node):
            scope |= {x for x in size.unknowns if isinstance(x, Trip)}
        found[node] = scope - {node.op.trip} if isinstance(node.op, Repeat) else scope
    return found


def at_trip(roots: Sequence[Tensor], trip: Trip, position: Size, known: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """Nodes of a body made again, with `position` for its trip, and others for the nodes in `known`."""
    nodes, made = in_order(roots, known), dict(known)
    inner = (x.op.trip for x in nodes if isinstance(x.op, Repeat))
    moved: dict[Atom, Size] = {each: Trip(each.limit, each.reverse) for each in inner}
    moved[trip] = position
    for node in nodes:
        inputs = [made[x] for x in node.inputs]
        if any(not size.unknowns.isdisjoint(moved) for size in open_lengths(node)):
            op = node.op.bind(lambda size: bind(size, moved))
            made[node] = Tensor(op, inputs, node.axes, node.dtype, node.origin)
        else:
            made[node] = with_inputs(node, inputs)
    return [made[root] for root in roots]
