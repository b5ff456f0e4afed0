"""Integer linear forms with known bounds: the language of indices and masks.

A coefficient, a divisor or a bound may be an open length. Division and modulo round down, as in Python. Every form is
kept simplified, so a division or a mask that the bounds make needless never appears.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from axfuse.graph.lengths import Length, Size, as_extent, common_factor, separate, surely_at_least, typical

Bound: TypeAlias = "Size | float"  # a float only when infinite
IndexLike: TypeAlias = "Index | Size"
Substitution: TypeAlias = Mapping["Index", IndexLike]
Resolve: TypeAlias = Callable[[Size], Size]  # what each open length becomes when a graph is bound


class Index:
    """`constant + sum(coefficient * atom)`. An atom is itself an index, whose one term is itself."""

    __slots__ = ("constant", "high", "key", "low", "mentions", "open", "terms", "variables")

    terms: tuple[tuple[Index, Size], ...]
    constant: Size
    low: Bound
    high: Bound  # inclusive
    variables: frozenset[Var]
    mentions: int  # how often it names a variable when it is written out
    open: tuple[Length, ...]  # its open coefficients, constants and divisors
    key: str  # equal keys mean equal forms

    def __init__(self, terms: tuple[tuple[Index, Size], ...], constant: Size) -> None:
        self.terms, self.constant = terms, constant
        low: Any = constant
        high: Any = constant
        for atom, coefficient in terms:
            least, most = _range_of_term(atom, coefficient)
            low, high = low + least, high + most
        self.low, self.high = low, high
        self.variables = frozenset().union(*(atom.variables for atom, _ in terms))
        self.mentions = sum([atom.mentions for atom, _ in terms])
        sizes = [constant, *(size for atom, coefficient in terms for size in (coefficient, *atom.open))]
        self.open = tuple([size for size in sizes if isinstance(size, Length)])
        self.key = "".join([f"{c}*{atom.key}+" for atom, c in terms]) + str(constant)

    def _become_atom(self, key: str, low: Bound, high: Bound, variables: frozenset[Var], mentions: int) -> None:
        self.key, self.low, self.high, self.variables, self.mentions = key, low, high, variables, mentions
        self.terms, self.constant = ((self, 1),), 0

    def __hash__(self) -> int:
        return hash(self.key) if self.terms else hash(self.constant)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Index):
            return self.key == other.key
        return not self.terms and self.constant == other

    def __add__(self, other: IndexLike) -> Index:
        return _plus(self, other, 1)

    def __sub__(self, other: IndexLike) -> Index:
        return _plus(self, other, -1)

    def __rsub__(self, other: Size) -> Index:
        return _plus(other, self, -1)

    def __neg__(self) -> Index:
        return self * -1

    def __mul__(self, factor: Size) -> Index:
        return _plus(0, self, factor)

    def __floordiv__(self, divisor: Size) -> Index:
        return _divide(self, _as_divisor(divisor))

    def __mod__(self, divisor: Size) -> Index:
        return _modulo(self, _as_divisor(divisor))

    __radd__ = __add__
    __rmul__ = __mul__

    def substitute(self, values: Substitution) -> Index:
        """Replace variables, all at once."""
        if values.keys().isdisjoint(self.variables):
            return self
        return _sum_of(tuple([(atom._replace(values), c) for atom, c in self.terms]), self.constant)

    def _replace(self, values: Substitution) -> IndexLike:
        return values.get(self, self)

    def bind(self, resolve: Resolve) -> Index:
        """With other open lengths, in the ranges of its variables too."""
        return weighted_sum([(atom._bind(resolve), resolve(c)) for atom, c in self.terms], resolve(self.constant))

    def _bind(self, resolve: Resolve) -> Index:
        raise NotImplementedError

    def stride(self, variable: Index) -> Size | None:
        """The change for one step of `variable`, or None if it sits under a division."""
        stride: Size = 0
        for atom, coefficient in self.terms:
            if variable in atom.variables:
                if not isinstance(atom, Var):
                    return None
                stride = coefficient
        return stride

    @property
    def typical_range(self) -> tuple[float, float]:
        """Its start and its stop."""
        return typical(self.low), typical(self.high) + 1

    def is_multiple_of(self, factor: int) -> bool:
        return self.constant % factor == 0 and all(c % factor == 0 for _, c in self.terms)

    def is_below(self, limit: Size) -> bool:
        """Whether it surely lies in `range(limit)`."""
        return surely_at_least(self.low, 0) and surely_at_least(limit - 1, self.high)

    def __repr__(self) -> str:
        parts = [repr(atom) if c == 1 else f"{c}*{atom!r}" for atom, c in self.terms]
        if self.constant or not parts:
            parts.append(str(self.constant))
        return " + ".join(parts).replace("+ -1*", "- ").replace("+ -", "- ")


class Var(Index):
    """A loop variable in `range(size)`."""

    __slots__ = ("name", "size", "typical")

    def __init__(self, name: str, size: Size) -> None:
        self.name, self.size = name, as_extent(size)
        self.typical = typical(self.size)
        self._become_atom(f"{name}<{self.size}", 0, self.size - 1 if self.size else 0, frozenset(), 1)
        self.variables, self.open = frozenset([self]), ()

    def _bind(self, resolve: Resolve) -> Index:
        return counter(self.name, resolve(self.size))

    def __repr__(self) -> str:
        return self.name


class Division(Index):
    __slots__ = ("divisor", "operand")

    def __init__(self, operand: Index, sign: str, divisor: Size, low: Bound, high: Bound) -> None:
        self.operand, self.divisor = operand, divisor
        self.open = (divisor, *operand.open) if isinstance(divisor, Length) else operand.open
        self._become_atom(f"({operand.key}){sign}{divisor}", low, high, operand.variables, operand.mentions)


class Quotient(Division):
    __slots__ = ()

    def __init__(self, operand: Index, divisor: Size) -> None:
        super().__init__(operand, "/", divisor, _floor(operand.low, divisor), _floor(operand.high, divisor))

    def _replace(self, values: Substitution) -> IndexLike:
        return self.operand.substitute(values) // self.divisor

    def _bind(self, resolve: Resolve) -> Index:
        return self.operand.bind(resolve) // resolve(self.divisor)

    def __repr__(self) -> str:
        return f"(({self.operand!r}) // {self.divisor})"


class Remainder(Division):
    __slots__ = ()

    def __init__(self, operand: Index, divisor: Size) -> None:
        super().__init__(operand, "%", divisor, 0, divisor - 1)

    def _replace(self, values: Substitution) -> IndexLike:
        return self.operand.substitute(values) % self.divisor

    def _bind(self, resolve: Resolve) -> Index:
        return self.operand.bind(resolve) % resolve(self.divisor)

    def __repr__(self) -> str:
        return f"(({self.operand!r}) % {self.divisor})"


class Guard(NamedTuple):
    """The condition `0 <= position < length`."""

    position: Index
    length: Size

    def substitute(self, values: Substitution) -> Guard:
        return Guard(self.position.substitute(values), self.length)

    def bind(self, resolve: Resolve) -> Guard:
        return Guard(self.position.bind(resolve), resolve(self.length))

    @property
    def always(self) -> bool:
        return self.position.is_below(self.length)

    @property
    def never(self) -> bool:
        position, length = self
        return surely_at_least(-1, position.high) or surely_at_least(position.low, length) or length == 0

    def implies(self, other: Guard) -> bool:
        if self.position.terms != other.position.terms:
            return False
        shift = other.position.constant - self.position.constant
        above = surely_at_least(shift, 0) or surely_at_least(other.position.low, 0)
        return above and surely_at_least(other.length - shift, self.length)


def without_implied(guards: Sequence[Guard]) -> tuple[Guard, ...]:
    """Leaves out those that follow from shorter ones, as a flattened image's bounds do from its rows' and columns'."""

    def is_implied(guard: Guard) -> bool:
        rest = guard.position
        for number, (position, length) in enumerate(guards):
            if 0 < len(position.terms) < len(guard.position.terms):
                atom, step = position.terms[0]
                times = dict(rest.terms).get(atom, 0) // step if isinstance(step, int) else 0
                within = (rest - position * times) + counter(f"within{number}", length) * times
                rest = within if position.variables.isdisjoint(within.variables) else rest
        return rest.is_below(guard.length)

    return tuple(guard for guard in guards if len(guards) < 2 or not is_implied(guard))


