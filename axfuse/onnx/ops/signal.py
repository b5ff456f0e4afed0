"""Converters for Fourier transforms."""

from __future__ import annotations

import math

import numpy as np

import axfuse as af
from axfuse._assumptions import fixed
from axfuse._positional import axis_at, leaf, named, stretch, with_units
from axfuse.graph.lengths import Size, typical
from axfuse.graph.ops.fourier import real_signal, spectrum
from axfuse.graph.ops.windows import make_windows, windowed
from axfuse.graph.primitives.elementwise import narrow, widen
from axfuse.graph.tensor import Tensor
from axfuse.onnx.reading import element_type
from axfuse.onnx.registry import Call, Numbers, converts

_LONGEST = 2**24


def _parts(x: Tensor, length: Size) -> list[Tensor]:
    """Of a signal for a transform of `length` points. The last axis holds the real and imaginary parts."""
    if not 0 < typical(length) <= _LONGEST:
        raise af.Error(f"a transform has 1 to {_LONGEST:,} points, but this has {typical(length):,}.")
    return [x[{x.axes[-1].name: number}] for number in range(min(fixed(x.axes[-1].extent), 2))]


def _transform(x: Tensor, time: str, length: Size, bins: Size, inverse: bool = False) -> Tensor:
    """The first `bins` terms of the transform of `length` points."""
    parts = [stretch(part, part.axes[time], 0, length) for part in _parts(x, length)]
    return af.stack(spectrum(parts, time, bins, inverse), x.axes[-1].name).order(x.axes.names)


@converts("DFT")
def _dft(
    call: Call, x: Tensor, dft_length: Tensor | None = None, axis: Numbers | None = None, *, inverse: int, onesided: int
) -> Tensor:
    time = axis_at(x, -2 if axis is None else call.integer(axis))
    given, to_real = time.extent, inverse and onesided
    length = call.integer(dft_length) if dft_length is not None else 2 * (given - 1) if to_real else given
    if to_real:
        signal = real_signal(_parts(widen(x), length), time.name, length)
        return narrow(with_units(signal, x.axes), x)
    return narrow(_transform(widen(x), time.name, length, length // 2 + 1 if onesided else length, bool(inverse)), x)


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


@converts("MelWeightMatrix")
def _mel_weight_matrix(call: Call, *numbers: Tensor, output_datatype: int) -> Tensor:
    """Triangles between frequencies that are evenly spaced in mels, each rounded down to a bin."""
    (count, points, rate, lowest, highest), dtype = (call.numbers(x)[0] for x in numbers), element_type(output_datatype)
    low, high = (2595 * math.log10(1 + hertz / 700) for hertz in (lowest, highest))
    mels = low + np.arange(count + 2) * (high - low) / (count + 2)
    edges = ((points + 1) * 700 * (10 ** (mels / 2595) - 1) // rate).astype("float32")
    start, peak, end = (leaf(edges[first : first + count].copy(), ["M"]) for first in range(3))
    at = af.iota({"F": points // 2 + 1, "M": count}, "F", "float32")
    slope = af.where(at < peak, (at - start) / (peak - start), (end - at) / (end - peak))
    return af.where(at == peak, 1, af.where((at > start) & (at < end), slope, 0)).astype(dtype)
