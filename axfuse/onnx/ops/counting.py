"""What can be told of a `Loop` before it runs: which of its values only count or never change, and its trips.

Exporters spell a loop over a range as a counter and a condition, and pass even weights from trip to trip.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import axfuse as af
from axfuse._assumptions import greater, smaller
from axfuse._positional import reshape
from axfuse.graph.dtypes import BOOL, INT32, INT64
from axfuse.graph.lengths import Length, Size, ceil_div, typical
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.leaves import Fill
from axfuse.graph.primitives.scalar import applies
from axfuse.graph.tensor import Tensor, count
from axfuse.graph.walk import in_order, post_order
from axfuse.onnx.model import Graph
from axfuse.onnx.registry import Call
from axfuse.passes.analysis.access import beneath_reshapes

_EXACT_IN_FLOATS = 2**23


class _Shifted(NamedTuple):
    """`base + offset`. A sum with 0 counts as a copy, as it does for ONNX Runtime, though it makes 0.0 of -0.0."""

    base: Tensor
    offset: int
    converted: bool  # to another type on the way


class Counting:
    """`firsts` are the body's arguments in the first trip: its number, the condition and the carried values."""

    def __init__(self, call: Call, body: Graph, firsts: Sequence[Any]) -> None:
        self._call, self._body, self._firsts = call, body, firsts
        self._makers = {name: node for node in body.nodes for name in node.outputs}
        self._marks = [af.placeholder(x.axes, x.dtype) if isinstance(x, Tensor) else x for x in firsts]
        found = {place: self._step(place) for place in range(2, len(firsts))}
        # What each trip adds to an argument, by its place.
        self.steps = {0: 1} | {place: step for place, step in found.items() if step is not None}
        given = [firsts[place] if self.steps.get(place) == 0 else x for place, x in enumerate(self._marks)]
        self._condition = self._output(0, given, {1, *self.steps})

    @property
    def decides_the_end(self) -> bool:
        """Whether the condition follows from those alone."""
        return self._condition is not None

    def limits(self) -> list[Size] | None:
        """The loop ends after the least of so many trips, if it starts at all. None if the shapes do not tell."""
        return None if self._condition is None else self._limits(self._condition)

    def _output(self, number: int, arguments: Sequence[Any], allowed: set[int]) -> Any:
        """One of the body's, if it needs only the arguments at the places `allowed`."""
        body, makers = self._body, self._makers
        names = post_order(
            [body.outputs[number].name], lambda name: sorted(makers[name].reads) if name in makers else ()
        )
        if any(info.name in names for place, info in enumerate(body.inputs) if place not in allowed):
            return None
        nodes = list(dict.fromkeys(makers[name] for name in names if name in makers))
        part = Graph(body.inputs, [body.outputs[number]], nodes, body.weights)
        return self._call.attempt(lambda: self._call.run(part, arguments)[0])

    def _step(self, place: int) -> int | None:
        mark = self._marks[place]
        if mark is None or (following := self._output(place - 1, self._marks, {place})) is None:
            return None
        if following is mark or not isinstance(following, Tensor):
            return 0 if following is mark else None
        base, offset, converted = _shifted(following)
        if base is not mark or (following.axes.extents, following.dtype) != (mark.axes.extents, mark.dtype):
            return None
        if not (offset or converted):
            return 0
        counts = mark.dtype in (INT32, INT64) and count(mark) == 1
        return offset if counts and (not converted or self._survives_conversion(place)) else None

    def _survives_conversion(self, place: int) -> bool:
        return (first := self._formula(self._firsts[place])) is not None and abs(typical(first)) < _EXACT_IN_FLOATS

    def _limits(self, condition: Tensor) -> list[Size] | None:
        test, offset, _ = _shifted(condition, is_truth=True)
        if offset or test.dtype != BOOL or count(test) != 1:
            return None
        if test is self._marks[1] or test.op == Fill(True):
            return []
        if applies(test, scalar.AND):
            left, right = map(self._limits, test.inputs)
            return None if left is None or right is None else left + right
        if not applies(test, scalar.LESS, scalar.LESS_EQUAL) or None in (lines := [*map(self._line, test.inputs)]):
            return None
        (low, rise), (high, retreat) = (line for line in lines if line)
        gap = high - low + applies(test, scalar.LESS_EQUAL)
        return [1 + greater(ceil_div(gap, rise - retreat), 0)] if rise > retreat else None

    def _line(self, x: Tensor) -> tuple[Size, int] | None:
        """Its value in the first trip, and what each one adds."""
        base, offset, converted = _shifted(x)
        for place, step in self.steps.items():
            if base is self._marks[place]:
                first = self._formula(self._firsts[place])
                exact = not converted or self._survives_conversion(place)
                return (first + offset, step) if first is not None and exact else None
        marks = {mark for mark in self._marks if isinstance(mark, Tensor)}
        return (value, 0) if marks.isdisjoint(in_order([x])) and (value := self._formula(x)) is not None else None

    def _formula(self, x: Tensor) -> Size | None:
        value = None if (found := self._call.folder.formulas(x)) is None else found.item()
        return value if isinstance(value, Length) else _whole(value)


def without_copies(x: Tensor) -> Tensor:
    """Paddle hands each value to the next trip as a sum with 0."""
    base, offset, converted = _shifted(x)
    return x if offset or converted or base is beneath_reshapes(x) else reshape(base, x.axes.extents, x.axes.names)


def fewest(limits: Sequence[Size]) -> Size:
    least, *others = limits
    for other in others:
        least = smaller(least, other)
    return least


def _whole(number: Any) -> int | None:
    return int(number) if isinstance(number, int) or (isinstance(number, float) and number.is_integer()) else None


def _shifted(x: Tensor, is_truth: bool = False) -> _Shifted:
    offset, converted = 0, False
    while True:
        x = beneath_reshapes(x)
        operands = [beneath_reshapes(each) for each in x.inputs]
        numbers = [_whole(each.op.value) if isinstance(each.op, Fill) else None for each in operands]
        if applies(x, scalar.CAST) and (x.dtype.itemsize >= 4 or (is_truth and x.dtype == BOOL)):
            x, converted = operands[0], True
        elif applies(x, scalar.ADD, scalar.SUBTRACT) and numbers[1] is not None:
            x, offset = operands[0], offset + (numbers[1] if applies(x, scalar.ADD) else -numbers[1])
        elif applies(x, scalar.ADD) and numbers[0] is not None:
            x, offset = operands[1], offset + numbers[0]
        else:
            return _Shifted(x, offset, converted)
