"""Converters for convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import axfuse as af
from axfuse._assumptions import fixed
from axfuse._positional import along, make_axes, named, reshape, transpose, with_units
from axfuse.graph.dtypes import INT64
from axfuse.graph.index import counters, flatten
from axfuse.graph.lengths import Size, greatest, product
from axfuse.graph.ops.windows import make_windows, slide, tap_axes, windowed
from axfuse.graph.primitives.elementwise import narrow
from axfuse.graph.primitives.leaves import formula
from axfuse.graph.primitives.reductions import norm
from axfuse.graph.primitives.views import fold_by_name, positions
from axfuse.graph.tensor import Tensor
from axfuse.onnx.registry import Call, choose, converts

WINDOW_ATTRIBUTES = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")
POOL_ATTRIBUTES = (*WINDOW_ATTRIBUTES, "ceil_mode")
_PADDINGS = dict.fromkeys(("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))


@dataclass
class Geometry:
    """A window's attributes, by the name of the axis that it slides along."""

    taps: dict[str, int]
    stride: dict[str, int]
    dilation: dict[str, int]
    pad: dict[str, tuple[Size, Size]]
    automatic: str | None  # "SAME_UPPER" or "SAME_LOWER"
    ceil: bool

    @staticmethod
    def of(
        sliding: af.Axes,
        kernel_shape: Sequence[int],
        auto_pad: str = "NOTSET",
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        strides: Sequence[int] = (),
        ceil_mode: int = 0,
    ) -> Geometry:
        auto_pad = auto_pad or "NOTSET"  # some exporters write an empty string
        choose(_PADDINGS, auto_pad, "the padding")
        rank = len(sliding)
        pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
        columns = kernel_shape, strides or [1] * rank, dilations or [1] * rank, list(zip(pads, pads[rank:]))
        if any(len(column) != rank for column in columns):
            raise af.AxisError(f"its kernel, strides, dilations and pads need an entry for each of {sliding}.")
        taps, stride, dilation, pad = (dict[str, Any](zip(sliding.names, column)) for column in columns)
        automatic = auto_pad if auto_pad.startswith("SAME") else None
        self = Geometry(taps, stride, dilation, pad, automatic, ceil=bool(ceil_mode) and not automatic)
        for axis in sliding if automatic else ():
            pad[axis.name] = self._pad_for_same(axis)
        return self

    def _pad_for_same(self, axis: af.Axis) -> tuple[Size, Size]:
        spare, stride = self.span(axis.name) - 1, self.stride[axis.name]
        before, after = self.halves(greatest(spare - (axis.extent - 1) % stride, 0))
        if isinstance(after, int) and isinstance(before, int):
            return before, after
        if (most := self.halves(spare)[0]) == self.halves(max(spare - stride + 1, 0))[0]:
            before = most
        return before, spare - before  # no window reaches what this adds, and their count stays a plain formula

    def span(self, name: str) -> int:
        return (self.taps[name] - 1) * self.dilation[name] + 1

    def halves(self, total: Size) -> tuple[Size, Size]:
        before = total // 2 if self.automatic == "SAME_UPPER" else total - total // 2
        return before, total - before

    @property
    def arguments(self) -> dict[str, Any]:
        return {"stride": self.stride, "pad": self.pad, "dilation": self.dilation}


def _filter(x: Tensor, w: Tensor, window: dict[str, Any]) -> tuple[str, str, dict[str, str], Geometry]:
    """The names of the input and output channels and of the taps, and the window."""
    if len(x.axes) < 3 or len(w.axes) != len(x.axes):
        raise af.AxisError(f"data of shape {x.shape} and a filter of shape {w.shape} need the same rank, 3 or more.")
    geometry = Geometry.of(x.axes[2:], **{**window, "kernel_shape": w.shape[2:]})
    return x.axes[1].name, x.axes.fresh_name("K"), {name: name for name in geometry.taps}, geometry


