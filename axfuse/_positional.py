"""ONNX and PyTorch address axes by position. These helpers do the same for tensors, and carry the names along."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from axfuse._assumptions import is_equal, is_known
from axfuse.graph.axes import Axes, Axis, Requirement, require
from axfuse.graph.dtypes import as_scalar
from axfuse.graph.errors import AxisError
from axfuse.graph.index import counters, flatten, unflatten
from axfuse.graph.lengths import Size, Unknown, differ, last_round, product, surely_at_least
from axfuse.graph.primitives.leaves import Constant, Fill, full
from axfuse.graph.primitives.views import View, order, view
from axfuse.graph.tensor import Tensor

_USUAL_NAMES = ("", "C", "NC", "NTC", "NCHW", "NCDHW")
_MOST_JOINED = 3


def usual_names(rank: int) -> Sequence[str]:
    return _USUAL_NAMES[rank] if rank < len(_USUAL_NAMES) else ["N", "C", *"D" * (rank - 2)]


def make_axes(names: Iterable[str], extents: Iterable[Size]) -> Axes:
    """Axes with these lengths. A name that repeats gets a number."""
    names = list(names)
    axes: dict[str, Size] = {}
    for name, extent in zip(names, extents, strict=True):
        if name in axes:
            numbered = (f"{name.rstrip('0123456789')}{number}" for number in itertools.count(2))
            name = next(each for each in numbered if each not in axes and each not in names)
        axes[name] = extent
    return Axes(axes)


def leaf(array: np.ndarray, names: Sequence[str] | None = None, name: str | None = None) -> Tensor:
    """A constant that holds `array` itself, which nothing may change afterwards."""
    axes = make_axes(names or usual_names(array.ndim), array.shape)
    op = Fill(as_scalar(array.item(), array.dtype)) if array.size == 1 else Constant(name or None, array)
    return Tensor(op, (), axes, array.dtype)


def position(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise AxisError(f"axis {axis} is out of range for a tensor with {rank} axes.")
    return axis % rank


def axis_at(x: Tensor, axis: int) -> Axis:
    found: Axis = x.axes[position(axis, len(x.axes))]
    return found


def named(x: Tensor, names: Iterable[str]) -> Tensor:
    """`x` with its axes renamed in order."""
    names = list(names)
    if len(names) != len(x.axes):
        raise AxisError(f"expected a tensor with {len(names)} axes, but got one of shape {x.shape}.")
    axes = make_axes(names, x.axes.extents)
    return x if axes == x.axes else view(x, axes, counters(axes.extents))


def transpose(x: Tensor, permutation: Sequence[int]) -> Tensor:
    return order(x, [axis_at(x, axis).name for axis in permutation])


def expand(x: Tensor, axes: Axes) -> Tensor:
    """`x` broadcast to `axes` as NumPy does, from the right."""
    if x.axes == axes:
        return x
    lead = len(axes) - len(x.axes)
    message = f"cannot broadcast shape {x.shape} to {axes.lengths}."
    if lead < 0:
        raise AxisError(message)
    pairs = list(zip(x.axes.extents, axes.extents[lead:], counters(axes.extents)[lead:]))
    steps = [_step(own, wanted) for own, wanted, _ in pairs]
    equal = [Requirement(own, 1 + (wanted - 1) * step, message) for (own, wanted, _), step in zip(pairs, steps)]
    if isinstance(x.op, Fill) and not require(equal):
        return Tensor(x.op, (), axes, x.dtype)
    index = [0 if own != wanted and _is_short(own) else at * step for (own, wanted, at), step in zip(pairs, steps)]
    return view(x, axes, index, requirements=equal)


def _step(own: Size, wanted: Size) -> Size:
    """0 if an axis of length `own` is repeated to the length `wanted`, or else 1. It may have to wait for the call."""
    if isinstance(own, int) or own == wanted:
        return int(own != 1)
    if is_known(own) and is_known(wanted):
        return int(is_equal(own, wanted) or not is_equal(own, 1))
    return differ(own, 1) if _may_be_a_unit(own) or _is_short(own) else 1


def _is_short(length: Size) -> bool:
    """Whether it is 1 unless it is empty, as that of `x[:1]` is."""
    return not isinstance(length, int) and surely_at_least(1, length)


def _may_be_a_unit(length: Size) -> bool:
    """Only an input's own length is allowed for. Doing so for all would make the formulas grow with every layer."""
    return isinstance(length, Unknown) and not last_round(length) and not is_known(length)


def broadcast_extents(shapes: Iterable[Sequence[Size]]) -> list[Size]:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return [functools.reduce(_joint_length, column) for column in columns][::-1]


def _joint_length(first: Size, second: Size) -> Size:
    if first == 1 or second in (1, first):
        return second if first == 1 else first
    if isinstance(first, int) or isinstance(second, int):
        return first if isinstance(first, int) else second
    if is_known(first) and is_known(second):
        return first if _step(first, second) else second
    if _is_short(first) != _is_short(second):
        return second if _is_short(first) else first
    return second + (first - second) * differ(first, 1) if _may_be_a_unit(first) and _may_be_a_unit(second) else first


