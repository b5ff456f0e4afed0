"""Converters for matrix products."""

from __future__ import annotations

from collections import Counter

import axfuse as af
from axfuse._positional import broadcast_extents, expand, fixed, make_axes, named, transpose, with_units
from axfuse.graph.index import IndexLike
from axfuse.graph.primitives.elementwise import narrow, widen
from axfuse.graph.primitives.views import positions, view
from axfuse.graph.tensor import Tensor
from axfuse.onnx.registry import Call, converts


@converts("MatMul")
def matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    """A batch axis of length 1 is dropped, not broadcast, so a weight stays one matrix."""
    rank = max(len(a.axes), len(b.axes), 2)
    batch = [f"B{number}" for number in range(rank - 2)]
    left = named(a, [*batch, "M", "K"][-len(a.axes) :])
    right = named(b, [*batch, "K", "N"][-len(b.axes) :] if len(b.axes) > 1 else "K")
    names = [*batch, *"M" * (len(a.axes) > 1), *"N" * (len(b.axes) > 1)]
    product = af.dot(_without_units(left, batch), _without_units(right, batch), "K")
    outer = (a if len(a.axes) == rank else b).axes.names[:-2]
    labels = [*outer, *a.axes.names[-2:-1], *(b.axes.names[-1:] if len(b.axes) > 1 else ())]
    return named(with_units(product, make_axes(names, [1] * len(names))), labels)


def _without_units(x: Tensor, names: list[str]) -> Tensor:
    units = {axis.name: 0 for axis in x.axes if axis.name in names and axis.extent == 1}
    return x[units] if units else x


def swap_last(x: Tensor) -> Tensor:
    return transpose(x, [*range(len(x.axes) - 2), -1, -2]) if len(x.axes) > 1 else x


@converts("Gemm")
def _gemm(
    call: Call, a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    y = matmul(call, swap_last(a) if transA else a, swap_last(b) if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        y = y + expand(c if beta == 1 else c * beta, y.axes)
    return y.astype(a.dtype)


@converts("Det")
def _determinant(call: Call, x: Tensor) -> Tensor:
    """Gaussian elimination, with the greatest entry of each column as its pivot."""
    rest = widen(named(x, [*"B" * (len(x.axes) - 2), "R", "C"]))
    size = fixed(rest.axes["R"].extent)
    if rest.axes["C"].extent != size:
        raise af.AxisError(f"a determinant needs square matrices, but got the shape {x.shape}.")
    call.reserve(size * 10)
    result = af.full(rest.axes[:-2], 1, rest.dtype)
    for _ in range(size):
        best = af.argmax(af.abs(rest[{"C": 0}]), "R")
        top = af.take(rest, best, "R")
        pivot = top[{"C": 0}]
        result = result * af.where(best == 0, pivot, -pivot)
        below = af.where(af.iota(rest.axes, "R") == best, rest[{"R": 0}], rest)[{"R": slice(1, None)}]
        factors = below[{"C": 0}] / af.where(pivot == 0, 1, pivot)
        rest = (below - af.broadcast(factors, below.axes) * top)[{"C": slice(1, None)}]
    return named(narrow(result, x), x.axes.names[:-2])


@converts("Einsum")
def _einsum(call: Call, *operands: Tensor, equation: str) -> Tensor:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_labels(term, len(x.axes) - len(term) + 3) for term, x in zip(left.split(","), operands, strict=True)]
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    wanted = _labels(right, sum(not label.isalpha() for label in counts))
    lengths = {
        label: broadcast_extents(
            [n] for term, x in zip(terms, operands) for own, n in zip(term, x.axes.extents) if own == label
        )[0]
        for label in counts
    }
    result, *rest = (_labelled(x, term, lengths) for x, term in zip(operands, terms))
    while rest:
        other = rest.pop(0)
        later = {*wanted, *(name for x in rest for name in x.axes.names)}
        result, other = (
            _sum_unless(result, {*later, *other.axes.names}),
            _sum_unless(other, {*later, *result.axes.names}),
        )
        result = af.dot(result, other, result.axes.without(later).names)
    return _sum_unless(result, set(wanted)).order(wanted)


def _labels(term: str, spread: int) -> list[str]:
    """A label for each axis. Those under "..." are numbered from the right, as they broadcast."""
    before, dots, after = term.partition("...")
    if not (before + after + "a").isalpha():
        raise af.Error(f'"{term}" is not a term of an equation.')
    return [*before, *(f"B{number}" for number in range(spread if dots else 0, 0, -1)), *after]


def _labelled(x: Tensor, labels: list[str], lengths: dict[str, IndexLike]) -> Tensor:
    """`x` with its labels as names. A label that repeats reads the diagonal."""
    axes = af.Axes({label: lengths[label] for label in labels})
    at = positions(axes)
    whole = expand(x, make_axes(x.axes.names, [lengths[label] for label in labels]))
    return view(whole, axes, [at[label] for label in labels])


def _sum_unless(x: Tensor, kept: set[str]) -> Tensor:
    return af.sum(x, x.axes.without(kept).names)
