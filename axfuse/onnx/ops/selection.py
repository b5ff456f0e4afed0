"""Converters for ops that sort or filter. How many items a filter keeps is measured at each call."""

from __future__ import annotations

import axfuse as af
from axfuse._positional import axis_at, named, reshape, stretch
from axfuse.graph.dtypes import INT32, INT64, is_float
from axfuse.graph.index import counters, unflatten
from axfuse.graph.lengths import least, product
from axfuse.graph.ops.ordering import first_in_order
from axfuse.graph.primitives.leaves import formula
from axfuse.graph.tensor import Tensor
from axfuse.onnx.registry import Call, Numbers, converts


def flattened(x: Tensor) -> Tensor:
    return reshape(x, [product(x.axes.extents)], "T")


@converts("TopK")
def _top_k(call: Call, x: Tensor, k: Numbers, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    along, (count,) = axis_at(x, axis), call.extents(k)
    places = first_in_order(x, count, along.name, bool(largest))
    return af.take(x, places, along.name), places.astype(INT64)


def kept_places(call: Call, mask: Tensor) -> Tensor:
    """The positions at which a vector (T) holds."""
    count, every = call.folder.length(af.sum(mask, "T")), mask.axes[0].extent
    slots = af.where(mask, af.cumsum(mask, "T", exclusive=True), formula(every, (), INT32))  # one more takes the rest
    packed = af.scatter(af.full({"T": every + 1}, 0, INT32), slots, af.iota(mask.axes, "T"), "T")
    return stretch(packed, packed.axes[0], 0, count)


@converts("NonZero")
def _non_zero(call: Call, x: Tensor) -> Tensor:
    places, flat = kept_places(call, flattened(x.astype("bool"))), flattened(x).axes
    coordinates = [formula(at, flat, INT64) for at in unflatten(counters(flat.extents)[0], x.axes.extents)]
    rows = [af.take(each, places, "T") for each in coordinates]
    return af.stack(rows, "C") if rows else af.full({"C": 0, "T": places.axes[0].extent}, 0, INT64)


@converts("Compress")
def _compress(call: Call, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x = flattened(x) if axis is None else x
    along, mask = axis_at(x, axis or 0), named(condition, "T")
    mask = stretch(mask, mask.axes[0], 0, least(mask.axes[0].extent, along.extent))
    return af.take(x, named(kept_places(call, mask), [along.name]), along.name)


@converts("Unique")
def _unique(call: Call, x: Tensor, *, sorted: int, axis: int | None = None) -> tuple[Tensor, ...]:
    x = flattened(x) if axis is None else x
    along = axis_at(x, axis or 0)
    rest = x.axes.without(along.name)
    rows = reshape(x.order(along.name, *rest.names), [along.extent, product(rest.extents)], "TC")
    by_value = af.iota(rows.axes[:1], "T")
    if rest:  # a stable sort by each column in turn, from the last
        by_value, _ = af.scan(lambda at, column: (_sorted_by(column, at), None), by_value, rows, "C", reverse=True)
    else:
        by_value = af.argsort(rows[{"C": 0}], "T")
    ranked, time = af.take(rows, by_value, "T"), rows.axes[0]
    before = stretch(ranked, time, -1, time.extent)
    same = (ranked == before) | (af.isnan(ranked) & af.isnan(before)) if is_float(x.dtype) else ranked == before
    starts = (af.sum(~same, "C") > 0) | (af.iota([time], "T") == 0)
    places, group = af.take(by_value, kept_places(call, starts), "T"), af.cumsum(starts, "T") - 1
    if not sorted:
        by_place = af.argsort(places, "T")
        places, group = af.take(places, by_place, "T"), af.take(af.argsort(by_place, "T"), group, "T")
    inverse = af.scatter(af.full([time], 0, INT64), by_value, group, "T")
    counts = af.scatter(af.full(places.axes, 0, INT64), group, 1, "T", add=True)
    return af.take(x, named(places, [along.name]), along.name), places.astype(INT64), inverse, counts


def _sorted_by(column: Tensor, order: Tensor) -> Tensor:
    return af.take(order, af.argsort(af.take(column, order, "T"), "T"), "T")
