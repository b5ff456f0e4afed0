"""The values that the host holds between the parts of a model, and its ops on sequences of them. Those only copy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from axfuse._positional import position
from axfuse.graph.errors import AxisError, Error
from axfuse.onnx.ops.sequences import erased, inserted, place_in
from axfuse.onnx.resident import Resident


class Held(NamedTuple):
    array: np.ndarray | Resident
    open_axes: frozenset[int] = frozenset()  # whose lengths may be others next time

    def number(self) -> int:
        found = np.asarray(self.array)
        if found.size != 1:
            raise Error(f"expected one number, but got {found.size}.")
        return int(found.item())


def joined(items: list[Held], *, axis: int, new_axis: int) -> Held:
    if not items:
        raise Error("its sequence is empty.")
    axis = position(axis, items[0].array.ndim + bool(new_axis))
    try:
        whole = (np.stack if new_axis else np.concatenate)([np.asarray(item.array) for item in items], axis)
    except ValueError as error:
        raise AxisError(f"its parts do not fit together ({error}).") from None
    others = (each + (bool(new_axis) and each >= axis) for item in items for each in item.open_axes)
    return Held(np.ascontiguousarray(whole), frozenset([axis, *others]))


def _split(x: Held, split: Held | None = None, *, axis: int, keepdims: int) -> list[Held]:
    whole, axis = np.asarray(x.array), position(axis, x.array.ndim)
    if split is None and not keepdims:
        open_axes = frozenset(each - (each > axis) for each in x.open_axes - {axis})
        return [Held(np.array(row, order="C"), open_axes) for row in np.moveaxis(whole, axis, 0)]
    if split is not None and split.array.ndim:
        lengths = np.asarray(split.array).tolist()
        if sum(lengths) != whole.shape[axis] or min(lengths, default=0) < 0:
            raise AxisError(f"cannot split a length of {whole.shape[axis]} into parts of {lengths}.")
    elif (each := 1 if split is None else split.number()) < 1:
        raise Error(f"cannot split into pieces of length {each}.")
    else:
        lengths = [each] * -(-whole.shape[axis] // each)
    open_axes = x.open_axes - {axis} if split is None else x.open_axes | {axis}
    return [Held(piece.copy(), open_axes) for piece in np.split(whole, np.cumsum(lengths, dtype=int), axis)[:-1]]


SEQUENCE_OPS: dict[str, Callable[..., Any]] = {
    "SequenceEmpty": lambda dtype=None: [],
    "SequenceConstruct": lambda *items: list(items),
    "SequenceLength": lambda items: Held(np.array(len(items), np.int64)),
    "SequenceAt": lambda items, at: items[place_in(items, at.number())],
    "SequenceInsert": lambda items, item, at=None: inserted(items, item, None if at is None else at.number()),
    "SequenceErase": lambda items, at=None: erased(items, None if at is None else at.number()),
    "SplitToSequence": _split,
    "ConcatFromSequence": joined,
}
