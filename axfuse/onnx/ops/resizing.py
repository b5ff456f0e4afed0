"""Converters for Resize and Upsample. Each axis in turn reads a few taps, whose places depend only on the lengths."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

import axfuse as af
from axfuse._assumptions import fixed
from axfuse._positional import leaf
from axfuse.graph.dtypes import FLOAT32, INT32, DType, is_float
from axfuse.graph.lengths import Size, as_extent
from axfuse.graph.primitives.elementwise import widen
from axfuse.graph.primitives.leaves import formula
from axfuse.graph.primitives.views import positions, view_by_name
from axfuse.graph.tensor import Tensor
from axfuse.onnx.ops.stretches import Rounding, stretches_of
from axfuse.onnx.registry import Call, Numbers, choose, converts

_ROUNDINGS: dict[str, Rounding] = {
    "round_prefer_floor": lambda at, ops=np: ops.ceil(at - 0.5),
    "round_prefer_ceil": lambda at, ops=np: ops.floor(at + 0.5),
    "floor": lambda at, ops=np: ops.floor(at),
    "ceil": lambda at, ops=np: ops.ceil(at),
}


def cubic(distance: Any, a: float, where: Callable[..., Any] = np.where) -> Any:
    """Keys's interpolation kernel at a distance from 0 up, for arrays or with `af.where` for tensors."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return where(distance <= 1, near, where(distance < 2, far, 0))


class _Filter(NamedTuple):
    radius: int
    sharpness: float
    excludes_outside: bool

    def weights(self, taps: Any, sources: Any, widening: Any, last: Any, where: Callable[..., Any]) -> Any:
        """Of arrays or of tensors."""
        distance = abs(taps - sources) / widening
        weights = cubic(distance, self.sharpness, where) if self.radius == 2 else where(distance < 1, 1 - distance, 0)
        return where((taps >= 0) & (taps <= last), weights, 0) if self.excludes_outside else weights


@converts("Resize", "Upsample")
def _resize(
    call: Call,
    x: Tensor,
    *inputs: Tensor | None,
    scales: Numbers | None = None,
    mode: str,
    axes: list[int] | None = None,
    antialias: int = 0,
    coordinate_transformation_mode: str = "asymmetric",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str | None = None,
) -> Tensor:
    given = [None if each is None or 0 in each.shape else each for each in inputs]
    roi, scales, sizes = [*given, None, None][:3] if call.opset >= 11 else (None, next(iter(given), scales), None)
    transformation = coordinate_transformation_mode
    crops = transformation == "tf_crop_and_resize"
    radius = choose({"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2}, mode, "the mode")
    stretches = stretches_of(call, call.axes(x, axes), scales, sizes, roi if crops else None, keep_aspect_ratio_policy)
    blur = _Filter(radius, cubic_coeff_a, bool(exclude_outside))
    y, inside = widen(x) if radius else x, []
    # The innermost axis is the slowest to resize, so its turn is when the others are at their shortest.
    for name, stretch in stretches.items() if antialias else reversed(stretches.items()):
        rounding = choose(_ROUNDINGS, nearest_mode or ("ceil" if stretch.shrinks else "floor"), "the rounding")
        if not radius and (times := stretch.repeats(transformation, rounding)):
            longer = y.axes.resized({name: stretch.new})
            y = view_by_name(y, longer, {name: positions(longer)[name] // times})
            continue
        if not radius and (picks := stretch.periodic(transformation, rounding, name)) is not None:
            y = af.take(y, picks, name)
            continue
        if not radius and not crops and stretch.is_open:
            at = rounding(stretch.computed(transformation, name, FLOAT32), af)
            y = af.take(y, af.clip(at, 0, formula(stretch.old - 1, (), FLOAT32)).astype(INT32), name)
            continue
        if not crops and stretch.is_open:
            sources = stretch.computed(transformation, name, y.dtype if is_float(y.dtype) else FLOAT32)
            widening, reach = stretch.widened(radius, sources.dtype) if antialias else (1, radius)
            y = _interpolate(y, name, sources, blur, widening, reach)
            continue
        stretch = stretch.pinned()
        old = fixed(stretch.old)
        # In float32, the ties between two nearest positions fall as they do in ONNX Runtime.
        table = stretch.table(transformation, np.float64 if radius else np.float32)
        if crops:
            inside.append(leaf((table >= 0) & (table <= old - 1), [name]))
        if not radius:
            y = af.take(y, leaf(np.clip(rounding(table), 0, old - 1).astype(np.int32), [name]), name)
            continue
        widening, reach = stretch.widened(radius, FLOAT32) if antialias else (1, radius)
        taps = np.floor(table)[:, None] + np.arange(1 - fixed(reach), fixed(reach) + 1)
        y = _blend(y, name, taps, blur.weights(taps, table[:, None], widening, old - 1, np.where))
    for mask in inside:
        y = af.where(mask, y, extrapolation_value)
    return y.astype(x.dtype) if is_float(x.dtype) or not radius else _saturated(y, x.dtype)


def _interpolate(x: Tensor, name: str, sources: Tensor, blur: _Filter, widening: Tensor | float, reach: Size) -> Tensor:
    """With weights that the kernel works out."""
    last = formula(x.axes[name].extent - 1, (), sources.dtype)

    def weighted(steps: Tensor | int) -> tuple[Tensor, Tensor]:
        taps = af.floor(sources) + steps
        values = af.take(x, af.clip(taps, 0, last).astype(INT32), name)
        return values, blur.weights(taps, sources, widening, last, af.where)

    if isinstance(widening, Tensor) or widening > 1:
        tap = x.axes.fresh_name("tap")
        plane = af.Axes([*sources.axes, af.Axis(tap, as_extent(2 * reach))])
        steps = af.iota(plane, tap, sources.dtype) - formula(reach - 1, (), sources.dtype)
        values, weights = weighted(steps)
        return af.sum(values * (weights / af.sum(weights, tap)), tap)
    few = [weighted(step) for step in range(1 - blur.radius, blur.radius + 1)]
    total = reduce(operator.add, (values * weights for values, weights in few))
    return total / reduce(operator.add, (weights for _, weights in few)) if blur.excludes_outside else total


def _blend(x: Tensor, name: str, taps: np.ndarray, weights: np.ndarray) -> Tensor:
    taps = np.clip(taps, 0, fixed(x.axes[name].extent) - 1).astype(np.int32)
    totals = weights.sum(axis=1, keepdims=True)
    weights = (weights / np.where(totals == 0, 1, totals)).astype(x.dtype)
    if taps.shape[1] > 4:
        tap = x.axes.fresh_name("tap")
        return af.sum(af.take(x, leaf(taps, [name, tap]), name) * leaf(weights, [name, tap]), tap)
    terms = [af.take(x, leaf(at.copy(), [name]), name) * leaf(w.copy(), [name]) for at, w in zip(taps.T, weights.T)]
    return sum(terms[1:], terms[0])


def _saturated(x: Tensor, dtype: DType) -> Tensor:
    limits = np.iinfo(dtype)
    return af.clip(af.round(x), float(limits.min), float(limits.max)).astype(dtype)