def needed(guards: Iterable[Guard]) -> tuple[Guard, ...]:
    """The guards that may fail, each once."""
    return tuple({guard: None for guard in guards if not guard.position.is_below(guard.length)})


@lru_cache(maxsize=4096)
def _constant(value: Size) -> Index:
    return Index((), value)


def as_index(value: IndexLike) -> Index:
    return value if isinstance(value, Index) else _constant(value if isinstance(value, Length) else int(value))


@lru_cache(maxsize=65536)
def counter(name: str, size: Size) -> Index:
    """An index that runs over `range(size)`: a variable, or plain 0 if that is its only value."""
    return as_index(0) if size == 1 else Var(name, size)


def counters(lengths: Iterable[Size], prefix: str = "i") -> tuple[Index, ...]:
    return _counters(tuple(lengths), prefix)


@lru_cache(maxsize=16384)
def _counters(lengths: tuple[Size, ...], prefix: str) -> tuple[Index, ...]:
    return tuple(counter(f"{prefix}{position}", length) for position, length in enumerate(lengths))


def assign(variables: Iterable[Index], values: Iterable[IndexLike]) -> dict[Index, IndexLike]:
    """The substitution of `values` for the result of `counters`."""
    return {variable: value for variable, value in zip(variables, values, strict=True) if variable.terms}


