"""Quantised weights: constants that read as float32, and are decoded from their bytes wherever they are read."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from axfuse.graph.axes import Axes, AxisNames, as_names, numbered, suggestion
from axfuse.graph.dtypes import FLOAT16, FLOAT32, INT32, as_dtype
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.index import Index, IndexLike, counters, flatten
from axfuse.graph.ops.bits import float_values
from axfuse.graph.ops.block_formats import FORMATS, Format, Numbers, encode
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.elementwise import apply, cast
from axfuse.graph.primitives.fields import field
from axfuse.graph.primitives.leaves import Constant, formula, full
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.views import order, view
from axfuse.graph.tensor import Operand, Tensor, fixed_shape, sizes

_AT_ONCE = 2**18  # weights that are rounded together, which bounds the memory that it takes


def rounded_within(x: Tensor, low: Operand, high: Operand) -> Tensor:
    """The int32 nearest to the float32 `x`, between whole bounds below 2 ** 22. It is cheaper than a conversion."""
    held = apply(scalar.ROUND_WITHIN, x, low, high)
    return cast(Tensor(held.op, held.inputs, held.axes, as_dtype("uint32")), INT32)


def quantize(array: Any, axes: AxisNames, over: str, format: str, name: str | None = None) -> Tensor:
    """`array` as a constant that reads as float32, and is stored in blocks along `over`, such as "q4_0"."""
    array, row = np.asarray(array), _format(format)
    names = _names(axes, array, over)
    last = np.moveaxis(array, names.index(over), -1)
    if last.shape[-1] % row.length:
        raise AxisError(f'{format} has blocks of {row.length}, but "{over}" has length {last.shape[-1]}.')
    values = last.reshape(-1, row.length)
    blocks, step = np.empty((len(values), row.size), np.uint8), _AT_ONCE // row.length
    try:
        with np.errstate(over="raise", invalid="raise"):
            for start in range(0, len(values), step):
                some = np.asarray_chkfinite(values[start : start + step].astype(np.float32))
                blocks[start : start + step] = encode(some, row)
    except (FloatingPointError, ValueError):
        raise Error(f"{format} needs finite numbers, small enough for a scale in float16.") from None
    blocks.flags.writeable = False
    blocks = blocks.reshape(*last.shape[:-1], last.shape[-1] // row.length * row.size)
    return order(quantized(blocks, [*(each for each in names if each != over), over], over, format, name), names)


def quantized(blocks: np.ndarray, axes: AxisNames, over: str, format: str, name: str | None = None) -> Tensor:
    """The constant whose bytes are `blocks`, with the blocks along the last axis, as a GGUF file holds them.

    A read-only array, such as a mapped file, is not copied.
    """
    blocks, row = np.asarray(blocks), _format(format)
    names = _names(axes, blocks, over)
    if blocks.dtype != np.uint8 or names[-1] != over or blocks.shape[-1] % row.size:
        raise Error(
            f'{format} needs uint8 with whole blocks of {row.size} bytes along the last axis, which is "{over}", '
            f"but got {blocks.dtype} of shape {blocks.shape} with the axes {names}."
        )
    if blocks.flags.writeable or not blocks.flags.c_contiguous:
        blocks = blocks.copy()
        blocks.flags.writeable = False
    *outer, size = blocks.shape
    matrix = _Blocks(blocks.reshape(math.prod(outer), size), row, name).weights()
    named = Axes(dict(zip(names, (*outer, sizes(matrix)[1]))))
    *at, along = counters(named.extents)
    return view(matrix, named, [flatten(at, outer), along])


def packed_codes(data: Tensor, bits: int, length: int) -> Tensor:
    """The first `length` codes along the last axis of the bytes `data`, lowest bits first, as int32 from 0 up.

    `bits` divides 8. A weight that is spelt `(codes - zero) * scale` stays packed.
    """
    axes = data.axes.resized({data.axes.names[-1]: length})
    *at, along = counters(axes.extents)
    return field(bits_of(view(data, axes, [*at, along * bits // 8]), along * bits % 8, bits), bits)


def bits_of(numbers: Tensor, shift: IndexLike, bits: int) -> Tensor:
    """`bits` bits of each number, from `shift` up, which is a form over their positions."""
    shifted = _integer_op(scalar.RIGHT_SHIFT, cast(numbers, INT32), formula(shift, numbers.axes))
    return _integer_op(scalar.AND, shifted, full(numbers.axes, 2**bits - 1, INT32))


def shifted_left(numbers: Tensor, shift: IndexLike) -> Tensor:
    return _integer_op(scalar.LEFT_SHIFT, numbers, formula(shift, numbers.axes))


def _integer_op(op: scalar.ScalarOp, a: Tensor, b: Tensor) -> Tensor:
    """Without the checks of a shift's count that the operators add."""
    return Tensor(Map(op), [a, b], a.axes, INT32)


