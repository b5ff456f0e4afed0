"""Converters for ops that read and write at positions that are data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import axfuse as af
from axfuse._positional import expand, make_axes, named, reshape, stretch, together
from axfuse._torch.registry import Call, as_tensor, converts, name_at
from axfuse._torch.tensors import Unsupported
from axfuse.graph.axes import Axes, Axis
from axfuse.graph.dtypes import BOOL, INT32, INT64, is_float
from axfuse.graph.index import counters
from axfuse.graph.lengths import Size, greatest, product
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.indexing import one_hot, scatter_with
from axfuse.graph.primitives.leaves import formula
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.views import view, view_by_name
from axfuse.graph.tensor import Operand, Tensor

_COMBINES = {"prod": scalar.MULTIPLY, "multiply": scalar.MULTIPLY, "amax": scalar.MAXIMUM, "amin": scalar.MINIMUM}


def _apart(indices: Tensor, x: Tensor) -> Tensor:
    """`indices` under names that `x` does not have, so that none is a batch axis."""
    names = [*x.axes.names, *indices.axes.names]
    return named(indices, make_axes(names, [1] * len(names)).names[len(x.axes) :])


def _vector(x: Tensor) -> Tensor:
    """PyTorch lets a tensor with no dimensions stand for a vector of one element."""
    return x if x.axes else reshape(x, [1])


@converts("embedding")
def _embedding(call: Call, table: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return af.take(table, _apart(indices, table), table.axes.names[0])


@converts("index_select")
def _index_select(call: Call, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    x = _vector(x)
    return reshape(af.take(x, _apart(indices, x), name_at(x, dim)), call.extents())


def _corner(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    """The start of `x` on each of `axes`."""
    for axis in axes:
        if x.axes[axis.name] != axis:
            x = stretch(x, x.axes[axis.name], 0, axis.extent)
    return x


@converts("gather")
def _gather(call: Call, x: Tensor, dim: int, indices: Tensor, *, sparse_grad: bool) -> Tensor:
    if 0 in indices.shape:
        return call.spread(0)
    x = _vector(x)
    rows, indices = name_at(x, dim), named(_vector(indices), x.axes.names)
    return reshape(af.take(_corner(x, indices.axes.without(rows)), indices, rows), call.extents())


class _Lookup(NamedTuple):
    """NumPy's indexing by several arrays, as one index into one axis."""

    table: Tensor  # the indexed axes are merged, and stand where the picks do in the result
    indices: Tensor
    rows: str
    merged: Axes


def _lookup(x: Tensor, indices: Sequence[Tensor | None]) -> _Lookup:
    dims = [dim for dim, each in enumerate(indices) if each is not None]
    given = [each for each in indices if each is not None]
    if any(each.dtype in (BOOL, "uint8") for each in given):
        raise Unsupported("how many elements a mask picks depends on the data")
    merged = Axes(x.axes[dim] for dim in dims)
    parts = [_apart(part, x) for part in together(*(each.astype(INT64) for each in given))]
    flat, valid = af.full(parts[0].axes, 0, INT64), af.full(parts[0].axes, True, BOOL)
    for axis, part in zip(merged, parts):
        length, part = as_tensor(axis.extent, INT64), _from_start(part, axis)
        flat, valid = flat * length + part, valid & (part >= 0) & (part < length)
    if dims[-1] - dims[0] >= len(dims):  # they are not side by side, so the picks come first
        x = x.order([*merged.names, *x.axes.without(merged.names).names])
    rows = merged.names[0]
    return _Lookup(af.merge(x, merged.names, rows), part if len(dims) == 1 else af.where(valid, flat, -1), rows, merged)


def _from_start(indices: Tensor, axis: Axis) -> Tensor:
    length = as_tensor(axis.extent, INT64)
    return af.where((indices < 0) & (indices + length >= 0), indices + length, indices)


def _grid(x: Tensor, indices: Sequence[Tensor | None]) -> dict[str, Tensor]:
    """The picks on each axis, if several index arrays span a grid, as in resizing. Each axis can then go in turn."""
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    if len(given) < 2 or max(given) - min(given) >= len(given):
        return {}
    picks = {}
    for place, (dim, each) in enumerate(given.items()):
        others = [1] * (len(given) - len(each.axes)) + list(each.axes.extents)
        length, axis = others.pop(place), x.axes[dim]
        if len(each.axes) > len(given) or set(others) != {1} or each.dtype in (BOOL, "uint8"):
            return {}
        picks[axis.name] = _from_start(reshape(each, [length], [axis.name]).astype(INT64), axis)
    return picks if len(given[min(given)].axes) == len(given) else {}


def _picked(x: Tensor, grid: Mapping[str, Tensor]) -> Tensor:
    for name in reversed(list(grid)):
        x = af.take(x, grid[name], name)
    return x


@converts("index.Tensor", "_unsafe_index")
def _index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    if grid := _grid(x, indices):
        return _picked(x, grid)
    return af.take(*_lookup(x, indices)[:3])


@converts("index_put", "_unsafe_index_put", "_index_put_impl")
def _index_put(
    call: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool, unsafe: bool = False
) -> Tensor:
    given = [(dim, each) for dim, each in enumerate(indices) if each is not None]
    values = values.astype(x.dtype)
    if len(given) == 1 and given[0][1].dtype == BOOL:
        return _put_by_mask(x, *given[0], values, accumulate)
    if accumulate and (grid := _grid(x, indices)):
        values = _spread_over(values, _picked(x, grid).axes)
        *outer, last = grid
        for name in outer:
            zeros = af.full(values.axes.resized({name: x.axes[name].extent}), 0, x.dtype)
            values = af.scatter(zeros, grid[name], values, name, add=True)
        return af.scatter(x, grid[last], values, last, add=True)
    table, flat, rows, merged = _lookup(x, indices)
    written = af.scatter(table, flat, _spread_over(values, af.take(table, flat, rows).axes), rows, add=accumulate)
    return af.split(written, rows, {axis.name: axis.extent for axis in merged}).order(x.axes.names)