def flatten(index: Sequence[IndexLike], lengths: Sequence[Size]) -> Index:
    """The row-major position of `index`."""
    flat = as_index(0)
    for position, length in zip(index, lengths, strict=True):
        flat = flat * as_extent(length) + position
    return flat


def unflatten(flat: Index, lengths: Sequence[Size]) -> tuple[Index, ...]:
    """The inverse of `flatten`. A position past the end overflows into the first entry."""
    index = []
    for length in reversed(lengths[1:]):
        index.append(flat % length)
        flat = flat // length
    return (flat, *reversed(index)) if lengths else ()


def weighted_sum(parts: Iterable[tuple[IndexLike, Size]], constant: Size = 0) -> Index:
    terms: dict[Index, Size] = {}
    for part, weight in parts:
        part = as_index(part)
        constant += part.constant * weight
        for atom, coefficient in part.terms:
            terms[atom] = terms.get(atom, 0) + coefficient * weight
    kept = sorted(((atom, c) for atom, c in terms.items() if c), key=lambda term: term[0].key)
    if not kept:
        return _constant(constant)
    if len(kept) == 1:
        return kept[0][0] if kept[0][1] == 1 and not constant else Index(tuple(kept), constant)
    for atom, coefficient in kept:
        if isinstance(atom, Remainder) and (joined := _rejoin(atom, coefficient, terms)):
            return weighted_sum([*kept, *joined], constant)
    return Index(tuple(kept), constant)


_sum_of = lru_cache(maxsize=65536)(weighted_sum)  # layers repeat, and so does the arithmetic on their indices


def _plus(x: IndexLike, y: IndexLike, weight: Size) -> Index:
    return _sum_of(((x, 1), (y, weight)))


def _range_of_term(atom: Index, coefficient: Size) -> tuple[Bound, Bound]:
    rises = surely_at_least(coefficient, 0)
    if not rises and not surely_at_least(0, coefficient):
        return -math.inf, math.inf
    low, high = (atom.low, atom.high) if rises else (atom.high, atom.low)
    return (
        -math.inf if isinstance(low, float) else low * coefficient,
        math.inf if isinstance(high, float) else high * coefficient,
    )


def _as_divisor(divisor: Size) -> Size:
    """0 only ever divides the index of an empty axis, so an open divisor counts as 1 or more too."""
    return as_extent(divisor) if isinstance(divisor, Length) else max(int(divisor), 1)


