"""Reductions over named axes, and the ops made of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from axfuse.graph.axes import Axes, Axis, AxisNames, Requirement, as_names
from axfuse.graph.dtypes import BOOL, INT32, DType, Scalar, as_dtype, carried, is_float, limits
from axfuse.graph.index import counters, flatten
from axfuse.graph.lengths import Size, ceil_div, product
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.elementwise import cast, exp, isnan, log, maximum, narrow, sqrt, where, widen
from axfuse.graph.primitives.gradient import stop_gradient
from axfuse.graph.primitives.leaves import formula, iota
from axfuse.graph.primitives.scalar import ScalarOp
from axfuse.graph.primitives.views import align, positions, rename, unpadded, view, view_by_name
from axfuse.graph.tensor import Op, Tensor, check_tensors

NOWHERE = limits(INT32)[1]  # a position that loses to every real one

_FACTORS_IN_BLOCK = 8
_LEVELS_IF_UNKNOWN = 5  # the quadratic top level is then the lesser cost up to a length of 2 ** 33


@dataclass(frozen=True)
class Reduce(Op):
    """Combines the input along the axes at `over` with add, multiply, maximum or minimum."""

    combine: ScalarOp
    over: tuple[int, ...]  # ascending
    first_wins: bool = False  # whether the first of a tie takes the whole gradient, or all share it
    rows: Size | None = None  # set by a pass: it sums runs of so many rows, in a kernel that reduces each of those

    @property
    def label(self) -> str:
        return {scalar.ADD: "sum", scalar.MULTIPLY: "prod", scalar.MAXIMUM: "max", scalar.MINIMUM: "min"}[self.combine]

    def identity(self, dtype: DType) -> Scalar:
        low, high = limits(dtype)
        return {scalar.ADD: 0, scalar.MULTIPLY: 1, scalar.MAXIMUM: low, scalar.MINIMUM: high}[self.combine]

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor:
        (x,) = node.inputs
        over = [x.axes[axis].name for axis in self.over]
        if self.combine is scalar.ADD:
            return align(upstream, x.axes, "broadcast")
        if self.combine is scalar.MULTIPLY:
            return _product_of_others(x, over) * upstream
        if self.first_wins:
            taps = product(x.axes[name].extent for name in over)
            dtype = "uint8" if isinstance(taps, int) and taps < 255 else INT32  # it is kept for the backward pass
            first = cast(_first_match(x, node, over, unpadded(x)), dtype)
            return where(cast(flat_position(x.axes, over), dtype) == first, upstream, 0)
        tied = attains(x, node)
        return where(tied, upstream / cast(sum(tied, over), x.dtype), 0)


def reduce(combine: ScalarOp, x: Tensor, over: AxisNames, first_wins: bool = False) -> Tensor:
    check_tensors("reduce", x)
    names = as_names(over)
    op = Reduce(combine, tuple(sorted(x.axes.positions(names, "reduce over"))), first_wins)
    result = reducible(x)
    if names:
        result = Tensor(op, [result], x.axes.without(names), result.dtype)
    counts = x.dtype == BOOL and combine in (scalar.ADD, scalar.MULTIPLY)
    return result if counts else cast(result, x.dtype)


def reducible(x: Tensor) -> Tensor:
    """`x` in the type that carries its reductions."""
    return cast(x, INT32 if x.dtype == BOOL else carried(x.dtype))


def sum(x: Tensor, over: AxisNames) -> Tensor:
    """The sum along `over`. Bool is counted as int32."""
    return reduce(scalar.ADD, x, over)


def prod(x: Tensor, over: AxisNames) -> Tensor:
    """The product along `over`."""
    y = _product(x, over)
    if not is_float(x.dtype):
        return y
    # Finite factors may overflow before they meet a zero. This count is NaN if any factor is not finite.
    zeros = reduce(scalar.ADD, where(x == 0, 1, x * 0), over)
    return where(isnan(y) & (zeros > 0), 0, y)


def _product(x: Tensor, over: AxisNames) -> Tensor:
    return reduce(scalar.MULTIPLY, x, over)


def _product_of_others(x: Tensor, over: list[str], levels: int = _LEVELS_IF_UNKNOWN) -> Tensor:
    """At each element, the product of all the others along `over`: those in its block, times the other blocks.

    Dividing the whole product by the element would fail at a zero, and wherever that product leaves the type's range.
    """
    *outer, name = over
    if outer:
        return _product_of_others(x, [name]) * _product_of_others(_product(x, name), outer)
    axis = x.axes[name]
    if levels == 0 if axis.length is None else axis.length <= _FACTORS_IN_BLOCK:
        other = Axis(x.axes.fresh_name("other"), axis.extent)
        pairs = Axes([*x.axes, other])
        factors = align(rename(x, {name: other.name}), pairs, "multiply")
        return _product(where(iota(pairs, name) == iota(pairs, other.name), 1, factors), other.name)
    block = Axis(x.axes.fresh_name("block"), ceil_div(axis.extent, _FACTORS_IN_BLOCK))
    axes = Axes([*x.axes.without(name), block, Axis(name, _FACTORS_IN_BLOCK)])
    at, flat = positions(axes), positions(x.axes)[name]
    blocks = view_by_name(x, axes, {name: at[block.name] * _FACTORS_IN_BLOCK + at[name]}, fill=1)
    others = _product_of_others(blocks, [name]) * _product_of_others(_product(blocks, name), [block.name], levels - 1)
    return view_by_name(others, x.axes, {block.name: flat // _FACTORS_IN_BLOCK, name: flat % _FACTORS_IN_BLOCK})


def max(x: Tensor, over: AxisNames) -> Tensor:
    """The greatest value along `over`, or NaN if there is one. A tie shares the gradient."""
    return reduce(scalar.MAXIMUM, _not_empty(x, over, "max"), over)


def min(x: Tensor, over: AxisNames) -> Tensor:
    """The least value along `over`, or NaN if there is one. A tie shares the gradient."""
    return reduce(scalar.MINIMUM, _not_empty(x, over, "min"), over)


def argmax(x: Tensor, over: AxisNames) -> Tensor:
    """The int32 position of the first greatest value. Several axes count as one, in the order given."""
    return _first_match(x, max(x, over), over)


def argmin(x: Tensor, over: AxisNames) -> Tensor:
    """The int32 position of the first least value. Several axes count as one, in the order given."""
    return _first_match(x, min(x, over), over)


def size(x: Tensor, over: AxisNames, dtype: Any = "float32") -> Tensor:
    """The number of elements along `over`, as a tensor without axes, also where a length is unknown."""
    check_tensors("count", x)
    extents = [x.axes[position].extent for position in x.axes.positions(over, "count over")]
    return formula(product(extents), dtype=as_dtype(dtype))


def mean(x: Tensor, over: AxisNames) -> Tensor:
    """The mean along `over`."""
    check_tensors("take the mean of", x)
    over, wide = as_names(over), widen(x)
    return narrow(sum(wide, over) / size(x, over, wide.dtype), x)


@dataclass(frozen=True)
class SquaredDeviations(Op):
    """Its first input, which sums the squared deviations of its second. It is here for its gradient: the
    deviations sum to zero, so the chain rule's pass over them to reach the mean is wasted.
    """

    over: tuple[str, ...]
    transparent = True

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor | None:
        x = node.inputs[1]
        return (x - mean(x, self.over)) * (2 * upstream) if position == 1 else None


def moments(x: Tensor, over: AxisNames, correction: int = 0) -> tuple[Tensor, Tensor]:
    """The mean and the variance along `over`. The variance divides by the count less `correction`."""
    check_tensors("take the moments of", x)
    over, wide = as_names(over), widen(x)
    centre = mean(wide, over)
    centred = wide - centre
    squares = Tensor(SquaredDeviations(over), [sum(centred * centred, over), wide], centre.axes, wide.dtype)
    return narrow(centre, x), narrow(squares / maximum(size(x, over, wide.dtype) - correction, 0), x)


def var(x: Tensor, over: AxisNames, correction: int = 0) -> Tensor:
    """The variance along `over`, divided by the count less `correction`."""
    return moments(x, over, correction)[1]


def root(total: Tensor, degree: float = 2) -> Tensor:
    """The last step of a norm or a deviation. At 0, where the slope is infinite, it passes on no gradient."""
    vanishes = total == 0
    positive = where(vanishes, 1, total)
    return where(vanishes, 0, sqrt(positive) if degree == 2 else positive ** (1 / degree))


def norm(x: Tensor, over: AxisNames, p: float = 2) -> Tensor:
    """The `p`-norm along `over`, in at least float32. Its gradient at a vector of zeros is 0."""
    wide = widen(x)
    if p == 1:
        return sum(abs(wide), over)
    return root(sum(wide * wide if p == 2 else abs(wide) ** p, over), p)


@dataclass(frozen=True)
class Softmax(Op):
    """Its first input, which is the softmax (or its logarithm) of its second. It is here for its gradient,
    which needs only the result and is cheaper than the chain rule through the steps.
    """

    over: tuple[str, ...]
    logarithm: bool
    transparent = True

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor | None:
        if position == 0:
            return None
        if self.logarithm:
            return upstream - exp(node) * sum(upstream, self.over)
        return node * (upstream - sum(upstream * node, self.over))


def softmax(x: Tensor, over: AxisNames) -> Tensor:
    """`exp(x)` scaled to sum to 1 along `over`."""
    check_tensors("take the softmax of", x)
    over, wide = as_names(over), widen(x)
    powers = exp(wide - peak(wide, over))
    result = powers * (1 / sum(powers, over))
    return narrow(Tensor(Softmax(over, logarithm=False), [result, wide], x.axes, wide.dtype), x)


def log_softmax(x: Tensor, over: AxisNames) -> Tensor:
    """The logarithm of `softmax`, without overflow."""
    check_tensors("take the softmax of", x)
    over, wide = as_names(over), widen(x)
    shifted = wide - peak(wide, over)
    result = shifted - log(sum(exp(shifted), over))
    return narrow(Tensor(Softmax(over, logarithm=True), [result, wide], x.axes, wide.dtype), x)


def peak(x: Tensor, over: AxisNames) -> Tensor:
    """The shift that keeps `exp` from overflowing. It cancels, so it takes no gradient."""
    return stop_gradient(reduce(scalar.MAXIMUM, x, over))


def _not_empty(x: Tensor, over: AxisNames, what: str) -> Tensor:
    check_tensors(f"take the {what} of", x)
    axes = [x.axes[position] for position in x.axes.positions(over, f"take the {what} over")]
    message = 'cannot take the {} over "{}": it has length 0.'
    filled = [Requirement(axis.extent, 1, message.format(what, axis.name), at_least=True) for axis in axes]
    if all(axis.length for axis in axes):
        return x
    return view(x, x.axes, counters(x.axes.extents), requirements=filled)


def flat_position(axes: Axes, over: AxisNames) -> Tensor:
    """Each element's row-major position among the axes `over`, in the order given."""
    chosen = axes.positions(over, "count over")
    at = counters(axes.extents)
    return formula(flatten([at[axis] for axis in chosen], [axes[axis].extent for axis in chosen]), axes)


def attains(x: Tensor, extreme: Tensor) -> Tensor:
    """Where `x` is its own maximum or minimum `extreme`. A NaN always is."""
    return (x == extreme) | isnan(x) if is_float(x.dtype) else x == extreme


def _first_match(x: Tensor, extreme: Tensor, over: AxisNames, eligible: Tensor | None = None) -> Tensor:
    matches = attains(x, extreme) if eligible is None else attains(x, extreme) & eligible
    return reduce(scalar.MINIMUM, where(matches, flat_position(x.axes, over), NOWHERE), over)
