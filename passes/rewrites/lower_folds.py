"""Turn each Fold, which scatters, into a sum that gathers.

The data gradient of a convolution, and a transposed convolution, are a Fold of a contraction. There the sum joins
the contraction's own, and a stride splits the result into phases, each with only the taps that reach it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import carried
from axfuse.graph.index import Index, Var, assign, counter, counters, needed
from axfuse.graph.lengths import Size, ceil_div, product, surely_at_least, typical
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import Contract, contract
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.leaves import zeros_like
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.views import Fold, View, view
from axfuse.graph.tensor import Tensor, count, sizes, with_op
from axfuse.graph.walk import in_order, readers, rewrite
from axfuse.passes.analysis.access import Access, access, only_rearranges, own_loops
from axfuse.passes.analysis.inverse import divisions, invert, typical_extent, variables
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.context import Context


def lower_folds(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    read_by = cache(lambda: readers(in_order(roots)))

    def rule(node: Tensor, original: Tensor) -> Tensor:
        assert isinstance(node.op, Fold)
        return _lower(node, node.op, _is_needed_anyway(original.inputs[0], read_by()))

    return rewrite(roots, rule, only=Fold)


def _is_needed_anyway(x: Tensor, read_by: Mapping[Tensor, Sequence[Tensor]]) -> bool:
    """Whether something else reads it, or what it only rearranges."""
    while len(read_by[x]) == 1 and x.inputs and (isinstance(x.op, Fold | View) or x.op.transparent):
        x = x.inputs[0]
    return len(read_by[x]) > 1


def _lower(node: Tensor, op: Fold, is_needed_anyway: bool) -> Tensor:
    (x,) = node.inputs
    if not count(x) or not count(node):
        return zeros_like(node)
    loops = own_loops(node)
    inverse = invert(own_loops(x), op.index, loops)
    guards = needed([*inverse.guards, *(guard.substitute(inverse.solution) for guard in op.guards)])
    read = Access(x, inverse.of(own_loops(x)), guards)
    if not inverse.free:
        return view(x, node.axes, read.index, guards=guards)
    # Summing a product that is stored costs less than computing it again.
    if not is_needed_anyway and (joined := _join_contraction(node, read, inverse.free)) is not None:
        return joined
    lengths = [*sizes(node), *(loop.size for loop in inverse.free)]
    read = read.substitute(assign(inverse.free, counters(lengths)[len(loops) :]))
    terms = view(cast(x, carried(x.dtype)), numbered(lengths), read.index, guards=read.guards)
    total = Tensor(Reduce(scalar.ADD, tuple(range(len(loops), len(lengths)))), [terms], node.axes, terms.dtype)
    return cast(total, node.dtype)


def _join_contraction(node: Tensor, read: Access, taps: Sequence[Var]) -> Tensor | None:
    """The fold as one contraction, if it folds one and both operands vary with every tap."""
    source = access(read.base, read.index, through=only_rearranges)
    if not isinstance(source.base.op, Contract) or not count(source.base.inputs[0]):
        return None
    nest = LoopNest(source.base)
    source = replace(source, guards=read.guards)
    pieces, source = _split_phases(own_loops(node), source)
    summed = counters([nest.lengths[loop] for loop in nest.summed], "k")
    at = [*source.index, *summed]
    sides = [
        Access(operand, tuple(at[loop] for loop in loops))
        for operand, loops in zip(source.base.inputs, (nest.op.left, nest.op.right))
    ]
    if any(not side.variables.issuperset(taps) for side in sides):
        return None
    filter_ = sides[nest.op.weight]
    reached = (
        length for form, length in zip(filter_.index, sizes(filter_.base)) if not form.variables.isdisjoint(taps)
    )
    if typical_extent(taps) > typical(product(reached)):  # it only repeats, as the phases of an earlier fold do
        return None

    # A tap that misses its phase is masked in both operands. That makes the phase a batch loop, so that kernels
    # skip the tap, and keeps an infinity on one side from meeting a masking zero on the other.
    data = sides[1 - nest.op.weight]
    own_to_data = data.variables - sides[nest.op.weight].variables
    phase_guards = tuple(guard for guard in source.guards if guard.position.variables.isdisjoint(own_to_data))
    sides = [replace(side, guards=source.guards if side is data else phase_guards) for side in sides]

    kept = variables(pieces)
    uses = [[loop for loop in (*kept, *taps, *variables(summed)) if loop in side.variables] for side in sides]
    uses[1 - nest.op.weight] += [loop for loop in kept if loop not in {*uses[0], *uses[1]}]
    left, right = (side.as_node(loops) for side, loops in zip(sides, uses))
    channels = [loop for loop in kept if any(loop in at[channel].variables for channel in nest.op.channels)]
    result = contract(left, uses[0], right, uses[1], numbered(loop.size for loop in kept), kept, channels)
    return view(with_op(result, weight=nest.op.weight), node.axes, [pieces[loop] for loop in kept])


def _split_phases(loops: Sequence[Index], read: Access) -> tuple[dict[Index, Index], Access]:
    """Split each loop that `read` divides. Returns the pieces, each as a form over `loops`, and `read` over them."""
    divisors: dict[Index, Size] = {}
    for operand, divisor in divisions([*read.index, *(guard.position for guard in read.guards)]):
        divisors.setdefault(operand - operand.constant, divisor)
    pieces: dict[Index, Index] = {}
    whole: dict[Index, Index] = {}
    for loop in variables(loops):
        period = divisors.get(loop, 1)
        period = loop.size if surely_at_least(period, loop.size) else period
        coarse, phase = counter(f"{loop.name}q", ceil_div(loop.size, period)), counter(f"{loop.name}f", period)
        pieces |= {coarse: loop // period, phase: loop % period}
        whole[loop] = coarse * period + phase
    return pieces, read.substitute(whole)
