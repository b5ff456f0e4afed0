"""How great an index can get, so that it is printed in a type that holds it."""

from __future__ import annotations

from functools import lru_cache

from axfuse.graph.index import Division, Index
from axfuse.graph.lengths import Atom, Length, Size, greatest, product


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


def _coefficients(size: Size) -> dict[tuple[Atom, ...], int]:
    return {**dict(size.terms), (): size.constant} if isinstance(size, Length) else {(): size}
