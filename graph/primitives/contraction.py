"""Sums of products. One primitive serves dot, convolution and every gradient of theirs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from axfuse.graph.axes import Axes, AxisNames, as_names
from axfuse.graph.dtypes import BOOL, INT32, promote
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.leaves import Constant, State
from axfuse.graph.primitives.views import View, align
from axfuse.graph.tensor import Op, Tensor, check_tensors, with_op


@dataclass(frozen=True)
class Contract(Op):
    """An einsum of two operands. Loops are numbered, and the first ones are the result's axes, in order.

    A loop that the result lacks is summed, and both operands have it. Windows and padding are views of an operand.
    """

    left: tuple[int, ...]  # the loop of each axis of the operand
    right: tuple[int, ...]
    channels: tuple[int, ...] = ()  # the loops over a layer's output channels
    weight: int = 1  # the operand that stands where the layer's filter does
    filter_gradient: bool = False  # that operand is the layer's delta, and the result is the filter's gradient
    # The rest is set by passes.
    biased: bool = False  # a third input, with the result's lengths, is added
    sums_right: bool = False  # a `BiasGradient` node takes a second result
    parts: int = 1  # above 1, the sum is cut into this many, along an extra first axis of the result
    exact: bool = False  # its floats are small integers, and no method may round their sums
    packed: bool = False  # the right operand is a copy, laid out for the tile
    tile: Any = None
    signature: str = ""  # the name under which a tuned tile is kept

    @property
    def label(self) -> str:
        return "contract" + "+bias" * self.biased + "+dbias" * self.sums_right

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor:
        if position == 2:
            return upstream
        loops = (self.left, self.right)
        operands = list(zip(node.inputs, loops))
        operands[position] = (upstream, tuple(range(len(node.axes))))
        (left, left_loops), (right, right_loops) = operands
        to_filter = position == self.weight and not self.filter_gradient
        channels = self.channels if to_filter else ()
        axes, roles = node.inputs[position].axes, {"weight": self.weight, "filter_gradient": to_filter}
        return contract(left, left_loops, right, right_loops, axes, loops[position], channels, **roles)


@dataclass(frozen=True)
class BiasGradient(Op):
    """The second result of a contraction, its first input: the right operand, its second input, summed over the
    loops that the contraction sums. The axes that remain have the order of the contraction's result.
    """

    @property
    def label(self) -> str:
        return "dbias"


def contract(
    left: Tensor,
    left_loops: Sequence[object],
    right: Tensor,
    right_loops: Sequence[object],
    axes: Axes,
    result_loops: Sequence[object],
    channels: Iterable[object] = (),
    **roles: Any,
) -> Tensor:
    """An einsum whose loops have any labels. `roles` are further fields of `Contract`."""
    number = {loop: n for n, loop in enumerate(dict.fromkeys([*result_loops, *left_loops, *right_loops]))}
    numbers = [tuple(map(number.__getitem__, loops)) for loops in (left_loops, right_loops, channels)]
    return Tensor(Contract(numbers[0], numbers[1], numbers[2], **roles), [left, right], axes, left.dtype)


def contract_by_name(left: Tensor, right: Tensor, axes: Axes, channels: Iterable[str], action: str) -> Tensor:
    """The sum of products over every axis that `axes` lacks."""
    dtype = promote([left.dtype, right.dtype])
    dtype = INT32 if dtype == BOOL else dtype
    shared = {axis.name: axis.extent for axis in left.axes if axis.name in right.axes}
    right = align(cast(right, dtype), right.axes.resized(shared), action)
    return contract(cast(left, dtype), left.axes.names, right, right.axes.names, axes, axes.names, channels)


def dot(a: Tensor, b: Tensor, over: AxisNames) -> Tensor:
    """The sum of `a * b` along `over`. Other shared axes are batch axes.

    The result has the remaining axes of `a`, then the new ones of `b`.
    """
    check_tensors("dot", a, b)
    over = as_names(over)
    for operand in (a, b):
        operand.axes.positions(over, "dot over")
    own_a, own_b = a.axes.without(b.axes.names), b.axes.without(a.axes.names)
    weight = 0 if _is_weight(a) and not _is_weight(b) else 1
    result = contract_by_name(a, b, Axes([*a.axes.without(over), *own_b]), (own_a, own_b)[weight].names, "dot")
    return with_op(result, weight=weight)


def _is_weight(x: Tensor) -> bool:
    while isinstance(x.op, View):
        (x,) = x.inputs
    return isinstance(x.op, (State, Constant))
