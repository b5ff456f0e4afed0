"""Converters for ops that sort or filter. How many items a filter keeps is measured at each call."""

from __future__ import annotations

import math

import axfuse as af
from axfuse._assumptions import fixed
from axfuse._positional import axis_at, named, reshape, scalar, stretch, transpose
from axfuse.graph.dtypes import INT32, INT64, is_float, limits
from axfuse.graph.index import counters, unflatten
from axfuse.graph.lengths import least, product
from axfuse.graph.primitives.leaves import formula
from axfuse.graph.primitives.views import positions, view_by_name
from axfuse.graph.tensor import Tensor
from axfuse.onnx.registry import Call, Numbers, converts

_SHORTEST_BLOCK = 64


def _flat(x: Tensor) -> Tensor:
    return reshape(x, [product(x.axes.extents)], "T")


def _precedes(a: Tensor, b: Tensor, descending: bool) -> Tensor:
    """A total order, in which NaN is the greatest."""
    a, b = (b, a) if descending else (a, b)
    return (a < b) | (af.isnan(b) & ~af.isnan(a)) if is_float(a.dtype) else a < b


def _ranks(x: Tensor, over: str, descending: bool) -> Tensor:
    """Each element's place in a stable sort, by counting those that come before it."""
    other = x.axes.fresh_name("other")
    rival = af.broadcast(x.rename({over: other}), x.axes)
    earlier = af.iota(rival.axes, other) < af.iota(rival.axes, over)
    return af.sum(af.where(earlier, ~_precedes(x, rival, descending), _precedes(rival, x, descending)), other)


def _sorting_order(x: Tensor, over: str, descending: bool = False) -> Tensor:
    return af.scatter(af.full(x.axes, 0, INT32), _ranks(x, over, descending), af.iota(x.axes, over), over)


