"""Converters for ops that interpolate an image at positions that are data."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import axfuse as af
from axfuse._assumptions import fixed
from axfuse._positional import along, expand, make_axes, named
from axfuse.graph.dtypes import INT32
from axfuse.graph.ops.windows import make_windows, slide
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.elementwise import narrow, widen
from axfuse.graph.primitives.reductions import reduce
from axfuse.graph.tensor import Tensor
from axfuse.onnx.ops.resizing import cubic
from axfuse.onnx.ops.windows import WINDOW_ATTRIBUTES, Geometry
from axfuse.onnx.registry import Call, choose, converts


class _Tap(NamedTuple):
    """One of the whole positions on an axis that a fractional one is made from."""

    at: Tensor
    weight: Tensor


def _taps(at: Tensor, count: int) -> list[_Tap]:
    """The 1, 2 or 4 taps of nearest, linear or cubic interpolation."""
    if count == 1:
        return [_Tap(af.round(at), af.ones_like(at))]
    below = af.floor(at)
    if count == 2:
        return [_Tap(below, 1 - (at - below)), _Tap(below + 1, at - below)]
    return [_Tap(below + step, cubic(af.abs(at - below - step), -0.75, af.where)) for step in (-1, 0, 1, 2)]


def _corners(x: Tensor, spatial: af.Axes, taps: Sequence[Sequence[_Tap]]) -> list[Tensor]:
    """The weighted value of `x` at each combination of taps. Outside it is zero."""
    flat, terms = af.merge(widen(x), spatial.names, "pixel"), []
    for corner in itertools.product(*taps):
        index, inside = af.full((), 0, INT32), af.full((), True, "bool")
        for axis, tap in zip(spatial, corner):
            within = (tap.at >= 0) & (tap.at < af.size(x, axis.name, tap.at.dtype))
            index = index * af.size(x, axis.name, INT32) + af.where(within, tap.at, 0).astype(INT32)
            inside &= within
        weight = functools.reduce(operator.mul, (tap.weight for tap in corner))
        terms.append(af.where(inside, af.take(flat, index, "pixel") * weight, 0))
    return terms


def _interpolate(x: Tensor, spatial: af.Axes, taps: Sequence[Sequence[_Tap]]) -> Tensor:
    return functools.reduce(operator.add, _corners(x, spatial, taps))


@converts("GridSample", "com.microsoft.GridSample")
def _grid_sample(
    call: Call, x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    count = choose({"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}, mode, "the mode")
    choose(dict.fromkeys(("zeros", "border", "reflection")), padding_mode, "the padding")
    rank = len(x.axes) - 2
    if count**rank > 64:
        raise af.Error(f'the mode "{mode}" is not supported in {rank} dimensions.')
    image, grid = named(x, ["N", "C", *"S" * rank]), widen(named(grid, ["N", *"P" * rank, "XY"]))

    def padded(at: Tensor, length: Tensor) -> Tensor:
        if padding_mode == "reflection":
            low, span = (0, af.maximum(length - 1, 1)) if align_corners else (-0.5, af.maximum(length, 1))
            at = low + span - af.abs((at - low) % (2 * span) - span)
        return at if padding_mode == "zeros" else af.clip(at, 0, length - 1)

    taps = []
    for number, axis in enumerate(image.axes[2:]):
        unit, length = grid[{"XY": rank - 1 - number}] + 1, af.size(image, axis.name, grid.dtype)
        at = unit / 2 * (length - 1) if align_corners else (unit * length - 1) / 2
        found = _taps(at if count == 4 else padded(at, length), count)
        taps.append([_Tap(padded(tap.at, length), tap.weight) for tap in found] if count == 4 else found)
    return named(narrow(_interpolate(image, image.axes[2:], taps), x), x.axes.names)


@converts("AffineGrid")
def _affine_grid(call: Call, theta: Tensor, size: Tensor, *, align_corners: int) -> Tensor:
    """The standard's own body squeezes every axis of length 1, and so loses a batch of one."""
    batch, _, *lengths = call.extents(size)
    if len(lengths) not in (2, 3):
        raise af.AxisError(f"a grid has 2 or 3 dimensions, but got the size {call.extents(size)}.")
    axes = make_axes(["N", *"DHW"[-len(lengths) :], "XY"], [batch, *lengths, len(lengths)])
    matrix = expand(widen(theta), af.Axes([axes[0], axes[-1], af.Axis("column", len(lengths) + 1)]))
    grid = af.broadcast(matrix[{"column": len(lengths)}], axes)
    for column, axis in enumerate(reversed(axes[1:-1])):
        length, at = af.size(grid, axis.name, grid.dtype), af.iota(axes, axis.name, grid.dtype)
        span = af.maximum(length - 1, 1) if align_corners else length
        grid = grid + (at * 2 + (-span if align_corners else 1 - span)) / span * matrix[{"column": column}]
    return narrow(grid, theta)


