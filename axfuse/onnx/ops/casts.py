"""Converters for casts, and for the other ops that must know the values of a tiny type."""

from __future__ import annotations

import math

import axfuse as af
from axfuse.graph.dtypes import DType
from axfuse.graph.ops.bits import reinterpret
from axfuse.graph.tensor import Tensor
from axfuse.onnx.element_types import TINY_BITS
from axfuse.onnx.reading import any_type
from axfuse.onnx.registry import Call, converts
from axfuse.onnx.tiny import Tiny, codes_of, decoded, encoded


@converts("Cast", tiny=True)
def _cast(call: Call, x: Tensor | Tiny, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor | Tiny:
    return encoded(decoded(x), any_type(to), bool(saturate), round_mode)


@converts("CastLike", tiny=True)
def _cast_like(
    call: Call, x: Tensor | Tiny, like: Tensor | Tiny, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor | Tiny:
    return encoded(decoded(x), like.dtype, bool(saturate), round_mode)


@converts("BitCast", tiny=True)
def _bit_cast(call: Call, x: Tensor | Tiny, *, to: int) -> Tensor | Tiny:
    dtype = any_type(to)
    if _width(dtype) != _width(x.dtype):
        raise af.Error(f"{x.dtype} cannot be reinterpreted as {dtype}, which has another width.")
    return Tiny(codes_of(x).astype("uint8"), dtype) if dtype in TINY_BITS else reinterpret(codes_of(x), dtype)


def _width(dtype: DType) -> int:
    return TINY_BITS.get(dtype, 8 * dtype.itemsize)


@converts("IsNaN", tiny=True)
def _is_nan(call: Call, x: Tensor | Tiny) -> Tensor:
    return af.isnan(decoded(x))


@converts("IsInf", tiny=True)
def _is_inf(call: Call, x: Tensor | Tiny, *, detect_negative: int, detect_positive: int) -> Tensor:
    values = decoded(x)
    return ((values == -math.inf) & bool(detect_negative)) | ((values == math.inf) & bool(detect_positive))
