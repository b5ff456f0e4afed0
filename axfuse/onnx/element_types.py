"""ONNX's element types, by the numbers and names that the standard gives them. Nothing here needs the onnx package."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from axfuse.graph.dtypes import BFLOAT16, DType

_TYPES: list[tuple[int, str, Any]] = [
    (1, "float", np.float32),
    (2, "uint8", np.uint8),
    (3, "int8", np.int8),
    (4, "uint16", np.uint16),
    (5, "int16", np.int16),
    (6, "int32", np.int32),
    (7, "int64", np.int64),
    (9, "bool", np.bool),
    (10, "float16", np.float16),
    (11, "double", np.float64),
    (12, "uint32", np.uint32),
    (13, "uint64", np.uint64),
    (16, "bfloat16", BFLOAT16),
]
# The graph has no types for these, and holds their bits: see tiny.py. The last column is the width.
_TINY_TYPES: list[tuple[int, str, Any, int]] = [
    (17, "float8e4m3fn", ml_dtypes.float8_e4m3fn, 8),
    (18, "float8e4m3fnuz", ml_dtypes.float8_e4m3fnuz, 8),
    (19, "float8e5m2", ml_dtypes.float8_e5m2, 8),
    (20, "float8e5m2fnuz", ml_dtypes.float8_e5m2fnuz, 8),
    (21, "uint4", ml_dtypes.uint4, 4),
    (22, "int4", ml_dtypes.int4, 4),
    (23, "float4e2m1", ml_dtypes.float4_e2m1fn, 4),
    (24, "float8e8m0", ml_dtypes.float8_e8m0fnu, 8),
    (25, "uint2", ml_dtypes.uint2, 2),
    (26, "int2", ml_dtypes.int2, 2),
    (27, "float6e2m3", ml_dtypes.float6_e2m3fn, 6),
    (28, "float6e3m2", ml_dtypes.float6_e3m2fn, 6),
]
_TYPES += [row[:3] for row in _TINY_TYPES]
DTYPES: dict[int, DType] = {code: np.dtype(dtype) for code, _, dtype in _TYPES}
CODES = {dtype: code for code, dtype in DTYPES.items()}
NAMES = {DTYPES[code]: name for code, name, _ in _TYPES}
TINY_BITS = {DTYPES[code]: bits for code, _, _, bits in _TINY_TYPES}
TINY_TENSORS = {f"tensor({NAMES[dtype]})": dtype for dtype in TINY_BITS}