def _rejoin(low: Remainder, weight: Size, terms: Mapping[Index, Size]) -> list[tuple[Index, Size]]:
    """The terms to add that turn `d * (x // d) + x % d` back into `x`, if the sum holds both halves."""
    operand, divisor = low.operand, low.divisor
    quotient = operand // divisor
    divisions = [(atom, c) for atom, c in quotient.terms if isinstance(atom, Quotient)]
    if divisions and all(terms.get(atom) == c * weight * divisor for atom, c in divisions):
        return [(low, -weight), (quotient, -weight * divisor), (operand, weight)]
    for atom, coefficient in terms.items():
        if isinstance(atom, Remainder) and coefficient == weight * divisor and atom.operand == quotient:
            return [(low, -weight), (atom, -coefficient), (operand % (divisor * atom.divisor), weight)]
    return []


def _floor(bound: Bound, divisor: Size) -> Bound:
    if isinstance(bound, float):
        return bound
    if isinstance(divisor, int):
        return bound // divisor
    whole, rest = separate(bound, divisor)
    if isinstance(rest, int) or len(rest.terms) > 1 or rest.constant != -1:
        return whole - 1 if rest == -1 else whole + rest // divisor
    return whole + (rest + divisor) // divisor - 1  # of a positive number, so that its own bounds are known


def _separate(x: Index, divisor: Size) -> tuple[Index, Index]:
    """`whole` and `rest` with `x == divisor * whole + rest`, where no term of `rest` is a multiple."""
    times, over = separate(x.constant, divisor)
    whole = weighted_sum([(atom, c // divisor) for atom, c in x.terms if c % divisor == 0], times)
    return whole, weighted_sum([(atom, c) for atom, c in x.terms if c % divisor], over)


def _common_factor(x: Index, divisor: Size) -> tuple[Size, Index, Index] | None:
    """A factor of `divisor`, `coarse` and `fine` with `x == factor * coarse + fine` and `0 <= fine < factor`."""
    factors: list[Size] = []
    running = divisor
    for _, coefficient in sorted(x.terms, key=lambda term: -abs(typical(term[1]))):
        running = common_factor(running, coefficient)
        factors += [running, common_factor(divisor, coefficient)]
    for factor in sorted(dict.fromkeys(factors), key=typical, reverse=True):
        if factor != 1:
            coarse, fine = _separate(x, factor)
            if fine.is_below(factor):
                return factor, coarse, fine
    return None


def _only_quotient(x: Index, divisor: Size) -> Size | None:
    if x.is_below(divisor):
        return 0
    if not x.terms:
        return x.constant // divisor
    low = _floor(x.low, divisor)
    return None if isinstance(low, float) or low != _floor(x.high, divisor) else low


@lru_cache(maxsize=65536)
def _divide(x: Index, divisor: Size) -> Index:
    whole, rest = _separate(x, divisor)
    if (quotient := _only_quotient(rest, divisor)) is not None:
        return whole + quotient
    if found := _common_factor(rest, divisor):
        return whole + found[1] // (divisor // found[0])
    for atom, coefficient in rest.terms:
        if isinstance(atom, Quotient) and coefficient == 1:
            return whole + (atom.operand + (rest - atom) * atom.divisor) // (atom.divisor * divisor)
    if isinstance(rest, Remainder) and rest.divisor % divisor == 0:
        return whole + rest.operand // divisor % (rest.divisor // divisor)
    return whole + Quotient(rest, divisor)


@lru_cache(maxsize=65536)
def _modulo(x: Index, divisor: Size) -> Index:
    _, rest = _separate(x, divisor)
    if (quotient := _only_quotient(rest, divisor)) is not None:
        return rest - quotient * divisor
    if found := _common_factor(rest, divisor):
        factor, coarse, fine = found
        return coarse % (divisor // factor) * factor + fine
    for atom, coefficient in rest.terms:
        if isinstance(atom, Remainder) and atom.divisor % divisor == 0:
            unfolded = weighted_sum([(rest, 1), (atom, -coefficient), (atom.operand, coefficient)])
            return _with_small_coefficients(unfolded, divisor) % divisor
    return Remainder(rest, divisor)


def _with_small_coefficients(x: Index, divisor: Size) -> Index:
    """Equal to `x` modulo the divisor. Unfolding multiplies coefficients, which would otherwise grow without end."""
    if not isinstance(divisor, int):
        return x
    terms = [(atom, c % divisor if isinstance(c, int) and abs(c) > divisor else c) for atom, c in x.terms]
    return weighted_sum(terms, x.constant)
