"""Converters for Resize and Upsample. Each axis in turn reads a few taps, whose places depend only on the lengths."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

import axfuse as af
from axfuse._assumptions import fixed, is_known
from axfuse._positional import leaf
from axfuse.graph.dtypes import FLOAT32, INT32, INT64, DType, is_float
from axfuse.graph.lengths import Length, Size, exact_quotient
from axfuse.graph.primitives.elementwise import widen
from axfuse.graph.primitives.leaves import formula
from axfuse.graph.primitives.views import positions, view_by_name
from axfuse.graph.tensor import Tensor
from axfuse.onnx.registry import Call, Numbers, choose, converts

_LONGEST_TABLE = 2**24
_LONGEST_PERIOD = 256
_PERIODIC = ("half_pixel", "asymmetric", "tf_half_pixel_for_nn")  # transformations that do not look at the lengths

Rounding: TypeAlias = Callable[..., Any]  # of an array, or with `af` as its second argument of a tensor
_ROUNDINGS: dict[str, Rounding] = {
    "round_prefer_floor": lambda at, ops=np: ops.ceil(at - 0.5),
    "round_prefer_ceil": lambda at, ops=np: ops.floor(at + 0.5),
    "floor": lambda at, ops=np: ops.floor(at),
    "ceil": lambda at, ops=np: ops.ceil(at),
}


@dataclass(frozen=True)
class _Stretch:
    """How one axis changes."""

    old: Size
    new: Size
    scale: float | None  # None is `new / old`, where that is open
    region: tuple[float, float] = (0, 1)

    def pinned(self) -> _Stretch:
        old, new = fixed(self.old), fixed(self.new)
        if new * max(1, 1 / (scale := self.scale or new / old or 1)) > _LONGEST_TABLE:
            raise af.Error(f"a length over {_LONGEST_TABLE:,} cannot be resized.")
        return _Stretch(old, new, scale, self.region)

    def table(self, transformation: str, dtype: type) -> np.ndarray:
        """Where each new position lies on the old axis, for fixed lengths."""
        at: np.ndarray = np.arange(fixed(self.new), dtype=dtype)
        found: np.ndarray = self._sources(transformation, at, self.old, self.new, _either)
        return found

    def computed(self, transformation: str, name: str, dtype: DType) -> Tensor:
        """The same for any lengths, worked out in the kernel."""
        old, new = (formula(length, (), dtype) for length in (self.old, self.new))
        found: Tensor = self._sources(transformation, af.iota({name: self.new}, name, dtype), old, new, af.where)
        return found

    def _sources(self, transformation: str, at: Any, old: Any, new: Any, where: Callable[..., Any]) -> Any:
        scale, (start, end) = self.scale or new / old, self.region
        centred = (at + 0.5) / scale - 0.5
        share = at * (old - 1) / where(new > 1, new - 1, 1)
        formulas = {
            "half_pixel": lambda: centred,
            "half_pixel_symmetric": lambda: centred + old / 2 * (1 - new / (old * scale)),
            "pytorch_half_pixel": lambda: where(new > 1, centred, at),
            "tf_half_pixel_for_nn": lambda: centred + 0.5,
            "align_corners": lambda: share,
            "asymmetric": lambda: at / scale,
            "tf_crop_and_resize": lambda: start * (old - 1) + (end - start) * where(new > 1, share, at + (old - 1) / 2),
        }
        return choose(formulas, transformation, "the coordinate transformation")()

    def repeats(self, transformation: str, rounding: Rounding) -> int:
        """How often the nearest positions repeat each old one, whatever the length; 0 if they do not."""
        times = int(self.scale or 0)
        if not times or times != self.scale or transformation in ("align_corners", "tf_crop_and_resize"):
            return 0
        picks = rounding(_Stretch(3, 3 * times, times).pinned().table(transformation, np.float32))
        return times * np.array_equal(np.clip(picks, 0, 2), np.arange(3 * times) // times)

    def periodic(self, transformation: str, rounding: Rounding, name: str) -> Tensor | None:
        """The nearest positions on an open length, if a short pattern of them repeats."""
        above, below = float(self.scale or 0).as_integer_ratio()
        is_short = above > 0 and max(above, below) <= _LONGEST_PERIOD
        if isinstance(self.old, int) or transformation not in _PERIODIC or not is_short:
            return None
        pattern = rounding(_Stretch(below, above, self.scale).table(transformation, np.float32))
        at = af.iota({name: self.new}, name, INT32)
        picks = at // above * below + af.take(leaf(pattern.astype(np.int32), ["phase"]), at % above, "phase")
        return af.minimum(af.maximum(picks, 0), formula(self.old - 1, (), INT32))


def _either(condition: bool, then: Any, otherwise: Any) -> Any:
    return then if condition else otherwise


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
    transformation = coordinate_transformation_mode
    crops = transformation == "tf_crop_and_resize"
    radius = choose({"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2}, mode, "the mode")
    stretches = _stretches(call, call.axes(x, axes), scales, sizes, roi if crops else None, keep_aspect_ratio_policy)
    y, inside = widen(x) if radius else x, []
    for name, stretch in reversed(stretches.items()):
        rounding = choose(_ROUNDINGS, nearest_mode or ("ceil" if _shrinks(stretch) else "floor"), "the rounding")
        if not radius and (times := stretch.repeats(transformation, rounding)):
            longer = y.axes.resized({name: stretch.new})
            y = view_by_name(y, longer, {name: positions(longer)[name] // times})
            continue
        if not radius and (picks := stretch.periodic(transformation, rounding, name)) is not None:
            y = af.take(y, picks, name)
            continue
        is_open = not (isinstance(stretch.old, int) and isinstance(stretch.new, int))
        if not radius and not crops and is_open:
            at = rounding(stretch.computed(transformation, name, FLOAT32), af)
            y = af.take(y, af.clip(at, 0, formula(stretch.old - 1, (), FLOAT32)).astype(INT32), name)
            continue
        if radius and not (crops or antialias) and is_open:
            sources = stretch.computed(transformation, name, y.dtype if is_float(y.dtype) else FLOAT32)
            y = _interpolate(y, name, sources, radius, cubic_coeff_a, bool(exclude_outside))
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
        widening = max(1 / (stretch.scale or 1), 1) if antialias else 1
        reach = math.ceil(radius * widening)
        taps = np.floor(table)[:, None] + np.arange(1 - reach, reach + 1)
        distance = np.abs(taps - table[:, None]) / widening
        weights = cubic(distance, cubic_coeff_a) if radius == 2 else np.maximum(1 - distance, 0)
        y = _blend(y, name, taps, weights * ((taps >= 0) & (taps < old) if exclude_outside else 1))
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
        factors: list[Any] = [_ratio(n, axis.extent, bool(pick)) for axis, n in zip(axes, lengths, strict=True)]
        if pick:
            factors = [pick(factors)] * len(axes)
            lengths = [math.floor(factors[0] * fixed(axis.extent) + 0.5) for axis in axes]
    elif scales is not None:
        factors = [fixed(each) if isinstance(each, Length) else each for each in call.numbers(scales)]
    else:
        raise af.Error("it has neither scales nor sizes.")
    found = {}
    regions = zip(corners, corners[len(axes) :])
    for axis, factor, length, region in zip(axes, factors, lengths, regions, strict=True):
        if factor != 1 or region != (0, 1):
            if factor is not None and factor <= 0:
                raise af.Error(f"a scale must be above 0, but got {factor}.")
            new = _scaled(call, axis.extent, factor) if length is None else length
            found[axis.name] = _Stretch(axis.extent, new, factor, region)
    return found


def _ratio(new: Size, old: Size, pins: bool) -> float | None:
    """None where it changes from call to call."""
    if isinstance(old, Length) and isinstance(times := exact_quotient(new, old), int):
        return times
    return fixed(new) / fixed(old) if pins or (isinstance(new, int) and isinstance(old, int)) else None


def _scaled(call: Call, old: Size, factor: float) -> Size:
    """ONNX Runtime multiplies in float32, which is exact for a short binary fraction."""
    above, below = float(factor).as_integer_ratio()
    if isinstance(old, Length) and (below == 1 or max(above, below) <= _LONGEST_PERIOD):
        return old * above // below
    if isinstance(old, Length) and not is_known(old):
        return call.folder.length((formula(old, (), FLOAT32) * float(factor)).astype(INT64))
    return int(np.float32(fixed(old)) * np.float32(factor))


def _shrinks(stretch: _Stretch) -> bool:
    return stretch.scale is not None and stretch.scale < 1  # only opsets that have no sizes ask


def _interpolate(x: Tensor, name: str, sources: Tensor, radius: int, a: float, excludes_outside: bool) -> Tensor:
    last = formula(x.axes[name].extent - 1, (), sources.dtype)
    terms, weights = [], []
    for tap in (af.floor(sources) + step for step in range(1 - radius, radius + 1)):
        distance = af.abs(tap - sources)
        weight = cubic(distance, a, af.where) if radius == 2 else 1 - distance
        weights.append(af.where((tap >= 0) & (tap <= last), weight, 0) if excludes_outside else weight)
        terms.append(af.take(x, af.clip(tap, 0, last).astype(INT32), name) * weights[-1])
    total = sum(terms[1:], terms[0])
    return total / sum(weights[1:], weights[0]) if excludes_outside else total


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
