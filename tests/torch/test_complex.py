"""Complex tensors and Fourier transforms, as real models use them."""

import numpy as np
import pytest
import torch
from marks import slow
from torch import nn

import axfuse as af
import axfuse.torch
from axfuse._torch import options as choices

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

WINDOW = torch.hann_window(12)


def compiled(function, dynamic=False, fallback=False):
    return torch.compile(function, backend="axfuse", dynamic=dynamic, fullgraph=True, options={"fallback": fallback})


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


class Spectral(nn.Module):
    """A layer of a Fourier neural operator."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 3, 2, 2, dtype=torch.cfloat))

    def forward(self, x):
        bins = torch.fft.rfft2(x, norm="ortho")
        kept = torch.zeros_like(bins)
        kept[:, :, :2, :2] = torch.einsum("bixy,ioxy->boxy", bins[:, :, :2, :2], self.weight)
        return torch.fft.irfft2(kept, s=x.shape[-2:])


def rotary(x):
    turns = torch.polar(torch.ones(x.shape[1], 4), torch.outer(torch.arange(x.shape[1]), 0.5 ** torch.arange(4.0)))
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (4, 2))) * turns).flatten(2)


def spectrogram(x):
    return torch.stft(x.flatten(1), 12, 4, window=WINDOW, return_complex=True).abs()


@pytest.mark.parametrize("function", [rotary, slow(spectrogram), slow(lambda x: torch.fft.fft2(x).real)])
def test_one_graph_trains_at_any_length(function):
    ours = compiled(function, dynamic=True)
    for length in (5, 7):
        x = torch.randn(2, length, 8, requires_grad=True)
        found, wanted = ours(x), function(x)
        close(found, wanted)
        upstream = torch.randn_like(wanted)
        close(*(torch.autograd.grad(y, x, upstream) for y in (found, wanted)))


@pytest.mark.slow
def test_a_complex_weight_gets_its_gradient():
    layer, x = Spectral(), torch.randn(2, 3, 6, 5)
    close(*(torch.autograd.grad(f(x).square().sum(), layer.weight) for f in (compiled(layer), layer)))


def test_complex_tensors_come_and_go_in_any_layout():
    def function(a, b):
        return (a / b + 2j).mT, (a * 1e25 / (b * 1e25)).angle()

    a, b = torch.randn(2, 4, 3, dtype=torch.cfloat)
    for given in ((a, b), (a.conj(), b.T.contiguous().T), (a[:0], b[:0])):
        close(compiled(function)(*given), function(*given))


def test_an_exported_program_has_the_parts_side_by_side():
    class Shifted(Spectral):
        def forward(self, z):
            return super().forward(z.real) + z

    layer, z = Shifted(), torch.randn(2, 3, 4, 4, dtype=torch.cfloat)
    graph = axfuse.torch.load(torch.export.export(layer, (z,)), trainable=True)
    (found,) = af.reference(graph.outputs, *graph.inputs.values())(torch.view_as_real(z).numpy())
    np.testing.assert_allclose(found, torch.view_as_real(layer(z)).detach(), atol=1e-4)
    assert graph.weights["weight"].shape == (3, 3, 2, 2, 2)


def test_on_the_device_they_stay_inside_a_compiled_function():
    def sizes(x):
        return torch.fft.rfft(x).abs()

    x = torch.randn(2, 5, 8)
    close(compiled(sizes, fallback=True)(x.to("axfuse")).cpu(), sizes(x))
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="cannot hold"):
        compiled(lambda x: torch.fft.rfft(x))(x.to("axfuse"))


def test_a_cpu_leaves_them_to_pytorch_if_it_may(monkeypatch):
    if not af.device().is_cpu:
        pytest.skip("a GPU computes them")
    monkeypatch.setattr(choices, "_warned", set())
    x = torch.randn(2, 5, 8)
    with pytest.warns(axfuse.torch.FallbackWarning, match="PyTorch is faster"):
        close(compiled(rotary, fallback=True)(x), rotary(x))


def test_a_branch_on_complex_values_is_refused_by_name():
    class Branching(nn.Module):
        def forward(self, z):
            return torch.cond(z.real.sum() > 0, lambda z: z * 2, lambda z: -z, (z,))

    with pytest.raises(af.Error, match="cannot pass a complex value"):
        axfuse.torch.load(torch.export.export(Branching(), (torch.randn(3, dtype=torch.cfloat),)))
