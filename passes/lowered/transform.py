"""A small constant matrix applied along one axis. Kernels unroll it, so each input is loaded once."""

from __future__ import annotations

from dataclasses import dataclass

from axfuse.graph.axes import numbered
from axfuse.graph.tensor import Op, Tensor, sizes

Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Transform(Op):
    """`result[..., i, ...] = sum(matrix[i][j] * x[..., j, ...])`."""

    matrix: Matrix
    axis: int
    purpose: str  # only equal purposes are merged: keeping a transform for the backward pass would cost memory


def transformed(x: Tensor, matrix: Matrix, axes: tuple[int, ...], purpose: str) -> Tensor:
    for axis in axes:
        lengths = [len(matrix) if place == axis else length for place, length in enumerate(sizes(x))]
        x = Tensor(Transform(matrix, axis, purpose), [x], numbered(lengths), x.dtype)
    return x
