"""Converters for Resize and Upsample. Each axis in turn reads a few taps, whose places depend only on the lengths."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import axfuse as af
from axfuse._positional import fixed, leaf
from axfuse.graph.dtypes import DType, is_float
from axfuse.graph.primitives.elementwise import widen
from axfuse.graph.primitives.views import positions, view_by_name
from axfuse.graph.tensor import Tensor
from axfuse.onnx.registry import Call, Numbers, choose, converts

_LONGEST_TABLE = 2**24

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Stretch:
    """How one axis changes."""

    old: int
    new: int
    scale: float
    region: tuple[float, float] = (0, 1)

    def sources(self, transformation: str, dtype: type) -> np.ndarray:
        """Where each new position lies on the old axis."""
        if self.new * max(1, 1 / self.scale) > _LONGEST_TABLE:
            raise af.Error(f"a length over {_LONGEST_TABLE:,} cannot be resized.")
        at: np.ndarray = np.arange(self.new, dtype=dtype)
        exact, (start, end) = self.old * self.scale, self.region
        centred = (at + 0.5) / self.scale - 0.5
        share = at * (self.old - 1) / (self.new - 1) if self.new > 1 else at
        formulas = {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + self.old / 2 * (1 - self.new / exact),
            "pytorch_half_pixel": centred if self.new > 1 else at,
            "tf_half_pixel_for_nn": centred + 0.5,
            "align_corners": share,
            "asymmetric": at / self.scale,
            "tf_crop_and_resize": start * (self.old - 1)
            + (end - start) * (share if self.new > 1 else at + (self.old - 1) / 2),
        }
        found: np.ndarray = choose(formulas, transformation, "the coordinate transformation")
        return found


def cubic(distance: Any, a: float, where: Callable[..., Any] = np.where) -> Any:
    """Keys's interpolation kernel at a distance from 0 up, for arrays or with `af.where` for tensors."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return where(distance <= 1, near, where(distance < 2, far, 0))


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
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    radius = choose({"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2}, mode, "the mode")
    stretches = _stretches(call, call.axes(x, axes), scales, sizes, roi if crops else None, keep_aspect_ratio_policy)
    y, inside = widen(x) if radius else x, []
    for name, stretch in reversed(stretches.items()):
        # In float32, the ties between two nearest positions fall as they do in ONNX Runtime.
        sources = stretch.sources(coordinate_transformation_mode, np.float64 if radius else np.float32)
        if crops:
            inside.append(leaf((sources >= 0) & (sources <= stretch.old - 1), [name]))
        if not radius:
            rounding = nearest_mode or ("ceil" if stretch.scale < 1 else "floor")
            y = _nearest(y, name, choose(_ROUNDINGS, rounding, "the rounding")(sources))
            continue
        widening = max(1 / stretch.scale, 1) if antialias else 1
        reach = math.ceil(radius * widening)
        taps = np.floor(sources)[:, None] + np.arange(1 - reach, reach + 1)
        distance = np.abs(taps - sources[:, None]) / widening
        weights = cubic(distance, cubic_coeff_a) if radius == 2 else np.maximum(1 - distance, 0)
        y = _blend(y, name, taps, weights * ((taps >= 0) & (taps < stretch.old) if exclude_outside else 1))
    for mask in inside:
        y = af.where(mask, y, extrapolation_value)
    return y.astype(x.dtype) if is_float(x.dtype) or not radius else _saturated(y, x.dtype)


def _stretches(
    call: Call, axes: list[af.Axis], scales: Numbers | None, sizes: Tensor | None, roi: Tensor | None, policy: str
) -> dict[str, _Stretch]:
    """The axes that change. The others may have open lengths."""
    corners = [0] * len(axes) + [1] * len(axes) if roi is None else call.numbers(roi)
    pick = choose({"stretch": None, "not_larger": min, "not_smaller": max}, policy, "the policy")
    lengths: list[Any] = [None] * len(axes)
    if sizes is not None:
        lengths = call.extents(sizes)
        factors = [
            1 if n == axis.extent else fixed(n) / fixed(axis.extent) for axis, n in zip(axes, lengths, strict=True)
        ]
        if pick:
            factors = [pick(factors)] * len(axes)
            lengths = [math.floor(factors[0] * fixed(axis.extent) + 0.5) for axis in axes]
    elif scales is not None:
        factors = call.numbers(scales)
    else:
        raise af.Error("it has neither scales nor sizes.")
    found = {}
    regions = zip(corners, corners[len(axes) :])
    for axis, factor, length, region in zip(axes, factors, lengths, regions, strict=True):
        if factor != 1 or region != (0, 1):
            old = fixed(axis.extent)
            new = int(np.float32(old) * np.float32(factor)) if length is None else length  # float32, as in ONNX Runtime
            if factor <= 0:
                raise af.Error(f"a scale must be above 0, but got {factor}.")
            found[axis.name] = _Stretch(old, new, factor, region)
    return found


def _nearest(x: Tensor, name: str, sources: np.ndarray) -> Tensor:
    old, new = fixed(x.axes[name].extent), len(sources)
    picks = np.clip(sources, 0, old - 1).astype(np.int32)
    if new and new % old == 0 and np.array_equal(picks, np.arange(new) // (new // old)):
        axes = x.axes.resized({name: new})
        return view_by_name(x, axes, {name: positions(axes)[name] // (new // old)})
    return af.take(x, leaf(picks, [name]), name)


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
