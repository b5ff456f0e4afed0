"""torch.cond, while_loop, scan and map become the graph's own branches and loops."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop

import axfuse as af
import axfuse.torch

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def branches(layer, x):
    y = torch.cond(x.sum() > 0, lambda a: layer(a).tanh(), lambda a: a * a.shape[0], (x,))
    return torch.cond(x.shape[0] > 4, torch.sin, torch.cos, (y,))


def recurrence(layer, x):
    def step(state, row):
        new = torch.cond(row[0] > 0, lambda s: layer(s).tanh(), lambda s: s / 2, (state + row,))
        return -new, new * row

    last, rows = scan(step, torch.zeros(4), x, reverse=True)
    return map_rows(lambda row, scale: row * scale, rows, last)


def decoding(layer, x):
    def step(at, state, written):
        place = at.item()
        torch._check(place >= 0)
        torch._check(place < x.shape[0])
        new = layer(state + x[place]).tanh()
        return at + 1, new, written.select_scatter(new, 0, place)

    def goes_on(at, state, written):
        return (at < x.shape[0]) & (state[0] < 0.7)

    return while_loop(goes_on, step, (torch.tensor(0), torch.zeros(4), torch.zeros_like(x)))[2]


def switching(layer, x):
    return map_rows(lambda row: layer(row) * (row[0] > 0).item() + row[1].item(), x)


def counting(layer, x):
    return while_loop(lambda at, y: at < x.shape[0], lambda at, y: (at + 2, layer(y).sin() + at), (0, -x))[1]


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(self.layer, x)


def inputs():
    return torch.randn(6, 4), torch.rand(3, 4), -torch.rand(9, 4)


@pytest.mark.parametrize("function", [branches, recurrence, decoding, switching, counting])
@torch.no_grad()
def test_an_exported_program_takes_any_length(function):
    if function is switching and torch.__version__ < "2.13":
        pytest.skip("this PyTorch cannot export `item` inside a map")
    model = Model(function)
    program = torch.export.export(model, inputs()[:1], dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    run = axfuse.torch.load(program).executor()
    for x in inputs():
        torch.testing.assert_close(torch.from_numpy(run(x.numpy())[0]), program.module()(x), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("function", [branches, recurrence])
def test_training_needs_no_fallback(function):
    if function is recurrence and torch.__version__ < "2.13":
        pytest.skip("this PyTorch cannot trace that gradient")
    model = Model(function)
    sides = [torch.compile(model, backend="axfuse", options={"fallback": False}), torch.compile(model, backend="eager")]
    for x in inputs():
        wanted = [x.requires_grad_(), *model.parameters()]
        ours, theirs = ([y := side(x), *torch.autograd.grad(y.square().sum(), wanted)] for side in sides)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_what_the_graph_cannot_hold_runs_in_pytorch():
    def unlike(x):
        return torch.cond(x.sum() > 0, lambda a: a[:2] * 2, lambda a: a[:3] * 3, (x,)).sum(0)

    def counted(x):
        return x * while_loop(lambda at, y: y.sum() < 99, lambda at, y: (at + 1, y * 2), (0, x.abs()))[0]

    for function in (unlike, counted):
        with pytest.warns(axfuse.torch.FallbackWarning):
            for x in inputs()[:1]:
                torch.testing.assert_close(torch.compile(function, backend="axfuse", fullgraph=True)(x), function(x))
    with pytest.raises(af.Error, match="shapes differ"):
        axfuse.torch.load(torch.export.export(Model(lambda _, x: unlike(x)), inputs()[:1]))
