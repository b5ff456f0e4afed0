"""Inverted index maps, against trying every position."""

import random

import numpy as np
import pytest

from axfuse.graph.index import as_index, assign, counters, flatten, unflatten
from axfuse.passes.analysis.inverse import invert
from axfuse.runtime.reference import index_values


def random_map(choices):
    shape = [choices.choice([1, 2, 3, 4, 5, 6, 9]) for _ in range(choices.randint(1, 4))]
    loops = counters(shape)

    def form():
        terms = choices.sample(loops, choices.randint(0, min(len(loops), 3)))
        total = as_index(sum(loop * choices.choice([1, 1, 1, 2, 3, 4, 6, -1, -2]) for loop in terms))
        total += choices.randint(-3, 5)
        divisor = choices.choice([2, 3, 4])
        return choices.choice([[total]] * 4 + [[total // divisor], [total % divisor], unflatten(total, [9, divisor])])

    return shape, tuple(each for _ in range(choices.randint(1, 2)) for each in form())


def pairs(source_index, view_index, source, shape, space, holds=True):
    """Each (source position, view position) that the forms reach from somewhere in `space`."""
    flat = index_values(flatten([*source_index, *view_index], [*source, *shape]), space)
    return sorted(np.broadcast_to(flat, space)[np.broadcast_to(holds, space)].tolist())


def inside(guards, space):
    holds = True
    for form, length in guards:
        holds = holds & (index_values(form, space) >= 0) & (index_values(form, space) < length)
    return holds


@pytest.mark.parametrize("seed", range(4))
def test_every_solution_is_found_once(seed):
    choices = random.Random(seed)
    for _ in range(400):
        shape, index = random_map(choices)
        source = [choices.choice([1, 2, 4, 7, 12]) for _ in index]
        expected = pairs(index, counters(shape), source, shape, shape, inside(zip(index, source), shape))

        inverse = invert(counters(shape), index, counters(source))
        space = [*source, *(loop.size for loop in inverse.free)]
        placed = assign(inverse.free, counters(space)[len(source) :])
        solution = [form.substitute(placed) for form in inverse.of(counters(shape))]
        holds = inside([guard.substitute(placed) for guard in inverse.guards], space)
        assert pairs(counters(source), solution, source, shape, space, holds) == expected, (shape, index, source)


def test_a_reshape_needs_no_search():
    loops = counters([4, 15])
    inverse = invert(loops, unflatten(flatten(loops, [4, 15]), [2, 2, 3, 5]), counters([2, 2, 3, 5]))
    assert not inverse.free and not inverse.guards


@pytest.mark.parametrize(
    ("taps", "stride", "dilation", "searched"), [(3, 2, 1, 2), (2, 2, 1, 1), (4, 2, 2, 4), (7, 3, 2, 3)]
)
def test_a_strided_window_searches_only_the_taps_of_one_phase(taps, stride, dilation, searched):
    step, tap = counters([20, taps])
    inverse = invert((step, tap), (step * stride + tap * dilation - 1,), counters([64]))
    assert np.prod([loop.size for loop in inverse.free]) == searched
