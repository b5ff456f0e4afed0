"""A program's sizes, worked out for the shapes of a call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from axfuse.codegen.program import (
    INT_REACH,
    TEMPORARY,
    Buffer,
    Check,
    Loop,
    Measure,
    Program,
    Quantity,
    Scalar,
    flat_steps,
)
from axfuse.graph.errors import AxisError
from axfuse.graph.length_operations import OPERATIONS

Shapes: TypeAlias = tuple[tuple[int, ...], ...]  # of the inputs


class Values(dict[Quantity, int]):
    """The value of each quantity."""

    checked = False  # whether they are known to suit the program and the device
    complete = False  # whether they have the scalars that only launches take

    def __missing__(self, number: Quantity) -> int:
        if not isinstance(number, int):
            raise KeyError(number)
        return number

    def compute(self, scalars: Iterable[Scalar]) -> None:
        get: Any = self.get  # a new shape has hundreds of scalars, and `__missing__` would take most of the time
        for name, operation, left, right in scalars:
            self[name] = OPERATIONS[operation](get(left, left), get(right, right))

    def holds(self, check: Check) -> bool:
        left, right = self[check.left], self[check.right]
        return left >= right if check.at_least else left == right

    def require(self, checks: Iterable[Check]) -> None:
        for check in checks:
            if not self.holds(check):
                left, right = str(self[check.left]), str(self[check.right])
                raise AxisError(check.message.replace("{left}", left).replace("{right}", right))

    def fit_indices(self, program: Program) -> bool:
        """If not, the call needs a program for its exact shapes, which can have wider indices."""
        return self[program.reach] < INT_REACH

    def shape(self, buffer: Buffer) -> tuple[int, ...]:
        return tuple([self[length] for length in buffer.shape])


def values_for(
    program: Program, shapes: Sequence[Sequence[int]], scalars: Iterable[Scalar] | None = None
) -> Values | None:
    """None if these shapes need another program. By default they have all of its `scalars`."""
    values = Values({name: shapes[number][axis] for name, (number, axis) in program.lengths.items()})
    values.compute(program.scalars if scalars is None else scalars)
    return values if all(map(values.holds, program.assumptions)) else None


def split_scalars(program: Program) -> tuple[list[Scalar], list[Scalar]]:
    """Those that its memory, its checks and its loops need, and the further ones that its launches take."""
    if not program.scalars:
        return [], []
    checks, later = [*program.assumptions, *program.checks], list[Scalar]()
    own = [program.reach, *program.slots, *(lookup.length for lookup in program.lookups)]
    asked = {*program.outputs, *(number for message in program.messages for number in message.buffers)}
    asked |= {number for number, buffer in enumerate(program.buffers) if buffer.role != TEMPORARY}
    for step in flat_steps(program.steps):
        if isinstance(step, Loop | Measure):
            later += step.scalars
        if isinstance(step, Loop):
            own.append(step.limit or 0)
            asked.update(number for carry in step.carries for number in (carry.first, carry.halves))
        checks += step.checks if isinstance(step, Measure) else []
    own += [size for number in asked for size in (program.buffers[number].size, *program.buffers[number].shape)]
    own += [side for check in checks for side in (check.left, check.right)]
    own += [side for scalar in later for side in (scalar.left, scalar.right)]
    given = [x for launch in (*program.setup, *program.launches()) for x in (launch.work_items, *launch.arguments)]
    first = _leading_to(own, program.scalars)
    further = _leading_to(given, program.scalars) - first
    return [x for x in program.scalars if x.name in first], [x for x in program.scalars if x.name in further]


def _leading_to(quantities: Iterable[Quantity], scalars: Sequence[Scalar]) -> set[Quantity]:
    needed = set(quantities)
    for name, _, left, right in reversed(scalars):
        needed.update((left, right) if name in needed else ())
    return needed
