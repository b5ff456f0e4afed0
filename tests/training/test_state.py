"""Copying, pickling, loading and printing models."""

import copy
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch

import axfuse as af
from axfuse import nn, optim
from axfuse.testing import assert_close


class Tied(nn.Module):
    def __init__(self):
        self.first, self.second = nn.Linear({"C": 2}, {"C": 2}, rng=0), nn.Linear({"C": 2}, {"C": 2}, rng=1)
        self.second.weight = self.first.weight
        self.row = self.first.weight[{"C_out": 0}] * 2
        self.rest = nn.Sequential(af.abs, af.tan, nn.Dropout(0.5, af.RandomState(0)))

    def forward(self, x):
        return self.rest(self.second(self.first(x))) + self.row


def training_step(model, optimizer, engine=af.executor):
    x = af.placeholder({"N": 4, "C": 2})
    loss = af.mean(model(x) ** 2, ("N", "C"))
    step = engine(loss, x, updates=optimizer.minimize(loss))
    return lambda: step(np.arange(8).reshape(4, 2) / 8)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_is_independent_keeps_its_sharing_and_trains_alike(duplicate):
    model = Tied()
    optimizer = optim.Adam(model.parameters(), 0.1, schedule=optim.cosine_decay(9), loss_scale=optim.LossScale(2))
    training_step(model, optimizer)()
    other, other_optimizer = duplicate((model, optimizer))
    assert other.first.weight is other.second.weight is other_optimizer.parameters[0]

    before = model.state_dict()
    copied_step = training_step(other, other_optimizer)
    losses = [copied_step(), copied_step()]
    assert all(np.array_equal(before[name], values) for name, values in model.state_dict().items())
    assert (optimizer.steps, other_optimizer.steps) == (1, 3)
    step = training_step(model, optimizer)
    assert [step(), step()] == losses


def test_a_pickle_opens_in_another_process():
    model = Tied()
    program = "import pickle, sys, axfuse as af; m = pickle.load(sys.stdin.buffer); print(af.reference(m(m.row))())"
    found = subprocess.run([sys.executable, "-c", program], input=pickle.dumps(model), capture_output=True, check=True)
    assert found.stdout.decode().strip() == str(af.reference(model(model.row))())


@pytest.mark.slow
def test_a_deep_copy_shares_what_cannot_change_and_follows_a_long_chain():
    x, w = af.placeholder({"N": None}), af.variable(1.0)
    y = x
    for _ in range(3000):
        y = y + w
    other_x, other_y, other_w = copy.deepcopy((x, y, w))
    other_w.assign(2)
    assert other_x is x and af.reference([y, other_y], x)([0]) == [3000, 6000]
    x, y = pickle.loads(pickle.dumps((x, x[{"N": slice(1, None, 2)}])))
    assert af.reference(y, x)([0, 1, 2, 3]).tolist() == [1, 3]


@pytest.mark.parametrize(
    "mistake",
    [
        "layer.weight *= 0.5",
        "layer.weight -= layer.weight",
        "layer.weight = layer.weight * 0.5",
        "layer.weight = np.zeros((2, 2))",
        "layer.weight = af.zeros_like(layer.weight)",
        "for weight in layer.parameters().values(): weight /= 2",
        "layer.more = [af.variable(1.0) * 0.01]; layer.parameters()",
    ],
)
def test_losing_a_weight_is_warned_of(mistake):
    with pytest.warns(UserWarning, match="assign") as caught:
        exec(mistake, {"layer": nn.Linear({"C": 2}, {"K": 2}), "np": np, "af": af})
    assert caught[0].filename == "<string>"


def test_tying_and_building_on_a_weight_are_not():
    with warnings.catch_warnings(action="error"):
        model = Tied()
        total = model.first.bias
        total += af.placeholder({"C": 2})
        model.second.bias = model.first.bias.rename(C="K")
        assert list(model.parameters()) == ["first.weight", "first.bias"]


