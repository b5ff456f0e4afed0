"""Which calls share a program: those whose open lengths are of one class. The class follows from the shapes alone.

A length of 1 is fixed, since it turns a product into a matrix by a vector. The others stay open, and get the typical
values for which tiles and layouts are chosen. More classes would fit better, but each one costs a compile.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_OF_ONE_LENGTH = ((16, 8), (1024, 64), (math.inf, 8192))  # below a limit, this typical value
_OF_BATCHES, _OF_OTHERS = (4, 16), (128, 512)  # of several lengths, in a small call and in a large one
_BETWEEN = [math.isqrt(small * large) for small, large in (_OF_BATCHES, _OF_OTHERS)]
_LEAST_LARGE = 2048  # positions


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


def _typical_values(lengths: Sequence[Given]) -> list[int | None]:
    """For each length its typical value, or None if it is fixed at 1. Each new shape asks, so this is kept plain."""
    if len(lengths) == 1 and lengths[0].value != 1:
        return [next(usual for limit, usual in _OF_ONE_LENGTH if lengths[0].value < limit)]
    large, several = False, False
    for own in _open_by_input(lengths):
        large, several = large or _is_large(own), several or len(own) > 1
    usual = (_OF_BATCHES[large], _OF_OTHERS[large]) if several or not large else (_OF_ONE_LENGTH[-1][1],) * 2
    return [None if length.value == 1 else usual[length.axis > 0] for length in lengths]


def _open_by_input(lengths: Sequence[Given]) -> Iterable[list[Given]]:
    found: dict[int, list[Given]] = {}
    for length in lengths:
        if length.value != 1:
            found.setdefault(length.input, []).append(length)
    return found.values()


def _is_large(lengths: Sequence[Given]) -> bool:
    positions = 1
    for length in lengths:
        positions *= length.value
    return positions >= _least_large(lengths)


def _least_large(lengths: Sequence[Given]) -> int:
    positions = 1
    for length in lengths:
        positions *= _BETWEEN[length.axis > 0]
    return max(positions, _LEAST_LARGE)


def size_limits(lengths: Sequence[Given]) -> list[Limit]:
    """For `classed` lengths, what sets their class apart from the larger ones in which the same lengths are open."""
    opened = [length for length in lengths if length.typical]
    if len(lengths) == 1 and opened:
        limits = [limit for limit, usual in _OF_ONE_LENGTH[:-1] if usual == opened[0].typical]
        return [Limit(opened[0].input, [opened[0].axis], int(limit)) for limit in limits]
    inputs = sorted(_open_by_input(opened), key=lambda own: own[0].input)
    if any(map(_is_large, inputs)):
        return []
    return [Limit(own[0].input, [each.axis for each in own], _least_large(own)) for own in inputs]


def class_key(lengths: Iterable[Given]) -> tuple[int, ...]:
    """Calls with one key share a program, as far as its assumptions hold."""
    return tuple([given.typical or -given.value for given in lengths])


def classed(lengths: Sequence[Given]) -> list[Given]:
    """`lengths`, with typical values for those that stay open."""
    return [
        Given(given.value, given.input, given.axis, usual) for given, usual in zip(lengths, _typical_values(lengths))
    ]
