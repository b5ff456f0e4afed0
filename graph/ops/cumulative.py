"""Cumulative sums, in linear time: short sums within blocks, on top of a cumulative sum of the blocks' totals."""

from __future__ import annotations

from dataclasses import dataclass

from axfuse.graph.axes import Axes, Axis
from axfuse.graph.dtypes import BOOL
from axfuse.graph.primitives.elementwise import cast, where
from axfuse.graph.primitives.leaves import iota
from axfuse.graph.primitives.reductions import reducible, sum
from axfuse.graph.primitives.views import align, flip, positions, rename, view_by_name
from axfuse.graph.tensor import Op, Tensor, check_tensors

_BLOCK = 16
_LEVELS_IF_UNKNOWN = 3  # the quadratic top level is then the lesser cost up to a length of 2 ** 28


@dataclass(frozen=True)
class Cumsum(Op):
    """Its first input, which is the cumulative sum of its second. The gradient is one in the other direction."""

    over: str
    exclusive: bool
    reverse: bool
    transparent = True

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor | None:
        return cumsum(upstream, self.over, self.exclusive, not self.reverse) if position == 1 else None


def cumsum(x: Tensor, over: str, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """The running sum along the axis `over`. `exclusive` leaves each element out of its own sum, and `reverse`
    starts from the far end. Bool is counted as int32.
    """
    check_tensors("take the cumulative sum of", x)
    x.axes.position(over, "take the cumulative sum over")
    wide = reducible(x)
    sums = _scan(flip(wide, over) if reverse else wide, over, exclusive, _LEVELS_IF_UNKNOWN)
    result = Tensor(Cumsum(over, exclusive, reverse), [flip(sums, over) if reverse else sums, wide], x.axes, wide.dtype)
    return result if x.dtype == BOOL else cast(result, x.dtype)


def _scan(x: Tensor, over: str, exclusive: bool, levels: int) -> Tensor:
    axis, place = x.axes[over], x.axes.position(over)
    if levels == 0 if axis.length is None else axis.length <= 2 * _BLOCK:
        return _masked_sums(x, over, exclusive)
    block = Axis(x.axes.fresh_name("block"), (axis.extent + _BLOCK - 1) // _BLOCK)
    axes = Axes([*x.axes[:place], block, Axis(over, _BLOCK), *x.axes[place + 1 :]])
    at = positions(axes)
    blocks = view_by_name(x, axes, {over: at[block.name] * _BLOCK + at[over]})
    sums = _masked_sums(blocks, over, exclusive) + _scan(sum(blocks, over), block.name, True, levels - 1)
    flat = positions(x.axes)[over]
    return view_by_name(sums, x.axes, {block.name: flat // _BLOCK, over: flat % _BLOCK})


def _masked_sums(x: Tensor, over: str, exclusive: bool) -> Tensor:
    """The quadratic way. A product with a triangle of ones would let a NaN reach the sums before it."""
    term = Axis(x.axes.fresh_name("term"), x.axes[over].extent)
    axes = Axes([*x.axes, term])
    counted = iota(axes, term.name) < iota(axes, over) if exclusive else iota(axes, term.name) <= iota(axes, over)
    return sum(where(counted, align(rename(x, {over: term.name}), axes, "sum"), 0), term.name)