def _top(x: Tensor, over: str, k: int, descending: bool) -> Tensor:
    """The positions of the first `k` in sorted order. Ranking is quadratic, so a long axis is thinned out by blocks."""
    size = max(4 * k, _SHORTEST_BLOCK)
    last = math.nan if is_float(x.dtype) and not descending else limits(x.dtype)[not descending]
    block, places = x.axes.fresh_name("block"), af.iota(x.axes, over)
    while (length := fixed(x.axes[over].extent)) > 2 * size:
        axes = af.Axes([af.Axis(block, -(-length // size)), *x.axes.resized({over: size})])
        index = {over: positions(axes)[block] * size + positions(axes)[over]}
        x, places = view_by_name(x, axes, index, last), view_by_name(places, axes, index)
        best = _sorting_order(x, over, descending)[{over: slice(k)}]
        x, places = (af.merge(af.take(each, best, over), (block, over), over) for each in (x, places))
    return af.take(places, _sorting_order(x, over, descending)[{over: slice(k)}], over)


@converts("TopK")
def _top_k(call: Call, x: Tensor, k: Numbers, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    along, count = axis_at(x, axis), call.integer(k)
    if not 0 <= count <= fixed(along.extent):
        raise af.AxisError(f"cannot take {count} of {along}.")
    places = _top(x, along.name, count, bool(largest)).order(x.axes.names)
    return af.take(x, places, along.name), places.astype(INT64)


def _kept(call: Call, mask: Tensor) -> Tensor:
    """The positions at which a vector (T) holds."""
    count, every = call.folder.length(af.sum(mask, "T")), mask.axes[0].extent
    slots = af.where(mask, af.cumsum(mask, "T", exclusive=True), formula(every, (), INT32))  # one more takes the rest
    packed = af.scatter(af.full({"T": every + 1}, 0, INT32), slots, af.iota(mask.axes, "T"), "T")
    return stretch(packed, packed.axes[0], 0, count)


@converts("NonZero")
def _non_zero(call: Call, x: Tensor) -> Tensor:
    places, flat = _kept(call, _flat(x.astype("bool"))), _flat(x).axes
    coordinates = [formula(at, flat, INT64) for at in unflatten(counters(flat.extents)[0], x.axes.extents)]
    rows = [af.take(each, places, "T") for each in coordinates]
    return af.stack(rows, "C") if rows else af.full({"C": 0, "T": places.axes[0].extent}, 0, INT64)


@converts("Compress")
def _compress(call: Call, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x = _flat(x) if axis is None else x
    along, mask = axis_at(x, axis or 0), named(condition, "T")
    mask = stretch(mask, mask.axes[0], 0, least(mask.axes[0].extent, along.extent))
    return af.take(x, named(_kept(call, mask), [along.name]), along.name)


@converts("Unique")
def _unique(call: Call, x: Tensor, *, sorted: int, axis: int | None = None) -> tuple[Tensor, ...]:
    x = _flat(x) if axis is None else x
    along = axis_at(x, axis or 0)
    rest = x.axes.without(along.name)
    rows = reshape(x.order(along.name, *rest.names), [along.extent, product(rest.extents)], "TC")
    rivals = af.broadcast(rows.rename(T="U"), rows.axes)
    smaller, greater = _precedes(rivals, rows, False), _precedes(rows, rivals, False)
    same = af.sum(smaller | greater, "C") == 0
    first = af.argmax(same, "U") if along.extent != 0 else af.iota([rows.axes[0]], "T")
    is_first = first == af.iota(first.axes, "T")
    if sorted:
        column, width = af.iota(rivals.axes, "C"), fixed(rows.axes[1].extent)
        before = af.min(af.where(smaller, column, width), "C") < af.min(af.where(greater, column, width), "C")
    else:
        before = af.iota(same.axes, "U") < first
    inverse = af.sum(before & is_first.rename(T="U"), "U")
    slots = af.full({"T": call.folder.length(af.sum(is_first, "T"))}, 0, INT64)
    places = af.scatter(slots, inverse, first, "T")
    counts = af.scatter(slots, inverse, af.ones_like(first), "T", add=True)
    return af.take(x, named(places, [along.name]), along.name), places, inverse.astype(INT64), counts


@converts("NonMaxSuppression")
def _non_max_suppression(
    call: Call,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap_limit: Tensor | None = None,
    score_limit: Tensor | None = None,
    *,
    center_point_box: int,
) -> Tensor:
    """Each round keeps the best box that is left in every class, and drops those that overlap it."""
    scores, sides = named(scores, "NKT"), named(boxes, "NTC")
    a, b = sides[{"C": slice(2)}], sides[{"C": slice(2, 4)}]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (af.minimum(a, b), af.maximum(a, b))
    area = af.prod(high - low, "C")
    left = ~af.isnan(scores) if score_limit is None else scores > scalar(score_limit)
    rounds = 0 if most is None or 0 in scores.shape else call.integer(most)
    rounds = min(rounds, call.integer(af.max(af.sum(left, "T"), ("N", "K")))) if rounds > 0 else 0
    call.reserve(rounds * 20)
    picks = []
    for _ in range(rounds):
        top = af.max(af.where(left, scores, -math.inf), "T")
        best = af.argmax(left & (scores == top), "T")
        picks.append(af.where(af.sum(left, "T") > 0, best, -1))
        own_low, own_high = (af.broadcast(af.take(each, best, "T"), scores.axes) for each in (low, high))
        shared = af.prod(af.relu(af.minimum(own_high, high) - af.maximum(own_low, low)), "C")
        overlap = shared / (af.broadcast(area, scores.axes) + af.take(area, best, "T") - shared)
        dropped = overlap > (0 if overlap_limit is None else scalar(overlap_limit))
        left = left & ~dropped & (af.iota(scores.axes, "T") != best)
    if not picks:
        return af.full({"T": 0, "C": 3}, 0, INT64)
    chosen = af.stack(picks, "R").order("N", "K", "R")
    places = _kept(call, _flat(chosen >= 0))
    columns = (af.iota(chosen.axes, "N"), af.iota(chosen.axes, "K"), chosen)
    return transpose(af.stack([af.take(_flat(each), places, "T") for each in columns], "C"), [1, 0]).astype(INT64)