class Ours(nn.Module):
    def __init__(self):
        self.lstm, self.attention = nn.LSTM(4, 6), nn.MultiHeadAttention(6, 2)
        norms = nn.BatchNorm({"C": 6}), nn.RMSNorm({"C": 6})
        self.head = nn.Sequential(*norms, nn.PReLU(), nn.Dropout(0.5, af.RandomState(0)))
        self.last = nn.Linear({"T": 3, "C": 6}, {"K": 2})

    def forward(self, x):
        return self.last(self.head(self.attention(self.lstm(x)[0])))


class Theirs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(4, 6, batch_first=True)
        self.attention = torch.nn.MultiheadAttention(6, 2, batch_first=True)
        norms = torch.nn.BatchNorm1d(6), torch.nn.RMSNorm(6, 1e-6)
        self.head, self.last = torch.nn.Sequential(*norms, torch.nn.PReLU()), torch.nn.Linear(18, 2)
        for number, weight in enumerate(self.parameters()):
            torch.nn.init.normal_(weight, generator=torch.Generator().manual_seed(number))

    def forward(self, x):
        x = self.lstm(x)[0]
        return self.last(self.head(self.attention(x, x, x)[0].reshape(-1, 6)).reshape(-1, 18))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("from_file", [False, True])
def test_pytorchs_weights_load(dtype, from_file, tmp_path):
    ours, theirs = Ours().eval(), Theirs().eval().to(dtype)
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "plain.safetensors")
    assert ours.load_state_dict(tmp_path / "plain.safetensors" if from_file else theirs.state_dict()) == ([], [])
    data = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("float32")
    found = af.reference(ours(af.constant(data, ("N", "T", "C"))))()
    assert_close(found, theirs.float()(torch.tensor(data)).detach())


def test_a_state_dict_that_does_not_fit_changes_nothing(tmp_path):
    model = Tied()
    before = model.state_dict()
    good = {name: values + 1 for name, values in before.items()}
    (tmp_path / "text").write_text("epoch,loss")
    for bad, message in [
        (good | {"second.bias": np.zeros(3)}, r'"second.bias": the array has the shape \(3,\)'),
        (good | {"second.weight": np.zeros((2, 2))}, "one variable here"),
        ({name.replace("d.bias", "d.bais"): values for name, values in good.items()}, 'Did you mean "second.bais"'),
        (good | {"first.bias": "text"}, "real numbers"),
        (tmp_path / "text", "not a safetensors file"),
        (tmp_path / "absent", "No such file"),
        ([1], "maps names to arrays"),
    ]:
        with pytest.raises(af.Error, match=message):
            model.load_state_dict(bad)
        assert all(np.array_equal(before[name], values) for name, values in model.state_dict().items())
    unmatched = model.load_state_dict({"second.weight": np.eye(2), "other": 1}, strict=False)
    assert unmatched == (["first.bias", "second.bias"], ["other"])
    assert model.first.weight.numpy().tolist() == [[1, 0], [0, 1]]


def test_a_transposed_weight_is_refused():
    with pytest.raises(af.AxisError, match="shape"):
        nn.LSTM(4, 16).input.load_state_dict({"weight": np.zeros((4, 64))}, strict=False)


def test_printing_shows_layers_and_sizes():
    model = nn.Sequential(nn.Linear({"C": 100}, {"K": 20}), af.relu, nn.Sequential(nn.PReLU()))
    assert str(model).splitlines() == [
        "Sequential(), 2,021 parameters",
        "  layers.0: Linear(weight=(K=20, C=100), bias=(K=20)), 2,020 parameters",
        "  layers.1: relu",
        "  layers.2: Sequential(), 1 parameter",
        "    layers.0: PReLU(weight=()), 1 parameter",
    ]


def test_an_optimiser_takes_gradients_by_name():
    model = nn.PReLU()
    optimizer = optim.SGD(model.parameters(), 0.25)
    updates = optimizer.apply(af.grad(model.weight * 2, model.parameters()))
    assert af.reference(updates[model.weight])() == -0.25
    with pytest.raises(af.Error, match='"weight"'):
        optimizer.apply({})
