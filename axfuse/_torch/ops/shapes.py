"""Converters for views, and for ops that only move elements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import axfuse as af
from axfuse._assumptions import fixed
from axfuse._positional import expand, make_axes, named, position, reshape, stretch, transpose
from axfuse._torch.registry import Call, converts, name_at, names_at, pull_back
from axfuse._torch.symbols import is_dense
from axfuse._torch.tensors import Unsupported, inverse, memory_order
from axfuse.graph.axes import Axes, Axis
from axfuse.graph.dtypes import BOOL, INT64
from axfuse.graph.index import Guard, Index, as_index, counters
from axfuse.graph.lengths import Size, greatest, least, product, surely_at_least
from axfuse.graph.ops.padding import padded_positions
from axfuse.graph.primitives.leaves import formula
from axfuse.graph.primitives.views import positions, view, view_by_name
from axfuse.graph.tensor import Operand, Tensor


@converts("view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "prims::split_dim")
def _reshape(call: Call, x: Tensor, *_: Any) -> Tensor:
    return reshape(x, call.extents())


@converts("resize")
def _resize(call: Call, x: Tensor, shape: Any) -> Tensor:
    """The new elements, which PyTorch leaves uninitialised, are zeros."""
    if not is_dense(call.examples[0]):
        raise Unsupported("it may reach memory that is no part of its input")
    flat = reshape(transpose(x, memory_order(call.examples[0])), [product(x.axes.extents)])
    order = memory_order(call.results[0])
    stored = [call.extents()[dim] for dim in order]
    return transpose(reshape(stretch(flat, flat.axes[0], 0, product(stored)), stored), inverse(order))


@converts("permute")
def _permute(call: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    return transpose(x, dims)


@converts("t", "transpose.int")
def _swap(call: Call, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    dims = list(range(len(x.axes)))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return transpose(x, dims)


@converts("expand")
def _expand(call: Call, x: Tensor, shape: Any, *, implicit: bool) -> Tensor:
    return call.spread(x)


@converts("prims::broadcast_in_dim")
def _broadcast(call: Call, x: Tensor, shape: Sequence[Size], dims: Sequence[int]) -> Tensor:
    own = dict(zip(dims, x.axes.extents))
    return call.spread(reshape(x, [own.get(dim, 1) for dim in range(len(shape))]))


@converts("repeat")
def _repeat(call: Call, x: Tensor, repeats: Sequence[Size]) -> Tensor:
    extents = [1] * (len(repeats) - len(x.axes)) + list(x.axes.extents)
    apart = reshape(x, [length for extent in extents for length in (1, extent)])
    copies = make_axes(apart.axes.names, [length for pair in zip(repeats, extents) for length in pair])
    return reshape(expand(apart, copies), call.extents())


@converts("flip")
def _flip(call: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    return af.flip(x, names_at(x, dims)) if dims else x


@converts("cat")
def _concatenate(call: Call, parts: Sequence[Tensor], dim: int) -> Tensor:
    parts = [part for part in parts if 0 not in part.shape]  # PyTorch allows an empty vector among any others
    if not parts:
        return call.spread(0)
    first = parts[0]
    return af.concat([named(part.astype(call.dtype), first.axes.names) for part in parts], name_at(first, dim))


@converts("constant_pad_nd")
def _pad(call: Call, x: Tensor, amounts: Sequence[Size], value: Operand) -> Tensor:
    if not isinstance(value, int | float):
        raise Unsupported("its value changes from call to call")
    axes = call.axes(x)
    at = positions(axes)
    index = {name: at[name] - before for name, before in zip(reversed(axes.names), amounts[::2])}
    return view_by_name(x, axes, index, value if x.dtype != BOOL else bool(value))


def _extended(mode: str, call: Call, x: Tensor, amounts: Sequence[Size]) -> Tensor:
    """A negative amount cuts, after the other end has been padded."""
    for name, before, after in zip(reversed(x.axes.names), amounts[::2], amounts[1::2]):
        length = x.axes[name].extent
        if isinstance(before, int) and isinstance(after, int):
            padded = af.pad(x, {name: (max(before, 0), max(after, 0))}, mode=mode)
            x = stretch(padded, padded.axes[name], max(-before, 0), length + before + after)
        else:
            x = af.take(x, padded_positions(name, length, before, length + before + after, mode), name)
    return x


def _extended_backward(mode: str, call: Call, upstream: Tensor, x: Tensor, amounts: Sequence[Size]) -> Tensor:
    return pull_back(lambda x: _extended(mode, call, x, amounts), [x], upstream)[0]


for _name, _mode in (("reflection", "reflect"), ("replication", "edge")):
    converts(*(f"{_name}_pad{rank}d" for rank in (1, 2, 3)))(partial(_extended, _mode))
    converts(*(f"{_name}_pad{rank}d_backward" for rank in (1, 2, 3)))(partial(_extended_backward, _mode))


def _from_start(place: Size, extent: Size) -> Size:
    """A position that counts from the end if it is negative, which it may be in one call and not in the next."""
    is_negative = least(greatest(-place, 0), 1)
    return place + extent * is_negative


def _slice_start(start: Size | None, axis: Axis) -> Size:
    return 0 if start is None else least(greatest(_from_start(start, axis.extent), 0), axis.extent)


@converts("slice.Tensor")
def _slice(call: Call, x: Tensor, dim: int, start: Size | None, end: Any, step: Size) -> Tensor:
    axis, count = x.axes[name_at(x, dim)], call.extents()[dim]
    if count == axis.extent:
        return x
    return stretch(x, axis, _slice_start(start, axis), count, fixed(step))


@converts("select.int")
def _select(call: Call, x: Tensor, dim: int, place: Size | Tensor) -> Tensor:
    axis = x.axes[name_at(x, dim)]
    if isinstance(place, Tensor):
        return x[{axis.name: place}]
    return view_by_name(x, x.axes.without(axis.name), {axis.name: _from_start(place, axis.extent)})


@converts("split_with_sizes")
def _split(call: Call, x: Tensor, lengths: Sequence[Size], dim: int) -> list[Tensor]:
    axis = x.axes[name_at(x, dim)]
    return [stretch(x, axis, sum(lengths[:number]), length) for number, length in enumerate(lengths)]


def _written(x: Tensor, part: Tensor, index: Sequence[Index], guards: Sequence[Guard]) -> Tensor:
    """`x`, but `part` read at `index` wherever that lies inside `part` and the guards hold."""
    inside = view(af.full(part.axes, True, BOOL), x.axes, index, guards=guards)
    return af.where(inside, view(part.astype(x.dtype), x.axes, index), x)


@converts("slice_scatter")
def _write_slice(call: Call, x: Tensor, part: Tensor, dim: int, start: Size | None, end: Any, step: Size) -> Tensor:
    dim, index = position(dim, len(x.axes)), list(counters(x.axes.extents))
    offset = index[dim] - _slice_start(start, x.axes[dim])
    index[dim] = offset // fixed(step)
    return _written(x, part, index, [Guard(offset % fixed(step), 1)])


@converts("select_scatter")
def _write_one(call: Call, x: Tensor, part: Tensor, dim: int, place: Size | Tensor) -> Tensor:
    if isinstance(place, Tensor):
        name = name_at(x, dim)
        return af.set_slice(x, {name: place}, named(part, x.axes.without(name).names))
    index = list(counters(x.axes.extents))
    offset = index.pop(dim) - _from_start(place, x.axes[dim].extent)
    return _written(x, part, index, [Guard(offset, 1)])


@converts("diagonal.default")
def _diagonal(call: Call, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    rows, columns = name_at(x, first), name_at(x, second)
    axes = make_axes([*x.axes.without([rows, columns]).names, rows], call.extents())
    along = positions(axes)[rows]
    return view_by_name(x, axes, {rows: along + max(-fixed(offset), 0), columns: along + max(fixed(offset), 0)})


@converts("diagonal_scatter")
def _write_diagonal(call: Call, x: Tensor, part: Tensor, offset: int, first: int, second: int) -> Tensor:
    at = positions(x.axes)
    row, column = at.pop(name_at(x, first)), at.pop(name_at(x, second))
    return _written(x, part, [*at.values(), row if fixed(offset) >= 0 else column], [Guard(column - row - offset, 1)])


@converts("unfold")
def _unfold(call: Call, x: Tensor, dim: int, size: Size, step: Size) -> Tensor:
    if not x.axes:
        return call.spread(x)
    axes, name = make_axes([*x.axes.names, "R"], call.extents()), name_at(x, dim)
    return view_by_name(x, axes, {name: positions(axes)[name] * step + counters(axes.extents)[-1]})


def _as_stored(
    call: Call, x: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> tuple[Tensor, Axes, Index]:
    """`x` in the order of its memory, then the axes of a strided view, and where in that memory the view reads."""
    like = call.examples[0]
    last = sum(((length - 1) * stride for length, stride in zip(shape, strides)), offset or 0)
    if not is_dense(like) or not surely_at_least(product(x.axes.extents) - 1, last):
        raise Unsupported("it may reach memory that is no part of its input")
    axes = make_axes("S" * len(shape), shape)
    place = sum((at * stride for at, stride in zip(counters(shape), strides)), as_index(offset or 0))
    return transpose(x, memory_order(like)), axes, place


@converts("as_strided")
def _as_strided(call: Call, x: Tensor, *layout: Any) -> Tensor:
    stored, axes, place = _as_stored(call, x, *layout)
    return view(reshape(stored, [product(x.axes.extents)]), axes, [place])


@converts("as_strided_scatter")
def _write_strided(call: Call, x: Tensor, part: Tensor, *layout: Any) -> Tensor:
    stored, axes, place = _as_stored(call, x, *layout)
    flat = reshape(stored, [product(x.axes.extents)], ["memory"])
    written = af.scatter(flat, formula(place, axes, INT64), named(part.astype(x.dtype), axes.names), "memory")
    return transpose(reshape(written, stored.axes.extents), inverse(memory_order(call.examples[0])))
