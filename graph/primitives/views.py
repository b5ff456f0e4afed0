"""Views read a tensor through an index map and move no data. A fold is a view's gradient."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from axfuse.graph.axes import Axes, AxesLike, Axis, AxisNames, Requirement, as_names, require, suggestion
from axfuse.graph.dtypes import BOOL, Scalar, as_scalar
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.index import (
    Guard,
    Index,
    IndexLike,
    Resolve,
    as_index,
    counters,
    flatten,
    needed,
    unflatten,
    without_implied,
)
from axfuse.graph.lengths import Length, Size, greatest, least, product
from axfuse.graph.primitives.leaves import Fill, full
from axfuse.graph.tensor import Op, Tensor, check_tensors

Selection: TypeAlias = Mapping[str, slice | int]


@lru_cache(maxsize=16384)
def conditions(index: tuple[Index, ...], guards: tuple[Guard, ...], extents: tuple[Size, ...]) -> tuple[Guard, ...]:
    """Those of `guards` and of the bounds of `index` that may fail."""
    return without_implied(needed([*guards, *map(Guard, index, extents)]))


@dataclass(frozen=True)
class IndexMap(Op):
    """A position in the source for each position in the view, as forms over the view's `counters`."""

    index: tuple[Index, ...]
    guards: tuple[Guard, ...] = ()  # besides the source's own bounds
    requirements: tuple[Requirement, ...] = ()

    def conditions(self, source: Axes) -> tuple[Guard, ...]:
        """Everything that must hold for a position to reach the source."""
        return conditions(self.index, self.guards, source.extents)

    def bind(self, resolve: Resolve) -> Self:
        index = tuple(position.bind(resolve) for position in self.index)
        return replace(self, index=index, guards=needed(guard.bind(resolve) for guard in self.guards), requirements=())

    def open_lengths(self) -> Iterable[Size]:
        lengths: list[Size] = [length for form in self.index for length in form.open]
        for position, length in self.guards:
            lengths += (*position.open, length)
        for requirement in self.requirements:
            lengths += requirement[:2]
        return lengths


@dataclass(frozen=True)
class View(IndexMap):
    """Reads the source at `index`, or gives `fill` where a condition fails."""

    fill: Fill | None = None  # None is zero

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor:
        return Tensor(Fold(self.index, self.guards, self.requirements), [upstream], node.inputs[0].axes, node.dtype)


@dataclass(frozen=True)
class Fold(IndexMap):
    """Adds each element of the input into the position `index` of the result."""

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor:
        return Tensor(View(self.index, self.guards, self.requirements), [upstream], node.inputs[0].axes, node.dtype)


def view(
    x: Tensor,
    axes: AxesLike,
    index: Iterable[IndexLike],
    fill: Scalar = 0,
    guards: Iterable[Guard] = (),
    requirements: Iterable[Requirement] = (),
) -> Tensor:
    """`x` read at `index`, one form over `counters(axes.extents)` for each axis of `x`."""
    fill = as_scalar(fill, x.dtype)
    filler = None if repr(fill) in ("0", "0.0", "False") else Fill(fill)
    op = View(tuple(map(as_index, index)), needed(guards), require(requirements), filler)
    return Tensor(op, [x], axes, x.dtype)


def positions(axes: Axes) -> dict[str, Index]:
    """The counter of each axis, by name."""
    return dict(zip(axes.names, counters(axes.extents)))


def view_by_name(
    x: Tensor, axes: Axes, index: Mapping[str, IndexLike], fill: Scalar = 0, requirements: Iterable[Requirement] = ()
) -> Tensor:
    """A view in which each axis of `x` that `index` leaves out follows the axis of its own name."""
    at = {**positions(axes), **index}
    return view(x, axes, [at[name] for name in x.axes.names], fill, requirements=requirements)


def fold_by_name(
    x: Tensor, axes: Axes, index: Mapping[str, IndexLike], requirements: Iterable[Requirement] = ()
) -> Tensor:
    """`x` added into `axes` at `index`, a form over the counters of `x`. Other axes follow their own names."""
    at = {**positions(x.axes), **index}
    op = Fold(tuple(as_index(at[name]) for name in axes.names), requirements=require(requirements))
    return Tensor(op, [x], axes, x.dtype)


def unpadded(x: Tensor) -> Tensor | None:
    """Where the view `x` shows its source and not its fill, or None if that is everywhere."""
    if not isinstance(x.op, View) or not x.op.conditions(x.inputs[0].axes):
        return None
    return Tensor(replace(x.op, fill=None), [full(x.inputs[0].axes, True, BOOL)], x.axes, BOOL)


def align(x: Tensor, axes: Axes, action: str) -> Tensor:
    """`x` broadcast and reordered to `axes`, which has all of its names."""
    if x.axes == axes:
        return x
    requirements = [
        Requirement(
            axis.extent,
            axes[axis.name].extent,
            f'cannot {action} {axes} and {x.axes}: "{axis.name}" has length {{right}} in one and {{left}} in the '
            f"other, which was made at {x.origin}.",
        )
        for axis in x.axes
        if axis.extent != axes[axis.name].extent
    ]
    return view_by_name(x, axes, {}, requirements=requirements)


