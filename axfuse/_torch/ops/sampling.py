"""Converters for ops that read an image between its pixels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import axfuse as af
from axfuse._positional import named
from axfuse._torch.registry import Call, as_tensor, converts, pull_back
from axfuse._torch.tensors import Unsupported
from axfuse.graph.axes import Axes, Axis
from axfuse.graph.dtypes import INT32, is_float
from axfuse.graph.primitives.elementwise import widen
from axfuse.graph.tensor import Tensor

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _triangle(distance: Tensor) -> Tensor:
    return af.relu(1 - abs(distance))


def _cubic(distance: Tensor, sharpness: float) -> Tensor:
    """Keys's kernel."""
    size = abs(distance)
    near = ((sharpness + 2) * size - (sharpness + 3)) * size * size + 1
    return af.where(size < 1, near, af.where(size < 2, (((size - 5) * size + 8) * size - 4) * sharpness, 0))


def _brought_inside(place: Tensor, length: Tensor, padding: int, corners: bool) -> Tensor:
    if padding == _REFLECTION:
        start, span = (0.0, length - 1) if corners else (-0.5, length)
        phase = abs(place - start) % af.maximum(2 * span, 1)
        place = af.where(phase < span, phase, 2 * span - phase) + start
    return place if padding == _ZEROS else af.where(place <= 0, 0, af.where(place >= length - 1, length - 1, place))


def _taps(place: Tensor, length: Tensor, mode: int, padding: int, corners: bool) -> list[tuple[Tensor, Tensor]]:
    """The pixels that one coordinate reads along its axis, and their weights."""
    place = (place + 1) / 2 * (length - 1) if corners else ((place + 1) * length - 1) / 2
    if mode == _CUBIC:
        pixels = [af.floor(place) + step for step in range(-1, 3)]
        return [(_brought_inside(each, length, padding, corners), _cubic(place - each, -0.75)) for each in pixels]
    place = _brought_inside(place, length, padding, corners)
    if mode == _NEAREST:
        return [(af.round(place), af.ones_like(place))]
    before = af.floor(place)
    return [(before, before + 1 - place), (before + 1, place - before)]


@converts("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(call: Call, x: Tensor, grid: Tensor, *how: Any) -> Tensor:
    space = "DHW"[2 - len(x.axes) :]
    x, grid = widen(named(x, "NC" + space)), widen(named(grid, ["N", *space.lower(), "coordinate"]))
    table, lengths = af.merge(x, tuple(space), "pixel"), [af.size(x, name, x.dtype) for name in space]
    places = [grid[{"coordinate": number}] for number in reversed(range(len(space)))]
    terms = []
    for corner in itertools.product(*(_taps(place, length, *how) for place, length in zip(places, lengths))):
        flat, inside, weight = as_tensor(0, INT32), af.full((), True, "bool"), as_tensor(1, x.dtype)
        for (pixel, share), length in zip(corner, lengths):
            flat = flat * length.astype(INT32) + pixel.astype(INT32)
            inside, weight = inside & (pixel >= 0) & (pixel < length), weight * share
        terms.append(af.where(inside, af.take(table, af.where(inside, flat, 0), "pixel") * weight, 0))
    return sum(terms[1:], terms[0])


@converts("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def _grid_sample_backward(call: Call, upstream: Tensor, x: Tensor, grid: Tensor, *rest: Any) -> list[Tensor]:
    *how, _wanted = rest
    return pull_back(lambda x, grid: _grid_sample(call, x, grid, *how), [x, grid], upstream)


def _smoothed(
    kernel: Callable[[Tensor], Tensor], call: Call, x: Tensor, size: Sequence[Any], corners: bool, *factors: Any
) -> Tensor:
    """Resizing with antialiasing: along each axis, a product with a matrix of weights."""
    if not is_float(x.dtype):
        raise Unsupported("axfuse does not round integer pixels as PyTorch does")
    x = widen(named(x, "NCHW"))
    for name, count, factor in zip("HW", size, factors):
        plane = Axes([Axis("new", count), x.axes[name]])
        old, new = (as_tensor(extent, x.dtype) for extent in (x.axes[name].extent, count))
        if corners:
            step = af.where(new > 1, (old - 1) / (new - 1), 0)
        else:
            step = old / new if factor is None else 1 / as_tensor(factor, x.dtype)
        centre = step * (af.iota(plane, "new", x.dtype) + 0.5)
        weights = kernel((af.iota(plane, name, x.dtype) + 0.5 - centre) / af.maximum(step, 1))
        x = af.dot(x, weights / af.sum(weights, name), name).rename(new=name)
    return x.order(*"NCHW")


def _smoothed_backward(
    kernel: Callable[[Tensor], Tensor], call: Call, upstream: Tensor, size: Sequence[Any], shape: Any, *rest: Any
) -> Tensor:
    return pull_back(lambda x: _smoothed(kernel, call, x, size, *rest), [call.spread(0)], upstream)[0]


for _name, _kernel in (("bilinear", _triangle), ("bicubic", partial(_cubic, sharpness=-0.5))):
    converts(f"_upsample_{_name}2d_aa.default")(partial(_smoothed, _kernel))
    converts(f"_upsample_{_name}2d_aa_backward.default")(partial(_smoothed_backward, _kernel))
