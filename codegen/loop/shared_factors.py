"""Several sums of products at once, where they have a factor in common: a depthwise filter's gradient, a long window.

One sum alone waits for each of its multiply-adds, and loads two factors for it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from axfuse.graph.index import Var, assign, counter
from axfuse.graph.tensor import typical_count
from axfuse.passes.analysis.inverse import typical_extent, variables
from axfuse.passes.lowered.values import Store, Total, Value, reads, substitute_stores, walk
from axfuse.passes.tiling.sum_parts import MOST_SUMS


def share_factors(
    outer: Sequence[Var], inner: Sequence[Var], stores: list[Store], along: Var | None
) -> tuple[list[Var], list[Store]]:
    """The outer loops that remain, and the stores written out for each step of the others. Vectors run `along`."""
    totals = [value for value in walk(store.value for store in stores) if isinstance(value, Total)]
    at_the_end = all(store.index[0].variables.isdisjoint(inner) for store in stores)
    if len(totals) != 1 or not totals[0].sums_products or not at_the_end or len(walk(totals)) > 16:
        return list(outer), stores
    factors, steps = totals[0].operands[0].operands, typical_extent([*outer, *inner])
    if any(2 * typical_count(read.tensor) > steps for read in reads(factors)):
        return list(outer), stores  # memory limits it, as in a matrix by a vector

    lengths: dict[Var, int] = {}
    room = MOST_SUMS
    for loop in reversed(outer):
        if loop != along and any(loop not in _loops_of(factor) for factor in factors):
            lengths[loop] = max(n for n in range(1, room + 1) if loop.size % n == 0)
            room //= lengths[loop]
    coarse = {loop: counter(f"{loop.name}_by", loop.size // n) for loop, n in lengths.items()}
    copies = [
        assign(lengths, [coarse[loop] * n + step for (loop, n), step in zip(lengths.items(), steps)])
        for steps in itertools.product(*map(range, lengths.values()))
    ]
    remaining = variables(coarse.get(loop, loop) for loop in outer)
    return list(remaining), [store for at in copies for store in substitute_stores(stores, at)]


def _loops_of(factor: Value) -> frozenset[Var]:
    return frozenset().union(*(form.variables for value in walk([factor]) for form in value.forms))
