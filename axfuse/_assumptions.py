"""Questions about open lengths that a front end has to answer while it builds a graph.

What the formulas do not settle is answered for the call at hand, if there is one. The program then serves only the
calls that give the same answers.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from axfuse.graph.axes import Requirement
from axfuse.graph.errors import Error
from axfuse.graph.lengths import Atom, Size, bind, differ, greatest, least, opened, surely_at_least, unknowns_in


class NeedsShapes(Error):
    """A length that is left for each call to bind is needed while importing."""

    def __init__(self, message: str = "it needs a length that the model leaves open. Fix it with shapes=.") -> None:
        super().__init__(message)


class Assumptions:
    def __init__(self, values: Mapping[Atom, int]) -> None:
        self.values = values
        self.made: dict[Requirement, None] = {}


_CURRENT: ContextVar[Assumptions | None] = ContextVar("assumptions", default=None)


@contextmanager
def assuming(assumptions: Assumptions | None) -> Iterator[None]:
    token = _CURRENT.set(assumptions)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def is_known(size: Size) -> bool:
    """Whether the call at hand gives each of its unknowns a value, as an assumption about it would need."""
    current = _CURRENT.get()
    return all(current and unknown in current.values for unknown in unknowns_in(size))


def fixed(size: Size) -> int:
    if isinstance(size := opened(size), int):
        return size
    value = _value(size)
    _assume(size, value)
    return value


def is_at_least(left: Size, right: Size) -> bool:
    if (holds := surely_at_least(left, right)) or surely_at_least(right, left + 1):
        return holds
    holds = _value(left - right) >= 0
    _assume(*((left, right) if holds else (right, left + 1)), at_least=True)
    return holds


def is_equal(left: Size, right: Size) -> bool:
    if isinstance(apart := differ(left, right), int):
        return not apart
    holds = _value(left - right) == 0
    _assume(*((left, right) if holds else (apart, 1)))
    return holds


def smaller(left: Size, right: Size) -> Size:
    """One of the two, where that can be decided, which keeps later formulas plain."""
    return (right if is_at_least(left, right) else left) if is_known(left - right) else least(left, right)


def greater(left: Size, right: Size) -> Size:
    return (left if is_at_least(left, right) else right) if is_known(left - right) else greatest(left, right)


def _value(size: Size) -> int:
    current = _CURRENT.get()
    if not is_known(size) or not isinstance(value := bind(size, current.values if current else {}), int):
        raise NeedsShapes
    return value


def _assume(left: Size, right: Size, at_least: bool = False) -> None:
    if current := _CURRENT.get():
        current.made[Requirement(left, right, "", at_least)] = None
