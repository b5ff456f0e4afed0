"""Lengths that are known only at a call, as polynomials over unknowns and over quotients, minima and maxima of them.

A `Length` has no `<` or `>`. Code that must be right asks `surely_at_least`, and code that only chooses among right
ways asks for the `typical` value. `==` says whether two are the same formula, so `n % 4 == 0` holds only where that is
certain, and a `Length` is never false.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias, overload

from axfuse.graph.length_operations import OPERATIONS

Size: TypeAlias = "int | Length"
Binding: TypeAlias = "Mapping[Atom, Size]"
_Monomial: TypeAlias = "tuple[Atom, ...]"

_WIDEST_PROOF = 12  # terms. Trying each atom's bounds would take minutes where hundreds of lengths are joined.
_DEEPEST_PROOF = 8
_PROCESS = os.urandom(4).hex()  # so that an unpickled length is not taken for a new one


class Length:
    """`constant + sum(coefficient * product(atoms))`, with at least one term. A constant alone is a plain int."""

    __slots__ = ("constant", "high", "key", "low", "terms", "typical", "unknowns")

    terms: tuple[tuple[_Monomial, int], ...]
    constant: int
    low: float  # an int, unless it is infinite
    high: float
    typical: int
    unknowns: frozenset[Unknown]
    key: str

    def __init__(self, terms: tuple[tuple[_Monomial, int], ...], constant: int) -> None:
        self.terms, self.constant = terms, constant
        ranges = [_range_of_product(atoms, coefficient) for atoms, coefficient in terms]
        self.low, self.high = (constant + sum(ends) for ends in zip(*ranges))
        self.typical = constant + sum(c * math.prod(atom.typical for atom in atoms) for atoms, c in terms)
        self.unknowns = frozenset().union(*(atom.unknowns for atoms, _ in terms for atom in atoms))
        products = ["*".join([str(c)] * (c != 1) + [atom.key for atom in atoms]) for atoms, c in terms]
        self.key = " + ".join(products + [str(constant)] * bool(constant))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return self.key == other.key if isinstance(other, Length) else NotImplemented

    def __repr__(self) -> str:
        return f"{{{self.key}}}"

    def __add__(self, other: Size) -> Size:
        if isinstance(other, float):  # an infinite bound
            return other
        return _add(self, other) if _is_size(other) else NotImplemented

    def __sub__(self, other: Size) -> Size:
        return self + -other if _is_size(other) or isinstance(other, float) else NotImplemented

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __neg__(self) -> Size:
        return self * -1

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other) if _is_size(other) else NotImplemented

    def __floordiv__(self, other: Size) -> Size:
        return _divide(self, other)

    def __rfloordiv__(self, other: int) -> Size:
        return _divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return 0 if exact_quotient(self, other) is not None else self - self // other * other

    def __rmod__(self, other: int) -> Size:
        return other - other // self * self

    __radd__ = __add__
    __rmul__ = __mul__


class Atom(Length):
    """A factor of a term. It is itself a length, whose one term is itself."""

    __slots__ = ()

    def _become(self, key: str, low: float, high: float, typical: int, unknowns: frozenset[Unknown]) -> None:
        self.key, self.low, self.high, self.unknowns = key, low, high, unknowns
        self.typical = max(typical, 2)  # choices for an axis of one step would not carry over
        self.terms, self.constant = (((self,), 1),), 0


class Unknown(Atom):
    """A length that each call binds. Before compiling it gets a name, and the typical value of the call's class."""

    __slots__ = ("name", "round")
    _serial = itertools.count()

    def __init__(self, name: str | None = None, typical: int = 2, round: int = 0) -> None:
        self.round = round  # 0 if the inputs' shapes give it, or else that in which it is read back
        self.name = name or f"?{_PROCESS}{next(self._serial):09}"
        # Graphs reuse names and share caches, so the key holds all that tells two unknowns apart.
        self._become(f"{self.name}~{typical}" + f"@{round}" * bool(round), 0, math.inf, typical, frozenset())
        self.unknowns = frozenset([self])


