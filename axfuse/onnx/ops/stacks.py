"""Joining what the trips of a loop give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import axfuse as af
from axfuse._positional import make_axes, named, position, usual_names
from axfuse.graph.dtypes import DType
from axfuse.graph.tensor import Tensor
from axfuse.onnx.model import ValueInfo

TRIP = "trip"  # the axis


def alike(values: Sequence[Any], models: Sequence[Tensor]) -> list[Tensor]:
    """Under the names of `models`, whose shapes they must have in every call."""
    if [x.axes.extents for x in values] != [x.axes.extents for x in models]:
        raise af.AxisError("the shapes differ.")
    return [named(x, model.axes.names) for x, model in zip(values, models)]


@dataclass(frozen=True)
class Stacked:
    """The sequence that a loop has collected, with its items along a first axis."""

    items: Tensor

    @classmethod
    def after(cls, earlier: Sequence[Tensor], rows: Tensor) -> Stacked:
        first = alike(earlier, [af.full(rows.axes[1:], 0)] * len(earlier))
        return cls(af.concat([af.stack(first, TRIP), rows], TRIP) if earlier else rows)

    def joined(self, axis: int, new_axis: bool) -> Tensor:
        if new_axis:
            return placed(self.items, axis)
        names = self.items.axes.names[1:]
        name = names[position(axis, len(names))]
        return af.merge(self.items, (TRIP, name), name).order(names)


def placed(stack: Tensor, axis: int) -> Tensor:
    """With the trips at the position `axis`."""
    names, time = list(stack.axes.names[1:]), stack.axes.fresh_name("T")
    names.insert(position(axis, len(names) + 1), time)
    return stack.rename({TRIP: time}).order(names)


def stacked(parts: Sequence[Any], axis: int, declared: ValueInfo) -> Tensor:
    if parts:
        return stack(parts, axis)
    extents, dtype = empty_stack(declared, axis)
    return af.full(make_axes(usual_names(len(extents)), extents), 0, dtype)


def empty_stack(declared: ValueInfo, axis: int) -> tuple[list[int], DType]:
    """The shape and the type of what a loop stacks in no trips."""
    if declared.dtype is None:
        raise af.Error(f'it makes no trips, and the type of "{declared.name}" is not declared.')
    extents = [length if isinstance(length, int) else 0 for length in declared.shape]
    extents.insert(position(axis, len(extents) + 1), 0)
    return extents, declared.dtype


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    """`parts` along a new axis at the position `axis`."""
    names, time = list(parts[0].axes.names), parts[0].axes.fresh_name("T")
    whole = af.stack([named(part, names) for part in parts], time)
    names.insert(position(axis, len(names) + 1), time)
    return whole.order(names)
