"""`af.recompute` changes what is kept, and no value."""

import numpy as np
import pytest
from compiling import values

import axfuse as af
from axfuse import nn, optim


def block(seed, width=8):
    up, down = nn.Linear({"C": width}, {"F": 4 * width}, rng=seed), nn.Linear({"F": 4 * width}, {"C": width}, rng=seed)
    return nn.Sequential(nn.LayerNorm({"C": width}), up, af.gelu, down)


def residual_loss(blocks, x):
    for layer in blocks:
        x = x + layer(x)
    return af.mean(x * x, x.axes.names)


@pytest.mark.slow
def test_training_gives_the_same_weights_statistics_and_random_numbers():
    def trained(wrap):
        inner = nn.Sequential(block(0), nn.BatchNorm({"C": 8}), nn.Dropout(0.25, af.RandomState(0)))
        model, x = nn.Sequential(wrap(inner), wrap(block(1))), af.placeholder({"N": None, "C": 8})
        loss = residual_loss(model.layers, x)
        step = af.executor(loss, x, updates=optim.SGD(model.parameters(), 0.1).minimize(loss))
        for seed in range(2):
            step(values((6, 8), seed=seed))
        return model.state_dict()

    plain, again = trained(lambda layer: layer), trained(af.recompute)
    assert list(plain) == list(again)
    for name, array in plain.items():
        np.testing.assert_allclose(again[name], array, atol=1e-6)


def test_it_keeps_less():
    def peak(wrap):
        x, blocks = af.placeholder({"N": 4096, "C": 32}), [wrap(block(seed, 32)) for seed in range(6)]
        weights = list(nn.Sequential(*blocks).parameters().values())
        return af.executor(af.grad(residual_loss(blocks, x), weights), x).plan.peak_bytes

    assert peak(af.recompute) < peak(lambda layer: layer) / 2


def test_trees_nesting_loops_and_higher_gradients():
    def gradients(wrap):
        x, w = af.constant(values((5, 3)), ("T", "C")), af.variable(values((3,)), "C")
        inner = wrap(lambda a: af.sin(a * w))

        def outer(pair, power):
            last, _ = af.scan(lambda h, row: (af.tanh(inner(h) + row), None), pair["start"], pair["rows"], "T")
            return inner(pair["rows"]) ** power, [last]

        rows, (last,) = wrap(outer)({"rows": x * w, "start": af.cos(w)}, power=2)
        first = af.grad(af.sum(rows * last, ("T", "C")), w)
        second = af.grad(af.sum(af.grad(af.sum(rows, ("T", "C")), w) ** 2, "C"), w)
        return af.reference([first, second, af.grad(af.sum(inner(x + w), "C"), w, per="T")])()

    for found, wanted in zip(gradients(af.recompute), gradients(lambda function: function)):
        np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_it_takes_a_function():
    with pytest.raises(af.Error, match="takes a function or a layer"):
        af.recompute(af.full({}, 1))
