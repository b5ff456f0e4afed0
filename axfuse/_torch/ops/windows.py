"""Converters for convolution and pooling, and for their backward passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import axfuse as af
from axfuse._assumptions import fixed
from axfuse._positional import named, reshape
from axfuse._torch.registry import Call, converts, pull_back
from axfuse.graph.axes import Axes, Axis
from axfuse.graph.dtypes import Scalar, limits
from axfuse.graph.index import Guard
from axfuse.graph.lengths import Size, product
from axfuse.graph.ops.pooling import pool_windows
from axfuse.graph.ops.windows import windowed
from axfuse.graph.primitives.elementwise import widen
from axfuse.graph.primitives.reductions import NOWHERE, attains, flat_position
from axfuse.graph.primitives.views import positions, view
from axfuse.graph.tensor import Tensor

_SPACE, _TAPS = "DHW", "TRS"


def _per_axis(values: Sequence[Size], space: Sequence[str]) -> dict[str, int]:
    return dict(zip(space, map(fixed, values if len(values) > 1 else [*values] * len(space)), strict=True))


@converts("convolution", "convolution_overrideable")
def _convolution(call: Call, x: Tensor, w: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    return _convolve(x, w, bias, call.extents()[2:], *geometry)


def _convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    lengths: Sequence[Size],
    stride: Sequence[int],
    pad: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    space, taps = _SPACE[-len(lengths) :], _TAPS[-len(lengths) :]
    x, window = named(x, "NC" + space), dict(zip(space, taps))
    geometry = _per_axis(stride, space), _per_axis(pad, space), _per_axis(dilation, space), fixed(groups)
    if transposed:
        y = af.conv_transpose(x, named(w, "CK" + taps), "C", window, *geometry, out_size=dict(zip(space, lengths)))
    else:
        y = af.conv(x, named(w, "KC" + taps), "C", window, *geometry)
    return y if bias is None else y + named(bias, "K")


@converts("convolution_backward")
def _convolution_backward(call: Call, upstream: Tensor, x: Tensor, w: Tensor, _: Any, *rest: Any) -> list[Tensor]:
    *geometry, _wanted = rest
    bias = af.full([Axis("K", upstream.axes.extents[1])], 0, upstream.dtype)
    lengths = upstream.axes.extents[2:]
    return pull_back(lambda x, w, bias: _convolve(x, w, bias, lengths, *geometry), [x, w, bias], upstream)


def _geometry(x: Tensor, rank: int, size: Any, stride: Any, pad: Any) -> list[dict[str, int]]:
    return [_per_axis(each, x.axes.names[-rank:]) for each in (size, stride or size, pad)]


def _max_pool(rank: int) -> Callable[..., Any]:
    def converter(call: Call, x: Tensor, size: Any, stride: Any, pad: Any, dilation: Any, ceil: bool) -> Any:
        window, steps, pads = _geometry(x, rank, size, stride, pad)
        return af.max_pool_with_indices(x, window, steps, pads, ceil, _per_axis(dilation, list(window)))

    return converter


def _max_pool_backward(rank: int) -> Callable[..., Tensor]:
    def converter(
        call: Call, upstream: Tensor, x: Tensor, size: Any, stride: Any, pad: Any, dilation: Any, ceil: bool, at: Tensor
    ) -> Tensor:
        """Each element asks the windows that cover it whether it won, which needs no scatter."""
        window, steps, pads = _geometry(x, rank, size, stride, pad)
        windows = pool_windows(x, window, steps, pads, _per_axis(dilation, list(window)))
        sources, taps = windowed(flat_position(x.axes, window), windows, NOWHERE, ceil)
        won = sources == named(at, x.axes.names).astype(sources.dtype)

        def winners(x: Tensor) -> Tensor:
            return af.sum(af.where(won, windowed(x, windows, 0, ceil)[0], 0), taps)

        return pull_back(winners, [widen(x)], upstream)[0]

    return converter


def _average_pool(rank: int) -> Callable[..., Tensor]:
    def converter(
        call: Call, x: Tensor, size: Any, stride: Any, pad: Any, ceil: bool, count_pad: bool, divisor: int | None
    ) -> Tensor:
        window, steps, pads = _geometry(x, rank, size, stride, pad)
        if divisor is None:
            return af.avg_pool(x, window, steps, pads, ceil, count_pad=count_pad)
        return af.sum(*windowed(widen(x), pool_windows(x, window, steps, pads, 1), 0, ceil)) / fixed(divisor)

    return converter


def _average_pool_backward(rank: int) -> Callable[..., Tensor]:
    def converter(call: Call, upstream: Tensor, x: Tensor, *geometry: Any) -> Tensor:
        return pull_back(lambda x: _average_pool(rank)(call, x, *geometry), [x], upstream)[0]

    return converter


def _adaptive_windows(x: Tensor, counts: Sequence[Size], fill: Scalar) -> tuple[Tensor, list[str]]:
    """`x` cut into `counts` windows on its last axes. They overlap and differ in length where that is needed."""
    taps = []
    for name, count in zip(x.axes.names[-len(counts) :], counts):
        length = x.axes[name].extent
        longest = length // count + (0 if length % count == 0 else 2)
        taps.append(x.axes.fresh_name("tap"))
        axes = Axes([*x.axes.resized({name: count}), Axis(taps[-1], longest)])
        at = positions(axes)
        place, end = at[name] * length // count + at[taps[-1]], (at[name] * length + length + count - 1) // count
        index = [place if each == name else at[each] for each in x.axes.names]
        x = view(x, axes, index, fill, [Guard(end - 1 - place, longest)])
    return x, taps


@converts("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_average(call: Call, x: Tensor, counts: Sequence[Size]) -> Tensor:
    if 0 in counts:
        return call.spread(0)
    ones = af.full(x.axes[-len(counts) :], 1, call.wide)
    return af.sum(*_adaptive_windows(widen(x), counts, 0)) / af.sum(*_adaptive_windows(ones, counts, 0))


def _adaptive_average_backward(rank: int) -> Callable[..., Tensor]:
    def converter(call: Call, upstream: Tensor, x: Tensor) -> Tensor:
        return pull_back(lambda x: _adaptive_average(call, x, upstream.axes.extents[-rank:]), [x], upstream)[0]

    return converter


@converts("adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive_max(call: Call, x: Tensor, counts: Sequence[Size]) -> list[Tensor]:
    if 0 in counts:
        return [call.spread(0)] * 2
    patches, taps = _adaptive_windows(x, counts, limits(x.dtype)[0])
    sources, _ = _adaptive_windows(flat_position(x.axes, x.axes.names[-len(counts) :]), counts, NOWHERE)
    greatest = af.max(patches, taps)
    return [greatest, af.min(af.where(attains(patches, greatest), sources, NOWHERE), taps)]


def _adaptive_max_backward(rank: int) -> Callable[..., Tensor]:
    def converter(call: Call, upstream: Tensor, x: Tensor, at: Tensor) -> Tensor:
        empty = af.full([*x.axes[:-rank], Axis("position", product(x.axes.extents[-rank:]))], 0, x.dtype)
        added = af.scatter(empty, named(at, x.axes.names), named(upstream, x.axes.names), "position", add=True)
        return reshape(added, x.axes.extents)

    return converter


for _rank in (2, 3):
    converts(f"max_pool{_rank}d_with_indices")(_max_pool(_rank))
    converts(f"max_pool{_rank}d_with_indices_backward")(_max_pool_backward(_rank))
    converts(f"avg_pool{_rank}d")(_average_pool(_rank))
    converts(f"avg_pool{_rank}d_backward")(_average_pool_backward(_rank))
    converts(f"_adaptive_avg_pool{_rank}d_backward")(_adaptive_average_backward(_rank))
    converts(f"adaptive_max_pool{_rank}d_backward")(_adaptive_max_backward(_rank))
