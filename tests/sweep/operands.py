"""The operands of a row in the sweep: their shapes, and the hard values that fill them.

An operand's axes are written as a string. A letter's length changes with the shape that is tried, and a digit is a
length that stays.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

USUAL = {"N": 2, "C": 4, "H": 5, "W": 6, "K": 3, "L": 37}
SHAPES = {
    "usual": USUAL,
    "open": USUAL,
    "one row": USUAL | {"N": 1},
    "all ones": dict.fromkeys(USUAL, 1),
    "no rows": USUAL | {"N": 0},
    "no columns": USUAL | {"C": 0, "L": 0},
}


def _with_specials(random, shape):
    values = random.standard_normal(shape)
    values.flat[: values.size : 5] = np.resize([-math.inf, math.inf, math.nan], len(values.flat[::5]))
    return values


FAMILIES = {
    "ordinary": lambda random, shape: random.standard_normal(shape),
    "zeros": lambda random, shape: np.zeros(shape),
    "ties": lambda random, shape: random.integers(-1, 3, shape) * 1.0,
    "tails": lambda random, shape: random.standard_normal(shape) * 30,
    "offset": lambda random, shape: random.integers(-3, 4, shape) * 8.0 + 10_000,
    "tiny": lambda random, shape: random.standard_normal(shape) * 1e-4,
    "not finite": _with_specials,
}

_MAGNITUDES = [0, 1e-30, 1e-10, 1e-4, 0.3, 0.5, 1 - 2**-12, 1, 1 + 2**-12, 1.5, 2, 2.5, 3 - 2**-12, 3, 6, 9, 20, 80]
POINTS = [sign * x for x in (*_MAGNITUDES, 1000, 60_000, 1e20, 3e38, math.inf) for sign in (1, -1)] + [math.nan]
FEW_POINTS = [0, 1e-10, 0.5, -0.5, 1, -1, 2, 3, -3, -7.5, 20, 60_000, 1e20, math.inf, -math.inf, math.nan]


def shape_of(axes, lengths):
    return tuple(int(axis) if axis.isdigit() else lengths[axis] for axis in axes)


@dataclass
class Floats:
    """The first operand takes the family's values. Others are ordinary, unless the family is that of ties."""

    axes: str
    positive: bool = False
    dtype = None  # that of the sweep

    def fill(self, random, lengths, family, first):
        values = FAMILIES[family if first or family == "ties" else "ordinary"](random, shape_of(self.axes, lengths))
        return np.abs(values) + 0.5 if self.positive else values


@dataclass
class Integers:
    """Values from `low` up to, but not including, `high`: a number or the letter of a length."""

    axes: str
    high: int | str
    low: int = 0
    dtype: str = "int64"

    def fill(self, random, lengths, family, first):
        high = max(lengths.get(self.high, self.high), self.low + 1)
        return random.integers(self.low, high, shape_of(self.axes, lengths)).astype(self.dtype)


@dataclass
class Given:
    """Values that are the same for every shape and family. Without a `dtype` they are floats of the sweep's type."""

    values: object
    dtype: str | None = None

    @property
    def axes(self):
        return "PQ"[: np.ndim(self.values)]

    def fill(self, random, lengths, family, first):
        return np.array(self.values, self.dtype or "float64")


def mask(axes):
    return Integers(axes, 2, dtype="bool")


def positive(axes):
    return Floats(axes, positive=True)


def grid(*columns, dtype=None):
    """An operand for each column, which together hold every combination of the columns' values."""
    return [Given(each, dtype) for each in zip(*itertools.product(*columns))]


def extremes(dtype):
    """The hard values of an integer type."""
    limits = np.iinfo(dtype)
    near = {limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 7, 2**24 + 1, limits.max - 1, limits.max}
    return sorted(x for x in near if limits.min <= x <= limits.max)


ONE, TWO = grid(POINTS), grid(FEW_POINTS, FEW_POINTS)
