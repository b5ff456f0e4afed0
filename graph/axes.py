"""Named axes, and the conditions on their lengths."""

from __future__ import annotations

import difflib
import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from axfuse.graph.errors import AxisError
from axfuse.graph.index import Resolve
from axfuse.graph.lengths import Length, Size, Unknown, as_extent, opened, surely_at_least, surely_equal, typical

AxisNames: TypeAlias = "str | Iterable[str]"
AxesLike: TypeAlias = "Mapping[str, Size | None] | Iterable[Axis]"


@dataclass(frozen=True, slots=True)
class Axis:
    """A name and a length. `extent` is the length as an int, or as a formula over unknown lengths."""

    name: str
    extent: Size

    def __post_init__(self) -> None:
        if type(self.extent) is not int:
            given = self.extent
            extent = as_extent(given) if isinstance(given, Length) else Unknown() if given is None else int(given)
            object.__setattr__(self, "extent", extent)

    @property
    def length(self) -> int | None:
        """The length, or None if each call binds it."""
        return self.extent if isinstance(self.extent, int) else None

    def __repr__(self) -> str:
        return f"{self.name}={self.length}"


class Axes(tuple[Axis, ...]):
    """An ordered set of axes, indexed by position or by name."""

    names: tuple[str, ...]
    extents: tuple[Size, ...]
    _count: Size  # of elements
    _typical_count: int
    _open: tuple[Length, ...]

    def __new__(cls, axes: AxesLike = ()) -> Axes:
        if isinstance(axes, Axes):
            return axes
        if isinstance(axes, Mapping):
            return _axes_of([(name, _extent(name, length)) for name, length in axes.items()])
        given = list(axes) if isinstance(axes, Iterable) else [axes]
        pairs = [(axis.name, axis.extent) for axis in given if isinstance(axis, Axis)]
        if len(pairs) < len(given):
            raise AxisError(f'axes need names and lengths, as in {{"N": None, "C": 3}}, but got {axes!r}.')
        return _axes_of(pairs)

    @property
    def lengths(self) -> tuple[int | None, ...]:
        return tuple(axis.length for axis in self)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            key = self.position(key)
        found = super().__getitem__(key)
        return Axes(found) if isinstance(key, slice) else found

    def __contains__(self, item: object) -> bool:
        return item in self.names if isinstance(item, str) else super().__contains__(item)

    def position(self, name: str, action: str = "find") -> int:
        names = self.names
        if name not in names:
            raise AxisError(f'cannot {action} "{name}": {self} has no such axis.{suggestion([name], names)}')
        return names.index(name)

    def positions(self, names: AxisNames, action: str) -> tuple[int, ...]:
        return tuple(self.position(name, action) for name in as_names(names))

    def without(self, names: AxisNames) -> Axes:
        dropped = as_names(names)
        return _axes_of([pair for pair in zip(self.names, self.extents) if pair[0] not in dropped])

    def resized(self, extents: Mapping[str, Size]) -> Axes:
        return _axes_of([(axis.name, extents.get(axis.name, axis.extent)) for axis in self])

    def fresh_name(self, wanted: str, taken: Iterable[str] = ()) -> str:
        """`wanted`, primed until it is neither here nor in `taken`."""
        used = {*self.names, *taken}
        while wanted in used:
            wanted += "'"
        return wanted

    def __repr__(self) -> str:
        return f"({', '.join(map(repr, self))})"


def _new_axes(*pairs: tuple[str, Size]) -> Axes:
    axes = tuple.__new__(Axes, itertools.starmap(Axis, pairs))
    axes.names = names = tuple([name for name, _ in pairs])
    if len(set(names)) != len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise AxisError(f'{axes} has the name "{repeated}" twice. Rename one of them.')
    axes.extents = tuple([axis.extent for axis in axes])
    axes._count = math.prod(axes.extents)  # type: ignore[arg-type]
    axes._typical_count = typical(axes._count)
    axes._open = tuple([extent for extent in axes.extents if isinstance(extent, Length)])
    return axes


_shared_axes = lru_cache(maxsize=16384)(_new_axes)


def _axes_of(pairs: Sequence[tuple[str, Size]]) -> Axes:
    """Layers repeat, so equal axes are one object. An open length is not kept, since it may hold on to a graph."""
    for _, extent in pairs:
        if type(extent) is not int:
            return _new_axes(*pairs)
    return _shared_axes(*pairs)


def numbered(extents: Iterable[Size]) -> Axes:
    """Axes for a value that only the compiler sees."""
    return _axes_of([(f"d{position}", extent) for position, extent in enumerate(extents)])


def as_names(names: AxisNames) -> tuple[str, ...]:
    if isinstance(names, str):
        return (names,)
    if isinstance(names, Axes):
        return names.names
    given = names if isinstance(names, Iterable) else [names]
    found = tuple([name.name if isinstance(name, Axis) else name for name in given])
    if not all(isinstance(name, str) for name in found):
        raise AxisError(f'axes are given by name, as in "C" or ("H", "W"), but got {names!r}.')
    if len(set(found)) != len(found):
        raise AxisError(f"{found} names an axis twice.")
    return found


def suggestion(missing: Iterable[str], present: Sequence[str]) -> str:
    """A sentence that offers the likeliest misspelling, or nothing."""
    by_case = {name.lower(): name for name in present}
    for name in missing:
        if close := difflib.get_close_matches(name.lower(), by_case, n=1):
            return f' Did you mean "{by_case[close[0]]}" for "{name}"?'
    return ""


def _extent(name: str, length: Size | None) -> Size:
    if not isinstance(name, str) or not name:
        raise AxisError(f"an axis name is a non-empty string, but got {name!r}.")
    if length is None:
        return Unknown()
    if isinstance(length, Length):
        return length
    if isinstance(length, bool) or not hasattr(length, "__index__") or length < 0:
        raise AxisError(f'the length of "{name}" must be an integer from 0 up, or None, but got {length!r}.')
    return operator.index(length)


class Requirement(NamedTuple):
    """`left == right`, or `left >= right` if `at_least`. The message may show them as {left} and {right}."""

    left: Size
    right: Size
    message: str
    at_least: bool = False

    def bind(self, resolve: Resolve) -> Requirement:
        return self._replace(left=resolve(self.left), right=resolve(self.right))


def require(requirements: Iterable[Requirement], where: str = "") -> tuple[Requirement, ...]:
    """Check what can be checked now, and return what has to wait for the call."""
    waiting = []
    for requirement in requirements:
        left, right, message, at_least = requirement
        if surely_at_least(left, right) if at_least else surely_equal(left, right):
            continue
        if isinstance(opened(left - right), int):
            raise AxisError(message.replace("{left}", str(left)).replace("{right}", str(right)) + where)
        waiting.append(requirement._replace(message=message + where))
    return tuple(waiting)
