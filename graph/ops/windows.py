"""Sliding windows: the geometry that convolution and pooling share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from axfuse.graph.axes import Axes, Axis, Requirement, suggestion
from axfuse.graph.dtypes import Scalar
from axfuse.graph.errors import AxisError
from axfuse.graph.index import Index
from axfuse.graph.lengths import Length, Size, least
from axfuse.graph.primitives.views import as_pair, positions, view_by_name
from axfuse.graph.tensor import Tensor

PerAxis: TypeAlias = int | Mapping[str, int]
Padding: TypeAlias = int | Sequence[int] | Mapping[str, int | Sequence[int]]


@dataclass(frozen=True)
class Window:
    """Position `p` and tap `r` read `stride * p + dilation * r - before` on the axis `name`."""

    name: str
    taps: Size
    stride: int
    dilation: int
    before: Size
    after: Size

    @property
    def span(self) -> Size:
        return (self.taps - 1) * self.dilation + 1

    def count(self, length: Size, round_up: bool = False, start_inside: bool = False) -> Size:
        """How many windows fit. `start_inside` drops one that rounding up would start past the input."""
        slack = length + self.before + self.after - self.span
        count = (slack + (self.stride - 1) * round_up) // self.stride + 1
        if round_up and start_inside:
            count = least(count, (length + self.before + self.stride - 1) // self.stride)
        return count

    def reach(self, count: Size) -> Size:
        """The shortest input in which `count` windows fit."""
        return (count - 1) * self.stride + self.span - self.before - self.after

    def position(self, step: Index, tap: Index) -> Index:
        return step * self.stride + tap * self.dilation - self.before


def make_windows(taps: Mapping[str, Size], stride: PerAxis, pad: Padding, dilation: PerAxis) -> list[Window]:
    strides, dilations = per_axis(stride, taps, "stride", 1), per_axis(dilation, taps, "dilation", 1)
    pads = per_axis(pad, taps, "pad", 0)
    return [
        Window(
            name,
            count,
            positive(strides[name], f'the stride on "{name}"'),
            positive(dilations[name], f'the dilation on "{name}"'),
            *_sides(pads[name], name),
        )
        for name, count in taps.items()
    ]


def _sides(pad: Any, name: str) -> tuple[Size, Size]:
    """An importer may work them out from an open length."""
    return pad if isinstance(pad, tuple) and any(isinstance(side, Length) for side in pad) else as_pair(pad, name)


def per_axis(value: Any, names: Mapping[str, object], what: str, default: Any) -> dict[str, Any]:
    """An argument given once or by axis name, by axis name."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(names, value)
    if stray := [name for name in value if name not in names]:
        hint = suggestion(stray, list(names))
        raise AxisError(f'{what} names "{stray[0]}", but the window has only {tuple(names)}.{hint}')
    return {name: value.get(name, default) for name in names}


def positive(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise AxisError(f"{what} must be an integer from 1 up, but got {value!r}.")
    return int(value)


def slide(
    axes: Axes, windows: Sequence[Window], round_up: bool = False, start_inside: bool = False
) -> tuple[Axes, list[Requirement]]:
    """`axes` with each window's axis as long as its count of windows, and the need for at least one."""
    counts = {window.name: window.count(axes[window.name].extent, round_up, start_inside) for window in windows}
    message = 'the window on "{}" spans {}, which is more than the padded length of {}.'
    fits = [Requirement(counts[w.name], 1, message.format(w.name, w.span, axes), at_least=True) for w in windows]
    return axes.resized(counts), fits


def tap_axes(axes: Axes, windows: Sequence[Window]) -> Axes:
    """An axis for each window's taps, named apart from `axes`."""
    taps: list[Axis] = []
    for window in windows:
        taps.append(Axis(axes.fresh_name(f"{window.name} tap", [tap.name for tap in taps]), window.taps))
    return Axes(taps)


def windowed(
    x: Tensor, windows: Sequence[Window], fill: Scalar = 0, round_up: bool = False
) -> tuple[Tensor, tuple[str, ...]]:
    """A view of `x` with an extra axis for the taps of each window, and the names of those axes."""
    steps, fits = slide(x.axes, windows, round_up, start_inside=True)
    taps = tap_axes(x.axes, windows)
    axes = Axes([*steps, *taps])
    at = positions(axes)
    index = {window.name: window.position(at[window.name], at[tap]) for window, tap in zip(windows, taps.names)}
    return view_by_name(x, axes, index, fill, fits), taps.names
