"""Layers against PyTorch's, with the same weights."""

import numpy as np
import pytest
import torch

import axfuse as af
from axfuse import nn

IMAGE = {"N": 3, "C": 4, "H": 6, "W": 5}
SEQUENCE = {"N": 2, "T": 3, "C": 6}
WINDOW = {"H": 3, "W": 2}


def randomize(layer, rng):
    for weight in layer.parameters().values():
        weight.assign(rng.normal(0, 0.5, weight.shape))


def same_weights(layer, peer):
    """Copy the parameters of `layer` into `peer`, in order."""
    with torch.no_grad():
        for ours, theirs in zip(layer.parameters().values(), peer.parameters(), strict=True):
            theirs.copy_(torch.from_numpy(ours.numpy()).reshape(theirs.shape))
    return peer


def check(y, x, weights, data, peer, peer_weights):
    """The result and every gradient."""
    peer_x = torch.tensor(data, requires_grad=True)
    peer_y = peer(peer_x)
    upstream = np.random.default_rng(1).normal(size=peer_y.shape).astype("float32")
    expected = [peer_y, *torch.autograd.grad(peer_y, [peer_x, *peer_weights], torch.from_numpy(upstream))]
    found = af.executor([y, *af.grad(y, [x, *weights], af.constant(upstream, y.axes))], x)(data)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.reshape(theirs.shape), theirs.detach(), rtol=1e-4, atol=1e-4)


CASES = {
    "linear": (SEQUENCE, lambda: nn.Linear({"C": 6}, {"C": 5}), lambda: torch.nn.Linear(6, 5)),
    "linear on images": (
        IMAGE,
        lambda: nn.Linear({"C": 4, "H": 6, "W": 5}, {"K": 7}, bias=False),
        lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(120, 7, bias=False)),
    ),
    "conv": (
        IMAGE,
        lambda: nn.Conv(4, 6, WINDOW, stride=2, pad=1, groups=2),
        lambda: torch.nn.Conv2d(4, 6, (3, 2), stride=2, padding=1, groups=2),
    ),
    "conv in one dimension": (
        {"C_out": 2, "F": 3, "T": 9},  # the batch has the name of the weight's output axis
        lambda: nn.Conv(3, 2, {"T": 3}, dilation=2, channels="F"),
        lambda: torch.nn.Conv1d(3, 2, 3, dilation=2),
    ),
    "transposed conv": (
        IMAGE,
        lambda: nn.ConvTranspose(4, 6, WINDOW, stride=2, pad=1, groups=2),
        lambda: torch.nn.ConvTranspose2d(4, 6, (3, 2), stride=2, padding=1, groups=2),
    ),
    "batch norm": (IMAGE, lambda: nn.BatchNorm({"C": 4}), lambda: torch.nn.BatchNorm2d(4)),
    "instance norm": (
        IMAGE,
        lambda: nn.InstanceNorm({"C": 4}, ("H", "W"), affine=False),
        lambda: torch.nn.InstanceNorm2d(4),
    ),
    "layer norm": (SEQUENCE, lambda: nn.LayerNorm({"C": 6}), lambda: torch.nn.LayerNorm(6)),
    "group norm": (IMAGE, lambda: nn.GroupNorm({"C": 4}, 2, ("H", "W")), lambda: torch.nn.GroupNorm(2, 4)),
    "prelu": (IMAGE, lambda: nn.PReLU({"C": 4}), lambda: torch.nn.PReLU(4)),
    "shared prelu": (IMAGE, nn.PReLU, torch.nn.PReLU),
}


def draw(axes, rng):
    return rng.normal(size=tuple(axes.values())).astype("float32")


@pytest.mark.parametrize("case", CASES)
def test_layer_matches_pytorch(case):
    axes, make, make_peer = CASES[case]
    rng, layer, x = np.random.default_rng(0), make(), af.placeholder(axes)
    randomize(layer, rng)
    peer = same_weights(layer, make_peer())
    check(layer(x), x, layer.parameters().values(), draw(axes, rng), peer, peer.parameters())


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_recurrent_layer_matches_pytorch(kind):
    rng, layer, x = np.random.default_rng(0), getattr(nn, kind)(6, 4), af.placeholder(SEQUENCE)
    randomize(layer, rng)
    peer = getattr(torch.nn, kind)(6, 4, batch_first=True)
    ours = [layer.input.weight, layer.hidden.weight, layer.input.bias, layer.hidden.bias]
    for weight, theirs in zip(ours, peer.parameters()):
        theirs.data.copy_(torch.from_numpy(weight.numpy()).reshape(theirs.shape))
    start, state = layer(x[{"T": slice(0, 2)}])
    rest, _ = layer(x[{"T": slice(2, None)}], state)
    check(af.concat([start, rest], "T"), x, ours, draw(SEQUENCE, rng), lambda x: peer(x)[0], peer.parameters())


def test_attention_matches_pytorch():
    rng, layer, x = np.random.default_rng(0), nn.MultiHeadAttention(6, 2, causal=True), af.placeholder(SEQUENCE)
    randomize(layer, rng)
    peer = torch.nn.MultiheadAttention(6, 2, batch_first=True)
    inputs = layer.query, layer.key, layer.value
    peer.in_proj_weight.data = torch.from_numpy(np.concatenate([each.weight.numpy().reshape(6, 6) for each in inputs]))
    peer.in_proj_bias.data = torch.from_numpy(np.concatenate([each.bias.numpy().ravel() for each in inputs]))
    same_weights(layer.output, peer.out_proj)
    real, future = np.array([[True, True, True], [True, False, True]]), torch.ones(3, 3, dtype=bool).triu(1)

    def attend(x):
        return peer(x, x, x, attn_mask=future, key_padding_mask=torch.from_numpy(~real))[0]

    y = layer(x, mask=af.constant(real, ("N", "Tk")))
    check(y, x, layer.output.parameters().values(), draw(SEQUENCE, rng), attend, peer.out_proj.parameters())


