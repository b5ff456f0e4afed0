"""Converters for ops that rearrange a tensor. Nearly all are views."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import axfuse as af
from axfuse._assumptions import greater, is_at_least, is_equal, is_known, smaller
from axfuse._positional import (
    axis_at,
    broadcast_extents,
    expand,
    make_axes,
    named,
    position,
    remaining_length,
    reshape,
    scalar,
    stretch,
    transpose,
    with_units,
)
from axfuse.graph.axes import Axis, Requirement, require
from axfuse.graph.index import counters
from axfuse.graph.lengths import Size, ceil_div, product
from axfuse.graph.measured import Measured
from axfuse.graph.ops.padding import padded_positions
from axfuse.graph.primitives.leaves import formula
from axfuse.graph.primitives.views import positions, view, view_by_name
from axfuse.graph.tensor import Tensor
from axfuse.onnx.registry import Call, Numbers, Value, choose, converts

_ENDLESS = 2**31 - 1  # exporters write "to the end" as the greatest int32 or int64


@converts("Identity", "MemcpyFromHost", "MemcpyToHost", tiny=True)
def _identity(call: Call, x: Value) -> Value:
    return x


@converts("Reshape")
def _reshape(call: Call, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    wanted = call.extents(shape)
    if measured := [n for n in wanted[: len(x.axes)] if isinstance(n, Measured) and not allowzero]:
        no_zeros = [Requirement(n, 1, "a 0 in the shape copies a length.", at_least=True) for n in measured]
        x = view_by_name(x, x.axes, {}, requirements=no_zeros)
    extents = [axis_at(x, axis).extent if n == 0 and not allowzero else n for axis, n in enumerate(wanted)]
    if -1 in extents:
        place = extents.index(-1)
        extents[place] = remaining_length(x.axes.extents, extents[:place] + extents[place + 1 :])
    return reshape(x, extents)


@converts("Flatten")
def _flatten(call: Call, x: Tensor, *, axis: int) -> Tensor:
    extents = x.axes.extents
    cut = axis if axis == len(extents) else position(axis, len(extents))
    return reshape(x, [product(extents[:cut]), product(extents[cut:])])


@converts("Squeeze")
def _squeeze(call: Call, x: Tensor, axes: Numbers | None = None) -> Tensor:
    chosen = (axes is not None and call.axes(x, axes)) or [axis for axis in x.axes if is_equal(axis.extent, 1)]
    message, names = f"cannot drop {chosen} from {x.axes}: only an axis of length 1 can go.", [a.name for a in chosen]
    units = [Requirement(axis.extent, 1, message) for axis in chosen]
    return view_by_name(x, x.axes.without(names), dict.fromkeys(names, 0), requirements=units)


@converts("Unsqueeze", "com.microsoft.ExpandDims")
def _unsqueeze(call: Call, x: Tensor, axes: Numbers) -> Tensor:
    given, result = call.ints(axes), list(x.axes)
    for place in sorted(position(axis, len(x.axes) + len(given)) for axis in given):
        result.insert(place, make_axes([*(axis.name for axis in result), "U"], [1] * (len(result) + 1))[-1])
    return with_units(x, af.Axes(result))


@converts("Transpose")
def _transpose(call: Call, x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return transpose(x, range(len(x.axes))[::-1] if perm is None else perm)


@converts("Expand")
def _expand(call: Call, x: Tensor, shape: Tensor) -> Tensor:
    extents = broadcast_extents([x.axes.extents, call.extents(shape)])
    return expand(x, make_axes([*"U" * (len(extents) - len(x.axes)), *x.axes.names], extents))


@converts("Tile")
def _tile(call: Call, x: Tensor, repeats: Tensor) -> Tensor:
    lengths = x.axes.extents
    axes = make_axes(x.axes.names, [n * count for n, count in zip(lengths, call.extents(repeats), strict=True)])
    return view(
        x, axes, [at if whole == n else at % n for at, whole, n in zip(counters(axes.extents), axes.extents, lengths)]
    )


@converts("Concat")
def concat(call: Call, *parts: Tensor, axis: int) -> Tensor:
    parts = tuple(part for part in parts if axis_at(part, axis).extent != 0 or part.shape != (0,)) or parts
    first = parts[0]
    filled = [named(part, first.axes.names) for part in parts if axis_at(part, axis).extent != 0]
    return af.concat(filled or [first], axis_at(first, axis).name)


@converts("Split")
def _split(
    call: Call, x: Tensor, split: Numbers | None = None, *, axis: int, num_outputs: int | None = None
) -> tuple[Tensor, ...]:
    along, count = axis_at(x, axis), len(call.node.outputs)
    if split is not None and (lengths := call.extents(split)):
        return tuple(pieces(x, along, lengths))
    each = ceil_div(along.extent, count)
    return tuple(pieces(x, along, [greater(smaller(along.extent - each * n, each), 0) for n in range(count)]))


def pieces(x: Tensor, axis: Axis, lengths: Sequence[Size]) -> list[Tensor]:
    adds_up = Requirement(axis.extent, sum(lengths), "cannot split a length of {left} into parts of {right} in all.")
    x = view_by_name(x, x.axes, {}, requirements=[adds_up]) if require([adds_up]) else x
    return [stretch(x, axis, start, n) for start, n in zip(itertools.accumulate(lengths, initial=0), lengths)]


@converts("Slice", "DynamicSlice")
def _slice(
    call: Call, x: Tensor, starts: Numbers, ends: Numbers, axes: Numbers | None = None, steps: Tensor | None = None
) -> Tensor:
    strides = [] if steps is None else call.ints(steps)
    # Going backwards, a measured bound can drop out of the formulas, and then nothing notices that it is negative.
    firsts, lasts = map(call.numbers if any(step < 0 for step in strides) else call.extents, (starts, ends))
    chosen = call.axes(x, range(len(firsts)) if axes is None else axes)
    for axis, first, last, step in zip(chosen, firsts, lasts, strides or [1] * len(firsts), strict=True):
        if step == 0:
            raise af.Error("its step is 0.")
        top = axis.extent if step > 0 else axis.extent - 1
        first, last = _bound(first, axis, 0, top), _bound(last, axis, 0 if step > 0 else -1, top)
        span = last - first if step > 0 else first - last
        x = stretch(x, axis, first, greater((span + abs(step) - 1) // abs(step), 0), step)
    return x


def _bound(bound: Size, axis: Axis, low: int, high: Size) -> Size:
    if axis.length is None and isinstance(bound, int) and abs(bound) >= _ENDLESS:
        return high if bound > 0 else smaller(low, high)
    if not is_at_least(bound, 0):
        bound = bound + axis.extent
    return smaller(greater(bound, low), high)


@converts("Pad")
def _pad(
    call: Call, x: Tensor, pads: Numbers, value: Tensor | float | None = None, axes: Tensor | None = None, *, mode: str
) -> Tensor:
    chosen, amounts = call.axes(x, axes), call.extents(pads)
    sides = list(zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True))
    if mode == "constant":
        return _pad_with(call, x, sides, value)
    choose(dict.fromkeys(("constant", "edge", "reflect", "wrap")), mode, "the mode")
    for axis, before, after in sides:
        if before or after:
            x = _pad_from_itself(x, axis, before, after, mode)
    return x


def _pad_with(call: Call, x: Tensor, sides: list[tuple[Axis, Size, Size]], value: Tensor | float | None) -> Tensor:
    axes = x.axes.resized({axis.name: axis.extent + before + after for axis, before, after in sides})
    axes = make_axes(axes.names, axes.extents)
    index = {axis.name: positions(axes)[axis.name] - before for axis, before, _ in sides}
    if not isinstance(value, Tensor) or 0 in value.shape:
        return view_by_name(x, axes, index, value if isinstance(value, float) else 0)
    if (known := call.folder.literal(value)) is not None:
        return view_by_name(x, axes, index, known.item())
    inside = view_by_name(af.full(x.axes, True, "bool"), axes, index)
    return af.where(inside, view_by_name(x, axes, index), scalar(value))


def _pad_from_itself(x: Tensor, axis: Axis, before: Size, after: Size, mode: str) -> Tensor:
    """A negative amount crops first."""
    ahead = greater(before, 0)
    start, length = ahead - before, axis.extent + before - ahead + smaller(after, 0)
    if is_known(length) and not is_at_least(length, 1):
        raise af.AxisError(f'nothing is left of {axis} to fill the padding with in the mode "{mode}".')
    sources = padded_positions(axis.name, length, ahead, axis.extent + before + after, mode)
    return af.take(x, sources + formula(start), axis.name)


@converts("DepthToSpace")
def _depth_to_space(call: Call, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    parts = {name: None if name == "C" else blocksize for name in choose(_BLOCK_ORDERS, mode, "the mode")}
    blocks = af.split(named(x, "NCHW"), "C", parts).order(*"NCHYWX")
    return named(af.merge(af.merge(blocks, ("H", "Y"), "H"), ("W", "X"), "W"), x.axes.names)


@converts("SpaceToDepth")
def _space_to_depth(call: Call, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    rows = af.split(named(x, "NCHW"), "H", {"H": None, "Y": blocksize})
    blocks = af.split(rows, "W", {"W": None, "X": blocksize})
    return named(af.merge(blocks, tuple(choose(_BLOCK_ORDERS, mode, "the mode")), "C"), x.axes.names)


_BLOCK_ORDERS = {"DCR": "YXC", "CRD": "CYX"}