class Trip(Unknown):
    """The position of a loop, in `range(limit)`. A loop that ends by a condition may have no limit."""

    __slots__ = ("limit", "reverse")

    def __init__(self, limit: Size | None, reverse: bool, name: str | None = None) -> None:
        super().__init__(name)
        self.limit, self.reverse, self.key = limit, reverse, f"{self.name}<{limit}" + " down" * reverse
        self.high = max(limit - 1, 0) if isinstance(limit, int) else math.inf
        self.unknowns = frozenset([self]) | unknowns_in(limit or 0)


class Formula(Atom):
    """One of `OPERATIONS` that no polynomial can stand for."""

    __slots__ = ("left", "operation", "right")

    def __init__(self, operation: str, left: Size, right: Size, low: float = 0, high: float = math.inf) -> None:
        self.operation, self.left, self.right = operation, left, right
        value = OPERATIONS[operation](_typical_span(left), _typical_span(right))
        self._become(f"{operation}({left}, {right})", low, high, value, unknowns_in(left) | unknowns_in(right))


class Extent(Atom):
    """A sum that is an axis's length. It stays whole in products, so that every stride is a single term."""

    __slots__ = ("sum",)

    def __init__(self, total: Length) -> None:
        self.sum = total
        self._become(f"({total.key})", max(total.low, 0), total.high, _typical_span(total), total.unknowns)


@overload
def typical(size: Size) -> int: ...  # type: ignore[overload-overlap]
@overload
def typical(size: Size | float) -> float: ...


def typical(size: Size | float) -> float:
    """The value for which tiles, layouts and other choices of speed are made."""
    return size.typical if isinstance(size, Length) else size


def _typical_span(size: Size) -> int:
    """All measured lengths have one typical value, but the span between two is not typically empty."""
    measured = [unknown.typical for unknown in unknowns_in(size) if unknown.round]
    return min(measured) // 2 if len(measured) > 1 and not typical(size) else typical(size)


def unknowns_in(size: Size) -> frozenset[Unknown]:
    return size.unknowns if isinstance(size, Length) else frozenset()


def last_round(size: Size) -> int:
    """After which round of reading lengths back `size` is known."""
    return max((unknown.round for unknown in unknowns_in(size)), default=0)


def bounds(size: Size) -> tuple[float, float]:
    return (size.low, size.high) if isinstance(size, Length) else (size, size)


def as_extent(size: Size) -> Size:
    """`size`, which is not negative, as a single term whose typical value is not either."""
    total = opened(size) if isinstance(size, Length) and not _is_term(size) else size
    if not isinstance(total, Length):
        return total
    if _is_term(total):
        return total if total.typical > 0 else Extent(total)
    factor = common_factor(total)
    rest = exact_quotient(total, factor)
    return Extent(rest) * factor if isinstance(rest, Length) else total


@lru_cache(maxsize=16384, typed=True)
def opened(size: Size) -> Size:
    """`size` with each extent that stands alone in a term written as its sum."""
    if not isinstance(size, Length):
        return size
    parts = [(atoms[0].sum if _is_lone_extent(atoms) else _term(atoms), c) for atoms, c in size.terms]  # type: ignore[attr-defined]
    return _sum([*parts, (size.constant, 1)])


def product(lengths: Iterable[Size]) -> Size:
    total: Size = 1
    for length in lengths:
        total = total * as_extent(length)
    return total


@overload
def ceil_div(numerator: int, denominator: int) -> int: ...
@overload
def ceil_div(numerator: Size, denominator: Size) -> Size: ...


