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


def _typical_values(lengths: Sequence[Given]) -> tuple[int | None, ...]:
    """For each length its typical value, or None if it is fixed at 1."""
    if len(lengths) == 1 and lengths[0].value != 1:
        return (next(usual for limit, usual in _OF_ONE_LENGTH if lengths[0].value < limit),)
    fixed = [length.value == 1 for length in lengths]
    opened = [length for length, is_fixed in zip(lengths, fixed) if not is_fixed]
    inputs = [[each for each in opened if each.input == number] for number in {each.input for each in opened}]
    large = any(map(_is_large, inputs))
    if large and all(len(own) == 1 for own in inputs):
        return tuple(None if is_fixed else _OF_ONE_LENGTH[-1][1] for is_fixed in fixed)
    return tuple(None if is_fixed else _choices(length)[large] for length, is_fixed in zip(lengths, fixed))


def _choices(length: Given) -> tuple[int, int]:
    return _OF_OTHERS if length.axis else _OF_BATCHES


def _is_large(lengths: Sequence[Given]) -> bool:
    return math.prod(length.value for length in lengths) >= _least_large(lengths)


def _least_large(lengths: Sequence[Given]) -> int:
    return max(math.prod(math.isqrt(math.prod(_choices(length))) for length in lengths), _LEAST_LARGE)


def size_limits(lengths: Sequence[Given]) -> list[Limit]:
    """For `classed` lengths, what sets their class apart from the larger ones in which the same lengths are open."""
    opened = [length for length in lengths if length.typical]
    if len(lengths) == 1 and opened:
        limits = [limit for limit, usual in _OF_ONE_LENGTH[:-1] if usual == opened[0].typical]
        return [Limit(opened[0].input, [opened[0].axis], int(limit)) for limit in limits]
    inputs = [[each for each in opened if each.input == number] for number in sorted({each.input for each in opened})]
    if any(map(_is_large, inputs)):
        return []
    return [Limit(own[0].input, [each.axis for each in own], _least_large(own)) for own in inputs]


def class_key(lengths: Iterable[Given]) -> tuple[int, ...]:
    """Calls with one key share a program, as far as its assumptions hold."""
    return tuple([given.typical or -given.value for given in lengths])


def classed(lengths: Sequence[Given]) -> list[Given]:
    """`lengths`, with typical values for those that stay open."""
    return [Given(*given[:3], usual) for given, usual in zip(lengths, _typical_values(lengths))]