@converts("DeformConv", also=WINDOW_ATTRIBUTES)
def _deform_conv(
    call: Call,
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    **window: Any,
) -> Tensor:
    rank = len(x.axes) - 2
    image = af.split(named(x, ["N", "C", *"S" * rank]), "C", {"G": offset_group, "C": None})
    spatial, kernel = image.axes[3:], make_axes("R" * rank, w.axes.extents[2:])
    geometry = Geometry.of(spatial, **{**window, "kernel_shape": kernel.lengths})
    windows = make_windows(geometry.taps, **geometry.arguments)
    steps = make_axes("P" * rank, slide(spatial, windows)[0].extents)
    parts = {"G": offset_group, **{axis.name: axis.extent for axis in kernel}}
    shifts = af.split(widen(named(offset, ["N", "C", *steps.names])), "C", {**parts, "axis": rank})
    taps = []
    for number, (each, step, tap) in enumerate(zip(windows, steps, kernel)):
        start = af.iota([step, tap], step.name) * each.stride - fixed(each.before)
        regular = start + af.iota([tap], tap.name) * each.dilation
        taps.append(_taps(shifts[{"axis": number}] + regular, 2))
    patches = _interpolate(image, spatial, taps)
    if mask is not None:
        patches = patches * af.split(named(mask, ["N", "C", *steps.names]), "C", parts)
    patches = af.split(af.merge(patches, ("G", "C"), "C"), "C", {"G": group, "C": None})
    filters = af.split(named(w, ["K", "C", *kernel.names]), "K", {"G": group, "K": None})
    y = af.merge(af.dot(patches, filters, ["C", *kernel.names]), ("G", "K"), "K").order("N", "K", *steps.names)
    return named(narrow(y if bias is None else y + along(bias, y.axes[1]), x), x.axes.names)


@converts("RoiAlign")
def _roi_align(
    call: Call,
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    shift = choose({"half_pixel": 0.5, "output_half_pixel": 0}, coordinate_transformation_mode, "the transformation")
    averages = choose({"avg": True, "max": False}, mode, "the mode")
    image, boxes = named(x, "NCHW"), widen(named(rois, ["box", "side"])) * spatial_scale - shift
    samples = af.Axes([boxes.axes[0], *af.Axes({"P": output_height, "Q": output_width})])
    taps, counts = [], []
    for side, axis, cell, sample in ((1, image.axes[2], samples[1], "U"), (0, image.axes[3], samples[2], "V")):
        start, length = boxes[{"side": side}], af.size(image, axis.name, boxes.dtype)
        extent = boxes[{"side": side + 2}] - start
        step = (extent if shift else af.maximum(extent, 1)) / fixed(cell.extent)
        count = af.full(step.axes, sampling_ratio, step.dtype) if sampling_ratio else af.maximum(af.ceil(step), 0)
        most = sampling_ratio or call.folder.length(af.maximum(reduce(scalar.MAXIMUM, count.astype(INT32), "box"), 1))
        samples = af.Axes([*samples, *af.Axes({sample: most})])
        own = af.Axes([samples[0], cell, samples[-1]])
        at = (af.iota(own, cell.name) + (af.iota(own, sample) + 0.5) / count) * step + start
        used = (af.iota(own, sample) < count) & (at >= -1) & (at <= length)
        taps.append(_taps(af.where(used, af.clip(at, 0, length - 1), -2), 2))
        counts.append(count)
    # The images stand one above the other, so that each box reads its own without a copy.
    stacked = af.merge(image, ("N", "H"), "H")
    height = af.size(image, "H", boxes.dtype)
    top = af.take(af.iota(image.axes[:1], "N", boxes.dtype), named(batch_indices, ["box"]), "N") * height
    taps[0] = [_Tap(af.where((at < 0) | (at >= height), -1, at + top), weight) for at, weight in taps[0]]
    taps = [[_Tap(*(af.broadcast(part, samples) for part in tap)) for tap in each] for each in taps]
    spatial = stacked.axes.without("C")
    if averages:
        y = af.sum(_interpolate(stacked, spatial, taps), ("U", "V")) / af.maximum(counts[0] * counts[1], 1)
    else:
        greatest = functools.reduce(af.maximum, _corners(stacked, spatial, taps))
        real = (af.iota(samples, "U") < counts[0]) & (af.iota(samples, "V") < counts[1])
        y = af.where(counts[0] * counts[1] > 0, af.max(af.where(real, greatest, -float("inf")), ("U", "V")), 0)
    return named(narrow(y.order("box", "C", "P", "Q"), x), x.axes.names)
