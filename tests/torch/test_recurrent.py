"""Recurrent layers as scans, on the device and in exported programs."""

import copy

import pytest
import torch
from torch import nn

import axfuse.torch

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 5, 2, bidirectional=True, batch_first=True),
    "projected": lambda: nn.LSTM(3, 5, bias=False, proj_size=2),
    "gru": lambda: nn.GRU(3, 5, bidirectional=True),
    "plain": lambda: nn.RNN(3, 5, 2, nonlinearity="relu"),
}


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, check_device=False)


def results_and_gradients(layer, x, order):
    _, state = layer(x.requires_grad_())
    found = torch.utils._pytree.tree_leaves(layer(x, state))
    for turn in range(order):
        total = sum(y.square().sum() for y in found)
        found += torch.autograd.grad(total, [x, *layer.parameters()], create_graph=turn + 1 < order)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("name", "order"), [*((name, 1) for name in LAYERS), ("projected", 2)])
def test_on_the_device(name, order):
    theirs = LAYERS[name]()
    ours = copy.deepcopy(theirs).to("axfuse")
    for x in (torch.randn(4, 2, 3), torch.randn(6, 3))[: 3 - order]:
        close(results_and_gradients(ours, x.to("axfuse"), order), results_and_gradients(theirs, x, order))


@pytest.mark.slow
def test_under_autocast_it_goes_step_by_step():
    theirs, x = nn.LSTM(3, 5), torch.randn(2, 2, 3)
    with torch.autocast("axfuse", torch.bfloat16):
        found = copy.deepcopy(theirs).to("axfuse")(x.to("axfuse"))
    torch.testing.assert_close(found, theirs(x), rtol=0, atol=0.02, check_device=False, check_dtype=False)


def test_dropout_lies_between_layers_and_only_in_training():
    theirs, x = nn.GRU(3, 5, 2, dropout=0.5), torch.randn(4, 2, 3)
    ours = copy.deepcopy(theirs).to("axfuse")
    with torch.inference_mode():
        dropped, kept = (ours.train(training)(x.to("axfuse"))[1].cpu() for training in (True, False))
        close(kept, theirs.eval()(x)[1])
    assert torch.equal(dropped[0], kept[0]) and not torch.allclose(dropped[1], kept[1])


@pytest.mark.parametrize("name", LAYERS)
def test_an_exported_layer_is_not_written_out(name):
    layer, x = LAYERS[name](), torch.randn(12, 12, 3)
    run = axfuse.torch.load(torch.export.export(layer, (x,))).executor()
    for found, wanted in zip(run(x.numpy()), torch.utils._pytree.tree_leaves(layer(x)), strict=True):
        close(torch.from_numpy(found).squeeze(), wanted.squeeze())
    assert len(run.plan.kernels) < 12 * layer.num_layers * (1 + layer.bidirectional)
