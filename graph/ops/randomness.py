"""Random tensors, made on the device: each element is a hash of its position, its draw, its trip and the state."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from axfuse.graph.axes import Axes, AxesLike
from axfuse.graph.computation import updating
from axfuse.graph.dtypes import FLOAT64, INT32, DType, as_dtype, carried, is_float
from axfuse.graph.errors import Error
from axfuse.graph.index import counters, flatten
from axfuse.graph.primitives.elementwise import cast, clip, cos, log, sqrt, where
from axfuse.graph.primitives.leaves import Variable, formula, full, iota, variable
from axfuse.graph.primitives.loops import enclosing_trips
from axfuse.graph.primitives.reductions import argmax
from axfuse.graph.tensor import Operand, Tensor, check_tensors

_WORD = np.dtype("uint32")
_STEPS = (0x9E3779B9, 0xBB67AE85)  # odd, so each word of the state takes every value before it repeats


class RandomState:
    """A source of random tensors. Every draw from it is another stream, and every call of an executor that computes
    one of them advances `state`, so the next call gets new values. Save and restore `state` to resume.
    """

    def __init__(self, seed: int) -> None:
        if isinstance(seed, bool) or not isinstance(seed, Integral) or seed < 0:
            raise Error(f"a seed is an integer from 0 up, but got {seed!r}.")
        self.state: Variable = variable(_two_words(int(seed), 0), "word", name="random state")
        self._draws: int = 0
        steps = where(iota(self.state.axes, "word") == 0, full({}, _STEPS[0], _WORD), _STEPS[1])
        self._current: Tensor = updating(self.state, self.state, self.state + steps, suits_loops=True)

    def _bits(self, axes: Axes) -> Tensor:
        """32 random bits at each position of `axes`."""
        self._draws += 1
        offset, key = _two_words(0, self._draws).tolist()
        first, second = (self._current[{"word": word}] for word in range(2))
        for trip in enclosing_trips.get():
            second = _mix(_mix(second) + formula(trip, (), _WORD))
        flat = flatten(counters(axes.extents), axes.extents)
        if not flat.is_below(2**32):
            second = formula(flat // 2**32, axes, _WORD) * _STEPS[0] + second
        return _mix(_mix(formula(flat % 2**32, axes, _WORD) + offset + first) ^ key ^ second)

    def _unit(self, axes: Axes, dtype: DType) -> Tensor:
        """Uniform in [0, 1), with as many random bits as `dtype`, float32 or float64, holds."""
        coarse = cast(cast(self._bits(axes) >> 8, INT32), dtype) * 2.0**-24
        return coarse + cast(self._bits(axes) >> 3, dtype) * 2.0**-53 if dtype == FLOAT64 else coarse


def rewinder(source: RandomState) -> Callable[[], None]:
    """After each call of the result, `source` repeats the draws that it would make next."""
    return partial(setattr, source, "_draws", source._draws)


def random_uniform(
    axes: AxesLike, rng: RandomState | int, low: float = 0.0, high: float = 1.0, dtype: Any = "float32"
) -> Tensor:
    """Values spread evenly from `low` up to but not including `high`. `rng` is a RandomState or a seed."""
    dtype = _float_type(dtype)
    if not all(isinstance(bound, Real) and math.isfinite(bound) for bound in (low, high)) or low > high:
        raise Error(f"random_uniform needs finite numbers with low <= high, but got {low!r} and {high!r}.")
    unit = _source(rng)._unit(Axes(axes), carried(dtype))
    below_high = float(np.nextafter(dtype.type(high), dtype.type(low)))  # rounding could reach `high`
    return cast(clip(unit * (high - low) + low, high=below_high), dtype)


def random_normal(
    axes: AxesLike, rng: RandomState | int, mean: Operand = 0.0, std: Operand = 1.0, dtype: Any = "float32"
) -> Tensor:
    """Normally distributed values, by the Box-Muller transform. `rng` is a RandomState or a seed."""
    axes, dtype, source = Axes(axes), _float_type(dtype), _source(rng)
    radius = sqrt(log(1 - source._unit(axes, carried(dtype))) * -2)
    return cast(radius * cos(source._unit(axes, carried(dtype)) * math.tau) * std + mean, dtype)


def random_categorical(logits: Tensor, over: str, rng: RandomState | int) -> Tensor:
    """A position along `over` for each of the other positions, drawn with the probabilities `softmax(logits)`."""
    check_tensors("draw from", logits)
    logits.axes.position(over, "draw along")
    unit = clip(random_uniform(logits.axes, rng), low=2.0**-30)
    return argmax(logits - log(-log(unit)), over)  # Gumbel's trick


def dropout(x: Tensor, rate: float, rng: RandomState | int) -> Tensor:
    """`x` with each element zeroed with probability `rate`, and the others divided by `1 - rate`."""
    check_tensors("drop elements of", x)
    if not isinstance(rate, Real) or not 0 <= rate <= 1:
        raise Error(f"the dropout rate is a number from 0 to 1, but got {rate!r}.")
    source = _source(rng)
    if rate == 0:
        return x
    if rate == 1:
        return where(full({}, False, "bool"), x, 0.0)
    return where(source._bits(x.axes) >= int(float(rate) * 2**32), x * (1 / (1 - float(rate))), 0)


def _mix(word: Tensor) -> Tensor:
    """A bijection in which each bit flips about half of the result's. The constants are Chris Wellons's lowbias32."""
    word = (word ^ (word >> 16)) * 0x7FEB352D
    word = (word ^ (word >> 15)) * 0x846CA68B
    return word ^ (word >> 16)


def _two_words(seed: int, draw: int) -> np.ndarray:
    return np.random.SeedSequence(seed, spawn_key=(draw,)).generate_state(2, _WORD)


def _source(rng: RandomState | int) -> RandomState:
    if not isinstance(rng, (RandomState, Integral)):
        raise Error(f"rng is an af.RandomState or an integer seed, but got {rng!r}.")
    return rng if isinstance(rng, RandomState) else RandomState(rng)


def _float_type(dtype: Any) -> DType:
    if not is_float(as_dtype(dtype)):
        raise Error(f"random tensors are floats, but got the type {as_dtype(dtype)}. Convert one with .astype().")
    return as_dtype(dtype)
