"""Converters for sequences, which are lists of tensors while importing, and for optionals, which may be None."""

from __future__ import annotations

from collections.abc import Sized
from typing import TypeVar

import axfuse as af
from axfuse._assumptions import fixed, is_at_least
from axfuse._positional import axis_at
from axfuse.graph.lengths import ceil_div
from axfuse.graph.tensor import Tensor
from axfuse.onnx.ops.shapes import concat, pieces
from axfuse.onnx.ops.stacks import Stacked, stack
from axfuse.onnx.registry import Call, Value, converts

Item = TypeVar("Item")


def place_in(sequence: Sized, place: int, past_end: bool = False) -> int:
    if not -len(sequence) <= place < len(sequence) + past_end:
        raise af.Error(f"position {place} is out of range in a sequence of {len(sequence)}.")
    return place + len(sequence) if place < 0 else place


def inserted(sequence: list[Item], item: Item, at: int | None) -> list[Item]:
    place = len(sequence) if at is None else place_in(sequence, at, past_end=True)
    return [*sequence[:place], item, *sequence[place:]]


def erased(sequence: list[Item], at: int | None) -> list[Item]:
    place = place_in(sequence, -1 if at is None else at)
    return sequence[:place] + sequence[place + 1 :]


@converts("SequenceConstruct", "SequenceEmpty")
def _construct(call: Call, *items: Tensor, dtype: int | None = None) -> list[Tensor]:
    return list(items)


@converts("SequenceLength")
def _length(call: Call, sequence: list[Tensor]) -> Tensor:
    return af.full((), len(sequence), "int64")


@converts("SequenceAt")
def _at(call: Call, sequence: list[Tensor], position: Tensor) -> Tensor:
    return sequence[place_in(sequence, call.integer(position))]


@converts("SequenceInsert")
def _insert(call: Call, sequence: list[Tensor], item: Tensor, position: Tensor | None = None) -> list[Tensor]:
    return inserted(sequence, item, None if position is None else call.integer(position))


@converts("SequenceErase")
def _erase(call: Call, sequence: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    return erased(sequence, None if position is None else call.integer(position))


@converts("SplitToSequence")
def _split(call: Call, x: Tensor, split: Tensor | None = None, *, axis: int, keepdims: int) -> list[Tensor]:
    along = axis_at(x, axis)
    if split is not None and split.axes:
        return pieces(x, along, call.extents(split))
    (each,) = [1] if split is None else call.numbers(split)
    if not is_at_least(each, 1):
        raise af.Error(f"cannot split into pieces of length {fixed(each)}.")
    call.reserve(count := fixed(ceil_div(along.extent, each)))
    if split is None and not keepdims:
        return [x[{along.name: place}] for place in range(count)]
    return pieces(x, along, [each] * (count - 1) + [along.extent - each * (count - 1)] * (count > 0))


@converts("ConcatFromSequence")
def _concat(call: Call, sequence: list[Tensor] | Stacked, *, axis: int, new_axis: int) -> Tensor:
    if isinstance(sequence, Stacked):
        return sequence.joined(axis, bool(new_axis))
    return stack(sequence, axis) if new_axis else concat(call, *sequence, axis=axis)


@converts("Optional")
def _optional(call: Call, value: Value = None, *, type: object = None) -> Value:
    return value


@converts("OptionalHasElement")
def _has_element(call: Call, value: Value = None) -> Tensor:
    return af.full((), value is not None, "bool")


@converts("OptionalGetElement")
def _get_element(call: Call, value: Value) -> Value:
    if value is None:
        raise af.Error("its input has no value.")
    return value
