"""Lengths as a program's table of scalars, in which equal parts are computed once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from axfuse.codegen.program import Check, Quantity, Scalar
from axfuse.graph.axes import Requirement
from axfuse.graph.lengths import Atom, Extent, Formula, Size, Trip, Unknown


class ScalarTable:
    def __init__(self, nesting: Sequence[str]) -> None:
        """`nesting` has the names of the trips, inner ones first."""
        self._nesting = nesting
        self.rows: dict[int, list[Scalar]] = defaultdict(list)  # by the round after which they are known
        self.in_loops: dict[str, list[Scalar]] = defaultdict(list)  # by the innermost trip that they depend on
        self._trips: dict[Quantity, frozenset[str]] = defaultdict(frozenset)
        self._rounds: dict[Quantity, int] = {}
        self._names: dict[tuple[str, Quantity, Quantity], str] = {}
        self._known: dict[Size, Quantity] = {}

    def quantity(self, size: Size) -> Quantity:
        if isinstance(size, int):
            return size
        if size not in self._known:
            terms: list[Quantity] = []
            for atoms, coefficient in size.terms:
                factors = [*map(self._atom, atoms), *[coefficient] * (coefficient != 1)]
                terms.append(self.combined("multiply", factors))
            self._known[size] = self.combined("add", [*terms, *[size.constant] * bool(size.constant)])
        return self._known[size]

    def combined(self, operation: str, operands: list[Quantity]) -> Quantity:
        result = operands[0]
        for operand in operands[1:]:
            row = operation, result, operand
            if row not in self._names:
                self._names[row] = f"s{len(self._names)}"
                turn = self._rounds[self._names[row]] = max(self.round_of(result), self.round_of(operand))
                trips = self._trips[self._names[row]] = self._trips[result] | self._trips[operand]
                rows = self.in_loops[min(trips, key=self._nesting.index)] if trips else self.rows[turn]
                rows.append(Scalar(self._names[row], *row))
            result = self._names[row]
        return result

    def round_of(self, quantity: Quantity) -> int:
        return self._rounds.get(quantity, 0)

    def check(self, requirement: Requirement) -> Check:
        left, right, message, at_least = requirement
        return Check(self.quantity(left), self.quantity(right), message, at_least)

    def _atom(self, atom: Atom) -> Quantity:
        if isinstance(atom, Unknown):
            self._rounds[atom.name] = atom.round
            self._trips[atom.name] = frozenset([atom.name] * isinstance(atom, Trip))
            return atom.name
        if isinstance(atom, Extent):
            return self.quantity(atom.sum)
        assert isinstance(atom, Formula)
        return self.combined(atom.operation, [self.quantity(atom.left), self.quantity(atom.right)])
