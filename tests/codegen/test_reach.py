"""The bound on a program's indices, which decides whether 32 bits hold them."""

import random

import pytest

from axfuse.codegen.emit.reach import in_fewer_terms, magnitude
from axfuse.graph.lengths import Unknown, ceil_div, greatest, least, product, value_of

A, B = Unknown("a", 512), Unknown("b", 512)


def random_length(choices, depth):
    if not depth:
        return choices.choice([A, B])
    x, y, n = random_length(choices, depth - 1), random_length(choices, 0), choices.randint(2, 40)
    return choices.choice([ceil_div(x, n), (x - n) // 3, x + y, x - y, x // (y + 1), least(x, n), greatest(x, y)])


@pytest.mark.parametrize("seed", range(20))
def test_a_shorter_bound_is_never_lower(seed):
    choices = random.Random(seed)
    terms = (random_length(choices, 3) * random_length(choices, 2) * choices.randint(1, 99) for _ in range(8))
    reach = magnitude(sum(terms) + A * B * 1000)
    for _ in range(30):
        lengths = {name: choices.choice([0, 1, 2, 7, 100, 10**5]) + choices.randint(0, 3) for name in "ab"}
        assert value_of(in_fewer_terms(reach), lengths) >= value_of(reach, lengths)


def test_the_levels_of_an_image_pyramid_come_to_four_terms():
    reach = sum(product([ceil_div(A, 2**level), ceil_div(B, 2**level)]) * 16 * level for level in range(1, 9))
    assert len(in_fewer_terms(reach).terms) == 3 and in_fewer_terms(reach).constant
