"""ONNX's element types, by the numbers and names that the standard gives them. Nothing here needs the onnx package."""

from __future__ import annotations

from typing import Any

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
DTYPES: dict[int, DType] = {code: np.dtype(dtype) for code, _, dtype in _TYPES}
CODES = {dtype: code for code, dtype in DTYPES.items()}
NAMES = {DTYPES[code]: name for code, name, _ in _TYPES}
