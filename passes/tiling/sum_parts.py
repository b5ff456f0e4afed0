"""Into how many parts a sum is cut, so that it fills the device."""

from __future__ import annotations

import math
from collections.abc import Sequence

from axfuse.graph.index import flatten
from axfuse.graph.lengths import ceil_div, product, typical
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.leaves import Fill, Iota
from axfuse.graph.primitives.scalar import Map, applies
from axfuse.graph.tensor import Tensor, sizes, typical_count
from axfuse.passes.analysis.access import access, own_loops
from axfuse.passes.analysis.inverse import typical_extent, variables
from axfuse.passes.analysis.widening import before_widening
from axfuse.passes.context import BEYOND_CACHE
from axfuse.passes.target import Target

MOST_SUMS = 9  # that one work-item takes together
_OPEN_RUN, _LONG_SUM = 4096, 8192


def parts_of_sum(node: Tensor, over: Sequence[int], target: Target) -> int:
    """A long open sum may be far longer in some call, and then has to fill the device by itself."""
    (x,) = node.inputs
    parts, terms = _parts(x, over, target), product(sizes(x)[axis] for axis in over)
    few_results = typical_count(x) < 4 * target.units * typical(terms)
    return max(parts, typical(terms) // _OPEN_RUN) if few_results and not isinstance(terms, int) else parts


def _parts(x: Tensor, over: Sequence[int], target: Target) -> int:
    lengths = typical_lengths(x)
    terms = math.prod(lengths[axis] for axis in over)
    results = math.prod(n for axis, n in enumerate(lengths) if axis not in over)
    # The results that lie side by side in memory, inside every summed axis.
    adjacent = math.prod(lengths[max((axis for axis in over if lengths[axis] > 1), default=0) + 1 :])
    # Long runs on both sides of the results, as in a sum over N, H and W of N, C, H, W, are summed one by one. That
    # is also how a norm of each run does it, so the two can share a kernel.
    last_kept = last_kept_axis(lengths, over)
    run = math.prod(lengths[last_kept + 1 :])
    if last_kept >= 0 and 1024 <= run < min(terms, 65536):
        return terms // run
    if target.has.work_groups:
        if terms > _LONG_SUM:
            adjacent = max(adjacent, _adjacent_in_operands(x, over))
        return _parts_for_teams(terms, results, adjacent, _sums_together(x, over), target)
    if adjacent > 1:  # each vector of results walks down a column, so the rows of one part should stay in cache
        if terms <= 1024 and terms * adjacent < BEYOND_CACHE:
            return 1
        return terms // max(16384 // adjacent, 16)  # the hardware prefetches only so many rows side by side
    filling = min(4 * target.units // results, terms // 16384)
    return max(filling if target.units > 1 else 1, ceil_div(terms, 65536))


def _parts_for_teams(terms: int, results: int, adjacent: int, together: int, target: Target) -> int:
    team = max(min(target.max_group, 256) // min(ceil_div(adjacent, 4), 8), 1)
    threads, steps = (
        (ceil_div(results, 4) * team, terms // team) if adjacent > 1 else (results * team, terms // (4 * team))
    )
    most_steps, fewest_steps = (64, 8) if together == 1 else (24, 3)
    filling = min(2048 * target.units * together // threads, steps // fewest_steps) if steps > most_steps else 1
    return max(filling if filling > 2 else 1, ceil_div(steps, 4096))


def _sums_together(x: Tensor, over: Sequence[int]) -> int:
    """How many sums a work-item takes, since they have a factor in common: see codegen/loop/shared_factors.py."""
    factors = [access(before_widening(y)) for y in x.inputs] if applies(x, scalar.MULTIPLY) else []
    if any(2 * typical_count(factor.base) > typical_count(x) for factor in factors):
        return 1
    kept = variables(loop for axis, loop in enumerate(own_loops(x)) if axis not in over)
    return min(typical_extent(loop for loop in kept if any(loop not in y.variables for y in factors)), MOST_SUMS)


def _adjacent_in_operands(x: Tensor, over: Sequence[int]) -> int:
    """The results that lie side by side in an operand which has another order. A kernel may follow that one."""
    reads = {access(x)}
    for _ in range(4):
        reads |= {access(y, read.index) for read in reads if isinstance(read.base.op, Map) for y in read.base.inputs}
    in_memory = (read for read in reads if not isinstance(read.base.op, Map | Iota | Fill))
    large = [read for read in in_memory if typical_count(read.base) >= typical_count(x)]
    kept = variables(loop for axis, loop in enumerate(own_loops(x)) if axis not in over)
    offsets = [flatten(read.index, sizes(read.base)) for read in large]
    return max((loop.typical for loop in kept for offset in offsets if offset.stride(loop) == 1), default=1)


def typical_lengths(x: Tensor) -> list[int]:
    return [typical(length) for length in sizes(x)]


def last_kept_axis(lengths: Sequence[int], over: Sequence[int]) -> int:
    return max((axis for axis, n in enumerate(lengths) if axis not in over and n > 1), default=-1)
