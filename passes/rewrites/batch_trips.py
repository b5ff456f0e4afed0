"""Products with weights leave a scan if no carry waits for them, and become one product for all trips.

One that needs no carry runs before the loop, and one that only leads to a stack runs after it. A trip has too few rows
to repay reading the weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from axfuse.graph.index import counters
from axfuse.graph.lengths import typical
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.loops import Carried, Handover, Repeat, Result, Role, Scope, handovers, result_of, scopes
from axfuse.graph.primitives.views import View, view
from axfuse.graph.tensor import Tensor, sizes, typical_bytes, typical_count
from axfuse.graph.walk import in_order, post_order, readers, replace_nodes
from axfuse.passes.analysis.access import beneath_views
from axfuse.passes.analysis.all_trips import for_all_trips, operands
from axfuse.passes.context import Context
from axfuse.passes.rewrites.trim_loops import trimmed
from axfuse.passes.target import Target

# Bytes of one value. A scan over larger parts is likely there to save memory.
_MOST_IN_A_TRIP, _MOST_IN_ALL = 2**20, 2**28
_FEW_ROWS = 16  # with more, a CPU is as fast trip by trip


def batch_trips(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    nodes, instead, count = in_order(roots), dict[Tensor, Tensor](), 0
    if not (scans := [node for node in nodes if isinstance(node.op, Repeat) and not node.op.guarded]):
        return roots, 0
    inside, read_by = scopes(nodes), readers(nodes)
    for scan in (_Scan(loop, inside, context.target) for loop in scans):
        moved = scan.ahead() | scan.behind([x for x in read_by[scan.loop] if isinstance(x.op, Result)])
        instead, count = instead | moved, count + len(scan.batched)
    return (trimmed(replace_nodes(roots, instead))[0], count or 1) if instead else (roots, 0)


class _Scan:
    """Its methods give nodes with their replacements."""

    def __init__(self, loop: Tensor, inside: Mapping[Tensor, Scope], target: Target) -> None:
        assert isinstance(loop.op, Repeat)
        self.loop, self._op, self._trip = loop, loop.op, loop.op.trip
        self._changes: Callable[[Tensor], bool] = lambda x: self._trip in inside[x]
        self._is_nested: Callable[[Tensor], bool] = lambda x: not inside[x] - inside[loop] <= {self._trip}
        self._most_rows = _FEW_ROWS if target.has.caches else math.inf
        self.batched: set[Tensor] = set()
        self._free = self._stacks(self._under(loop.inputs), {})  # of all that needs no carry

    def ahead(self) -> dict[Tensor, Tensor]:
        products = [x for x in self._free if self._is_thin(x) and self._is_worth_moving(x)]
        self.batched.update(products)
        return {x: view(self._free[x], x.axes, [self._trip, *counters(sizes(x))]) for x in products}

    def behind(self, results: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """The loop stacks what those products read instead. Nor does it stack rows that it read from a stack."""
        rows, nexts = (handovers(self.loop, role) for role in (Role.ROW, Role.NEXT))
        carried = (x for x in self._under(self.loop.inputs) if isinstance(x.op, Carried))
        waited_for = {*self._under([*nexts.values()]), *carried} - self._free.keys()
        tail = self._under([*rows.values()], waited_for)
        edge = dict.fromkeys(x for node in tail for x in operands(node))
        needed = [x for x in edge if x in waited_for and not self._is_nested(x)]
        keys = range(first := max(rows, default=0) + 1, first + len(needed))
        more = [
            Tensor(Handover(Role.ROW, key, self._trip), [x], x.axes, x.dtype, x.origin) for key, x in zip(keys, needed)
        ]
        ends = [*self.loop.inputs, *more]
        loop = Tensor(replace(self._op, handovers=len(ends)), ends, self.loop.axes, self.loop.dtype, self.loop.origin)
        known = self._free | {x: result_of(loop, row) for x, row in zip(needed, more)}
        stacks = self._stacks(tail, known)

        moved: dict[Tensor, Tensor] = {}
        for result in results:
            assert isinstance(result.op, Result)
            value = rows[result.op.key].inputs[0] if result.op.stacked else None
            if value is None or value not in stacks:
                continue
            only_copies = value in self._free and all(isinstance(x.op, View) for x in self._under([value]))
            if only_copies or self._is_worth_moving(value, waited_for):
                self.batched.update(filter(self._is_thin, self._under([value], waited_for)))
                moved[result] = view(stacks[value], result.axes, counters(sizes(result)))
        return moved and moved | {self.loop: loop}

    def _under(self, roots: Sequence[Tensor], known: Collection[Tensor] = ()) -> list[Tensor]:
        """What changes with the trip, in order."""
        return post_order(filter(self._changes, roots), lambda x: [*filter(self._changes, operands(x))], known)

    def _stacks(self, nodes: Sequence[Tensor], known: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        stacks = dict(known)
        for node in nodes:
            ready = all(x in stacks for x in operands(node) if self._changes(x)) and not self._is_nested(node)
            if ready and node not in stacks and (stack := for_all_trips(node, self._trip, stacks)) is not None:
                stacks[node] = stack
        return stacks

    def _is_thin(self, x: Tensor) -> bool:
        """Whether it is a product of few rows, with weights that outnumber its results."""
        if not isinstance(x.op, Contract):
            return False
        for operand, loops in zip(x.inputs, (x.op.left, x.op.right)):
            if not self._changes(operand):
                rows = math.prod(typical(length) for loop, length in enumerate(sizes(x)) if loop not in loops)
                return rows <= self._most_rows and typical_count(x) <= typical_count(beneath_views(operand))
        return False

    def _is_worth_moving(self, value: Tensor, known: Collection[Tensor] = ()) -> bool:
        nodes = self._under([value], known)
        stored = [
            x for node in nodes for x in (node, *operands(node)) if self._changes(x) and not isinstance(x.op, View)
        ]
        largest = max(map(typical_bytes, stored), default=0)
        fits = largest <= min(_MOST_IN_A_TRIP, _MOST_IN_ALL / max(typical(self._trip.limit or 0), 1))
        return fits and any(map(self._is_thin, nodes))
