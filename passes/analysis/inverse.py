"""Inverting an index map: which positions of a view read a given position of its source."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from axfuse.graph.index import Guard, Index, Quotient, Remainder, Var, as_index, counter, needed
from axfuse.graph.lengths import Size, ceil_div, common_factor, product, surely_at_least, typical


@dataclass(frozen=True)
class Inverse:
    """The solutions: one for each value of the `free` variables at which the guards hold."""

    solution: dict[Index, Index]
    free: tuple[Var, ...]
    guards: tuple[Guard, ...]

    def of(self, forms: Iterable[Index]) -> tuple[Index, ...]:
        return tuple(form.substitute(self.solution) for form in forms)


def variables(loops: Iterable[Index]) -> tuple[Var, ...]:
    """Those of `loops` that have more than one step."""
    return tuple(loop for loop in loops if isinstance(loop, Var))


def extent(loops: Iterable[Var]) -> Size:
    """The steps that `loops` take together."""
    return product(loop.size for loop in loops)


def typical_extent(loops: Iterable[Var]) -> int:
    return math.prod(loop.typical for loop in loops)


def divisions(forms: Iterable[Index]) -> Iterable[tuple[Index, Size]]:
    """Each (operand, divisor) in `forms`, innermost first."""
    for form in forms:
        for atom, _ in form.terms:
            if isinstance(atom, (Quotient, Remainder)):
                yield from divisions([atom.operand])
                yield atom.operand, atom.divisor


@lru_cache(maxsize=8192)
def invert(loops: tuple[Index, ...], index: tuple[Index, ...], wanted: tuple[Index, ...]) -> Inverse:
    """Solve `index == wanted` for `loops`. The names in `wanted` may be the same as theirs."""
    unknowns: dict[Index, Var] = {loop: Var(f"unknown_{loop.name}", loop.size) for loop in variables(loops)}
    solver = _Solver(unknowns.values())
    forms = solver.linearise([form.substitute(unknowns) for form in index])
    for form, position in zip(forms, wanted, strict=True):
        solver.solve(form, position)
    solver.release(solver.open)
    solution: dict[Index, Index] = {loop: solver.resolve(unknown) for loop, unknown in unknowns.items()}
    bounds = [Guard(solution[loop], unknown.size) for loop, unknown in unknowns.items()]
    return Inverse(solution, tuple(solver.free), needed([*solver.guards, *bounds]))


class _Solver:
    def __init__(self, unknowns: Iterable[Var]) -> None:
        self.open = list(unknowns)
        self.known: dict[Index, Index] = {}
        self.free: list[Var] = []
        self.guards: list[Guard] = []

    def resolve(self, form: Index) -> Index:
        while not form.variables.isdisjoint(self.known):
            form = form.substitute(self.known)
        return form

    def settle(self, unknown: Var, value: Index) -> None:
        self.open.remove(unknown)
        self.known[unknown] = value
        self.guards.append(Guard(value, unknown.size))

    def new_free(self, size: Size) -> Index:
        loop = counter(f"t{len(self.free)}", size)
        self.free += variables([loop])
        return loop

    def release(self, unknowns: Iterable[Var]) -> None:
        for unknown in list(unknowns):
            self.settle(unknown, self.new_free(unknown.size))

    def linearise(self, forms: Sequence[Index]) -> Sequence[Index]:
        """Split each unknown that is divided, until none is."""
        while found := next((pair for pair in divisions(forms) if self._shifted_unknown(pair[0])), None):
            operand, divisor = found
            (unknown,) = operand.variables
            shift = operand.constant % divisor
            coarse = counter(f"{unknown.name}q", ceil_div(unknown.size + shift, divisor))
            fine = counter(f"{unknown.name}r", divisor)
            self.open.remove(unknown)
            self.open += variables([coarse, fine])
            self.known[unknown] = coarse * divisor + fine - shift
            forms = [self.resolve(form) for form in forms]
        return forms

    def _shifted_unknown(self, operand: Index) -> bool:
        return operand - operand.constant in self.open

    def solve(self, form: Index, position: Index) -> None:
        form = self.resolve(form)
        self.release(v for v in self.open if not _has_sign(form.stride(v)))  # searched, since it cannot be solved for
        form = self.resolve(form)
        steps = {unknown: step for unknown in self.open if (step := form.stride(unknown))}
        rest = position - form.substitute(dict.fromkeys(steps, 0))
        backwards = {unknown for unknown, step in steps.items() if not surely_at_least(step, 0)}
        rest -= sum(steps[unknown] * (unknown.size - 1) for unknown in backwards)
        steps = {unknown: -step if unknown in backwards else step for unknown, step in steps.items()}
        if not steps:
            self.guards.append(Guard(rest, 1))
        while steps:
            tap = min(steps, key=lambda unknown: (*_cost_as_tap(unknown, steps), unknown.typical))
            value, rest = self._take(tap, steps, rest)
            self.settle(tap, tap.size - 1 - value if tap in backwards else value)

    def _take(self, tap: Var, steps: dict[Var, Size], rest: Index) -> tuple[Index, Index]:
        """Solve `dilation * tap + stride * others == rest` for `tap`. Returns it, and what is left for the others.

        In the phase `rest % stride`, the taps that fit start at `first` and lie `period` apart.
        """
        dilation = steps.pop(tap)
        if not steps:
            self.guards.append(Guard(rest % dilation, 1))
            return rest // dilation, as_index(0)
        stride = common_factor(*steps.values())
        common = common_factor(stride, dilation)
        period, phase, reduced = stride // common, rest % stride, dilation // common
        if (inverse := _modular_inverse(reduced, period)) is None:
            turn = self.new_free(tap.size)
            return turn, rest - turn * dilation
        self.guards.append(Guard(phase % common, 1))
        first = phase // common * inverse % period
        turn = self.new_free(ceil_div(tap.size, period))
        steps.update({other: step // stride for other, step in steps.items()})
        return first + turn * period, rest // stride + (phase - first * dilation) // stride - turn * reduced


def _has_sign(step: Size | None) -> bool:
    return step is not None and (surely_at_least(step, 0) or surely_at_least(0, step))


def _modular_inverse(number: Size, period: Size) -> int | None:
    """Open ones may have a common factor in some call."""
    if isinstance(number, int) and isinstance(period, int):
        return pow(number, -1, period)
    return 1 if number == 1 or period == 1 else None


def _cost_as_tap(tap: Var, steps: dict[Var, Size]) -> tuple[bool, int]:
    """Its steps in each phase. An open number of them is worse than any fixed one."""
    stride = common_factor(*(step for other, step in steps.items() if other != tap)) or 1
    taps = ceil_div(tap.size, stride // common_factor(stride, steps[tap]))
    return not isinstance(taps, int), typical(taps)
