"""Values of ONNX's tiny types. A graph holds their bits, a byte for each, and ordinary ops encode and decode them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

import axfuse as af
from axfuse._positional import make_axes
from axfuse.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from axfuse.graph.index import counters
from axfuse.graph.lengths import Size
from axfuse.graph.ops.bits import float_codes, float_values, reinterpret
from axfuse.graph.ops.quantized import bits_of
from axfuse.graph.primitives.views import view
from axfuse.graph.tensor import Tensor
from axfuse.onnx.element_types import TINY_BITS

_POWERS_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)
_UINT8, _UINT32 = np.dtype("uint8"), np.dtype("uint32")
_NAN, _BIAS = 255, 127  # of the powers of two


@dataclass(frozen=True)
class Tiny:
    """A tensor of a tiny type."""

    codes: Tensor  # uint8
    dtype: DType  # as ml_dtypes has it
    is_weight: bool = False  # whether `codes` are read from a constant in which they share bytes

    @property
    def shape(self) -> tuple[int | None, ...]:
        return self.codes.shape


def codes_of(x: Any) -> Any:
    return x.codes if isinstance(x, Tiny) else x


def is_tiny_integer(dtype: DType) -> bool:
    return dtype in TINY_BITS and "int" in dtype.name


def unpacked(packed: Tensor, bits: int, count: Size) -> Tensor:
    """The first `count` fields of `bits` bits along the last axis of some bytes. Low bits come first."""
    axes = make_axes(packed.axes.names, [*packed.axes.extents[:-1], count])
    *outer, at = counters(axes.extents)
    if 8 % bits == 0:
        window, shift = view(packed, axes, [*outer, at // (8 // bits)]), at % (8 // bits) * bits
    else:  # a field may reach into the next byte
        low, high = (view(packed, axes, [*outer, at * bits // 8 + byte]).astype(INT32) for byte in (0, 1))
        window, shift = low | high << 8, at * bits % 8
    return bits_of(window, shift, bits).astype(_UINT8)


def decoded(x: Tensor | Tiny) -> Tensor:
    """The values exactly: as float32 for a tiny float, and in 8 bits for a tiny integer. A tensor stays as it is."""
    if isinstance(x, Tensor):
        return x
    if is_tiny_integer(x.dtype):
        codes, half = x.codes & (1 << TINY_BITS[x.dtype]) - 1, 1 << TINY_BITS[x.dtype] - 1
        return codes if x.dtype.name.startswith("u") else (codes ^ half).astype("int8") - half
    if x.dtype != _POWERS_OF_TWO:
        return float_values(x.codes, x.dtype)
    bits = af.maximum(x.codes.astype(_UINT32) << 23, 1 << 22)  # the least of them is subnormal
    return af.where(x.codes == _NAN, math.nan, reinterpret(bits, FLOAT32))


def encoded(x: Tensor, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Tensor | Tiny:
    """`x` converted to any type, as ONNX's Cast does it."""
    if dtype not in TINY_BITS:
        return x.astype(dtype)
    if is_tiny_integer(dtype):
        return Tiny((x.astype(INT64) & (1 << TINY_BITS[dtype]) - 1).astype(_UINT8), dtype)
    if dtype == _POWERS_OF_TWO:
        return Tiny(_exponents(x, saturate, round_mode), dtype)
    return Tiny(float_codes(x, dtype, saturate), dtype)


def _exponents(x: Tensor, saturate: bool, round_mode: str) -> Tensor:
    """The codes of the powers of two that `x` rounds to."""
    size = af.abs(x.astype(FLOAT64 if x.dtype == FLOAT64 else FLOAT32))
    source = np.finfo(size.dtype)
    bits, unit = reinterpret(size, INT64 if size.dtype == FLOAT64 else INT32), 1 << source.nmant
    carries = {"up": unit - 1, "nearest": unit // 2, "down": 0}
    if round_mode not in carries:
        raise af.Error(f'the round_mode "{round_mode}" is not supported. These are: {", ".join(carries)}.')
    bits = af.where(bits < unit, bits * 2 - unit, bits)  # the first binade of subnormals, spelt as a normal one
    bits = bits - (1 - source.minexp - _BIAS) * unit
    codes = bits + carries[round_mode] >> source.nmant
    codes = af.clip(codes, 0, _NAN - 1) if saturate else af.where(bits < 0, _NAN, af.minimum(codes, _NAN))
    return af.where(af.isnan(size), _NAN, codes).astype(_UINT8)
