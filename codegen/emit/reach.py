"""How great an index can get, so that it is printed in a type that holds it."""

from __future__ import annotations

import math
from functools import lru_cache

from axfuse.graph.index import Division, Index
from axfuse.graph.lengths import Atom, Extent, Formula, Length, Size, bounds, ceil_div, greatest, product, typical


@lru_cache(maxsize=4096)
def reach_of(form: Index) -> Size:
    """At least the absolute value of `form`, and of each sum on the way to it."""
    total = magnitude(form.constant)
    for atom, coefficient in form.terms:
        if isinstance(atom.low, float) or isinstance(atom.high, float):
            assert isinstance(atom, Division)
            total += magnitude(coefficient) * reach_of(atom.operand)
        else:
            total += magnitude(coefficient) * envelope(magnitude(atom.low), magnitude(atom.high))
    return total


def magnitude(size: Size) -> Size:
    """At least the absolute value of `size`, and of each part that it is summed from."""
    if isinstance(size, int):
        return abs(size)
    if size.constant >= 0 and all(c > 0 and all(x.low >= 0 for x in atoms) for atoms, c in size.terms):
        return size
    terms = (product(x if x.low >= 0 else greatest(x, -x) for x in atoms) * abs(c) for atoms, c in size.terms)
    return sum(terms, abs(size.constant))


@lru_cache(maxsize=4096)
def envelope(left: Size, right: Size) -> Size:
    """At least as great as both, which are magnitudes. Unlike `greatest`, it stays short however many it covers."""
    if isinstance(left, int) and isinstance(right, int):
        return max(left, right)
    own = _coefficients(left)
    more = ((atoms, c - own.get(atoms, 0)) for atoms, c in _coefficients(right).items())
    return sum((product(atoms) * c for atoms, c in more if c > 0), left)


def in_fewer_terms(reach: Size) -> Size:
    """At least as great, and not much more. Without its many roundings, a new shape has little to work out."""
    numerator, denominator = _smooth_bound(reach)
    bound = sum((product(atoms) * ceil_div(c, denominator) for atoms, c in _coefficients(numerator).items()), 0)
    is_shorter = len(_coefficients(bound)) < len(_coefficients(reach))
    return bound if is_shorter and typical(bound) <= 2 * typical(reach) else reach


@lru_cache(maxsize=4096)
def _smooth_bound(size: Size) -> tuple[Size, int]:
    """A fraction that is at least the absolute value of `size`."""
    if isinstance(size, int) or math.isfinite(size.high - size.low):
        return int(max(map(abs, bounds(size)))), 1
    if isinstance(size, Extent):
        return _smooth_bound(size.sum)
    if isinstance(size, Formula) and size.operation == "divide":
        (numerator, denominator), divisor = _smooth_bound(size.left), size.right
        denominator *= abs(divisor) if isinstance(divisor, int) else 1
        may_round_away = min(bounds(size.left)[0], bounds(divisor)[0]) < 0
        return numerator + denominator * may_round_away, denominator
    if isinstance(size, Atom):
        return magnitude(size), 1
    terms: list[tuple[Size, int]] = [(abs(size.constant), 1)]
    for atoms, coefficient in size.terms:
        numerators, denominators = zip(*map(_smooth_bound, atoms))
        terms.append((math.prod(numerators) * abs(coefficient), math.prod(denominators)))
    common = math.lcm(*(denominator for _, denominator in terms))
    return sum((numerator * (common // denominator) for numerator, denominator in terms), 0), common


def _coefficients(size: Size) -> dict[tuple[Atom, ...], int]:
    return {**dict(size.terms), (): size.constant} if isinstance(size, Length) else {(): size}
