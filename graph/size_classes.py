"""Which calls share a program: those whose open lengths are of one class. The class follows from the shapes alone.

A length of 1 is fixed, since it turns a product into a matrix by a vector. The others stay open, and get the typical
values for which tiles and layouts are chosen. More classes would fit better, but each one costs a compile.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

_OF_ONE_LENGTH = ((16, 8), (1024, 64), (math.inf, 8192))  # below a limit, this typical value


class _Size(NamedTuple):
    """A class of calls with several open lengths. Each pair is for an input's first axis and for its others."""

    typical: tuple[int, int]
    between: tuple[int, int] = (0, 0)  # the next class begins where an input has as many positions as these give
    least_of_next: int = 0


_TINY, _SMALL, _LARGE = _Size((2, 64), (2, 90), 256), _Size((4, 128), (8, 256), 2048), _Size((16, 512))


class Given(NamedTuple):
    """An open length of an input, in one call."""

    value: int
    input: int
    axis: int
    typical: int | None = None  # None fixes it at its value


class Limit(NamedTuple):
    """The product of these axes' lengths in one input is less than `below`."""

    input: int
    axes: Sequence[int]
    below: int


def _typical_values(lengths: Sequence[Given], wide: bool) -> list[int | None]:
    """For each length its typical value, or None if it is fixed at 1. Each new shape asks, so this is kept plain."""
    if len(lengths) == 1 and lengths[0].value != 1:
        return [next(usual for limit, usual in _OF_ONE_LENGTH if lengths[0].value < limit)]
    inputs = _open_by_input(lengths)
    several = len(inputs) < sum(map(len, inputs))
    if not _are_within(_SMALL, inputs):
        usual = _LARGE.typical if several else (_OF_ONE_LENGTH[-1][1],) * 2
    else:
        usual = (_TINY if wide and several and _are_within(_TINY, inputs) else _SMALL).typical
    return [None if length.value == 1 else usual[length.axis > 0] for length in lengths]


def _open_by_input(lengths: Sequence[Given]) -> Collection[list[Given]]:
    found: dict[int, list[Given]] = {}
    for length in lengths:
        if length.value != 1:
            found.setdefault(length.input, []).append(length)
    return found.values()


def _are_within(size: _Size, inputs: Iterable[Sequence[Given]]) -> bool:
    for lengths in inputs:
        positions = 1
        for length in lengths:
            positions *= length.value
        if positions >= size.least_of_next and positions >= _end_of(size, lengths):
            return False
    return True


def _end_of(size: _Size, lengths: Sequence[Given]) -> int:
    return max(math.prod(size.between[length.axis > 0] for length in lengths), size.least_of_next)


def size_limits(lengths: Sequence[Given]) -> list[Limit]:
    """For `classed` lengths, what sets their class apart from the larger ones in which the same lengths are open."""
    opened = [length for length in lengths if length.typical]
    if len(lengths) == 1 and opened:
        limits = [limit for limit, usual in _OF_ONE_LENGTH[:-1] if usual == opened[0].typical]
        return [Limit(opened[0].input, [opened[0].axis], int(limit)) for limit in limits]
    inputs = sorted(_open_by_input(opened), key=lambda own: own[0].input)
    return [
        Limit(own[0].input, [each.axis for each in own], _end_of(size, own))
        for size in (_TINY, _SMALL)
        for own in inputs
        if own[0].typical == size.typical[own[0].axis > 0]
    ]


def class_key(lengths: Iterable[Given]) -> tuple[int, ...]:
    """Calls with one key share a program, as far as its assumptions hold."""
    return tuple([given.typical or -given.value for given in lengths])


def classed(lengths: Sequence[Given], wide: bool = False) -> list[Given]:
    """`lengths`, with typical values for those that stay open. A `wide` device has a class for tiny calls too."""
    return [
        Given(given.value, given.input, given.axis, usual)
        for given, usual in zip(lengths, _typical_values(lengths, wide))
    ]


class SizeClass:
    """The class of a call with these `shapes` and `classed` lengths, for asking quickly about the next one.

    A decoder has dozens of inputs of one shape. Two of those stand for all, as long as they stay alike.
    """

    def __init__(self, lengths: Sequence[Given], shapes: Sequence[Sequence[int]], wide: bool) -> None:
        patterns: list[list[int | None]] = [[*shape] for shape in shapes]
        givens: list[list[Given]] = [[] for _ in shapes]
        for given in lengths:
            givens[given.input].append(given)
            patterns[given.input][given.axis] = None
        alike: dict[Hashable, list[int]] = {}
        self._firsts = []
        for number, (shape, own) in enumerate(zip(shapes, givens)):
            alike.setdefault(key := (*shape, *[(given.axis, given.typical) for given in own]), []).append(number)
            self._firsts.append(alike[key][0])
        self._patterns = {numbers[0]: patterns[numbers[0]] for numbers in alike.values()}
        self._lengths = [given for numbers in alike.values() for number in numbers[:2] for given in givens[number]]
        self._typicals, self._wide = [given.typical for given in self._lengths], wide

    def has(self, shapes: tuple[tuple[int, ...], ...]) -> bool:
        """If so, they surely are of this class."""
        if tuple(map(shapes.__getitem__, self._firsts)) != shapes:
            return False
        for number, pattern in self._patterns.items():
            shape = shapes[number]
            if len(shape) != len(pattern) or any(fixed not in (None, n) for fixed, n in zip(pattern, shape)):
                return False
        lengths = [Given(shapes[number][axis], number, axis) for _, number, axis, _ in self._lengths]
        return _typical_values(lengths, self._wide) == self._typicals
