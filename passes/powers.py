"""Powers of two, which the sizes of vectors, teams and work-groups have to be."""


def power_below(number: int) -> int:
    """The greatest one that is at most `number`, or 0."""
    return 1 << number.bit_length() >> 1
