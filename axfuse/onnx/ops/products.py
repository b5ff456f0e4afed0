"""Converters for matrix products."""

from __future__ import annotations

from collections import Counter

import axfuse as af
from axfuse._positional import broadcast_extents, expand, make_axes, named, transpose, with_units
from axfuse.graph.axes import Requirement
from axfuse.graph.dtypes import carried
from axfuse.graph.lengths import Size
from axfuse.graph.primitives.elementwise import narrow, widen
from axfuse.graph.primitives.leaves import formula
from axfuse.graph.primitives.views import positions, view, view_by_name
from axfuse.graph.tensor import Tensor
from axfuse.onnx.ops.arithmetic import as_real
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


def scaled_product(call: Call, a: Tensor, b: Tensor, alpha: float) -> Tensor:
    """`alpha` times the product, in a type in which the product alone does not overflow or lose digits."""
    return matmul(call, a, b) if alpha == 1 else matmul(call, as_real(a), as_real(b)) * alpha


@converts("Gemm")
def gemm(
    call: Call,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    left, right = swap_last(a) if transA else a, swap_last(b) if transB else b
    if c is None or beta == 0:
        return scaled_product(call, left, right, alpha).astype(a.dtype)
    if beta != 1:
        left, right, c = as_real(left), as_real(right), as_real(c) * beta
    y = scaled_product(call, left, right, alpha)
    return (y + expand(c, y.axes)).astype(a.dtype)


@converts("Det")
def _determinant(call: Call, x: Tensor) -> Tensor:
    """Gaussian elimination. Each pivot is the greatest entry that is left, so a pivot of 0 comes last, and the
    gradient is right at a singular matrix too.
    """
    matrix = widen(named(x, [*"B" * (len(x.axes) - 2), "R", "C"]))
    size = matrix.axes["R"].extent
    message = "a determinant needs square matrices, but got {left} rows and {right} columns."
    square = Requirement(size, matrix.axes["C"].extent, message)
    matrix = view_by_name(matrix, matrix.axes.resized({"C": size}), {}, requirements=[square])
    rows, columns, batch = af.iota(matrix.axes, "R"), af.iota(matrix.axes, "C"), matrix.axes[:-2]

    def eliminate(state: tuple[Tensor, Tensor], turn: Tensor) -> tuple[tuple[Tensor, Tensor], None]:
        rest, result = state
        best = af.argmax(af.where((rows >= turn) & (columns >= turn), af.abs(rest), -1), ("R", "C"))
        row, column = best // formula(size, (), best.dtype), best % formula(size, (), best.dtype)
        rest = _exchanged(_exchanged(rest, turn, row, "R"), turn, column, "C")
        top, side = af.take(rest, turn, "R"), af.take(rest, turn, "C")
        pivot = af.take(top, turn, "C")
        below = rest - af.broadcast(side / af.where(pivot == 0, 1, pivot), rest.axes) * top
        rest = af.where((rows > turn) & (columns > turn), below, 0).order(matrix.axes.names)
        return (rest, result * af.where((row == turn) == (column == turn), pivot, -pivot)), None

    (_, result), _ = af.scan(eliminate, (matrix, af.full(batch, 1, matrix.dtype)), af.iota({"T": size}, "T"), "T")
    return named(narrow(result, x), x.axes.names[:-2])


def _exchanged(x: Tensor, first: Tensor, second: Tensor, along: str) -> Tensor:
    place = af.iota(x.axes, along)
    return af.where(place == first, af.take(x, second, along), af.where(place == second, af.take(x, first, along), x))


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
    dtype = operands[0].dtype
    one_step = len(operands) == 2 and all(set(terms[0]) & set(terms[1]) >= set(term) - set(wanted) for term in terms)
    partial_type = dtype if one_step else carried(dtype)
    result, *rest = (_labelled(x.astype(partial_type), term, lengths) for x, term in zip(operands, terms))
    while rest:
        other = rest.pop(0)
        later = {*wanted, *(name for x in rest for name in x.axes.names)}
        result, other = (
            _sum_unless(result, {*later, *other.axes.names}),
            _sum_unless(other, {*later, *result.axes.names}),
        )
        result = af.dot(result, other, result.axes.without(later).names)
    return _sum_unless(result, set(wanted)).order(wanted).astype(dtype)


def _labels(term: str, spread: int) -> list[str]:
    """A label for each axis. Those under "..." are numbered from the right, as they broadcast."""
    before, dots, after = term.partition("...")
    if not (before + after + "a").isalpha():
        raise af.Error(f'"{term}" is not a term of an equation.')
    return [*before, *(f"B{number}" for number in range(spread if dots else 0, 0, -1)), *after]


def _labelled(x: Tensor, labels: list[str], lengths: dict[str, Size]) -> Tensor:
    """`x` with its labels as names. A label that repeats reads the diagonal."""
    axes = af.Axes({label: lengths[label] for label in labels})
    at = positions(axes)
    whole = expand(x, make_axes(x.axes.names, [lengths[label] for label in labels]))
    return view(whole, axes, [at[label] for label in labels])


def _sum_unless(x: Tensor, kept: set[str]) -> Tensor:
    return af.sum(x, x.axes.without(kept).names)
