"""Cut a long sum into parts that run side by side, and add the parts in a second step.

That fills the device when there are few results, keeps serial sums short enough for float32, and, unlike atomics,
gives the same bits on every run.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import FLOAT32, carried, is_float
from axfuse.graph.index import counters, flatten, unflatten
from axfuse.graph.lengths import Size, ceil_div, product, typical
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import BiasGradient, Contract
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map, applies
from axfuse.graph.primitives.views import View, view
from axfuse.graph.tensor import Tensor, count, sizes, typical_count, with_inputs, with_op
from axfuse.graph.walk import in_order, rewrite
from axfuse.passes.analysis.access import Access, Contiguous, access, own_loops
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.context import BEYOND_CACHE, Context
from axfuse.passes.layout.layouts import WORTH_A_COPY
from axfuse.passes.lowered.exchange import Exchange
from axfuse.passes.powers import power_below
from axfuse.passes.target import Target
from axfuse.passes.tiling.choice import choose_tile
from axfuse.passes.tiling.sum_parts import last_kept_axis, parts_of_sum, typical_lengths

_FEWEST_COLUMNS, _MOST_COLUMNS = 64, 4096  # for which a kernel that reduces rows can keep tallies
_SHORTEST_RUN, _LONGEST_RUN = 8, 256


def split_sums(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    partial_of: dict[Tensor, Tensor] = {}
    beside_rows = _beside_rows(in_order(roots), context.target)

    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        op = node.op
        if isinstance(op, Reduce):
            node = _in_runs_of_rows(node, context.target) if original in beside_rows else node
            return _split_reduce(node, context.target)
        if isinstance(op, Contract):
            tile = op.tile or choose_tile(LoopNest(node), context)
            if tile.parts == 1:
                return node if op.tile else with_op(node, tile=tile)
            op = replace(op, tile=tile, parts=tile.parts, biased=False)
            partial = Tensor(op, node.inputs[:2], numbered([tile.parts, *sizes(node)]), carried(node.dtype))
            partial_of[original] = partial
            total = _sum_parts(partial, node)
            for bias in node.inputs[2:]:
                total = Tensor(Map(scalar.ADD), [total, cast(bias, total.dtype)], node.axes, total.dtype)
            return cast(total, node.dtype)
        if isinstance(op, BiasGradient) and original.inputs[0] in partial_of:
            partial = partial_of[original.inputs[0]]
            axes = numbered([sizes(partial)[0], *sizes(node)])
            return _sum_parts(Tensor(op, [partial, partial.inputs[1]], axes, node.dtype), node)
        return None

    return rewrite(roots, rule, only=(Reduce, Contract, BiasGradient))


def _sum_parts(partial: Tensor, whole: Tensor) -> Tensor:
    return Tensor(Reduce(scalar.ADD, (0,)), [partial], whole.axes, partial.dtype)


def _split_reduce(node: Tensor, target: Target) -> Tensor:
    while True:
        assert isinstance(node.op, Reduce)
        first = _summed_first(node, node.op, target)
        if (parts := parts_of_sum(node, first, target)) <= 1 and first == node.op.over:
            break
        partial, over = _partial(node, node.op, first, max(parts, 1))
        if count(partial) in (count(node), count(node.inputs[0])):
            break
        partial = _about_own_means(node, partial)
        node = Tensor(replace(node.op, over=over), [partial], node.axes, node.dtype)
    return node


def _beside_rows(nodes: Sequence[Tensor], target: Target) -> set[Tensor]:
    """The large sums down the columns of a value whose rows are reduced too: see passes/fusion/tallies.py."""
    reductions = [(x, x.op) for x in nodes if isinstance(x.op, Reduce) and typical_count(x.inputs[0]) >= BEYOND_CACHE]
    along_rows = {
        (term, op.over[0])
        for node, op in reductions
        if op.over == tuple(range(len(node.axes), len(node.inputs[0].axes)))
        for term in _term_and_factors(node)
    }
    return {
        node
        for node, op in reductions
        if op.combine is scalar.ADD and node.dtype == FLOAT32 and op.over == tuple(range(len(op.over)))
        if isinstance(columns := count(node), int) and _FEWEST_COLUMNS <= columns <= _MOST_COLUMNS and columns % 8 == 0
        if any((term, len(op.over)) in along_rows for term in _term_and_factors(node)) and _run(node, target)
    }


def _term_and_factors(node: Tensor) -> list[Tensor]:
    (term,) = node.inputs
    factors = term.inputs if applies(term, scalar.MULTIPLY) else ()
    return [x for x in (term, *factors) if typical_count(access(x).base) == typical_count(term)]


def _run(node: Tensor, target: Target) -> int:
    """The rows for each work-group, or 0 if too few would fill the device."""
    groups = (2 if target.has.work_groups else 16) * target.units
    run = 4 * ceil_div(typical_count(node.inputs[0]) // typical_count(node), 4 * groups)
    in_registers = not target.has.work_groups or typical_count(node) <= 32 * target.max_group
    return min(run, _LONGEST_RUN) if run >= _SHORTEST_RUN and in_registers else 0


def _in_runs_of_rows(node: Tensor, target: Target) -> Tensor:
    (x,), run, summed = node.inputs, _run(node, target), len(node.inputs[0].axes) - len(node.axes)
    rows = product(sizes(x)[:summed])
    lengths = [ceil_div(rows, run), run, count(node)]
    part, row, column = counters(lengths)
    index = [*unflatten(part * run + row, sizes(x)[:summed]), *unflatten(column, sizes(node))]
    terms = view(x, numbered(lengths), index, 0)
    partial = Tensor(Reduce(scalar.ADD, (1,), rows=rows), [terms], numbered(lengths[::2]), node.dtype)
    part, *kept = loops = counters([lengths[0], *sizes(node)])
    return _sum_parts(Access(partial, (part, flatten(kept, sizes(node)))).as_node(loops), node)


def _summed_first(node: Tensor, op: Reduce, target: Target) -> tuple[int, ...]:
    """Short runs between the results, as in a group norm with its channels innermost, would not fill a CPU's vectors.

    So they are summed last.
    """
    lengths = typical_lengths(node.inputs[0])
    last_kept = last_kept_axis(lengths, op.over)
    outer = tuple(axis for axis in op.over if axis < last_kept)
    short = 1 < math.prod(lengths[last_kept + 1 :]) <= 64 <= math.prod(lengths[axis] for axis in outer)
    return outer if short and target.has.caches and 64 * math.prod(lengths) >= WORTH_A_COPY else op.over


def _about_own_means(whole: Tensor, partial: Tensor) -> Tensor:
    """Partial sums of `(x - centre) ** 2` that need not wait for the centre, so that a variance reads `x` only once.

    Each part sums its squares about its own mean, and adds its count times the square of that mean's distance.
    """
    (squares,), op, (terms,) = whole.inputs, partial.op, partial.inputs
    assert isinstance(op, Reduce) and isinstance(terms.op, View)
    if op.combine is not scalar.ADD or not applies(squares, scalar.MULTIPLY) or count(terms) != count(squares):
        return partial
    deviation = squares.inputs[0]
    if squares.inputs[1] is not deviation or not applies(deviation, scalar.SUBTRACT) or not is_float(whole.dtype):
        return partial
    x, centre = (with_inputs(terms, [operand]) for operand in deviation.inputs)
    loops, at = own_loops(terms), access(centre)
    if not _is_mean_of(at.base, deviation.inputs[0]) or any(loops[axis] in at.variables for axis in op.over):
        return partial
    kept = [loop for axis, loop in enumerate(loops) if axis not in op.over]
    if not isinstance(each := product(sizes(terms)[axis] for axis in op.over), int):
        return partial
    means = with_inputs(partial, [x]) / each
    apart = means - at.as_node(kept, partial.axes)
    near = x - Access(means, tuple(kept)).as_node(loops, terms.axes)
    return with_inputs(partial, [near * near]) + apart * apart * each


def _is_mean_of(centre: Tensor, x: Tensor) -> bool:
    """Whether `centre` is a multiple of a sum of `x`. An infinity in `x` then gives NaN in either form."""
    scalings = (Map(scalar.MULTIPLY), Map(scalar.DIVIDE))
    while isinstance(centre.op, (Reduce, View, Contiguous, Exchange)) or centre.op in scalings:
        if (centre := centre.inputs[0]) is access(x).base:
            return True
    return False


def _partial(node: Tensor, op: Reduce, over: Sequence[int], parts: int) -> tuple[Tensor, tuple[int, ...]]:
    """The first step, which sums all but the outermost of `over`, and the axes of it that the second step sums."""
    (x,) = node.inputs
    lengths, summed = list(sizes(x)), list(over)
    while len(summed) > 1 and typical(lengths[summed[0]]) <= parts:
        parts //= typical(lengths[summed.pop(0)])
    cut = summed[0]
    lengths[cut : cut + 1] = _cut(lengths[cut], parts, shortest=2 if len(summed) == 1 else 1)
    at = counters(lengths)
    index = [*at[:cut], at[cut] * lengths[cut + 1] + at[cut + 1], *at[cut + 2 :]]
    first = tuple(axis + 1 for axis in summed)
    kept = [axis for axis in range(len(lengths)) if axis not in first]
    terms = view(x, numbered(lengths), index, op.identity(x.dtype))
    partial = Tensor(replace(op, over=first), [terms], numbered(lengths[axis] for axis in kept), node.dtype)
    return partial, tuple(place for place, axis in enumerate(kept) if axis - (axis > cut) in op.over)


def _cut(length: Size, parts: int, shortest: int) -> tuple[Size, Size]:
    """About `parts` parts, and the run of each. An open length gets a fixed run."""
    if not isinstance(length, int):
        if parts == 1:
            return 1, length
        run = max(power_below(length.typical // parts), shortest)
        return ceil_div(length, run), run
    parts = min(parts, ceil_div(length, shortest))
    even = [n for n in range(ceil_div(parts, 2), 2 * parts) if length % n == 0 and length // n >= shortest]
    parts = min(even, key=lambda n: abs(math.log(n / parts)), default=parts)
    return parts, ceil_div(length, parts)
