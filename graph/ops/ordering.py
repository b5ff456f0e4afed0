"""Sorting, and the ops that stand on order. All are stable, and count NaN as the greatest."""

from __future__ import annotations

import operator
from numbers import Real

import numpy as np

from axfuse.graph.axes import Axes, Requirement
from axfuse.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, carried, is_float, promote
from axfuse.graph.errors import Error
from axfuse.graph.lengths import Size, doublings
from axfuse.graph.ops.numbers import isinf
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.accumulation import leaders
from axfuse.graph.primitives.elementwise import cast, floor, isnan, minimum, where
from axfuse.graph.primitives.indexing import scatter, take
from axfuse.graph.primitives.leaves import formula, full
from axfuse.graph.primitives.loops import Loop
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.sorting import Lowest, keys_of, sorted_keys
from axfuse.graph.primitives.views import align, order, view_by_name
from axfuse.graph.tensor import Tensor, check_tensors

_UINT32, _UINT64 = np.dtype("uint32"), np.dtype("uint64")


def argsort(x: Tensor, over: str, descending: bool = False) -> Tensor:
    """The positions, as int32, that put `x` in order along `over`. Equal values keep their order."""
    ranks = ranks_of(_along_last(x, over, "sort"), descending)
    if ranks.dtype == _UINT32:
        return order(_places(sorted_keys(keys_of(ranks))), x.axes.names)
    by_low_half = _places(sorted_keys(keys_of(cast(ranks, _UINT32))))
    by_high_half = _places(sorted_keys(keys_of(take(cast(ranks >> 32, _UINT32), by_low_half, over))))
    return order(take(by_low_half, by_high_half, over), x.axes.names)


def sort(x: Tensor, over: str, descending: bool = False) -> Tensor:
    """`x` in order along `over`."""
    return take(x, argsort(x, over, descending), over)


def top_k(x: Tensor, k: int, over: str) -> tuple[Tensor, Tensor]:
    """The `k` greatest values along `over`, greatest first, and their positions."""
    if isinstance(k, bool) or not hasattr(k, "__index__") or k < 0:
        raise Error(f"k is an integer from 0 up, but got {k!r}.")
    places = first_in_order(x, operator.index(k), over, descending=True)
    return take(x, places, over), places


def first_in_order(x: Tensor, k: Size, over: str, descending: bool) -> Tensor:
    """The first `k` of `argsort`."""
    ranks = ranks_of(_along_last(x, over, "take the top of"), descending)
    message = f'cannot take {{right}} values along "{over}", which has {{left}}.'
    enough = Requirement(ranks.axes[over].extent, k, message, at_least=True)
    if ranks.dtype == _UINT32:
        places = Tensor(Lowest(), [ranks], ranks.axes.resized({over: k}), INT32)
    else:
        places = argsort(x, over, descending)
    return view_by_name(places, x.axes.resized({over: k}), {}, requirements=[enough])


def quantile(x: Tensor, q: float | Tensor, over: str) -> Tensor:
    """The value below which the share `q` of `x` lies, interpolated as NumPy does. One NaN makes it NaN."""
    if not isinstance(q, Tensor) and not (isinstance(q, Real) and 0 <= q <= 1):
        raise Error(f"q is a number from 0 to 1, or a tensor of them, but got {q!r}.")
    ranked = sort(x, over)
    dtype = x.dtype if is_float(x.dtype) else FLOAT32
    wide, last = carried(dtype), formula(x.axes[over].extent - 1, (), INT32)
    place = cast(last, wide) * (cast(q, wide) if isinstance(q, Tensor) else float(q))
    below = cast(floor(place), INT32)
    low, high, top = (cast(take(ranked, at, over), wide) for at in (below, minimum(below + 1, last), last))
    share = place - floor(place)
    between = where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
    return cast(where(isnan(top), top, where((share == 0) | (isinf(low) & (low == high)), low, between)), dtype)


def median(x: Tensor, over: str) -> Tensor:
    """The middle value along `over`, or the mean of the two middle ones."""
    return quantile(x, 0.5, over)


def cummax(x: Tensor, over: str) -> Tensor:
    """The greatest value so far, at each position along `over`. The gradient goes to the last that had it."""
    check_tensors("accumulate", x)
    return take(x, leaders(ranks_of(x, False), over), over)


def searchsorted(table: Tensor, values: Tensor, over: str, side: str = "left") -> Tensor:
    """Where each of `values` would go in `table`, which is in order along `over`: before its equals, or after them."""
    check_tensors("search", table, values)
    if side not in ("left", "right"):
        raise Error(f'side is "left" or "right", but got {side!r}.')
    dtype = promote([table.dtype, values.dtype])
    ranked, wanted = (ranks_of(cast(x, dtype), False) for x in (_along_last(table, over, "search"), values))
    length = ranked.axes[over].extent
    axes = Axes([*ranked.axes.without([over, *values.axes.names]), *values.axes])
    padded = view_by_name(ranked, ranked.axes.resized({over: length + 1}), {})
    loop = Loop(doublings(length + 1))
    low, high = loop.carry(full(axes, 0, INT32)), loop.carry(formula(length, axes, INT32))
    middle = low + (high - low) // 2
    found = take(padded, middle, over)
    later = align((found < wanted if side == "left" else found <= wanted) & (low < high), axes, "search")
    return loop.close([where(later, middle + 1, low), where(later, high, middle)])[0][0]


def bincount(x: Tensor, over: str, bins: int | dict[str, int], weights: Tensor | None = None) -> Tensor:
    """How often each integer below `bins` is in `x` along `over`, or the sum of their `weights`.

    The bins take the place of `over`, and its name unless `bins` gives one, as in {"B": 10}.
    """
    check_tensors("count", x)
    place = x.axes.position(over, "count along")
    (axis,) = Axes(bins if isinstance(bins, dict) else {over: bins})
    axes = Axes([*x.axes[:place], axis, *x.axes[place + 1 :]])
    dtype = INT32 if weights is None else weights.dtype
    return scatter(full(axes, 0, dtype), x, 1 if weights is None else weights, axis.name, add=True)


def _along_last(x: Tensor, over: str, action: str) -> Tensor:
    check_tensors(action, x)
    x.axes.position(over, action)
    return order(x, [*x.axes.without(over).names, over])


def ranks_of(x: Tensor, descending: bool) -> Tensor:
    """Unsigned integers that have the order of `x`."""
    unsigned, signed = (_UINT64, INT64) if x.dtype.itemsize == 8 else (_UINT32, INT32)
    sign = 1 << 8 * unsigned.itemsize - 1
    if is_float(x.dtype):
        wide = cast(x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32)
        bits = Tensor(Map(scalar.BITS_OF_DOUBLE if wide.dtype == FLOAT64 else scalar.BITS), [wide], x.axes, unsigned)
        ranks = where(isnan(wide), 2 * sign - 1, where(bits > sign, ~bits, bits | sign))  # -0 joins 0
    elif x.dtype.kind == "u" or x.dtype == BOOL:
        ranks = cast(x, unsigned)
    else:
        ranks = cast(cast(x, signed), unsigned) ^ sign
    return ~ranks if descending else ranks


def _places(keys: Tensor) -> Tensor:
    return cast(keys, INT32)