class _Blocks:
    """A matrix with whole blocks in each row."""

    def __init__(self, data: np.ndarray, format: Format, name: str | None) -> None:
        self._format, self._rows = format, len(data)
        self._length = data.shape[1] // format.size * format.length
        self._bytes = Tensor(Constant(name, data), (), numbered(data.shape), data.dtype)

    def weights(self) -> Tensor:
        format = self._format
        codes = self._numbers(format.codes)
        codes = field(codes ^ format.zero if format.codes.signed else codes, format.codes.bits)
        weights = cast(codes - format.zero if format.zero else codes, FLOAT32)
        weights = weights * self._factor(format.scale, format.sub_scales)
        if format.minimum is None:
            return weights
        minimum = self._factor(format.minimum, format.sub_minima)
        return weights - minimum if format.sub_minima else weights + minimum

    def _positions(self, span: int) -> tuple[Axes, Index, Index, Index]:
        """The axes of one value for each `span` weights, its row, its block, and its number in that."""
        axes = numbered([self._rows, self._length // span])
        row, along = counters(axes.extents)
        return axes, row, along // (self._format.length // span), along % (self._format.length // span)

    def _numbers(self, numbers: Numbers) -> Tensor:
        axes, row, block, number = self._positions(numbers.span)
        parts, low = [], 0
        for piece in numbers.pieces:
            byte, shift = piece.place(number)
            part = bits_of(view(self._bytes, axes, [row, block * self._format.size + byte]), shift, piece.bits)
            parts.append(shifted_left(part, low) if low else part)
            low += piece.bits
        return sum(parts[1:], parts[0])

    def _factor(self, start: int, numbers: Numbers | None) -> Tensor:
        """A block's float16, times the small integers if there are any, at each weight."""
        axes, row, block, _ = self._positions(self._format.length)
        low, high = (cast(view(self._bytes, axes, [row, block * self._format.size + start + n]), INT32) for n in (0, 1))
        common = self._spread(field(cast(float_values(low + shifted_left(high, 8), FLOAT16), FLOAT16)))
        if numbers is None:
            return common
        return common * self._spread(field(cast(self._numbers(numbers), as_dtype("int8"))))

    def _spread(self, values: Tensor) -> Tensor:
        axes = numbered([self._rows, self._length])
        row, along = counters(axes.extents)
        span = self._length // max(fixed_shape(values)[1], 1)
        return view(cast(values, FLOAT32), axes, [row, along // max(span, 1)])


def _format(name: str) -> Format:
    if name not in (known := list(FORMATS)):
        raise Error(f'there is no format "{name}". There are: {", ".join(known)}.{suggestion([str(name)], known)}')
    return FORMATS[name]


def _names(axes: AxisNames, array: np.ndarray, over: str) -> tuple[str, ...]:
    names = as_names(axes)
    if len(names) != array.ndim:
        raise AxisError(f"a weight of shape {array.shape} needs {array.ndim} axis names, but got {names}.")
    Axes(dict(zip(names, array.shape))).position(over, "quantise along")
    return names
