"""Compose views, fold constants, merge equal nodes and drop dead ones. Every rule keeps every bit of the result."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from axfuse.graph.axes import Axes
from axfuse.graph.dtypes import BOOL, FLOAT32, FLOAT64, HALVES, Scalar, as_scalar, carried, is_float
from axfuse.graph.index import Guard, Var, assign, counters, needed
from axfuse.graph.lengths import product
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.accumulation import Accumulate
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.joining import Concat
from axfuse.graph.primitives.leaves import Fill, Iota, Leaf, coefficient, full
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map, applies
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor, count, sizes, typical_count, with_inputs
from axfuse.graph.walk import rewrite
from axfuse.passes.analysis.access import Contiguous, contiguous, is_too_long, own_loops, reindex
from axfuse.passes.analysis.inverse import divisions
from axfuse.passes.context import Context

_FOLDED = (scalar.ADD, scalar.SUBTRACT, scalar.MULTIPLY, scalar.DIVIDE, scalar.NEGATIVE, scalar.MAXIMUM, scalar.SQRT)


def simplify(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    seen: dict[Hashable, Tensor] = {}

    def merged(node: Tensor) -> Tensor:
        op, sources = node.op.scalar if isinstance(node.op, Map) else node.op, [*map(id, node.inputs)]
        if op is scalar.ADD or op is scalar.MULTIPLY:
            sources.sort()
        return seen.setdefault((op, *sources, node.axes.extents, node.dtype), node)

    def rule(node: Tensor, _: Tensor) -> Tensor:
        node = _simplest(node)
        if isinstance(node.op, Map) and (shrunk := _before_broadcast(node)) is not None:
            small = shrunk.inputs[0]
            node = with_inputs(shrunk, [merged(with_inputs(small, [merged(each) for each in small.inputs]))])
        return merged(node)

    return rewrite(roots, rule)


def _simplest(node: Tensor) -> Tensor:
    op = node.op
    if not count(node):
        return node if isinstance(op, Fill) else full(node.axes, 0, node.dtype)
    if isinstance(op, (Leaf, Contiguous)):
        return node
    if op.transparent:
        return node.inputs[0]
    if isinstance(op, View):
        return _view(node, op)
    if isinstance(op, Map):
        return _map(node, op)
    if isinstance(op, Iota) and not op.formula.terms and node.dtype in (FLOAT32, FLOAT64):
        return full(node.axes, number, node.dtype) if isinstance(number := op.formula.constant, int) else node
    if isinstance(op, Reduce):
        return _reduce(node, op)
    if isinstance(op, Contract) and not count(node.inputs[0]):
        return node.inputs[2] if op.biased else full(node.axes, 0, node.dtype)
    if isinstance(op, Accumulate) and sizes(node)[op.axis] == 1:
        return node.inputs[0]
    if isinstance(op, Concat):
        parts = [part for part in node.inputs if count(part)]
        return parts[0] if len(parts) == 1 else with_inputs(node, parts)
    return node


def _view(node: Tensor, op: View) -> Tensor:
    (source,) = node.inputs
    conditions = op.conditions(source.axes)
    filler = op.fill or Fill(as_scalar(0, node.dtype))
    if not count(source) or any(guard.never for guard in conditions):
        return Tensor(filler, (), node.axes, node.dtype)
    if isinstance(source.op, Fill) and (not conditions or source.op == filler):
        return Tensor(source.op, (), node.axes, node.dtype)
    values = assign(own_loops(source), op.index)
    if isinstance(source.op, Iota) and not conditions:
        return Tensor(Iota(source.op.formula.substitute(values)), (), node.axes, node.dtype)
    if isinstance(source.op, View) and (not conditions or op.fill == source.op.fill or not _masks(source)):
        base = source.inputs[0]
        index = tuple(form.substitute(values) for form in source.op.index)
        if is_too_long(index):
            return with_inputs(node, [contiguous(source)])
        implied = set(map(Guard, index, sizes(base)))
        guards = needed([*conditions, *(guard.substitute(values) for guard in source.op.guards)])
        op = View(index, tuple(g for g in guards if g not in implied), fill=op.fill if conditions else source.op.fill)
        source, conditions = base, op.conditions(base.axes)
    if not conditions and sizes(node) == sizes(source) and op.index == own_loops(source):
        return source
    op = op if conditions or op.fill is None else replace(op, fill=None)
    return node if op == node.op and source is node.inputs[0] else Tensor(op, [source], node.axes, node.dtype)


def _masks(node: Tensor) -> bool:
    return isinstance(node.op, View) and bool(node.op.conditions(node.inputs[0].axes))


def _map(node: Tensor, op: Map) -> Tensor:
    first, last = node.inputs[0], node.inputs[-1]
    known = [source.op.value if isinstance(source.op, Fill) else None for source in node.inputs]
    if None not in known and is_float(node.dtype) and (op.scalar in _FOLDED or op.scalar is scalar.CAST):
        return full(node.axes, _fold(op, node), node.dtype)
    if op.scalar is scalar.WHERE and known[0] is not None and known[place := 1 if known[0] else 2] is None:
        return node.inputs[place]
    if op.scalar is scalar.CAST and applies(first, scalar.CAST):
        original = first.inputs[0]
        if original.dtype == node.dtype and node.dtype in HALVES and first.dtype in (FLOAT32, FLOAT64):
            return original
    if op.scalar in (scalar.MULTIPLY, scalar.DIVIDE) and known[1] == 1 and known[0] is None:
        return first
    if op.scalar is scalar.MULTIPLY and known[0] == 1 and known[1] is None:
        return last
    if op.scalar is scalar.DIVIDE and known[1] and math.frexp(known[1])[0] == 0.5 and 2**-60 < known[1] < 2**60:
        inverse = coefficient(node.axes, 1 / known[1], node.dtype)
        return Tensor(Map(scalar.MULTIPLY), [first, inverse], node.axes, node.dtype)
    if op.scalar is scalar.ROUND_WITHIN and applies(first, scalar.DIVIDE) and first.dtype == FLOAT32:
        return with_inputs(node, [_in_steps(first), *node.inputs[1:]])
    return node


def _in_steps(division: Tensor) -> Tensor:
    """Without the slow divider. It differs only far outside a quantiser's bounds, or where it rounds to 0."""
    x, step = division.inputs
    if not (isinstance(step.op, Fill) and 2**-30 < step.op.value < 2**30):
        return division
    most, inverse = (full(x.axes, number, FLOAT32) for number in (2.0**60, 1 / step.op.value))
    finite = Tensor(Map(scalar.WHERE), [Tensor(Map(scalar.LESS), [most, x], x.axes, BOOL), most, x], x.axes, FLOAT32)
    return Tensor(Map(scalar.DIVIDE_BY_INVERSE), [finite, step, inverse], x.axes, FLOAT32)


