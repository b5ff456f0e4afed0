"""Simplified index forms against the same arithmetic on every value."""

import itertools
import operator
import random

import numpy as np
import pytest

from axfuse.graph.index import Guard, assign, counters, flatten, unflatten, without_implied
from axfuse.graph.lengths import Unknown, as_extent, bind, greatest, least
from axfuse.runtime.reference import index_values


def random_form(choices, shape, depth):
    """A form over `counters(shape)`, and its values worked out without simplifying."""
    if depth == 0:
        axis = choices.randrange(len(shape))
        return counters(shape)[axis], np.indices(shape)[axis]
    form, values = random_form(choices, shape, depth - 1)
    divisor, factor = choices.choice([1, 2, 2, 3, 4, 6, 8, 12]), choices.choice([-4, -1, 0, 1, 2, 3, 4, 6, 8])
    kind = choices.randrange(6)
    if kind < 2:
        other, other_values = random_form(choices, shape, choices.randrange(depth))
        return form * factor + other, values * factor + other_values
    if kind == 2:  # both halves of a division, which may or may not join up
        weight = choices.choice([divisor, divisor, factor])
        return form // divisor * weight + form % divisor, values // divisor * weight + values % divisor
    op, constant = [(operator.sub, factor), (operator.floordiv, divisor), (operator.mod, divisor)][kind - 3]
    return op(form, constant), op(values, constant)


def everywhere(form, shape):
    return np.broadcast_to(index_values(form, shape), shape)


@pytest.mark.parametrize("seed", range(4))
def test_forms_their_bounds_strides_and_guards_are_right(seed):
    choices = random.Random(seed)
    for _ in range(500):
        shape = tuple(choices.choice([1, 2, 3, 4, 6, 13]) for _ in range(3))
        form, values = random_form(choices, shape, choices.randint(1, 6))
        assert (everywhere(form, shape) == values).all(), form
        assert form.low <= values.min() and values.max() <= form.high, form
        assert not form.is_multiple_of(2) or not (values % 2).any(), form
        for axis, variable in enumerate(counters(shape)):
            if variable.terms and (stride := form.stride(variable)) is not None:
                assert (np.diff(values, axis=axis) == stride).all(), form
        guard = Guard(form, choices.randint(0, 20))
        holds = (values >= 0) & (values < guard.length)
        assert (holds.all() or not guard.always) and not (holds.any() and guard.never), guard
        for shift, length in ((-1, guard.length), (1, guard.length), (1, guard.length + 1), (-2, guard.length - 2)):
            other_holds = (values + shift >= 0) & (values + shift < length)
            assert other_holds[holds].all() or not guard.implies(Guard(form + shift, length)), (guard, shift, length)
        assert guard.implies(Guard(form + 1, guard.length + 2))


def test_substitution_is_composition():
    choices = random.Random(0)
    for _ in range(300):
        inner, outer = (4, 6, 3), (5, 12)
        form, values = random_form(choices, inner, 4)
        parts = [random_form(choices, outer, 3) for _ in inner]
        composed = form.substitute(assign(counters(inner), [part % n for (part, _), n in zip(parts, inner)]))
        assert (everywhere(composed, outer) == values[tuple(at % n for (_, at), n in zip(parts, inner))]).all()


@pytest.mark.parametrize("shape", [(3, 4), (2, 1, 5), (4, 6, 2, 3)])
def test_flattening_and_its_inverse_cancel(shape):
    (flat,) = counters([int(np.prod(shape))])
    assert unflatten(flatten(counters(shape), shape), shape) == counters(shape)
    assert flatten(unflatten(flat, shape), shape) == flat


def test_bounds_remove_needless_work():
    i, j = counters([10, 4])
    assert ((4 * i + j) // 4, (4 * i + j) % 4, j % 4, j // 4) == (i, j, j, 0)
    assert i // 2 // 2 == i // 4
    assert Guard(2 * i + j, 22).always and not Guard(2 * i + j, 21).always


def test_formulas_over_unknown_lengths_wait_for_their_values():
    m, n = Unknown(), Unknown()
    form = least(m * n // (n + 1), 7) + greatest(m - 3, 0) * 2 + (m + 5) % (n + 1) + (m - 4) // 3
    for a in range(12):
        for b in range(5):
            expected = min(a * b // (b + 1), 7) + max(a - 3, 0) * 2 + (a + 5) % (b + 1) + (a - 4) // 3
            assert bind(form, {m: a, n: b}) == expected


def test_guards_that_are_left_out_follow_from_the_others():
    numbers, dropped = random.Random(0), 0
    loops = y, r, x, s = counters([4, 3, 5, 2])
    for _ in range(300):
        row, column = y * numbers.choice([1, 2]) + r - numbers.randrange(3), x - s + numbers.randrange(2)
        height, width = numbers.randrange(1, 6), numbers.randrange(1, 6)
        flat = row * numbers.choice([width, -width, 4]) + column + numbers.choice([0, 0, 1, 20])
        guards = [Guard(row, height), Guard(column, width), Guard(flat, height * width + numbers.choice([0, -1, 20]))]
        kept = without_implied(guards)
        dropped += len(kept) < 3
        for at in itertools.product(*(range(loop.size) for loop in loops)) if len(kept) < 3 else ():
            holds = {guard: guard.substitute(assign(loops, at)).always for guard in guards}
            assert all(holds.values()) == all(holds[guard] for guard in kept)
    assert dropped > 30


def test_an_extent_is_typically_positive_however_it_is_spelt():
    n, m = Unknown("n", 128), Unknown("m", 512)
    assert as_extent(n + (7 - n % 7) % 7).typical == 133
    assert as_extent(-least(n - m, 5)).typical > 0
