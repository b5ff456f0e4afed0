"""Converters for ops that read and write at positions that are data."""

from __future__ import annotations

import numpy as np

import axfuse as af
from axfuse._assumptions import fixed, smaller
from axfuse._positional import along, axis_at, make_axes, named, position, stretch
from axfuse.graph.axes import Axes, Axis
from axfuse.graph.dtypes import BOOL, INT32, INT64, is_float
from axfuse.graph.lengths import Size, least
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.elementwise import narrow, widen
from axfuse.graph.primitives.indexing import scatter_with
from axfuse.graph.primitives.leaves import Constant, formula
from axfuse.graph.tensor import Tensor
from axfuse.onnx.registry import Call, choose, converts
from axfuse.passes.analysis.affine import as_affine

_COMBINES = {"add": scalar.ADD, "mul": scalar.MULTIPLY, "max": scalar.MAXIMUM, "min": scalar.MINIMUM}


def _length(extent: Size, like: Tensor) -> Tensor:
    return af.full((), extent, like.dtype) if isinstance(extent, int) else formula(extent, (), like.dtype)


def _wrapped(indices: Tensor, axis: Axis) -> Tensor:
    """Negative indices counted from the end. One that is out of range stays as it is, for the error to show."""
    if is_float(indices.dtype):
        raise af.Error(f"indices must be integers, but got {indices.dtype}.")
    from_end = indices + _length(axis.extent, indices)
    return af.where((indices < 0) & (from_end >= 0), from_end, indices)


def names_apart(names: tuple[str, ...], taken: tuple[str, ...]) -> tuple[str, ...]:
    """`names`, numbered where they are in `taken`."""
    return make_axes([*taken, *names], [1] * (len(taken) + len(names))).names[len(taken) :]


@converts("Gather")
def _gather(call: Call, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    rows = axis_at(x, axis)
    known = call.folder.literal(indices) if len(indices.axes) <= 1 else None
    if known is not None and known.ndim == 0:
        return x[{rows.name: known.item()}]
    if known is not None and known.size and rows.length is not None:
        picks = np.where(known < 0, known + rows.length, known)
        step = int(picks[1] - picks[0]) if picks.size > 1 else 1
        if (np.diff(picks) == step).all() and picks.min() >= 0 and picks.max() < rows.length:
            return stretch(x, rows, int(picks[0]), picks.size, step)
    indices = named(indices, names_apart(indices.axes.names, x.axes.without(rows.name).names))
    return _taken(x, _wrapped(indices, rows) if known is None or (known < 0).any() else indices, rows.name)


def _taken(table: Tensor, indices: Tensor, rows: str) -> Tensor:
    """From a dequantised table, only the chosen rows are decoded."""
    parts = as_affine(table)
    if parts is None or parts.scale is None or parts.shift is not None or not isinstance(parts.codes.op, Constant):
        return af.take(table, indices, rows)

    def taken(part: Tensor) -> Tensor:
        return widen(af.take(named(part, table.axes.names), indices, rows))

    return (taken(parts.codes) if parts.zero is None else taken(parts.codes) - taken(parts.zero)) * taken(parts.scale)


@converts("GatherElements")
def _gather_elements(call: Call, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    rows, indices = axis_at(x, axis), named(indices, x.axes.names)
    for other in x.axes.without(rows.name):
        if (wanted := indices.axes[other.name].extent) != other.extent:
            x = stretch(x, other, 0, least(wanted, other.extent))
    return af.take(x, _wrapped(indices, rows), rows.name)


def _flat_indices(x: Tensor, indices: Tensor, batch: int) -> tuple[Tensor, Tensor, str]:
    """`x` with the axes that the tuples in `indices` address merged into one, and the tuples as positions on it."""
    indices = named(indices, [*x.axes.names[:batch], *names_apart(indices.axes.names[batch:], x.axes.names)]).astype(
        INT64
    )
    *picks, tuples = indices.axes
    addressed = [axis_at(x, batch + number) for number in range(fixed(tuples.extent))]
    flat, valid = af.full(picks, 0, INT64), af.full(picks, True, BOOL)
    for number, axis in enumerate(addressed):
        part, length = _wrapped(indices[{tuples.name: number}], axis), _length(axis.extent, flat)
        flat, valid = flat * length + part, valid & (part >= 0) & (part < length)
    rows = addressed[-1].name if addressed else tuples.name
    merged = af.merge(x, Axes(addressed).names, rows) if addressed else af.stack([x], rows)
    return merged, af.where(valid, flat, -1), rows


@converts("GatherND", "com.microsoft.GatherND")
def _gather_nd(call: Call, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return af.take(*_flat_indices(x, indices, batch_dims))


@converts("ScatterND")
def _scatter_nd(call: Call, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    base, flat, rows = _flat_indices(x, indices, 0)
    updates = named(updates, [*flat.axes.names, *base.axes.names[1:]])
    addressed = x.axes[: len(x.axes) - len(base.axes) + 1]
    return af.split(_scatter(base, flat, updates, rows, reduction), rows, {a.name: a.extent for a in addressed})


@converts("ScatterElements", "Scatter")
def _scatter_elements(
    call: Call, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    rows, indices, updates = axis_at(x, axis), named(indices, x.axes.names), named(updates, x.axes.names)
    corner = x
    for other in x.axes.without(rows.name):
        corner = stretch(corner, other, 0, smaller(indices.axes[other.name].extent, other.extent))
    result = _scatter(corner, _wrapped(indices, rows), updates, rows.name, reduction)
    for other in x.axes.without(rows.name):
        if (done := result.axes[other.name].extent) != other.extent:
            rest = stretch(x, other, done, other.extent - done)
            for kept in result.axes.without(other.name):
                rest = stretch(rest, kept, 0, kept.extent)
            result = af.concat([result, rest], other.name)
    return result


def _scatter(base: Tensor, indices: Tensor, updates: Tensor, rows: str, reduction: str) -> Tensor:
    combine = choose({"none": None, "mean": None, **_COMBINES}, reduction, "the reduction")
    if reduction == "mean":
        counts = af.scatter(af.full(base.axes, 1, INT32), indices, af.full((), 1, INT32), rows, add=True)
        if is_float(base.dtype):
            return narrow(af.scatter(widen(base), indices, widen(updates), rows, add=True) / counts, base)
        return (af.scatter(base.astype(INT64), indices, updates, rows, add=True) // counts).astype(base.dtype)
    return scatter_with(combine, base, indices, updates, rows).astype(base.dtype)


@converts("TensorScatter")
def _tensor_scatter(
    call: Call, cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str
) -> Tensor:
    rows, update = axis_at(cache, axis), named(update, cache.axes.names)
    at = af.iota([update.axes[0], update.axes[rows.name]], rows.name, INT64)
    at = at if starts is None else at + along(starts, cache.axes[0])
    circular = choose({"linear": False, "circular": True}, mode, "the mode")
    return af.scatter(cache, at % _length(rows.extent, at) if circular else at, update, rows.name)


@converts("ReverseSequence")
def _reverse_sequence(call: Call, x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    return reverse_sequences(x, along(lengths, axis_at(x, batch_axis)), x.axes.names[position(time_axis, 2)])


def reverse_sequences(x: Tensor, lengths: Tensor, time: str) -> Tensor:
    at = af.iota([*lengths.axes, x.axes[time]], time)
    return af.take(x, af.where(at < lengths, lengths - 1 - at, at), time)
