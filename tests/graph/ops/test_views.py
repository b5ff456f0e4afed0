import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from op_cases import against_torch, engines, values, vector

import axfuse as af


def selection(case, axes):
    """A random selection, and the positions that it picks on every axis."""
    chosen = {}
    for name in case.subset(axes, least=1):
        length = axes[name]
        start, stop = (case.choice(None, None, case.integer(-length - 1, length + 1)) for _ in range(2))
        piece = slice(start, stop, case.choice(None, 1, 2, 3, -1, -2))
        chosen[name] = piece if case.integer(0, 3) else case.integer(-length, length - 1)
    picks = [np.atleast_1d(np.arange(length)[chosen.get(name, slice(None))]) for name, length in axes.items()]
    kept = {name: len(pick) for name, pick in zip(axes, picks) if isinstance(chosen.get(name, slice(None)), slice)}
    return chosen, kept, tuple(torch.tensor(grid.copy()) for grid in np.ix_(*picks))


@against_torch(cases=150, compiled=10, others=("float16",))
def test_slices(case):
    axes = case.lengths("ABC", 1, 9)
    x, tx = case.input(axes)
    chosen, kept, grid = selection(case, axes)
    case.expect(x[chosen], tx[grid].reshape(tuple(kept.values())), kept)


@against_torch(cases=150, compiled=10, others=("bfloat16",))
def test_set_slice(case):
    axes = case.lengths("ABC", 1, 9)
    x, tx = case.input(axes)
    chosen, kept, grid = selection(case, axes)
    present = {name: length for name, length in kept.items() if case.integer(0, 3)}
    value, tvalue = case.input(present)
    y = af.set_slice(x, chosen, value)
    assert y.axes.names == x.axes.names
    case.expect(y, tx.index_put(grid, tvalue.reshape([present.get(name, 1) for name in axes])), axes)
    case.expect(af.set_slice(x, chosen, 2.5), tx.index_put(grid, torch.tensor(2.5).double()), axes, gradients=0)


@against_torch(cases=20, compiled=3, others=("float16",))
def test_pad_flip_and_tile(case):
    axes, fill = case.lengths("ABC"), case.choice(0, -1.5)
    x, tx = case.input(axes)
    before, after, both, copies = (case.integer(0, 3) for _ in range(4))
    padded = af.pad(x, {"C": (before, after), "B": both}, fill)
    case.expect(padded, F.pad(tx, [before, after, both, both], value=fill), axes)
    case.expect(af.flip(x, ("A", "C")), tx.flip(0, 2), axes)
    case.expect(af.tile(x, {"B": copies, "C": 2}), tx.tile(1, copies, 2), axes)


@against_torch(cases=30, compiled=4)
def test_merge_and_split(case):
    axes = case.lengths("ABC", 1, 6)
    x, tx = case.input(axes)
    merged, twin = af.merge(x, ("C", "A"), "M"), tx.permute(1, 2, 0).flatten(1)
    case.expect(merged, twin, "BM")
    regrouped = af.split(merged, "M", case.choice({"P": axes["A"], "Q": None}, {"P": None, "Q": axes["C"]}))
    case.expect(regrouped, twin.reshape(axes["B"], axes["A"], axes["C"]), "BPQ")


@against_torch(cases=40, compiled=6)
def test_chains_of_views(case):
    x, tx = case.input(case.lengths("AB", 2, 6))
    for _ in range(4):
        step = case.integer(1, 2)
        x, tx = case.choice(
            lambda x, tx, step: (af.pad(x, {"A": (step, 1)}, step), F.pad(tx, [0, 0, step, 1], value=step)),
            lambda x, tx, step: (x[{"B": slice(None, None, step)}], tx[:, ::step]),
            lambda x, tx, step: (x.rename(A="B", B="A"), tx.T),
            lambda x, tx, step: (af.flip(x, "A"), tx.flip(0)),
            lambda x, tx, step: (af.tile(x, {"A": step}), tx.tile(step, 1)),
            lambda x, tx, step: (af.upsample(x, {"B": step}), tx.repeat_interleave(step, 1)),
            lambda x, tx, step: (af.sin(x), tx.sin()),
        )(x, tx, step)
    case.expect(x, tx, "AB")