def within(x: Tensor, axes: Axes, what: str) -> Tensor:
    """`x`, checked to have no axis beyond `axes`, and their lengths. `what` names it for a message."""
    check_tensors(f"use as {what}", x)
    if stray := x.axes.without(axes.names):
        raise AxisError(
            f'{what} {x.axes}, made at {x.origin}, has the axis "{stray[0].name}", which {axes} lacks.'
            + suggestion(stray.names, axes.names)
        )
    return align(x, Axes(axes[name] for name in x.axes.names), "match")


def broadcast(x: Tensor, axes: AxesLike) -> Tensor:
    """`x` repeated along each of `axes` that it lacks. Its own other axes come first, then `axes` in order."""
    check_tensors("broadcast", x)
    added = Axes(axes)
    if any(axis.length is None and axis.name in x.axes for axis in added) and isinstance(axes, Mapping):
        added = added.resized({name: x.axes[name].extent for name in x.axes.names if axes.get(name, 0) is None})
    return align(x, Axes([*x.axes.without(added.names), *added]), "broadcast")


def rename(x: Tensor, names: Mapping[str, str]) -> Tensor:
    x.axes.positions(names, "rename")
    axes = Axes(next(iter(Axes({names[axis.name]: axis.extent}))) if axis.name in names else axis for axis in x.axes)
    return x if axes == x.axes else view(x, axes, counters(axes.extents))


def order(x: Tensor, names: AxisNames) -> Tensor:
    names = as_names(names)
    axes = Axes(x.axes[position] for position in x.axes.positions(names, "order by"))
    if len(axes) != len(x.axes):
        raise AxisError(f"cannot order {x.axes} as {names}: {x.axes.without(names).names} left out. Name every axis.")
    return align(x, axes, "order")


class Region(NamedTuple):
    """What a selection picks: its axes, and on each selected axis the first position and the step."""

    axes: Axes
    starts: dict[str, Size]
    steps: dict[str, int]  # only for slices: an integer drops its axis
    requirements: list[Requirement]


def region(axes: Axes, selection: Selection) -> Region:
    if not isinstance(selection, Mapping):
        raise AxisError(f'a tensor is indexed by axis name, as in x[{{"H": slice(0, 8)}}], but got {selection!r}.')
    axes.positions(selection, "slice")
    starts, steps, counts, requirements = {}, {}, {}, []
    for name, chosen in selection.items():
        extent = axes[name].extent
        if isinstance(chosen, slice):
            starts[name], steps[name], counts[name] = slice_range(chosen, extent, name)
            continue
        position = _integer(chosen, f'an index on "{name}"')
        starts[name] = position + extent if position < 0 else position
        message = f'index {position} is out of range on "{name}", which has length {{left}}.'
        requirements.append(Requirement(extent, max(position + 1, -position), message, at_least=True))
    return Region(axes.without(starts.keys() - steps.keys()).resized(counts), starts, steps, requirements)


def subscript(x: Tensor, selection: Selection) -> Tensor:
    """A slice keeps its axis, and an integer drops it."""
    axes, starts, steps, requirements = region(x.axes, selection)
    at = positions(axes)
    index = {**starts, **{name: at[name] * step + starts[name] for name, step in steps.items()}}
    return view_by_name(x, axes, index, requirements=requirements)


