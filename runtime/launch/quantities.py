"""A program's sizes, worked out for the shapes of a call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from axfuse.codegen.program import INT_REACH, Buffer, Check, Program, Quantity, Scalar
from axfuse.graph.errors import AxisError
from axfuse.graph.length_operations import OPERATIONS

Shapes: TypeAlias = tuple[tuple[int, ...], ...]  # of the inputs


class Values(dict[Quantity, int]):
    """The value of each quantity."""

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


def values_for(program: Program, shapes: Sequence[Sequence[int]]) -> Values | None:
    """None if these shapes need another program."""
    values = Values({name: shapes[number][axis] for name, (number, axis) in program.lengths.items()})
    values.compute(program.scalars)
    return values if all(map(values.holds, program.assumptions)) else None
