"""Converters for ops that make a tensor from shapes and attributes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import axfuse as af
from axfuse._assumptions import fixed, greater
from axfuse._positional import axis_at, expand, leaf, make_axes, position, scalar, usual_names
from axfuse.graph.dtypes import INT64, carried, is_float
from axfuse.graph.lengths import Length, Size, product
from axfuse.graph.primitives.leaves import formula
from axfuse.graph.tensor import Tensor
from axfuse.onnx.reading import element_type
from axfuse.onnx.registry import Call, converts


@converts("Constant")
def _constant(
    call: Call,
    *,
    value: Tensor | None = None,
    sparse_value: Tensor | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Tensor:
    numbers = [(value_float, "float32"), (value_floats, "float32"), (value_int, "int64"), (value_ints, "int64")]
    given = [value, sparse_value, *(leaf(np.array(each, dtype)) for each, dtype in numbers if each is not None)]
    (found,) = (each for each in given if each is not None)
    return found


@converts("Shape")
def _shape(call: Call, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    extents = x.axes.extents[start:end]
    if all(isinstance(extent, int) for extent in extents):
        return leaf(np.array(extents, INT64))
    return af.concat([formula(extent, {"C": 1}, INT64) for extent in extents], "C")


@converts("Size")
def _size(call: Call, x: Tensor) -> Tensor:
    return formula(product(x.axes.extents), (), INT64)


@converts("ConstantOfShape")
def _constant_of_shape(call: Call, shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    extents = call.extents(shape)
    one = af.full((), 0) if value is None else call.folder.simplify(scalar(value))
    return expand(one, make_axes(usual_names(len(extents)), extents))


@converts("Range")
def _range(call: Call, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    if (step := call.numbers(delta)[0]) == 0:
        raise af.Error("its step is 0.")
    first, last = (call.folder.formulas(each) for each in (start, limit))
    if first is not None and last is not None and (count := _steps(first.item(), last.item(), step)) is not None:
        count = greater(count, 0)
    else:
        span = (scalar(limit) - scalar(start)).astype(carried(start.dtype))
        step = fixed(step) if isinstance(step, Length) else step
        steps = af.ceil(span / step) if is_float(start.dtype) else -(-span // step)
        count = call.folder.length(af.maximum(steps, 0).astype(INT64))
    wide = carried(start.dtype)
    positions = af.iota({"T": count}, "T", wide)
    return (positions * scalar(delta).astype(wide) + scalar(start).astype(wide)).astype(start.dtype)


def _steps(first: Any, last: Any, step: Any) -> Size | None:
    """None if a fraction meets an open length."""
    numbers = [each for each in (first, last, step) if not isinstance(each, Length)]
    if any(number % 1 for number in numbers):
        return math.ceil((last - first) / step) if len(numbers) == 3 else None
    first, last, step = (each if isinstance(each, Length) else int(each) for each in (first, last, step))
    span: Size = last - first if fixed(step) > 0 else first - last
    return (span + abs(fixed(step)) - 1) // abs(fixed(step))


@converts("EyeLike")
def _eye_like(call: Call, x: Tensor, *, k: int, dtype: int | None = None) -> Tensor:
    rows, columns = (af.iota(x.axes, name, INT64) for name in x.axes.names)
    return (columns - rows == k).astype(element_type(dtype) if dtype else x.dtype)


@converts("Trilu", "com.microsoft.Trilu")
def _trilu(call: Call, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    rows, columns = (af.iota(x.axes[-2:], axis_at(x, axis).name) for axis in (-2, -1))
    diagonal = 0 if k is None else scalar(k)
    return af.where(columns - rows >= diagonal if upper else columns - rows <= diagonal, x, False)


@converts("OneHot")
def _one_hot(call: Call, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int) -> Tensor:
    (classes,) = call.extents(depth)
    place, name = position(axis, len(indices.axes) + 1), indices.axes.fresh_name("K")
    axes = af.Axes([*indices.axes[:place], *af.Axes({name: classes}), *indices.axes[place:]])
    indices = indices.astype(INT64)
    if call.opset >= 11:
        indices = af.where(indices < 0, indices + formula(classes, (), INT64), indices)
    off, on = (values[{values.axes[0].name: entry}] for entry in (0, 1))
    return af.where(af.iota(axes, name) == indices, on, off)
