"""A small constant matrix applied along one axis. Kernels unroll it, so each input is loaded once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from axfuse.graph.axes import numbered
from axfuse.graph.primitives import scalar
from axfuse.graph.tensor import Op, Tensor, sizes
from axfuse.passes.lowered.values import Apply, Literal, Value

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


def weighted_terms(weights: Sequence[float], terms: Sequence[Value]) -> Value:
    (weight, total), *rest = sorted((pair for pair in zip(weights, terms) if pair[0]), key=lambda pair: pair[0] != 1)
    dtype = total.dtype
    if weight != 1:
        total = Apply(dtype, (Literal(dtype, (), weight), total), scalar.MULTIPLY)
    for weight, term in rest:
        if abs(weight) == 1:
            total = Apply(dtype, (total, term), scalar.ADD if weight > 0 else scalar.SUBTRACT)
        else:
            total = Apply(dtype, (Literal(dtype, (), weight), term, total), scalar.FMA)
    return total