def ceil_div(numerator: Size, denominator: Size) -> Size:
    if isinstance(numerator, int) and isinstance(denominator, int):
        return -(-numerator // denominator)
    exact = exact_quotient(numerator, denominator)
    return as_extent((numerator + denominator - 1) // denominator if exact is None else exact)


def least(left: Size, right: Size) -> Size:
    if surely_at_least(left, right):
        return right
    if surely_at_least(right, left):
        return left
    return Formula("least", *_in_order(left, right), *map(min, bounds(left), bounds(right)))


def greatest(left: Size, right: Size) -> Size:
    if surely_at_least(left, right):
        return left
    if surely_at_least(right, left):
        return right
    return Formula("greatest", *_in_order(left, right), *map(max, bounds(left), bounds(right)))


def differ(left: Size, right: Size) -> Size:
    """1 where the two are not equal, and 0 where they are."""
    if surely_at_least(left, right + 1) or surely_at_least(right, left + 1):
        return 1
    return 0 if surely_equal(left, right) else Formula("differ", *_in_order(left, right), 0, 1)


def fixed_factor(size: Size, number: int) -> int:
    """The greatest divisor of `number` that surely divides `size`."""
    return math.gcd(number, *(coefficient for _, coefficient in _all_terms(size)))


def doublings(size: Size) -> Size:
    """How often 1 has to be doubled to reach `size`."""
    return _apply("shift", size, 0)


def power_of_two(exponent: Size) -> Size:
    return _apply("reciprocal", 1, exponent)


def common_factor(*sizes: Size) -> Size:
    """The greatest single term that divides every term of `sizes`."""
    if all(isinstance(size, int) for size in sizes):
        return math.gcd(*sizes)  # type: ignore[arg-type]
    terms = [term for size in sizes for term in _all_terms(size)]
    shared = terms[0][0]
    for atoms, _ in terms:
        remaining = list(atoms)
        shared = tuple(atom for atom in shared if _taken_from(remaining, atom))
    return _term(shared) * math.gcd(*(coefficient for _, coefficient in terms))


def separate(size: Size, divisor: Size) -> tuple[Size, Size]:
    """`whole` and `rest` with `size == whole * divisor + rest`, where `whole` has all that surely divides."""
    if isinstance(size, int) and isinstance(divisor, int):
        return divmod(size, divisor)
    whole, rest = _split(size, divisor)
    times = (rest.constant if isinstance(rest, Length) else rest) // divisor if isinstance(divisor, int) else 0
    return whole + times, rest - times * divisor


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, if the divisor is a single term that divides every term."""
    whole, rest = _split(size, divisor)
    return whole if rest == 0 else None


def surely_at_least(left: Size | float, right: Size | float) -> bool:
    """Whether `left >= right` for every call. False means only that this could not be shown."""
    if not (isinstance(left, Length) or isinstance(right, Length)):
        return left >= right
    difference: Any = left - right  # type: ignore[operator]
    return _never_negative(difference, _DEEPEST_PROOF)


def surely_equal(left: Size, right: Size) -> bool:
    return left == right or (surely_at_least(left, right) and surely_at_least(right, left))


def bind(size: Size, values: Binding, choose: Callable[[Formula], Size] | None = None) -> Size:
    """`size` with some atoms replaced, all at once. `choose` may replace each formula that remains."""
    if not isinstance(size, Length):
        return size
    total: Size = size.constant
    for atoms, coefficient in size.terms:
        term: Size = coefficient
        for atom in atoms:
            term = term * _bound_atom(atom, values, choose)
        total = total + term
    return total


def value_of(size: Size, values: Mapping[Any, int]) -> int:
    """`size`, given the values of its unknowns by name. One that is left out counts as its typical value."""
    found = bind(size, {unknown: values.get(unknown.name, unknown.typical) for unknown in unknowns_in(size)})
    assert isinstance(found, int), found
    return found


def _bound_atom(atom: Atom, values: Binding, choose: Callable[[Formula], Size] | None) -> Size:
    if atom in values:
        return values[atom]
    if isinstance(atom, Extent):
        return as_extent(bind(atom.sum, values, choose))
    if not isinstance(atom, Formula):
        return atom
    found = _apply(atom.operation, bind(atom.left, values, choose), bind(atom.right, values, choose))
    found = choose(found) if choose and isinstance(found, Formula) else found
    return as_extent(found) if atom.low >= 0 else found


def _apply(operation: str, left: Size, right: Size) -> Size:
    if isinstance(left, int) and isinstance(right, int):
        return OPERATIONS[operation](left, right)
    if operation == "divide":
        return left // right
    if operation in ("shift", "reciprocal"):
        return Formula(operation, left, right)
    return {"least": least, "greatest": greatest, "differ": differ}[operation](left, right)


def _is_size(value: object) -> bool:
    return isinstance(value, Length) or hasattr(value, "__index__")


def _is_term(size: Length) -> bool:
    return len(size.terms) == 1 and not size.constant


def _is_lone_extent(atoms: _Monomial) -> bool:
    return len(atoms) == 1 and isinstance(atoms[0], Extent)


def _in_order(left: Size, right: Size) -> tuple[Size, Size]:
    left, right = opened(left), opened(right)
    return (left, right) if str(left) >= str(right) else (right, left)


def _all_terms(size: Size) -> list[tuple[_Monomial, int]]:
    terms, constant = (size.terms, size.constant) if isinstance(size, Length) else ((), int(size))
    return [*terms, ((), constant)] if constant else list(terms)


def _term(atoms: _Monomial) -> Size:
    return _polynomial({atoms: 1})


def _polynomial(coefficients: dict[_Monomial, int]) -> Size:
    constant = coefficients.pop((), 0)
    terms = sorted((term for term in coefficients.items() if term[1]), key=lambda term: [x.key for x in term[0]])
    if len(terms) == 1 and len(terms[0][0]) == terms[0][1] == 1 and not constant:
        return terms[0][0][0]
    return _interned(tuple(terms), constant) if terms else constant


_interned = lru_cache(maxsize=16384)(Length)


def _sum(parts: Iterable[tuple[Size, int]]) -> Size:
    coefficients: dict[_Monomial, int] = {}
    for part, weight in parts:
        for atoms, coefficient in _all_terms(part):
            coefficients[atoms] = coefficients.get(atoms, 0) + coefficient * weight
    return _polynomial(coefficients)


@lru_cache(maxsize=16384)
def _add(left: Size, right: Size) -> Size:
    return _sum([(left, 1), (right, 1)])


@lru_cache(maxsize=16384)
def _multiply(left: Size, right: Size) -> Size:
    coefficients: dict[_Monomial, int] = {}
    for (first, one), (second, other) in itertools.product(_all_terms(left), _all_terms(right)):
        atoms = tuple(sorted(first + second, key=lambda atom: atom.key))
        coefficients[atoms] = coefficients.get(atoms, 0) + one * other
    return _polynomial(coefficients)


def _range_of_product(atoms: _Monomial, coefficient: int) -> tuple[float, float]:
    ends: tuple[float, float] = coefficient, coefficient
    for atom in atoms:
        corners = [a * b if a and b else 0 for a in ends for b in (atom.low, atom.high)]
        ends = min(corners), max(corners)
    return ends


def _taken_from(atoms: list[Atom], atom: Atom) -> bool:
    if found := atom in atoms:
        atoms.remove(atom)
    return found


@lru_cache(maxsize=16384)
def _split(size: Size, divisor: Size) -> tuple[Size, Size]:
    """`whole` and `rest` with `size == whole * divisor + rest`, where the divisor divides no term of `rest`."""
    if len(terms := _all_terms(divisor)) != 1:
        return (1, 0) if size == divisor != 0 else (0, size)
    ((factors, number),) = terms
    whole: dict[_Monomial, int] = {}
    rest: dict[_Monomial, int] = {}
    for atoms, coefficient in _all_terms(size):
        remaining = list(atoms)
        if coefficient % number == 0 and all(_taken_from(remaining, factor) for factor in factors):
            whole[tuple(remaining)] = coefficient // number
        else:
            rest[atoms] = coefficient
    return _polynomial(whole), _polynomial(rest)


@lru_cache(maxsize=16384)
def _divide(size: Size, divisor: Size) -> Size:
    if isinstance(divisor, int):
        return 0 if divisor == 0 else _divide(-size, -divisor) if divisor < 0 else _divide_by_number(size, divisor)
    if surely_at_least(divisor, 0):
        divisor = as_extent(divisor)
        size = as_extent(size) if surely_at_least(size, 0) and exact_quotient(size, divisor) is None else size
    whole, rest = _split(size, divisor)
    if rest == 0:
        return whole
    shared = common_factor(rest, divisor)
    rest, divisor = exact_quotient(rest, shared) or 0, exact_quotient(divisor, shared) or 0
    if isinstance(divisor, int):
        return whole + _divide(rest, divisor)
    signed = not (surely_at_least(rest, 0) and surely_at_least(divisor, 0))
    return whole + Formula("divide", rest, divisor, *((-math.inf, math.inf) if signed else (0, bounds(rest)[1])))


def _divide_by_number(size: Size, divisor: int) -> Size:
    whole, rest = _split(size, divisor)
    more, rest = _split(opened(rest), divisor)
    if not isinstance(rest, Length):
        return whole + more + rest // divisor
    if all(coefficient < 0 for _, coefficient in rest.terms):  # rounding up, for which the atom should be positive
        return whole + more - (divisor - 1 - rest) // divisor
    whole = whole + more + rest.constant // divisor
    factor = math.gcd(divisor, *(coefficient for _, coefficient in rest.terms))
    rest = Length(tuple((atoms, c // factor) for atoms, c in rest.terms), rest.constant % divisor // factor)
    divisor //= factor
    low, high = (end if math.isinf(end) else end // divisor for end in (rest.low, rest.high))
    if low == high:
        return whole + int(low)
    for (atom, *others), coefficient in rest.terms:
        divides = isinstance(atom, Formula) and atom.operation == "divide" and not others and coefficient == 1
        if divides and isinstance(atom, Formula) and isinstance(atom.right, int):
            return whole + (atom.left + (rest - atom) * atom.right) // (atom.right * divisor)
    return whole + Formula("divide", rest + 0, divisor, low, high)


@lru_cache(maxsize=16384)
def _never_negative(size: Size, depth: int) -> bool:
    """Replaces the outermost atom by what bounds it, until plain ranges decide."""
    low, high = bounds(size)
    if low >= 0 or high < 0 or not depth:
        return low >= 0
    assert isinstance(size, Length)
    compound = [atom for atoms, _ in size.terms for atom in atoms if not isinstance(atom, Unknown)]
    if not compound:
        return False
    atom = max(compound, key=lambda each: (isinstance(each, Extent), len(each.key), each.key))
    factor, rest = _split(size, atom)
    rises, falls = bounds(factor)[0] >= 0, bounds(factor)[1] <= 0

    def holds(replacement: Size, scale: int = 1) -> bool:
        """With `replacement / scale` for the atom. An integer above -1 is not negative."""
        return _never_negative(factor * replacement + rest * scale + (scale - 1), depth - 1)

    if len(size.terms) > _WIDEST_PROOF:
        return isinstance(atom, Extent) and holds(atom.sum)
    if rises and not math.isinf(atom.low) and _never_negative(factor * int(atom.low) + rest, depth - 1):
        return True
    if isinstance(atom, Extent):
        return holds(atom.sum)
    assert isinstance(atom, Formula)
    if atom.operation in ("least", "greatest"):
        either = falls if atom.operation == "least" else rises
        return (any if either else all)(map(holds, (atom.left, atom.right)))
    if atom.operation == "divide" and isinstance(atom.right, int) and (rises or falls):
        return holds(atom.left - (atom.right - 1) * rises, atom.right)
    if atom.operation == "divide" and falls and atom.low >= 0:
        multiple = exact_quotient(factor, atom.right)
        return multiple is not None and _never_negative(multiple * atom.left + rest, depth - 1)
    return False
