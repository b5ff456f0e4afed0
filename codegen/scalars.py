"""Lengths as a program's table of scalars, in which equal parts are computed once."""

from __future__ import annotations

from axfuse.codegen.program import Quantity, Scalar
from axfuse.graph.lengths import Atom, Extent, Formula, Size, Unknown


class ScalarTable:
    def __init__(self) -> None:
        self.rows: list[Scalar] = []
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
                self.rows.append(Scalar(self._names[row], *row))
            result = self._names[row]
        return result

    def _atom(self, atom: Atom) -> Quantity:
        if isinstance(atom, Unknown):
            return atom.name
        if isinstance(atom, Extent):
            return self.quantity(atom.sum)
        assert isinstance(atom, Formula)
        return self.combined(atom.operation, [self.quantity(atom.left), self.quantity(atom.right)])
