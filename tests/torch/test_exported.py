import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export

import axfuse as af
import axfuse.torch
from axfuse.testing import assert_close


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, power):
        y = self.linear(x)[:, None]
        y = nn.functional.scaled_dot_product_attention(y, y, y, is_causal=True)[:, 0, 1:]
        self.total += y.sum((0, 1)).detach() / x.shape[1]
        return {"y": y**power + self.total, "length": x.shape[1] * 2}


def exported():
    model = Averaging()
    return model, export(model, (torch.randn(2, 5, 4), 2), dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, None))


@pytest.mark.slow
def test_open_lengths_and_buffers():
    model, program = exported()
    graph = axfuse.torch.load(program)
    assert graph.inputs["x"].shape == (None, None, 4) and list(graph.weights) == ["total"]
    assert "test_exported.py" in af.dump(graph.outputs)
    f = graph.executor()
    for shape in [(2, 5, 4), (3, 7, 4)]:
        x = torch.randn(shape)
        y, length = f(x=x.numpy())
        assert_close(y, model(x, 2)["y"].detach().numpy())
        assert length == shape[1] * 2


def test_trainable_parameters_have_pytorchs_gradients():
    model, x = nn.Sequential(nn.Conv1d(2, 3, 2), nn.GELU(), nn.LayerNorm(4)), torch.randn(2, 2, 5)
    graph = axfuse.torch.load(export(model, (x,)), trainable=["0.weight"])
    (y,) = graph.outputs
    gradient = af.grad(af.sum(af.sin(y), y.axes.names), graph.weights["0.weight"])
    model(x).sin().sum().backward()
    assert_close(np.float32(af.reference(gradient, *graph.inputs.values())(x.numpy())), model[0].weight.grad.numpy())


@pytest.mark.slow
def test_errors_name_their_causes():
    class Lacking(nn.Module):
        def forward(self, x):
            return torch.linalg.eigvalsh(x).exp() + torch.linalg.svdvals(x)

    with pytest.raises(af.Error, match=r"linalg_eigh.*linalg_svd"):
        axfuse.torch.load(export(Lacking(), (torch.eye(2),)))
    with pytest.raises(af.Error, match=r"Call torch\.export\.export first"):
        axfuse.torch.load(Lacking())
    with pytest.raises(af.Error, match='Did you mean "weight"'):
        axfuse.torch.load(export(nn.Linear(2, 2), (torch.eye(2),)), trainable=["wieght"])
    with pytest.raises(af.Error, match="in place"):
        axfuse.torch.load(export(nn.ReLU(inplace=True), (torch.eye(2),)))


class Grid(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(2, 5, 6, 3))

    def forward(self, rows, columns):
        picked = self.table[:, rows[:, None], columns]
        return picked, self.table[0].index_put((rows[:, None], columns), picked[1], accumulate=True)


def test_index_arrays_that_span_a_grid():
    model, picks = Grid(), (torch.tensor([4, -5, 4, 2]), torch.tensor([-1, 0, 5]))
    f = axfuse.torch.load(export(model, picks)).executor()
    for found, wanted in zip(f(*(x.numpy() for x in picks)), model(*picks), strict=True):
        assert_close(found, wanted.detach().numpy())
    with pytest.raises(af.Error, match="index 6 is out of range"):
        f(picks[0].numpy(), np.array([0, 6, 1]))
