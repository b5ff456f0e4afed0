import itertools
import math

import numpy as np
import pytest

import axfuse as af
from axfuse.graph.size_classes import Given, SizeClass, class_key, classed, size_limits


def lengths_of(shape, wide):
    return classed([Given(length, 0, axis) for axis, length in enumerate(shape)], wide)


@pytest.mark.parametrize(("wide", "classes"), [(False, 2), (True, 3)])
@pytest.mark.parametrize("rank", [2, 3])
def test_a_call_s_own_class_is_the_smallest_whose_limits_it_keeps(rank, wide, classes):
    shapes = list(itertools.product([2, 15, 16, 90, 128, 700], repeat=rank))
    limits = {class_key(own := lengths_of(shape, wide)): size_limits(own) for shape in shapes}
    assert len(limits) == classes
    for shape in shapes:
        kept = [key for key, own in limits.items() if all(math.prod(shape) < limit.below for limit in own)]
        assert min(kept) == class_key(lengths_of(shape, wide))


@pytest.mark.parametrize("shape", [(5,), (200,), (1, 20), (30, 1)])
def test_one_open_length_has_the_same_class_on_every_device(shape):
    assert lengths_of(shape, wide=True) == lengths_of(shape, wide=False)


@pytest.mark.parametrize(("units", "programs"), [(8, 1), (128, 2)])
def test_a_wide_gpu_has_a_program_for_tiny_calls(units, programs, gpu_skeleton, tmp_path):
    x, device = af.placeholder({"N": None, "T": None}), gpu_skeleton.imitating(units=units)
    f = af.executor(af.sum(x, "T"), x, device=device)
    f.save(tmp_path / "sum.axf", lengths={"N": 4, "T": [20, 100]}, binaries=False)
    for call in (f, af.load(tmp_path / "sum.axf", device=device)):
        for shape in (4, 20), (4, 100), (2, 9):
            np.testing.assert_array_equal(call(np.ones(shape)), np.full(shape[0], shape[1]))
    assert f.compilations == programs


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("declared", [["n"], ["n", "n"], ["nt", "ns", "n3p", "n3p", "n3p"], ["t", "3t", "33"]])
def test_the_quick_question_about_a_class_never_says_yes_wrongly(declared, wide):
    random, answers = np.random.default_rng(0), set()

    def call():
        values = {name: int(random.choice([0, 1, 2, 3, 20, 100, 1500, 3000])) for name in "ntsp"}
        shapes = tuple(tuple(values.get(name, 3 + (random.random() < 0.02)) for name in own) for own in declared)
        opened = [(number, axis) for number, own in enumerate(declared) for axis, name in enumerate(own) if name != "3"]
        fixed = [n for own, shape in zip(declared, shapes) for name, n in zip(own, shape) if name == "3"]
        lengths = classed([Given(shapes[number][axis], number, axis) for number, axis in opened], wide)
        return shapes, lengths, (class_key(lengths), fixed)

    for (shapes, lengths, key), (others, _, other_key) in itertools.product([call() for _ in range(40)], repeat=2):
        answers.add((SizeClass(lengths, shapes, wide).has(others), key == other_key, shapes == others))
    assert answers - {(False, True, False)} == {(True, True, True), (True, True, False), (False, False, False)}