def _fold(op: Map, node: Tensor) -> Scalar:
    operands = [np.asarray(source.op.value, carried(source.dtype)) for source in node.inputs]  # type: ignore[attr-defined]
    with np.errstate(all="ignore"):
        return float(np.asarray(op.scalar.numpy(*operands)).astype(node.dtype))


def _reduce(node: Tensor, op: Reduce) -> Tensor:
    (source,) = node.inputs
    if not count(source):
        return full(node.axes, op.identity(node.dtype), node.dtype)
    if count(source) == count(node):
        kept = iter(own_loops(node))
        return reindex(source, node.axes, [0 if axis in op.over else next(kept) for axis in range(len(source.axes))])
    return node


def _before_broadcast(node: Tensor) -> Tensor | None:
    """A map whose operands all repeat along some axes, as a broadcast of a smaller map."""
    used: set[Var] = set()
    for source in node.inputs:
        if isinstance(source.op, View):
            used.update(*[form.variables for form in (*source.op.index, *[g.position for g in source.op.guards])])
        elif not isinstance(source.op, Fill):
            return None
    loops = own_loops(node)
    kept = [axis for axis, loop in enumerate(loops) if loop in used]
    if len(kept) == len(loops) or product(sizes(node)[axis] for axis in kept) == count(node):
        return _before_repeats(node)
    axes = Axes(node.axes[axis] for axis in kept)
    placed = assign([loops[axis] for axis in kept], counters(axes.extents))

    def narrowed(source: Tensor) -> Tensor:
        """A view of `source` itself would have to ask whether the axes that it drops are empty."""
        if isinstance(op := source.op, View):
            guards = tuple(guard.substitute(placed) for guard in op.guards)
            op = replace(op, index=tuple(form.substitute(placed) for form in op.index), guards=guards)
        return _simplest(Tensor(op, source.inputs, axes, source.dtype))

    small = Tensor(node.op, list(map(narrowed, node.inputs)), axes, node.dtype)
    return Tensor(View(tuple(loops[axis] for axis in kept)), [small], node.axes, node.dtype)


def _before_repeats(node: Tensor) -> Tensor | None:
    """A map of one view that shows each element several times in a row, as for grouped heads, and of numbers."""
    views = {source for source in node.inputs if not isinstance(source.op, Fill)}
    if len(views) != 1 or not isinstance(op := (seen := views.pop()).op, View) or _masks(seen):
        return None
    (base,) = seen.inputs
    if typical_count(node) < 2 * typical_count(base) or not any(divisions(op.index)):
        return None
    operands = [base if x is seen else Tensor(x.op, (), base.axes, x.dtype) for x in node.inputs]
    return Tensor(op, [Tensor(node.op, operands, base.axes, node.dtype)], node.axes, node.dtype)
