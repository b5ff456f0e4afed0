"""Running totals along an axis."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from axfuse.graph.axes import Axes
from axfuse.graph.dtypes import BOOL, DType, Scalar
from axfuse.graph.index import counters
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.elementwise import cast, where
from axfuse.graph.primitives.leaves import full, iota, ones_like
from axfuse.graph.primitives.loops import Loop
from axfuse.graph.primitives.reductions import Reduce, reducible
from axfuse.graph.primitives.scalar import ScalarOp
from axfuse.graph.primitives.views import align, positions, view, view_by_name
from axfuse.graph.tensor import Op, Tensor, check_tensors


@dataclass(frozen=True)
class Accumulate(Op):
    """Each element combined with all before it along `axis`, or with all after it. A kernel may group them freely."""

    combine: ScalarOp
    axis: int
    reverse: bool

    @property
    def label(self) -> str:
        names = {scalar.ADD: "cumsum", scalar.MULTIPLY: "cumprod", scalar.MAXIMUM: "cummax"}
        return names.get(self.combine, "logcumsumexp")

    def identity(self, dtype: DType) -> Scalar:
        return -math.inf if self.combine is scalar.LOG_ADD else Reduce(self.combine, ()).identity(dtype)

    def preceding(self, x: Tensor) -> Tensor:
        """At each position, the element that comes just before it."""
        name = x.axes[self.axis].name
        at = positions(x.axes)[name] + (1 if self.reverse else -1)
        return view_by_name(x, x.axes, {name: at}, self.identity(x.dtype))

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor:
        if self.combine is scalar.ADD:
            return Tensor(replace(self, reverse=not self.reverse), [upstream], node.axes, node.dtype)
        # A loop, since the closed forms divide by the totals, which may be zero.
        assert self.combine.grad is not None
        to_total, to_element = self.combine.grad(ones_like(node), node, self.preceding(node), node.inputs[0])
        time, rest = node.axes[self.axis], node.axes.without(node.axes[self.axis].name)
        loop, axes = Loop(time.extent, not self.reverse), Axes([time, *rest])
        own, slope = (loop.row(align(x, axes, "differentiate")) for x in (upstream, to_total))
        whole = own + loop.carry(full(rest, 0, node.dtype))
        (stack,) = loop.close([whole * slope], [whole])[1]
        return view(stack, axes, counters(axes.extents)) * to_element


def accumulate(combine: ScalarOp, x: Tensor, over: str, exclusive: bool = False, reverse: bool = False) -> Tensor:
    check_tensors("accumulate", x)
    op, wide = Accumulate(combine, x.axes.position(over, "accumulate along"), bool(reverse)), reducible(x)
    result = Tensor(op, [op.preceding(wide) if exclusive else wide], x.axes, wide.dtype)
    return result if x.dtype == BOOL else cast(result, x.dtype)


def cumsum(x: Tensor, over: str, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """The running sum along the axis `over`. `exclusive` leaves each element out of its own sum, and `reverse`
    starts from the far end. Bool is counted as int32.
    """
    return accumulate(scalar.ADD, x, over, exclusive, reverse)


def leaders(ranks: Tensor, over: str) -> Tensor:
    """At each position, the last one so far that had the highest rank."""
    leads = ranks == accumulate(scalar.MAXIMUM, ranks, over)
    return accumulate(scalar.MAXIMUM, where(leads, iota(ranks.axes, over), 0), over)