def _spread_over(values: Tensor, picked: Axes) -> Tensor:
    return expand(reshape(values, values.axes.extents[max(len(values.axes) - len(picked), 0) :]), picked)


def _put_by_mask(x: Tensor, dim: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    mask, after = named(mask, x.axes.names[dim : dim + len(mask.axes)]), x.axes[dim + len(mask.axes) :]
    rank = dim + 1 + len(after)
    values = reshape(values, ([1] * rank + list(values.axes.extents))[-rank:])
    picks = Axis(x.axes.fresh_name("pick"), values.axes.extents[dim])
    if picks.extent == 0:
        return x
    values = expand(values, Axes([*x.axes[:dim], picks, *after]))
    values = values[{picks.name: 0}] if picks.extent == 1 else af.take(values, _turns(mask, picks.extent), picks.name)
    return af.where(af.broadcast(mask, x.axes), x + values if accumulate else values, x)


def _turns(mask: Tensor, count: Size | None = None) -> Tensor:
    """How many true elements come before each true one. Unless there are `count` in all, each is out of range."""
    flat = reshape(mask, [product(mask.axes.extents)], "F")
    turns = af.where(flat, af.cumsum(flat, "F", exclusive=True), 0)
    if count is not None:
        turns = af.where(af.sum(flat, "F") == as_tensor(count, INT32), turns, -1)
    return reshape(turns, mask.axes.extents, mask.axes.names)


@converts("scatter_add")
def _scatter_add(call: Call, x: Tensor, dim: int, indices: Tensor, source: Tensor) -> Tensor:
    return _scatter(call, x, dim, indices, source, "sum")


@converts("scatter", "scatter_reduce")
def _scatter(
    call: Call, x: Tensor, dim: int, indices: Tensor, source: Operand, reduce: str = "", include_self: bool = True
) -> Tensor:
    if 0 in indices.shape:
        return x
    x = _vector(x)
    rows, indices, source = name_at(x, dim), named(_vector(indices), x.axes.names), as_tensor(source, x.dtype)
    updates = _corner(named(source, x.axes.names), indices.axes) if source.axes else expand(source, indices.axes)
    corner = _corner(x, indices.axes.without(rows))
    result = combined(corner, indices, updates, rows, reduce, include_self).astype(x.dtype)
    if corner is not x:
        at = counters(x.axes.extents)
        result = af.where(view(af.full(corner.axes, True, BOOL), x.axes, at), view(result, x.axes, at), x)
    return reshape(result, call.extents())


@converts("index_reduce")
def _index_reduce(
    call: Call, x: Tensor, dim: int, indices: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    source = _vector(source)
    spread = af.broadcast(named(_vector(indices), [name_at(source, dim)]), source.axes)
    return _scatter(call, x, dim, spread, source, reduce, include_self)


def combined(base: Tensor, indices: Tensor, updates: Tensor, rows: str, how: str, include_self: bool) -> Tensor:
    if not how and indices.axes[rows].extent == 1:  # one pick in each row is a mask, which fuses
        return af.where(one_hot(base.axes, indices[{rows: 0}], rows), updates[{rows: 0}], base)
    if not how:
        return af.scatter(base, indices, updates, rows)
    counts = af.scatter(af.full(base.axes, 0, INT32), indices, af.full((), 1, INT32), rows, add=True)
    if how in _COMBINES:
        combine = _COMBINES[how]
        start = base if include_self else af.full(base.axes, Reduce(combine, ()).identity(base.dtype), base.dtype)
        result = scatter_with(combine, start, indices, updates, rows)
    else:
        result = af.scatter(base if include_self else af.zeros_like(base), indices, updates, rows, add=True)
    if how == "mean":
        terms = af.maximum(counts + int(include_self), 1)
        result = result / terms if is_float(base.dtype) else result // terms
    return result if include_self else af.where(counts > 0, result, base)


@converts("masked_scatter")
def _masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    if 0 in source.shape:
        return call.spread(x)
    x, mask = together(x, mask)
    rows = x.axes.fresh_name("source")
    return af.where(mask, af.take(reshape(source, [product(source.axes.extents)], [rows]), _turns(mask), rows), x)


@converts("searchsorted")
def _search(
    call: Call, ordered: Tensor, values: Operand, *, out_int32: bool, right: bool, side: str | None, sorter: Any
) -> Tensor:
    """A binary search. NaN goes to the end."""
    batch = [f"B{number}" for number in range(len(ordered.axes) - 1)]
    ordered = named(ordered, [*batch, "row"])
    ordered = ordered if sorter is None else af.take(ordered, named(sorter, ordered.axes.names), "row")
    if not isinstance(values, Tensor):
        values = af.full((), values, ordered.dtype if is_float(ordered.dtype) or isinstance(values, int) else "float32")
    values = named(values, [*batch, *"V" * (len(values.axes) - len(batch))])
    length, passed = ordered.axes["row"].extent, af.full(values.axes, 0, INT32)
    padded, end = view_by_name(ordered, ordered.axes.resized({"row": greatest(length, 1)}), {}), formula(length)
    for bit in reversed(range(length.bit_length() if isinstance(length, int) else 31)):
        further = passed + 2**bit
        entry = af.take(padded, af.maximum(af.minimum(further, end) - 1, 0), "row")
        stops = entry > values if right or side == "right" else entry >= values
        passed = af.where((further > end) | stops, passed, further)
    return passed
