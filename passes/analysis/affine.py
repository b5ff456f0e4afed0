"""Seeing a value as small integers with a zero point, a scale and a shift, as quantised models spell theirs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from axfuse.graph.dtypes import FLOAT32, INT32
from axfuse.graph.index import Index, Var, assign
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.fields import Field
from axfuse.graph.primitives.leaves import Constant, Fill
from axfuse.graph.primitives.scalar import Map, applies
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor, typical_count
from axfuse.passes.analysis.access import access, own_loops

_MOST_STEPS = 16  # of a scale's formula that are looked into


class Affine(NamedTuple):
    """`(codes - zero) * scale + shift`. All have one shape."""

    codes: Tensor
    zero: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None

    @property
    def bits(self) -> int:
        op = access(self.codes).base.op
        return op.bits if isinstance(op, Field) and op.bits else 8

    @property
    def signed(self) -> bool:
        return self.codes.dtype.name == "int8"

    @property
    def lift(self) -> int:
        """What makes the codes count from 0 up. None is then more than twice this."""
        op = access(self.codes).base.op
        return 0 if not self.signed else 64 if isinstance(op, Constant) and op.has_reduced_range else 128

    @property
    def ranges(self) -> tuple[tuple[int, int], tuple[int, int]] | None:
        """Of the codes and of the zero point, if that is integers."""
        codes = (-128, 127) if self.signed else (0, 255)
        zero = (0, 0) if self.zero is None else whole_range(self.zero)
        return zero and (codes, zero)

    def moved(self, move: Callable[[Tensor], Tensor]) -> Affine:
        return Affine(move(self.codes), *(None if part is None else move(part) for part in self[1:]))


def is_byte(node: Tensor) -> bool:
    return node.dtype.kind in "iu" and node.dtype.itemsize == 1


def holds_codes(node: Tensor) -> bool:
    return bool(node.op.bits) if isinstance(node.op, Field) else is_byte(node)


def as_affine(node: Tensor) -> Affine | None:
    return _parsed(node, len(Affine._fields) - 1)


def _parsed(node: Tensor, parts: int) -> Affine | None:
    """With only the first `parts` of zero, scale and shift."""
    op = node.op
    if holds_codes(node):
        return Affine(node)
    if node.dtype not in (INT32, FLOAT32):
        return None
    if isinstance(op, View) and not op.conditions(node.inputs[0].axes):
        inner = _parsed(node.inputs[0], parts)
        return inner and inner.moved(lambda part: Tensor(op, [part], node.axes, part.dtype))
    if op.transparent or applies(node, scalar.CAST):
        exact = node.dtype == FLOAT32 or node.inputs[0].dtype != FLOAT32
        return _parsed(node.inputs[0], parts) if exact else None
    if not isinstance(op, Map) or len(node.inputs) != 2:
        return None
    a, b = node.inputs
    found: list[Affine] = []
    if op.scalar is scalar.SUBTRACT and parts >= 1 and (inner := _parsed(a, 0)):
        found.append(inner._replace(zero=b))
    elif node.dtype == FLOAT32:
        for x, other in ((a, b), (b, a)):
            if op.scalar is scalar.MULTIPLY and parts >= 2 and (inner := _parsed(x, 1)):
                found.append(inner._replace(scale=other))
            elif op.scalar is scalar.ADD and parts >= 3 and (inner := _parsed(x, 2)):
                found.append(inner._replace(shift=other))
            elif op.scalar is scalar.SUBTRACT and parts >= 3 and x is a and (inner := _parsed(x, 2)):
                found.append(inner._replace(shift=-other))
    return max(found, key=lambda each: typical_count(access(each.codes).base), default=None)


def whole_range(node: Tensor) -> tuple[int, int] | None:
    """The least and the greatest that a node can be, if it surely is integers, even if its type is a float."""
    op = node.op
    if isinstance(op, Fill):
        return (int(op.value), int(op.value)) if float(op.value).is_integer() and abs(op.value) < 2**24 else None
    if isinstance(op, Field) and op.bits:
        return 0, 2**op.bits - 1
    own = (int(np.iinfo(node.dtype).min), int(np.iinfo(node.dtype).max)) if node.dtype.kind in "iu" else None
    if (
        op.transparent
        or applies(node, scalar.CAST)
        or (isinstance(op, View) and not op.conditions(node.inputs[0].axes))
    ):
        found = whole_range(node.inputs[0])
    elif applies(node, scalar.ADD) and isinstance(access(node.inputs[1]).base.op, Fill):
        a, b = map(whole_range, node.inputs)
        found = a and b and (a[0] + b[0], a[1] + b[1])
    else:
        return own
    low, high = own or (-256, 256)  # every float type holds these
    return found if found and low <= found[0] and found[1] <= high else own


def sources(node: Tensor, at: Sequence[Index], steps: int = _MOST_STEPS) -> Iterator[tuple[Tensor, Sequence[Index]]]:
    """What `node` is computed from at the position `at`, beneath maps and views, and the forms that decide where."""
    op = node.op
    if isinstance(op, Map) and steps:
        for x in node.inputs:
            yield from sources(x, at, steps // len(node.inputs))
    elif isinstance(op, View) and not op.conditions(node.inputs[0].axes):
        here = assign(own_loops(node), at)
        yield from sources(node.inputs[0], [form.substitute(here) for form in op.index], steps)
    elif not isinstance(op, Fill):
        yield node, at


def varies_with(node: Tensor | None, at: Sequence[Index]) -> frozenset[Var]:
    """The variables of `at` on which the value of `node` may depend."""
    found = () if node is None else sources(node, at)
    return frozenset().union(*(form.variables for _, forms in found for form in forms))
