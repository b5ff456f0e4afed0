"""`debug_print`: values from inside a graph, shown after each call."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from axfuse.graph.axes import Axes
from axfuse.graph.tensor import Op, Tensor, check_tensors


@dataclass(frozen=True)
class Print(Op):
    """Its input. A computation that holds this op has that input as a further output, which it prints."""

    title: str
    transparent = True

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor:
        return upstream


def debug_print(x: Tensor, label: str | None = None) -> Tensor:
    """`x` itself. Each call that uses the result also prints its values, under `label` or else the name of its op."""
    check_tensors("print", x)
    return Tensor(Print(x.op.label if label is None else str(label)), [x], x.axes, x.dtype)


def show(node: Tensor, values: Any) -> None:
    """Print the values of a `Print` node, which may be in a device's memory."""
    assert isinstance(node.op, Print)
    array = np.asarray(values.get() if hasattr(values, "get") else values)
    axes = Axes(dict(zip(node.axes.names, array.shape)))
    print(f"{node.origin.describe(node.op.title)}, {node.dtype} {axes}:\n{array}")