def together(*operands: Tensor) -> list[Tensor]:
    """The operands broadcast to one shape, under the names of the one that is most like it."""
    lead = max(operands, key=lambda x: (len(x.axes), -x.shape.count(1), not isinstance(x.op, Constant | Fill)))
    axes = make_axes(lead.axes.names, broadcast_extents(x.axes.extents for x in operands))
    return [expand(x, axes) for x in operands]


def along(x: Tensor, axis: Axis) -> Tensor:
    """A vector with a value for each position on `axis`, or one value for all."""
    return scalar(x) if product(x.axes.extents) == 1 else named(x, [axis.name])


def scalar(x: Tensor) -> Tensor:
    return reshape(x, [])


def stretch(x: Tensor, axis: Axis, start: Size, count: Size, step: int = 1) -> Tensor:
    """`count` positions on `axis` from `start`. What lies outside `x` is zero."""
    axes = x.axes.resized({axis.name: count})
    at = counters(axes.extents)
    return view(x, axes, [i * step + start if name == axis.name else i for name, i in zip(axes.names, at)])


def with_units(x: Tensor, axes: Axes) -> Tensor:
    """`x` with the axes of `axes` that it lacks, at length 1, in the order of `axes`."""
    axes = Axes(x.axes[axis.name] if axis.name in x.axes else Axis(axis.name, 1) for axis in axes)
    at = dict(zip(axes.names, counters(axes.extents)))
    return x if axes == x.axes else view(x, axes, [at[name] for name in x.axes.names])


def remaining_length(whole: Sequence[Size], parts: Sequence[Size]) -> Size:
    """The length that makes `parts` as large as `whole`."""
    if product(parts) == 0:
        raise AxisError("a length cannot be worked out beside one of 0.")
    return product(whole) // product(parts)


def reshape(x: Tensor, extents: Sequence[Size], names: Iterable[str] | None = None) -> Tensor:
    """`x` in another shape. Each run of axes is merged and then split, and the rest are left alone."""
    old, new = x.axes.extents, tuple(extents)
    if old == new:
        return x if names is None else named(x, names)
    same_size = Requirement(product(old), product(new), f"cannot reshape {x.shape} to {new}: the sizes differ.")
    if 0 in old or 0 in new:
        require([same_size])
        return full(make_axes(usual_names(len(new)) if names is None else names, new), 0, x.dtype)
    runs = _runs(old, new)
    axes = make_axes(_reshaped_names(x.axes.names, runs) if names is None else names, new)
    merged = make_axes("M" * len(runs), [product(old[before]) for before, _ in runs])
    index = [unflatten(at, old[before]) for at, (before, _) in zip(counters(merged.extents), runs)]
    x = view(x, merged, itertools.chain(*index))
    at = counters(axes.extents)
    return view(x, axes, [flatten(at[after], new[after]) for _, after in runs], requirements=[same_size])


def unreshaped(x: Tensor) -> Tensor:
    """`x` in the shape that it had before, if it looks like the work of `reshape`."""
    if not (isinstance(x.op, View) and isinstance(x.inputs[0].op, View)) or 0 in x.shape:
        return x
    before = x.inputs[0].inputs[0].axes
    return reshape(x, before.extents, before.names) if product(before.extents) == product(x.axes.extents) else x


def _runs(old: Sequence[Size], new: Sequence[Size]) -> list[tuple[slice, slice]]:
    """The shortest runs of old and new axes that hold the same elements. One side of a run of units may be empty."""
    runs, i, j = [], 0, 0
    while i < len(old) or j < len(new):
        old_unit, new_unit = i < len(old) and old[i] == 1, j < len(new) and new[j] == 1
        if old_unit or new_unit:
            ends = (i + old_unit, j + new_unit)
        else:
            pairs = itertools.product(range(i + 1, len(old) + 1), range(j + 1, len(new) + 1))
            equal = ((m, n) for m, n in pairs if product(old[i:m]) == product(new[j:n]))
            ends = next(equal, (len(old), len(new)))
        runs.append((slice(i, ends[0]), slice(j, ends[1])))
        i, j = ends
    return runs


def _reshaped_names(old: Sequence[str], runs: Sequence[tuple[slice, slice]]) -> Sequence[str]:
    """A merge joins names, as in "H*W", and a split takes them apart. Other outer parts are groups, "G"."""
    names: list[str] = []
    for before, after in runs:
        if count := after.stop - after.start:
            parts = "*".join(old[before] or "U").split("*")[-_MOST_JOINED:]
            parts = [*"G" * (count - len(parts)), *parts]
            names += [*parts[: count - 1], "*".join(parts[count - 1 :])]
    return names