def _biased(y: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    y = named(y, x.axes.names)
    return y if bias is None else y + along(bias, y.axes[1])


def channels_first(x: Tensor) -> Tensor:
    return transpose(x, [0, -1, *range(1, len(x.axes) - 1)])


def channels_last_again(x: Tensor) -> Tensor:
    return transpose(x, [0, *range(2, len(x.axes)), 1])


@converts("Conv", also=WINDOW_ATTRIBUTES)
def conv(call: Call, x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int, **window: Any) -> Tensor:
    channels, outputs, taps, geometry = _filter(x, w, window)
    w = named(w, [outputs, channels, *taps])
    return _biased(af.conv(x, w, channels, taps, groups=group, **geometry.arguments), x, bias)


@converts("ConvTranspose", also=WINDOW_ATTRIBUTES)
def _conv_transpose(
    call: Call,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **window: Any,
) -> Tensor:
    channels, outputs, taps, geometry = _filter(x, w, window)
    lengths: dict[str, Size] = {}
    for number, name in enumerate(taps):
        length, stride = x.axes[name].extent, geometry.stride[name]
        whole = (length - 1) * stride + geometry.span(name) + (output_padding[number] if output_padding else 0)
        if output_shape or geometry.automatic:
            lengths[name] = output_shape[number - len(taps)] if output_shape else length * stride
            geometry.pad[name] = geometry.halves(max(fixed(whole - lengths[name]), 0))
        else:
            lengths[name] = whole - sum(geometry.pad[name])
    w = named(w, [channels, outputs, *taps])
    return _biased(
        af.conv_transpose(x, w, channels, taps, groups=group, out_size=lengths, **geometry.arguments), x, bias
    )


@converts("MaxPool", also=POOL_ATTRIBUTES)
def _max_pool(call: Call, x: Tensor, *, storage_order: int = 0, **window: Any) -> tuple[Tensor, ...]:
    geometry = Geometry.of(x.axes[2:], **window)
    options = {"ceil": geometry.ceil, **geometry.arguments}
    if not call.wants(1):
        return (af.max_pool(x, geometry.taps, **options),)
    taps = dict(reversed(geometry.taps.items())) if storage_order else geometry.taps
    values, indices = af.max_pool_with_indices(x, taps, **options)
    planes = x.axes[:2]
    first = flatten(counters(planes.extents), planes.extents) * product(x.axes.extents[2:])
    return values, indices + formula(first, planes, INT64)


@converts("com.microsoft.NhwcMaxPool", also=POOL_ATTRIBUTES)
def _channels_last_max_pool(call: Call, x: Tensor, **window: Any) -> Tensor:
    return channels_last_again(_max_pool(call, channels_first(x), **window)[0])


@converts("AveragePool", also=POOL_ATTRIBUTES)
def average_pool(call: Call, x: Tensor, *, count_include_pad: int, **window: Any) -> Tensor:
    geometry = Geometry.of(x.axes[2:], **window)
    return af.avg_pool(x, geometry.taps, ceil=geometry.ceil, count_pad=bool(count_include_pad), **geometry.arguments)


@converts("LpPool", also=POOL_ATTRIBUTES)
def _lp_pool(call: Call, x: Tensor, *, p: int, **window: Any) -> Tensor:
    geometry = Geometry.of(x.axes[2:], **window)
    patches, taps = windowed(x, make_windows(geometry.taps, **geometry.arguments), 0, geometry.ceil)
    return narrow(norm(patches, taps, p), x)


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: Call, x: Tensor) -> Tensor:
    return with_units((af.max if call.node.op == "GlobalMaxPool" else af.mean)(x, x.axes[2:].names), x.axes)


@converts("GlobalLpPool")
def _global_lp_pool(call: Call, x: Tensor, *, p: int) -> Tensor:
    return with_units(narrow(norm(x, x.axes[2:].names, p), x), x.axes)


@converts("MaxUnpool", also=WINDOW_ATTRIBUTES)
def _max_unpool(call: Call, x: Tensor, indices: Tensor, shape: Tensor | None = None, **window: Any) -> Tensor:
    geometry = Geometry.of(x.axes[2:], **window)
    lengths = {
        name: (x.axes[name].extent - 1) * geometry.stride[name] + taps - sum(geometry.pad[name])
        for name, taps in geometry.taps.items()
    }
    axes = x.axes.resized(lengths) if shape is None else make_axes(x.axes.names, call.extents(shape))
    flat_indices, flat = (reshape(each, [product(x.axes.extents)], "T") for each in (indices, x))
    written = af.scatter(af.full({"T": product(axes.extents)}, 0, x.dtype), flat_indices, flat, "T")
    return reshape(written, axes.extents, axes.names)


@converts("Col2Im", also=WINDOW_ATTRIBUTES)
def _col2im(call: Call, x: Tensor, image_shape: Tensor, block_shape: Tensor, **window: Any) -> Tensor:
    lengths = call.extents(image_shape)
    image = make_axes("S" * len(lengths), lengths)
    geometry = Geometry.of(image, call.ints(block_shape), **window)
    windows = make_windows(geometry.taps, **geometry.arguments)
    taps, (steps, _) = tap_axes(image, windows), slide(image, windows)
    patches = af.split(named(x, "NCL"), "C", {"C": None, **{axis.name: axis.extent for axis in taps}})
    patches = af.split(patches, "L", {axis.name: axis.extent for axis in steps})
    at = positions(patches.axes)
    index = {each.name: each.position(at[each.name], at[tap]) for each, tap in zip(windows, taps.names)}
    return fold_by_name(patches, af.Axes([*patches.axes[:2], *image]), index)
