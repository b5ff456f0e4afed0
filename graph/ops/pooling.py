"""Pooling: a reduction of a window view."""

from __future__ import annotations

from collections.abc import Mapping

from axfuse.graph.axes import Axes, Axis
from axfuse.graph.dtypes import limits
from axfuse.graph.errors import AxisError
from axfuse.graph.lengths import Size, product
from axfuse.graph.ops.windows import Padding, PerAxis, Window, make_windows, per_axis, positive, windowed
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.elementwise import cast, narrow, where, widen
from axfuse.graph.primitives.indexing import scatter
from axfuse.graph.primitives.leaves import full
from axfuse.graph.primitives.reductions import NOWHERE, attains, flat_position, reduce, reducible, size, sum
from axfuse.graph.primitives.views import align, order, positions, split, view_by_name
from axfuse.graph.tensor import Tensor, check_tensors


def max_pool(
    x: Tensor,
    window: Mapping[str, int],
    stride: PerAxis | None = None,
    pad: Padding = 0,
    ceil: bool = False,
    dilation: PerAxis = 1,
) -> Tensor:
    """The greatest value in each window. Padding is ignored, and the first of a tie takes the gradient.

    The stride defaults to the window. `ceil` rounds the lengths up, but drops a window that starts past the input.
    """
    windows = pool_windows(x, window, stride, pad, dilation)
    patches, taps = windowed(reducible(x), windows, limits(x.dtype)[0], ceil)
    return cast(reduce(scalar.MAXIMUM, patches, taps, first_wins=True), x.dtype)


def max_pool_with_indices(
    x: Tensor,
    window: Mapping[str, int],
    stride: PerAxis | None = None,
    pad: Padding = 0,
    ceil: bool = False,
    dilation: PerAxis = 1,
) -> tuple[Tensor, Tensor]:
    """`max_pool`, and the int32 position of each winner in `x`.

    A position is row-major over the pooled axes, in the order of `window`. A window of only padding gives -1.
    """
    windows = pool_windows(x, window, stride, pad, dilation)
    patches, taps = windowed(reducible(x), windows, limits(x.dtype)[0], ceil)
    greatest = reduce(scalar.MAXIMUM, patches, taps, first_wins=True)
    sources, _ = windowed(flat_position(x.axes, window), windows, NOWHERE, ceil)
    first = reduce(scalar.MINIMUM, where(attains(patches, greatest), sources, NOWHERE), taps)
    return cast(greatest, x.dtype), where(first == NOWHERE, -1, first)


def max_unpool(x: Tensor, indices: Tensor, out_size: Mapping[str, Size]) -> Tensor:
    """Zeros, with `x` written at the `indices` from `max_pool_with_indices`.

    `out_size` gives the pooled axes' old lengths, in the order of the pooling's `window`. Of repeated indices the
    last is stored, and it alone gets the gradient.
    """
    check_tensors("unpool", x, indices)
    if not isinstance(out_size, Mapping) or any(length is None for length in out_size.values()):
        raise AxisError(f'out_size gives lengths by axis name, as in {{"H": 8, "W": 8}}, but got {out_size!r}.')
    x.axes.positions(out_size, "unpool along")
    if set(indices.axes.names) != set(x.axes.names):
        raise AxisError(f"indices for {x.axes} need the same axes, but have {indices.axes}.")
    batch, flat = x.axes.without(out_size), x.axes.fresh_name(" * ".join(out_size) or "position")
    empty = full([*batch, Axis(flat, product(Axes(out_size).extents))], 0, x.dtype)
    written = scatter(empty, order(indices, [*batch.names, *out_size]), x, flat)
    return order(split(written, flat, out_size), x.axes.names)


def avg_pool(
    x: Tensor,
    window: Mapping[str, int],
    stride: PerAxis | None = None,
    pad: Padding = 0,
    ceil: bool = False,
    dilation: PerAxis = 1,
    count_pad: bool = True,
) -> Tensor:
    """The mean of each window. Padding counts as zeros unless `count_pad` is False; what `ceil` adds never counts."""
    windows = pool_windows(x, window, stride, pad, dilation)
    patches, taps = windowed(widen(x), windows, 0, ceil)
    if not ceil and (count_pad or not any(each.before or each.after for each in windows)):
        return narrow(sum(patches, taps) / size(patches, taps, patches.dtype), x)
    sliding = Axes(x.axes[each.name] for each in windows)
    if count_pad:
        sliding = sliding.resized({w.name: sliding[w.name].extent + w.before + w.after for w in windows})
    counted = _ones_in_windows(full(sliding, 1, patches.dtype), patches.axes, windows, taps, count_pad)
    total = sum(patches, taps)
    return narrow(total / align(sum(counted, taps), total.axes, "pool"), x)


def _ones_in_windows(ones: Tensor, like: Axes, windows: list[Window], taps: tuple[str, ...], padded: bool) -> Tensor:
    axes = Axes(like[name] for name in (*ones.axes.names, *taps))
    at = positions(axes)
    index = {w.name: w.position(at[w.name], at[tap]) + w.before * padded for w, tap in zip(windows, taps)}
    return view_by_name(ones, axes, index)


def pool_windows(
    x: Tensor, window: Mapping[str, int], stride: PerAxis | None, pad: Padding, dilation: PerAxis
) -> list[Window]:
    check_tensors("pool", x)
    if not isinstance(window, Mapping):
        raise AxisError(f'window gives sizes by axis name, as in {{"H": 2, "W": 2}}, but got {window!r}.')
    x.axes.positions(window, "pool along")
    taps = {name: positive(count, f'the window on "{name}"') for name, count in window.items()}
    given = per_axis(stride, taps, "stride", None)
    return make_windows(taps, {name: taps[name] if s is None else s for name, s in given.items()}, pad, dilation)
