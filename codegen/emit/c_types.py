"""How each element type is spelt in OpenCL C: in memory, in a register, and as a literal.

A register holds the half types as float and the small integers as int. It holds bool as int, in the way of
OpenCL's comparisons: true is 1 in a scalar and -1 in a vector.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from axfuse.graph.dtypes import BOOL, FLOAT64, HALVES, DType, Scalar, is_float

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}


class Term(NamedTuple):
    """A C name or literal. A width of 1 means that every lane has this value."""

    text: str
    width: int = 1
    is_half: bool = False  # it surely holds a value of float16


def vector(scalar_type: str, width: int) -> str:
    return scalar_type if width == 1 else f"{scalar_type}{width}"


def memory_type(dtype: DType, width: int = 1) -> str:
    if dtype in HALVES or dtype == BOOL:
        return vector("u" + _INTEGERS[dtype.itemsize], width)
    if is_float(dtype):
        return register_type(dtype, width)
    return vector("u" * (dtype.kind == "u") + _INTEGERS[dtype.itemsize], width)


def register_type(dtype: DType, width: int = 1) -> str:
    if is_float(dtype):
        return vector("double" if dtype == FLOAT64 else "float", width)
    return vector("int", width) if dtype.itemsize < 4 else memory_type(dtype, width)


def literal(number: Scalar, dtype: DType) -> str:
    if not is_float(dtype):
        suffix = {"int": "", "uint": "u", "long": "L", "ulong": "UL"}[register_type(dtype)]
        # C has no negative literals, and the least integer's magnitude does not fit.
        return f"{int(number)}{suffix}" if number >= 0 else f"({int(number) + 1}{suffix} - 1)"
    if math.isfinite(number):
        text = repr(float(number)) if dtype == FLOAT64 else f"{np.float32(number)!s}f"
    else:
        text = "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
        text = f"(double){text}" if dtype == FLOAT64 else text
    return f"({text})" if text.startswith(("-", "(")) else text


def component(text: str, width: int, lane: int) -> str:
    return text if width == 1 else f"{text}.s{lane:x}"