def slice_range(chosen: slice, extent: Size, name: str) -> tuple[Size, int, Size]:
    """The start, step and count of a slice, by Python's rules."""
    step = 1 if chosen.step is None else _integer(chosen.step, f'the step on "{name}"')
    if step == 0:
        raise AxisError(f'the step of the slice on "{name}" cannot be 0.')
    first, last = (0, extent) if step > 0 else (-1, extent - 1)

    def clipped(bound: Any, default: Size) -> Size:
        if bound is None:
            return default
        if isinstance(bound, Length):  # a measured one, which is not negative
            return least(bound, last)
        bound = _integer(bound, f'a slice bound on "{name}"')
        return greatest(bound + extent, first) if bound < 0 else least(bound, last)

    start = clipped(chosen.start, first if step > 0 else last)
    stop = clipped(chosen.stop, last if step > 0 else first)
    span = stop - start if step > 0 else start - stop
    return start, step, greatest((span + abs(step) - 1) // abs(step), 0)


def pad(x: Tensor, amounts: Mapping[str, int | Sequence[int]], value: Scalar = 0) -> Tensor:
    """`x` with `value` added at the ends of some axes: `{"H": 1, "W": (0, 2)}`."""
    check_tensors("pad", x)
    if not isinstance(value, (Real, np.generic)):
        raise Error(f"the value to pad with must be a number, but got {value!r}.")
    if not isinstance(amounts, Mapping):
        raise AxisError(f'pad takes amounts by axis name, as in {{"H": 1, "W": (0, 2)}}, but got {amounts!r}.')
    x.axes.positions(amounts, "pad")
    pairs = {name: as_pair(amount, name) for name, amount in amounts.items()}
    axes = x.axes.resized({name: x.axes[name].extent + sum(pair) for name, pair in pairs.items()})
    at = positions(axes)
    return view_by_name(x, axes, {name: at[name] - before for name, (before, _) in pairs.items()}, value)


def flip(x: Tensor, over: AxisNames) -> Tensor:
    """`x` reversed along the axes `over`."""
    check_tensors("flip", x)
    return subscript(x, dict.fromkeys(as_names(over), slice(None, None, -1)))


def merge(x: Tensor, names: AxisNames, into: str) -> Tensor:
    """The axes `names`, outermost first, as one axis `into`, which stands where the earliest of them stood."""
    check_tensors("merge", x)
    names = as_names(names)
    place = min(x.axes.positions(names, "merge"), default=len(x.axes))
    extents = [x.axes[name].extent for name in names]
    rest = x.axes.without(names)
    axes = Axes([*rest[:place], *Axes({into: product(extents)}), *rest[place:]])
    return view_by_name(x, axes, dict(zip(names, unflatten(positions(axes)[into], extents))))


def split(x: Tensor, name: str, into: Mapping[str, Size | None]) -> Tensor:
    """The axis `name` as the axes `into`, outermost first. One length may be None, and is worked out."""
    check_tensors("split", x)
    place = x.axes.position(name, "split")
    whole = x.axes[name].extent
    if not isinstance(into, Mapping):
        raise AxisError(f'split takes lengths by axis name, as in {{"G": 2, "C": None}}, but got {into!r}.')
    if sum(length is None for length in into.values()) > 1:
        raise AxisError(f'cannot split "{name}" into {dict(into)}: only one length may be None.')
    known = product(Axes({part: length for part, length in into.items() if length is not None}).extents)
    parts = Axes({part: whole // (known or 1) if n is None else n for part, n in into.items()})
    axes = Axes([*x.axes[:place], *parts, *x.axes[place + 1 :]])
    at = positions(axes)
    message = f'cannot split "{name}" of length {{left}} into {dict(into)}: the lengths must multiply to it.'
    index = flatten([at[part] for part in parts.names], parts.extents)
    return view_by_name(x, axes, {name: index}, requirements=[Requirement(whole, product(parts.extents), message)])


def tile(x: Tensor, repeats: Mapping[str, int]) -> Tensor:
    """`x` laid end to end several times along some axes: `{"C": 3}`."""
    check_tensors("tile", x)
    if not isinstance(repeats, Mapping):
        raise AxisError(f'tile takes counts by axis name, as in {{"C": 3}}, but got {repeats!r}.')
    for name, count in repeats.items():
        place, copy = x.axes.position(name, "tile"), x.axes.fresh_name("copy")
        if _integer(count, f'the count on "{name}"') < 0:
            raise AxisError(f'the count on "{name}" must be from 0 up, but got {count!r}.')
        copies = align(x, Axes([*x.axes[:place], *Axes({copy: count}), *x.axes[place:]]), "tile")
        x = merge(copies, (copy, name), name)
    return x


def as_pair(amount: Any, name: str) -> tuple[int, int]:
    """A pad as (before, after)."""
    pair = tuple(amount) if isinstance(amount, Sequence) else (amount, amount)
    if len(pair) != 2 or min(_integer(side, f'the pad on "{name}"') for side in pair) < 0:
        raise AxisError(f'the pad on "{name}" is a count from 0 up or a (before, after) pair, but got {amount!r}.')
    return int(pair[0]), int(pair[1])


def common_axes(operands: Sequence[Tensor], action: str) -> Axes:
    """The axes of the first operand that has all of the others' names, with each length known if any knows it."""
    widest = max(operands, key=lambda operand: len(operand.axes))
    axes = widest.axes
    for operand in operands:
        if operand.axes == axes:
            continue
        if missing := [name for name in operand.axes.names if name not in axes]:
            left, right = (widest, operand) if _comes_first(widest, operand, operands) else (operand, widest)
            raise AxisError(
                f"cannot {action} {left.axes} and {right.axes}: neither has all of the other's axes.\n"
                + suggestion(missing, axes.without(operand.axes.names).names).lstrip()
                + f" The {'right' if right is operand else 'left'} operand was made at {operand.origin}."
                " For an outer product, use af.broadcast."
            )
        known = {axis.name: axis.extent for axis in operand.axes if axis.length is not None}
        axes = Axes(Axis(a.name, known[a.name]) if a.length is None and a.name in known else a for a in axes)
    return axes


def _comes_first(one: Tensor, other: Tensor, operands: Sequence[Tensor]) -> bool:
    return next(operand for operand in operands if operand is one or operand is other) is one


def _integer(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise AxisError(f"{what} must be an integer, but got {value!r}.") from None
