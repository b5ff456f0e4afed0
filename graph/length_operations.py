"""The arithmetic by which one length follows from two others. Programs name these, so none may change."""

import operator
from collections.abc import Callable


def _shift(divisor: int, bits: int) -> int:
    return bits + max(divisor - 1, 0).bit_length()


# A divisor of 0 belongs to an empty axis, whose indices nothing computes.
OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "divide": lambda left, right: left // right if right else 0,
    "least": min,
    "greatest": max,
    "differ": lambda left, right: int(left != right),
    # `x * reciprocal >> shift` is `x // left`, for every x below `2 ** right`.
    "reciprocal": lambda left, right: -(-(1 << _shift(left, right)) // left) if left > 0 else 0,
    "shift": _shift,
}
