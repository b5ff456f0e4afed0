"""Joining tensors end to end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from axfuse.graph.axes import Axes, suggestion
from axfuse.graph.dtypes import promote
from axfuse.graph.errors import AxisError
from axfuse.graph.index import counters
from axfuse.graph.lengths import Size
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.views import align, broadcast, view
from axfuse.graph.tensor import Op, Tensor, check_tensors

_WIDEST = 16  # more parts are joined as a tree, so that no kernel runs out of arguments


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor:
        part = node.inputs[position]
        index = list(counters(part.axes.extents))
        index[self.axis] += _total(node.inputs[:position], self.axis)
        return view(upstream, part.axes, index)


def concat(parts: Sequence[Tensor], over: str) -> Tensor:
    """`parts` end to end along `over`, in the axis order of the first."""
    parts = list(parts)
    if not parts:
        raise AxisError("cannot concatenate no tensors.")
    check_tensors("concatenate", *parts)
    first = parts[0].axes
    axis = first.position(over, "concatenate along")
    dtype = promote(part.dtype for part in parts)
    for number, part in enumerate(parts):
        if set(part.axes.names) != set(first.names):
            hint = suggestion(part.axes.without(first.names).names, first.names)
            raise AxisError(f"cannot concatenate {first} and {part.axes}: they need the same axis names.{hint}")
        parts[number] = align(cast(part, dtype), first.resized({over: part.axes[over].extent}), "concatenate")
    while len(parts) > 1:
        runs = [parts[start : start + _WIDEST] for start in range(0, len(parts), _WIDEST)]
        parts = [Tensor(Concat(axis), run, first.resized({over: _total(run, axis)}), dtype) for run in runs]
    return parts[0]


def stack(parts: Sequence[Tensor], name: str) -> Tensor:
    """`parts` along a new first axis `name`."""
    check_tensors("stack", *parts)
    return concat([broadcast(part, Axes([*Axes({name: 1}), *part.axes])) for part in parts], name)


def _total(parts: Sequence[Tensor], axis: int) -> Size:
    return sum(part.axes[axis].extent for part in parts)
