"""Element types and the one promotion rule."""

import sys
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from axfuse.graph.errors import Error

DType: TypeAlias = np.dtype[Any]
Scalar: TypeAlias = bool | int | float

BOOL: DType = np.dtype("bool")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
FLOAT16: DType = np.dtype("float16")
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")

HALVES = (FLOAT16, BFLOAT16)
FLOATS = (*HALVES, FLOAT32, FLOAT64)
INTEGERS = tuple(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
BY_NAME = {dtype.name: dtype for dtype in (BOOL, *INTEGERS, *FLOATS)}


def as_dtype(dtype: Any) -> DType:
    try:
        return BY_NAME[_name(np.dtype(dtype))]
    except (TypeError, KeyError):
        raise Error(f"{dtype!r} is not a supported type. Use one of {', '.join(BY_NAME)}.") from None


@cache
def _name(dtype: DType) -> str:
    return dtype.name  # NumPy takes microseconds to find it


def is_float(dtype: DType) -> bool:
    return dtype in FLOATS


def carried(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done."""
    return FLOAT32 if dtype in HALVES else dtype


def promote(dtypes: Iterable[DType], scalars: Iterable[Scalar] = ()) -> DType:
    """The result type: floats beat integers beat bool, then the wider wins. A Python number only sets the kind."""
    present = set(dtypes)
    if floats := present.intersection(FLOATS):
        return FLOAT32 if floats == set(HALVES) else max(floats, key=lambda dtype: dtype.itemsize)
    kinds = {type(scalar) for scalar in scalars}
    if float in kinds:
        return FLOAT32
    if integers := present - {BOOL}:
        widest = np.result_type(*integers)
        return INT64 if widest == FLOAT64 else widest
    return INT32 if int in kinds else BOOL


def limits(dtype: DType) -> tuple[Scalar, Scalar]:
    """The least and the greatest value."""
    if is_float(dtype):
        return -np.inf, np.inf
    return (False, True) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


@lru_cache(maxsize=4096)
def _rounded(value: float, dtype: DType) -> float:
    with np.errstate(over="ignore"):
        return float(np.float64(value).astype(dtype))


def as_scalar(value: Scalar, dtype: DType) -> Scalar:
    """`value` as an element of `dtype` holds it."""
    if is_float(dtype):
        return _rounded(float(value), dtype) if value else float(value)  # a cache would take -0.0 for 0.0
    low, high = limits(dtype)
    if not low <= value <= high or value != int(value):
        raise Error(f"{value!r} does not fit {dtype}. Convert the tensor with .astype() first.")
    return bool(value) if dtype == BOOL else int(value)


def convert(data: Any, dtype: DType | None, what: str) -> np.ndarray:
    """`data` as a C-ordered array of `dtype`. Floats may be rounded; any other loss is an error.

    Without a `dtype`, the array's own is kept, except that float64 and Python's numbers become 32 bits wide.
    """
    if type(data) is np.ndarray and data.dtype == dtype and dtype is not None and data.flags.c_contiguous:
        return data
    array = _numeric_array(data, what)
    if dtype is None:
        dtype = as_dtype(array.dtype)
        if dtype == FLOAT64:
            dtype = FLOAT32
        elif dtype == INT64 and not hasattr(data, "dtype") and np.all(np.abs(array) < 2**31):
            dtype = INT32
    if not is_float(dtype) and array.size:
        if is_float(as_dtype(array.dtype)):
            raise Error(f"{what} holds {dtype}, but got {array.dtype} values. Convert them with .astype() first.")
        low, high = limits(dtype)
        for extreme in (int(array.min()), int(array.max())):
            if not low <= extreme <= high:
                raise Error(f"{what} holds {dtype}, but got the value {extreme}, which does not fit.")
    try:
        with np.errstate(over="ignore"):
            return np.asarray(array, dtype=dtype, order="C")
    except MemoryError:
        raise Error(f"{what} has the shape {array.shape}, and a copy of it does not fit in memory.") from None


def _numeric_array(data: Any, what: str) -> np.ndarray:
    if "numpy.ma" in sys.modules and np.ma.isMaskedArray(data) and np.ma.is_masked(data):  # it is slow to import
        raise Error(f"{what} got an array with masked elements. Give them values with .filled() first.")
    try:
        foreign = hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray)
        array = np.from_dlpack(data) if foreign else np.asarray(data)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise Error(f"{what} needs an array of numbers on the host: {error}") from None
    if _name(array.dtype) not in BY_NAME:
        raise Error(f"{what} needs an array of real numbers, but got {type(data).__name__} of {array.dtype}.")
    return array
