"""The bits of numbers: reading them as another type, and floats of any narrow format as integer codes."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from axfuse.graph.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, DType, is_float
from axfuse.graph.errors import Error
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.elementwise import cast, isnan, minimum, rint, where
from axfuse.graph.primitives.leaves import full
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.tensor import Tensor

_UINT32, _UINT64 = np.dtype("uint32"), np.dtype("uint64")
_MANTISSA_BITS, _BIAS = 23, 127  # of float32


def reinterpret(x: Tensor, dtype: DType) -> Tensor:
    """The bits of `x` as a type of the same width. A NaN of a half type may become another NaN."""
    if dtype.itemsize != x.dtype.itemsize:
        raise Error(f"{x.dtype} cannot be reinterpreted as {dtype}, which has another width.")
    if dtype == x.dtype:
        return x
    bits = cast(_float_bits(x) if is_float(x.dtype) else x, f"uint{8 * dtype.itemsize}")
    return _float_of_bits(bits, dtype) if is_float(dtype) else cast(bits, dtype)


def _float_bits(x: Tensor) -> Tensor:
    if x.dtype == FLOAT16:
        return float_codes(x, FLOAT16)
    if x.dtype == FLOAT64:
        return Tensor(Map(scalar.BITS_OF_DOUBLE), [x], x.axes, _UINT64)
    bits = Tensor(Map(scalar.BITS), [cast(x, FLOAT32)], x.axes, _UINT32)
    return bits >> 16 if x.dtype == BFLOAT16 else bits


def _float_of_bits(bits: Tensor, dtype: DType) -> Tensor:
    if dtype == FLOAT16:
        return cast(float_values(bits, FLOAT16), dtype)
    if dtype == BFLOAT16:
        return cast(_float_of_bits(cast(bits, _UINT32) << 16, FLOAT32), dtype)
    return Tensor(Map(scalar.FROM_BITS), [bits, full(bits.axes, 0, dtype)], bits.axes, dtype)


class _Format:
    """A float of up to 16 bits with a sign, as ml_dtypes describes it."""

    def __init__(self, dtype: DType) -> None:
        self._dtype, info = dtype, ml_dtypes.finfo(dtype)
        self.sign, self.mantissa_bits, self.bias = 1 << info.bits - 1, int(info.nmant), 1 - int(info.minexp)
        self.step = float(info.smallest_subnormal)
        self.largest, self.infinity, self.nan = map(self._code, (info.max, math.inf, math.nan))
        self.has_infinity = self.largest < self.infinity < self.nan
        self.has_negative_zero = self._code(-0.0) == self.sign

    def _code(self, value: Any) -> int:
        return int(np.float32(value).astype(self._dtype).view(f"uint{8 * self._dtype.itemsize}"))


def float_values(codes: Tensor, dtype: DType) -> Tensor:
    """As float32, the floats of a narrow `dtype` whose bits are `codes`."""
    form, codes = _Format(dtype), cast(codes, _UINT32)
    size = codes & form.sign - 1
    moved = (size + (_BIAS - form.bias << form.mantissa_bits)) << _MANTISSA_BITS - form.mantissa_bits
    values = where(size < 1 << form.mantissa_bits, cast(size, FLOAT32) * form.step, _float_of_bits(moved, FLOAT32))
    values = where(size > form.largest, math.nan, values)
    if form.has_infinity:
        values = where(size == form.infinity, math.inf, values)
    values = where(cast(codes & form.sign, BOOL), -values, values)
    return values if form.has_negative_zero else where(codes == form.nan, math.nan, values)


def float_codes(x: Tensor, dtype: DType, saturate: bool = False) -> Tensor:
    """The bits of `x` rounded to a narrow float `dtype`, as unsigned integers.

    With `saturate`, what is too large becomes the largest finite value.
    """
    form, wide = _Format(dtype), cast(x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32)
    source, bits = np.finfo(wide.dtype), _float_bits(wide)
    top, dropped = 1 << source.bits - 1, source.nmant - form.mantissa_bits
    size = bits & top - 1
    nearest_even = (size + ((1 << dropped - 1) - 1) + (size >> dropped & 1)) >> dropped
    normal = nearest_even - (1 - source.minexp - form.bias << form.mantissa_bits)
    steps = minimum(abs(wide) * (1 / form.step), 1 << form.mantissa_bits)
    codes = where(steps < 1 << form.mantissa_bits, cast(rint(steps), bits.dtype), normal)
    codes = where(codes > form.largest, form.largest if saturate else form.infinity, codes)
    codes = where(isnan(wide), form.nan, codes)
    negative = bits >= top if form.has_negative_zero else (bits >= top) & (codes != 0)
    return cast(where(negative, codes | form.sign, codes), f"uint{8 * dtype.itemsize}")