@against_torch(cases=20, compiled=3, others=("float16",))
def test_concat_and_stack(case):
    axes = case.lengths("AB")
    parts, twins = zip(*(case.input({**axes, "L": case.integer(0, 4)}) for _ in range(case.integer(1, 3))))
    case.expect(af.concat(parts, "L"), torch.cat(twins, 2), "ABL")
    layers = af.stack([parts[0], parts[0] * 2], "S")
    assert layers.axes.names[0] == "S"
    case.expect(layers, torch.stack([twins[0], twins[0] * 2]), "SABL")


@against_torch(cases=20, compiled=3, others=("float16", "float64"))
def test_embedding_with_repeated_indices(case):
    rows, picks = case.integer(1, 6), case.lengths(case.subset("NT"))
    table, ttable = case.input({"V": rows, "D": case.choice(1, 5, 32)})
    indices, tindices = case.labels(picks, rows, case.choice("int32", "int64", "int16"))
    case.expect(af.take(table, indices, "V"), F.embedding(tindices, ttable), [*picks, "D"])


@against_torch(cases=20, compiled=2)
def test_batched_take_and_scatter(case):
    axes, picks = case.lengths("NV", 3, 6), case.integer(1, 3)
    base, tbase = case.input(axes)
    updates, tupdates = case.input({"N": axes["N"], "T": picks})
    repeated, trepeated = case.labels({"N": axes["N"], "T": picks}, axes["V"])
    shuffles = [case.random.permutation(axes["V"])[:picks] for _ in range(axes["N"])]
    unique, tunique = case.input({"N": axes["N"], "T": picks}, shuffles, "int32")
    case.expect(af.take(base, repeated, "V"), tbase.gather(1, trepeated), "NT")
    case.expect(af.scatter(base, repeated, updates, "V", add=True), tbase.scatter_add(1, trepeated, tupdates), axes)
    case.expect(af.scatter(base, unique, updates, "V"), tbase.scatter(1, tunique, tupdates), axes)


def test_the_embedding_gradient_repeats_bit_for_bit():
    random = np.random.default_rng(0)
    table = af.variable(random.standard_normal((3, 8)), ("V", "D"))
    rows = af.take(table, vector(random.integers(0, 3, 5000), "int32"), "V")
    function = af.executor(af.grad(rows, table, af.variable(random.standard_normal((5000, 8)), ("L", "D"))))
    assert len({function().tobytes() for _ in range(5)}) == 1


@pytest.mark.parametrize("along", ["R", "C"])
def test_a_tiled_vector_plus_matrices_is_one_kernel(along):
    random = np.random.default_rng(0)
    short, first, second = (random.standard_normal(shape).astype("float32") for shape in (4, (12, 12), (12, 12)))
    v, matrix, old = af.placeholder({along: 4}), af.placeholder({"R": 12, "C": 12}), af.placeholder({"R": 12, "C": 12})
    function = af.executor(2 * af.tile(v, {along: 3}) + 3 * matrix + 0.5 * old, v, matrix, old)
    tiled = np.tile(short, 3).reshape((-1, 1) if along == "R" else (1, -1))
    np.testing.assert_allclose(function(short, first, second), 2 * tiled + 3 * first + 0.5 * second, atol=1e-5)
    assert len(function.plan.kernels) == 1


@engines
def test_known_values(engine):
    x = vector([math.nan, 1, 2, 3])
    found = values(
        engine,
        af.pad(af.exp(vector([0])), {"L": 1}),
        af.set_slice(x, {"L": slice(None, None, 2)}, vector([7, 8])),
        af.set_slice(vector([False] * 3, "bool"), {"L": -1}, True),
        af.concat([x[{"L": slice(1, 2)}] * count for count in range(40)], "L"),
        af.scatter(vector([0, 0]), vector([1, 1], "int32", "T"), vector([5, 6], name="T"), "L"),
    )
    assert found == [[0, 1, 0], [7, 1, 8, 3], [False, False, True], list(range(40)), [0, 6]]
