"""Converters for `embedding_bag`, which reduces runs of looked-up rows."""

from __future__ import annotations

from typing import Any

import axfuse as af
from axfuse._assumptions import fixed
from axfuse._positional import make_axes, named, stretch
from axfuse._torch.ops.indexing import combined
from axfuse._torch.registry import Call, as_tensor, converts
from axfuse._torch.tensors import Unsupported
from axfuse.graph.dtypes import INT64
from axfuse.graph.lengths import Size
from axfuse.graph.primitives.elementwise import widen
from axfuse.graph.primitives.reductions import NOWHERE
from axfuse.graph.tensor import Tensor

_SUM, _MEAN, _MAX = range(3)


class _Bags:
    """Which bag each index "I" is in. One that is padding, or lies past the last bag, is not `counted`."""

    def __init__(self, indices: Tensor, offsets: Tensor, count: Size, padding: int) -> None:
        self.indices, self.axes = named(indices, "I").astype(INT64), make_axes("B", [count])
        (axis,) = self.indices.axes
        marks = af.full(make_axes("I", [axis.extent + 1]), 0, INT64)
        marks = af.scatter(marks, named(offsets, "B"), as_tensor(1, INT64), "I", add=True)
        self.owners = stretch(af.cumsum(marks, "I"), axis, 0, axis.extent) - 1
        self.counted = (self.indices != fixed(padding)) & (self.owners < as_tensor(count, INT64))
        self.places = af.where(self.counted, self.owners, 0)
        self.sizes = self.totals(af.ones_like(self.indices))

    def totals(self, terms: Tensor) -> Tensor:
        empty = af.full([*self.axes, *terms.axes.without("I")], 0, terms.dtype)
        return af.scatter(empty, self.places, af.where(self.counted, terms, 0), "B", add=True)

    def extremes(self, terms: Tensor, how: str, neutral: float) -> Tensor:
        empty = af.full([*self.axes, terms.axes["D"]], neutral, terms.dtype)
        places, terms = af.broadcast(self.places, terms.axes), af.where(self.counted, terms, neutral)
        return combined(empty, places.rename(I="B"), terms.rename(I="B"), "B", how, include_self=True)

    def spread(self, x: Tensor) -> Tensor:
        return af.where(self.counted, af.take(x, self.places, "B"), 0)


@converts("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    call: Call,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    last_offset: bool,
    padding: int,
) -> list[Tensor | None]:
    """The other results are for the backward pass: each index's bag, the bags' sizes, and the rows that won."""
    bags = _Bags(indices, offsets, call.extents()[0], padding)
    rows = widen(af.take(named(table, "RD"), bags.indices, "R"))
    winners = af.full(make_axes("W" * len(call.extents(3)), call.extents(3)), 0, INT64)
    if mode == _MAX:
        greatest = bags.extremes(rows, "amax", float("-inf"))
        first = bags.extremes(
            af.where(rows == bags.spread(greatest), af.iota(rows.axes, "I"), NOWHERE), "amin", NOWHERE
        )
        if 0 not in bags.indices.shape:
            winners = af.where(first == NOWHERE, 0, af.take(bags.indices, af.where(first == NOWHERE, 0, first), "I"))
        result = af.where(bags.sizes > 0, greatest, 0)
    else:
        result = bags.totals(rows if weights is None else rows * named(weights, "I"))
        result = result / af.maximum(bags.sizes, 1) if mode == _MEAN else result
    owners = None if call.extents(1) == [0] else bags.owners
    return [result, owners, stretch(bags.sizes, bags.axes[0], 0, call.extents(2)[0]), winners]


@converts("_embedding_bag_backward")
def _embedding_bag_backward(
    call: Call,
    upstream: Tensor,
    indices: Tensor,
    offsets: Tensor,
    owners: Tensor,
    sizes: Tensor,
    winners: Tensor,
    rows: Any,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int,
) -> Tensor:
    if sparse or by_frequency:
        raise Unsupported("its gradient is sparse, or scaled by frequency")
    upstream, empty = widen(named(upstream, "BD")), named(call.spread(0, call.wide), "RD")
    bags = _Bags(indices, offsets, upstream.axes["B"].extent, padding)
    if mode == _MAX:
        return af.scatter(empty, named(winners, "BD"), af.where(bags.sizes > 0, upstream, 0), "R", add=True)
    shares = bags.spread(upstream / af.maximum(bags.sizes, 1) if mode == _MEAN else upstream)
    return af.scatter(empty, bags.indices, shares if weights is None else shares * named(weights, "I"), "R", add=True)


@converts("_embedding_bag_per_sample_weights_backward")
def _weights_backward(
    call: Call,
    upstream: Tensor,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    owners: Tensor,
    mode: int,
    padding: int,
) -> Tensor:
    bags = _Bags(indices, offsets, upstream.axes.extents[0], padding)
    return af.sum(bags.spread(widen(named(upstream, "BD"))) * af.take(named(table, "RD"), bags.indices, "R"), "D")
