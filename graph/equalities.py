"""Equations between open lengths, each solved for one of its atoms."""

from __future__ import annotations

from axfuse.graph.lengths import Atom, Formula, Length, Size, bind, last_round, opened, surely_at_least


class Equalities:
    def __init__(self) -> None:
        self._solved: list[tuple[Atom, Size]] = []

    def add(self, left: Size, right: Size) -> None:
        """An equation that has no simple solution is left out, which only costs speed."""
        difference = opened(self.apply(left) - self.apply(right))
        if not isinstance(difference, Length):
            return
        lone = [(atoms[0], sign) for atoms, sign in difference.terms if len(atoms) == 1 and abs(sign) == 1]
        solutions = [(atom, atom - difference * sign) for atom, sign in lone]
        usable = [
            (x, value) for x, value in solutions if x.key not in str(value) and last_round(value) <= last_round(x)
        ]
        if usable:
            self._solved.append(max(usable, key=_preference))

    def apply(self, size: Size) -> Size:
        for atom, value in self._solved:
            if isinstance(size, Length) and atom.key in size.key:
                size = _replaced(size, atom, value)
        return size


def _replaced(size: Size, atom: Atom, value: Size) -> Size:
    return bind(size, {atom: value}, lambda formula: value if formula == atom else formula)


def _preference(solution: tuple[Atom, Size]) -> tuple[bool, bool, int, str]:
    """What remains should be plainly not negative, simple, and early."""
    atom, value = solution
    return surely_at_least(value, 0), isinstance(atom, Formula), len(atom.key), atom.key
