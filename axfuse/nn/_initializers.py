"""First values for weights. An initialiser is any function `(rng, shape, fan_in, fan_out) -> array`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from axfuse.graph.axes import Axes
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.primitives.leaves import Variable, variable

Shape: TypeAlias = tuple[int, ...]
Initializer: TypeAlias = Callable[[Generator, Shape, int, int], np.ndarray]
Seed: TypeAlias = Generator | int | None


def fan_in_uniform(rng: Generator, shape: Shape, fan_in: int, fan_out: int) -> np.ndarray:
    """Uniform within `1 / sqrt(fan_in)`, as PyTorch's layers start."""
    return rng.uniform(-1, 1, shape) / math.sqrt(fan_in)


def he_normal(rng: Generator, shape: Shape, fan_in: int, fan_out: int) -> np.ndarray:
    """Normal with variance `2 / fan_in`, which keeps the signal's size through ReLU."""
    return rng.normal(0, math.sqrt(2 / fan_in), shape)


def he_uniform(rng: Generator, shape: Shape, fan_in: int, fan_out: int) -> np.ndarray:
    """Uniform with variance `2 / fan_in`."""
    return rng.uniform(-1, 1, shape) * math.sqrt(6 / fan_in)


def glorot_normal(rng: Generator, shape: Shape, fan_in: int, fan_out: int) -> np.ndarray:
    """Normal with variance `2 / (fan_in + fan_out)`."""
    return rng.normal(0, math.sqrt(2 / (fan_in + fan_out)), shape)


def glorot_uniform(rng: Generator, shape: Shape, fan_in: int, fan_out: int) -> np.ndarray:
    """Uniform with variance `2 / (fan_in + fan_out)`."""
    return rng.uniform(-1, 1, shape) * math.sqrt(6 / (fan_in + fan_out))


def zeros(rng: Generator, shape: Shape, fan_in: int, fan_out: int) -> np.ndarray:
    """All zeros."""
    return np.zeros(shape)


def normal(std: float = 1.0) -> Initializer:
    """The initialiser that draws from a normal distribution with the deviation `std`."""
    return lambda rng, shape, fan_in, fan_out: rng.normal(0, std, shape)


def generator(seed: Seed) -> Generator:
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise Error(f"rng must be a NumPy Generator, an integer from 0 up or None, but got {seed!r}.") from None


def initialized(name: str, axes: Axes, init: Initializer, rng: Seed, fan_in: int, fan_out: int) -> Variable:
    return variable(init(generator(rng), _shape(name, axes), fan_in, fan_out), axes.names, name, "float32")


def filled(name: str, axes: Axes, value: float) -> Variable:
    return variable(np.full(_shape(name, axes), value, "float32"), axes.names, name)


def element_count(axes: Axes) -> int:
    return math.prod(_shape("weight", axes))


def _shape(name: str, axes: Axes) -> Shape:
    if not all(axes.lengths):
        raise AxisError(f"a layer's {name} needs known lengths from 1 up, but would have the axes {axes}.")
    return tuple(axis.length or 0 for axis in axes)
