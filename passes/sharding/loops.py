"""Following a cut through loops. The ranks cannot exchange anything between one trip and the next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from axfuse.graph.dtypes import carried
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.leaves import Fill, Iota
from axfuse.graph.primitives.loops import Carried, Handover, Repeat, Result, Role, handovers, scopes
from axfuse.graph.primitives.scalar import applies
from axfuse.graph.tensor import Tensor, with_inputs
from axfuse.passes.sharding.collectives import Collective
from axfuse.passes.sharding.sharder import Sharder
from axfuse.passes.sharding.splits import Split


class ExchangeInLoop(Exception):
    """The scan has to be written out."""


class LoopSharder(Sharder):
    """Each rank runs the whole of a loop that the data ends.

    A scan's carry is cut if it has the sharded axis. One that only adds up partial sums is itself a partial sum.
    """

    def __init__(self, nodes: Sequence[Tensor], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._scopes = scopes(nodes)
        ends = (node for node in nodes if isinstance(node.op, Handover) and node.op.role is Role.NEXT)
        self._totals = {end.inputs[0]: own for end in ends if (own := self._added_to(end)) is not None}

    def _added_to(self, end: Tensor) -> Tensor | None:
        """The carry, if nothing else is done with it or with its next value."""
        (total,) = end.inputs
        assert isinstance(end.op, Handover)
        if not applies(total, scalar.ADD) or self._uses[total] > 1 or total.dtype != carried(total.dtype):
            return None
        own = [x for x in total.inputs if end.op.trip and x.op == Carried(end.op.trip, end.op.key)]
        return own[0] if len(own) == 1 and self._uses[own[0]] == 1 and total.dtype != bool else None

    def _add(self, node: Tensor) -> None:
        op = node.op
        if isinstance(op, Handover):  # it is made with its loop
            return
        if isinstance(op, Repeat):
            self._add_loop(node, op)
        elif isinstance(op, Result):
            self._add_result(node, op)
        elif any(trip.limit is None for trip in self._scopes[node]):
            self._wholes[node] = with_inputs(node, list(map(self._whole, node.inputs)))
        elif isinstance(op, Carried) and (split := self._partition.held(node.axes)):
            self._pieces[node] = split, self._local(node, op, (), split)
        elif self._scopes[node] and self._stays_partial(node):
            self._partials[node] = with_inputs(node, [self._partials.get(x, x) for x in node.inputs])
        else:
            super()._add(node)

    def _stays_partial(self, node: Tensor) -> bool:
        """A running total does, and so does a sum that is scaled by a number, as a mean is."""
        others = [x for x in node.inputs if x not in self._partials]
        if len(others) != 1 or len(node.inputs) != 2 or others[0] not in self._wholes:
            return False
        scales = applies(node, scalar.MULTIPLY) or (applies(node, scalar.DIVIDE) and others[0] is node.inputs[1])
        is_number = isinstance(others[0].op, Fill | Iota) and node.dtype == carried(node.dtype)
        return self._totals.get(node) is others[0] or (scales and is_number)

    def _add_loop(self, node: Tensor, op: Repeat) -> None:
        firsts, nexts, rows = (handovers(node, role) for role in Role)
        counted, made = op.trip.limit is not None, []
        for key, end in nexts.items():
            (first,), (value,) = firsts[key].inputs, end.inputs
            if counted and value in self._totals and value in self._partials:
                self._partials[end] = self._handed(end, self._partials[value])
                made += [self._handed(firsts[key], self._on_first_rank(self._whole(first))), self._partials[end]]
            else:
                split = self._partition.held(end.axes) if counted else None
                made += [self._handed(firsts[key], self.form(first, split)), self._hand_over(end, split)]
        for end in rows.values():
            if (value := end.inputs[0]) in self._partials and value.dtype == carried(value.dtype):
                self._partials[end] = self._handed(end, self._partials[value])
                made.append(self._partials[end])
            else:
                is_cut = value in self._pieces and value not in self._wholes
                made.append(self._hand_over(end, self._pieces[value][0] if is_cut else None))
        self._wholes[node] = Tensor(op, made, node.axes, node.dtype)

    def _hand_over(self, end: Tensor, split: Split | None) -> Tensor:
        local = self._handed(end, self.form(end.inputs[0], split))
        if split:
            self._pieces[end] = split, local
        return local

    @staticmethod
    def _handed(end: Tensor, value: Tensor) -> Tensor:
        return Tensor(end.op, [value], value.axes, value.dtype)

    def _add_result(self, node: Tensor, op: Result) -> None:
        (loop,) = node.inputs
        end, local = handovers(loop, Role.ROW if op.stacked else Role.NEXT)[op.key], [self._wholes[loop]]
        if end in self._partials:
            self._partials[node] = with_inputs(node, local)
        elif end in self._pieces:
            axis, cuts = self._pieces[end][0]
            split = Split(axis + op.stacked, cuts)
            self._pieces[node] = split, self._local(node, op, local, split)
        else:
            self._add_whole(node)

    def _exchange(self, op: Collective, value: Tensor, node: Tensor) -> Tensor:
        if self._scopes[node]:
            raise ExchangeInLoop
        return super()._exchange(op, value, node)
