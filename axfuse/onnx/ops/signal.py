"""Converters for Fourier transforms, as products with a table of angles."""

from __future__ import annotations

import math

import axfuse as af
from axfuse._assumptions import fixed
from axfuse._positional import axis_at, named, stretch
from axfuse.graph.dtypes import INT64
from axfuse.graph.lengths import least
from axfuse.graph.ops.windows import make_windows, windowed
from axfuse.graph.primitives.elementwise import narrow, widen
from axfuse.graph.tensor import Tensor
from axfuse.onnx.registry import Call, Numbers, converts

_LONGEST = 2**14  # the table has the square of this many entries


def _transform(x: Tensor, time: str, length: int, bins: int, inverse: bool = False) -> Tensor:
    """The first `bins` terms of the transform of `length` points. The last axis holds the real and imaginary parts."""
    if not 0 < length <= _LONGEST:
        raise af.Error(f"a transform has 1 to {_LONGEST:,} points, but this has {length:,}.")
    x = stretch(x, x.axes[time], 0, least(x.axes[time].extent, length))
    parts, frequency, result = x.axes[-1], x.axes.fresh_name("bin"), x.axes.fresh_name("part")
    axes = af.Axes([x.axes[time], parts, af.Axis(frequency, bins), af.Axis(result, 2)])
    at = {name: af.iota(axes, name, INT64) for name in axes.names}
    # An imaginary part is a quarter turn. Whole turns are dropped in integers, where that is exact.
    quarters = (at[time] * at[frequency] * (4 if inverse else -4) + (at[parts.name] - at[result]) * length) % (
        4 * length
    )
    table = af.sin((af.abs(quarters - 2 * length) - length).astype(x.dtype) * (math.pi / 2 / length))
    y = af.dot(x, table, (time, parts.name)).rename({frequency: time, result: parts.name})
    return y.order(x.axes.names)


@converts("DFT")
def _dft(
    call: Call, x: Tensor, dft_length: Tensor | None = None, axis: Numbers | None = None, *, inverse: int, onesided: int
) -> Tensor:
    time = axis_at(x, -2 if axis is None else call.integer(axis))
    given, to_real = fixed(time.extent), inverse and onesided
    length = call.integer(dft_length) if dft_length is not None else 2 * (given - 1) if to_real else given
    wide = widen(x)
    if to_real:  # each bin but the first and the middle one stands for its mirror image too
        twice = af.iota([time], time.name) * 2
        wide = wide * af.where(twice > length, 0, af.where((twice == 0) | (twice == length), 1, 2))
    y = _transform(wide, time.name, length, length // 2 + 1 if onesided and not inverse else length, bool(inverse))
    y = y[{x.axes[-1].name: slice(1)}] if to_real else y
    return narrow(y / length if inverse else y, x)


@converts("STFT")
def _stft(
    call: Call, x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int
) -> Tensor:
    signal = named(widen(x), "NTC") if len(x.axes) != 2 else af.broadcast(named(widen(x), "NT"), {"C": 1})
    if length is None:
        size = fixed(signal.axes["T"].extent if window is None else window.axes[0].extent)
    else:
        size = call.integer(length)
    frames, (tap,) = windowed(signal, make_windows({"T": size}, call.integer(step), 0, 1))
    frames = frames.order("N", "T", tap, "C").rename({tap: "F"})
    frames = frames if window is None else frames * named(window, "F")
    return narrow(_transform(frames, "F", size, size // 2 + 1 if onesided else size), x)