def test_embedding_picks_rows():
    layer, tokens = nn.Embedding(5, {"C": 3}, rng=0), af.placeholder({"N": None, "T": 2}, "int32")
    picks = np.array([[4, 0], [4, 4]])
    np.testing.assert_array_equal(af.executor(layer(tokens), tokens)(picks), layer.weight.numpy()[picks])


def test_batch_norm_learns_its_statistics_only_in_train_mode():
    rng, x = np.random.default_rng(0), af.placeholder(IMAGE)
    layer, peer = nn.BatchNorm({"C": 4}, momentum=0.3), torch.nn.BatchNorm2d(4, momentum=0.3)
    train, infer = af.executor(layer(x), x), af.executor(layer.eval()(x), x)
    for _ in range(3):
        data = draw(IMAGE, rng) * 2 + 1
        train(data), peer.train()(torch.from_numpy(data))
        np.testing.assert_allclose(infer(data), peer.eval()(torch.from_numpy(data)).detach(), atol=1e-5)
    np.testing.assert_allclose(layer.running_var.numpy(), peer.running_var, rtol=1e-5)


def test_dropout_acts_only_in_train_mode():
    model, x = nn.Sequential(nn.Dropout(0.5, af.RandomState(0))), af.placeholder({"N": 1000})
    assert model.eval()(x) is x
    drop = af.executor(model.train()(x), x)
    first, second = drop(np.ones(1000)), drop(np.ones(1000))
    assert set(first) == {0, 2} and 400 < np.sum(first != second) < 600


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("case", CASES)
def test_layers_compute_in_the_input_type_from_float32_weights(case, dtype):
    axes, make, _ = CASES[case]
    layer = make()
    y = layer(af.placeholder(axes, dtype))
    assert y.dtype == dtype
    gradients = af.grad(y, list(layer.parameters().values()), af.ones_like(y))
    assert all(each.dtype == "float32" for each in [*layer.variables().values(), *gradients])


def test_variables_are_found_by_path_and_once():
    class Model(nn.Module):
        untrained = ("table",)

        def __init__(self):
            self.table = nn.Embedding(4, {"C": 2})
            self.heads = {"a": nn.Linear({"C": 2}, {"K": 2}, bias=False)}
            self.body = nn.Sequential(nn.BatchNorm({"C": 2}), af.relu, nn.Dropout(0.1, af.RandomState(0)))
            self.tied, self.itself = self.heads["a"].weight, self

    model = Model()
    trained = ["heads.a.weight", "body.layers.0.weight", "body.layers.0.bias"]
    others = ["body.layers.0.running_mean", "body.layers.0.running_var", "body.layers.2.rng.state"]
    assert list(model.parameters()) == trained
    assert list(model.variables()) == ["table.weight", *trained, *others]
    assert not model.eval().body.layers[0].training and model.train().body.layers[2].training


@pytest.mark.parametrize(
    ("init", "variance"),
    [
        (nn.fan_in_uniform, 1 / (3 * 288)),
        (nn.he_normal, 2 / 288),
        (nn.he_uniform, 2 / 288),
        (nn.glorot_normal, 2 / (288 + 576)),
        (nn.glorot_uniform, 2 / (288 + 576)),
        (nn.normal(0.1), 0.01),
        (nn.zeros, 0),
    ],
)
def test_initializers_have_their_variance_and_follow_the_seed(init, variance):
    first, second = (nn.Conv(32, 64, {"H": 3, "W": 3}, init=init, rng=7).weight.numpy() for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert np.mean(first**2) == pytest.approx(variance, rel=0.05)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: nn.Conv(3, 8, WINDOW)(x), r"built for \(C=3\)"),
        (lambda x: nn.BatchNorm({"c": 4})(x), 'Did you mean "C"'),
        (lambda x: nn.Linear({"C": 4}, {"N": 3})(x), 'adds the axis "N"'),
        (lambda x: nn.Linear({"C": None}, {"K": 3}), "known lengths"),
        (lambda x: nn.Linear(4, 3), "names and lengths"),
        (lambda x: nn.Linear({"C": 4}, {"K": 3})(np.ones(4)), "needs a tensor"),
        (lambda x: nn.Linear({"C": 4}, {"K": 3}, rng="seed"), "rng must be"),
        (lambda x: nn.Conv(4, 6, WINDOW, groups=4), "must divide"),
        (lambda x: nn.GroupNorm({"C": 4}, 3, "H"), "3 groups"),
        (lambda x: nn.Embedding(5, {"C": 4})(x.astype("int32")), 'uses the axis "C"'),
        (lambda x: nn.MultiHeadAttention(4, 3), "must divide"),
        (lambda x: nn.Dropout(1.5, af.RandomState(0)), "from 0 to 1"),
        (lambda x: nn.Sequential([af.relu]), "its own argument"),
        (lambda x: nn.Module()(x), "no forward"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(af.Error, match=message):
        mistake(af.placeholder(IMAGE))
