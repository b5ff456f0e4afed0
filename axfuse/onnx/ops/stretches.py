"""How Resize changes each axis: its new length, and where the new positions lie among the old."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

import axfuse as af
from axfuse._assumptions import fixed, is_at_least, is_known
from axfuse._positional import leaf
from axfuse.graph.dtypes import FLOAT32, INT32, INT64, DType
from axfuse.graph.lengths import Length, Size, as_extent, ceil_div, exact_quotient, greatest, least
from axfuse.graph.primitives.leaves import formula
from axfuse.graph.tensor import Tensor
from axfuse.onnx.registry import Call, Numbers, choose

_LONGEST_TABLE = 2**24
_LONGEST_PERIOD = 256
_LENGTHS_TRIED = 2**14
_PERIODIC = ("half_pixel", "asymmetric", "tf_half_pixel_for_nn")  # transformations that do not look at the lengths

Rounding: TypeAlias = Callable[..., Any]  # of an array, or with `af` as its second argument of a tensor


@dataclass(frozen=True)
class _OpenScale:
    """The smallest or the largest of some ratios of lengths. Each pair is a new length and an old one."""

    pairs: tuple[tuple[Size, Size], ...]
    smallest: bool = True

    def pinned(self) -> float:
        return (min if self.smallest else max)(fixed(new) / max(fixed(old), 1) for new, old in self.pairs)

    def settled(self) -> float | _OpenScale:
        """A number, if it is the same in each call."""
        ratios = [
            new / old if isinstance(new, int) and isinstance(old, int) else exact_quotient(new, old)
            for new, old in self.pairs
        ]
        numbers = [ratio for ratio in ratios if isinstance(ratio, int | float)]
        return (min if self.smallest else max)(numbers) if len(numbers) == len(ratios) else self

    def computed(self, dtype: DType) -> Tensor:
        ratios = (formula(new, (), dtype) / formula(old, (), dtype) for new, old in self.pairs)
        return reduce(af.minimum if self.smallest else af.maximum, ratios)

    def times(self, length: Size) -> Size:
        """Rounded to the nearest."""
        products = (
            new if old == length else (2 * new * length + old) // greatest(2 * old, 1) for new, old in self.pairs
        )
        return reduce(least if self.smallest else greatest, products)

    def into(self, length: Size) -> Size:
        """Rounded up."""
        quotients = (ceil_div(length * old, greatest(new, 1)) for new, old in self.pairs)
        return reduce(greatest if self.smallest else least, quotients)


@dataclass(frozen=True)
class Stretch:
    """How one axis changes."""

    old: Size
    new: Size
    scale: float | _OpenScale
    region: tuple[float, float] = (0, 1)

    @property
    def factor(self) -> float:
        """The scale, which is fixed hereby."""
        return (self.scale.pinned() if isinstance(self.scale, _OpenScale) else self.scale) or 1

    @property
    def shrinks(self) -> bool:
        return not isinstance(self.scale, _OpenScale) and self.scale < 1  # only opsets that have no sizes ask

    @property
    def is_open(self) -> bool:
        return isinstance(self.old, Length) or isinstance(self.scale, _OpenScale)

    def pinned(self) -> Stretch:
        if fixed(self.new) * max(1, 1 / self.factor) > _LONGEST_TABLE:
            raise af.Error(f"a length over {_LONGEST_TABLE:,} cannot be resized.")
        return Stretch(fixed(self.old), fixed(self.new), self.factor, self.region)

    def widened(self, radius: int, dtype: DType) -> tuple[Tensor | float, Size]:
        """By how much antialiasing widens a filter, and how far that then reaches."""
        if isinstance(self.scale, _OpenScale):
            return af.maximum(1 / self.scale.computed(dtype), 1), greatest(self.scale.into(radius), radius)
        return (widening := max(1 / self.scale, 1)), math.ceil(radius * widening)

    def table(self, transformation: str, dtype: type) -> np.ndarray:
        """Where each new position lies on the old axis, for fixed lengths."""
        at: np.ndarray = np.arange(fixed(self.new), dtype=dtype)
        found: np.ndarray = self._sources(transformation, at, self.old, self.new, self.scale, _either)
        return found

    def computed(self, transformation: str, name: str, dtype: DType) -> Tensor:
        """The same for any lengths, worked out in the kernel."""
        old, new = (formula(length, (), dtype) for length in (self.old, self.new))
        scale = self.scale.computed(dtype) if isinstance(self.scale, _OpenScale) else self.scale
        at = af.iota({name: self.new}, name, dtype)
        found: Tensor = self._sources(transformation, at, old, new, scale, af.where)
        return found

    def _sources(self, transformation: str, at: Any, old: Any, new: Any, scale: Any, where: Callable[..., Any]) -> Any:
        start, end = self.region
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
        times = 0 if isinstance(self.scale, _OpenScale) else int(self.scale)
        if not times or times != self.scale or transformation in ("align_corners", "tf_crop_and_resize"):
            return 0
        picks = rounding(Stretch(3, 3 * times, times).pinned().table(transformation, np.float32))
        return times * np.array_equal(np.clip(picks, 0, 2), np.arange(3 * times) // times)

    def periodic(self, transformation: str, rounding: Rounding, name: str) -> Tensor | None:
        """The nearest positions on an open length, if a short pattern of them repeats."""
        if isinstance(self.old, int) or isinstance(self.scale, _OpenScale) or transformation not in _PERIODIC:
            return None
        above, below = float(self.scale).as_integer_ratio()
        if max(above, below) > _LONGEST_PERIOD:
            return None
        pattern = rounding(Stretch(below, above, self.scale).table(transformation, np.float32))
        at = af.iota({name: self.new}, name, INT32)
        picks = at // above * below + af.take(leaf(pattern.astype(np.int32), ["phase"]), at % above, "phase")
        return af.minimum(af.maximum(picks, 0), formula(self.old - 1, (), INT32))


def _either(condition: bool, then: Any, otherwise: Any) -> Any:
    return then if condition else otherwise


def stretches_of(
    call: Call, axes: list[af.Axis], scales: Numbers | None, sizes: Tensor | None, roi: Tensor | None, policy: str
) -> dict[str, Stretch]:
    """The axes that change. The others may have open lengths."""
    corners = [0] * len(axes) + [1] * len(axes) if roi is None else call.numbers(roi)
    smallest = choose({"stretch": None, "not_larger": True, "not_smaller": False}, policy, "the policy")
    lengths: list[Any] = [None] * len(axes)
    factors: list[Any]
    if sizes is not None:
        lengths = call.extents(sizes)
        pairs = tuple((new, axis.extent) for axis, new in zip(axes, lengths, strict=True))
        factors = [_OpenScale((pair,)).settled() for pair in pairs]
        if smallest is not None:
            shared = _OpenScale(pairs, smallest)
            factors, lengths = [shared.settled()] * len(axes), [as_extent(shared.times(axis.extent)) for axis in axes]
    elif scales is not None:
        factors = [fixed(each) if isinstance(each, Length) else each for each in call.numbers(scales)]
    else:
        raise af.Error("it has neither scales nor sizes.")
    found = {}
    regions = zip(corners, corners[len(axes) :])
    for axis, factor, length, region in zip(axes, factors, lengths, regions, strict=True):
        if factor != 1 or region != (0, 1):
            if not isinstance(factor, _OpenScale) and factor <= 0:
                raise af.Error(f"a scale must be above 0, but got {factor}.")
            new = _scaled(call, axis.extent, factor) if length is None else length
            found[axis.name] = Stretch(axis.extent, new, factor, region)
    return found


def _scaled(call: Call, old: Size, factor: float) -> Size:
    """ONNX Runtime multiplies in float32. Where no fraction gives the same lengths, the device does that too."""
    if isinstance(old, int):
        return int(np.float32(old) * np.float32(factor))
    above, below = Fraction(float(factor)).limit_denominator(_LONGEST_PERIOD).as_integer_ratio()
    if above / below == float(factor) and below.bit_count() == 1:
        return old * above // below
    tried = np.arange(_LENGTHS_TRIED)
    agrees = np.array_equal(np.floor(tried.astype(np.float32) * np.float32(factor)), tried * above // below)
    if agrees and is_known(old) and not is_at_least(old, _LENGTHS_TRIED):
        return old * above // below
    return call.folder.length((formula(old, (), FLOAT32) * float(factor)).astype(INT64))
