import copy
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import axfuse as af
from axfuse._torch import options as choices
from axfuse._torch import weights

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def compiled(function, dynamic=None, fullgraph=True, **options):
    options = {"fallback": False, **options}
    return torch.compile(function, backend="axfuse", dynamic=dynamic, fullgraph=fullgraph, options=options)


def close(actual, expected, tolerance=1e-4, **more):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, **more)


class Attending(nn.Module):
    """Four heads of queries on two of keys."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.project = nn.Embedding(11, 16), nn.LayerNorm(16), nn.Linear(16, 32)

    def forward(self, ids):
        batch, length = ids.shape
        x = self.embed(ids) + torch.arange(length)[:, None] / length
        q, k, v = self.project(self.norm(x)).view(batch, length, 8, 4).transpose(1, 2).split([4, 2, 2], 1)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return y.transpose(1, 2).reshape(batch, length, 16)[:, 1:] @ self.embed.weight.T


@pytest.mark.parametrize("dim", [0, 2])
def test_a_weight_norm_is_trained(dim):
    layer, x = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3), dim=dim), torch.randn(2, 4, 9)
    close(*(torch.autograd.grad(each(x).sin().sum(), [*layer.parameters()]) for each in (compiled(layer), layer)))


def test_training_follows_eager_pytorch_and_moves_the_buffers():
    layers = [nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    theirs = nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 5))
    ours, x, labels = copy.deepcopy(theirs), torch.randn(4, 3, 6, 6), torch.tensor([0, 4, -100, 2])
    for model, wrap in ((theirs, lambda step: step), (ours, compiled)):
        loss = wrap(lambda model: functional.cross_entropy(model(x), labels))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            loss(model).backward()
            optimizer.step()
    close(ours.state_dict(), theirs.state_dict())


@pytest.mark.slow
def test_one_graph_serves_every_length_forwards_and_backwards():
    model = Attending()
    ours = compiled(model, dynamic=True)
    for number, shape in enumerate([(2, 5), (3, 7)]):
        ids = torch.randint(11, shape)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            actual, expected = ours(ids), model(ids)
        close(actual, expected)
        close(*(torch.autograd.grad(y.sin().sum(), [*model.parameters()]) for y in (actual, expected)), 1e-3)


@pytest.mark.slow
def test_running_totals_and_searches_take_any_length():
    def function(x):
        found = torch.searchsorted(x.sort().values, x[:, :2].contiguous())
        return x.cumprod(1), x.logcumsumexp(0), *x.round().cummax(1), *x.sqrt().cummin(1), found

    ours = compiled(function, dynamic=True)
    for shape in [(3, 7), (5, 40)]:
        x = torch.randn(shape)
        close(ours(x), function(x), equal_nan=True)


@pytest.mark.slow
def test_numbers_that_vary_are_lengths_positions_and_operands():
    def step(cache, x, place, factor):
        cache[:, place] = x * factor
        return cache[:, -place:].sum(1) / cache.shape[1] + torch.ones(place).sum() - place

    ours = compiled(step, dynamic=True)
    for length, place, factor in [(6, 2, 0.5), (7, 4, -3.0)]:
        cache, x = torch.randn(3, length), torch.randn(3)
        own = cache.clone()
        close((ours(own, x, place, factor), own), (step(cache, x, place, factor), cache))


def test_results_keep_their_strides_and_aliases():
    def function(x, image):
        x[1:].mul_(2)
        y = x.T.exp()
        return x[0], y, y[::2], image + 1, x.clone()

    base, image = torch.randn(4, 12), torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    own = base.clone()
    actual = compiled(function)(own[:, 1::2], image)
    close((actual, own), (function(base[:, 1::2], image), base), check_stride=True)
    storages = [each.untyped_storage().data_ptr() for each in (own, *actual)]
    assert [storages.index(each) for each in storages] == [0, 0, 2, 2, 4, 5]
    assert image.untyped_storage().resizable()


def test_a_missing_op_runs_in_pytorch_with_one_warning(monkeypatch):
    def function(x):
        y = x.exp()
        values, places = torch.linalg.eigh(y @ y.T)
        return torch.linalg.eigh(places.abs() @ places.abs().T).eigenvalues + values + y[0]

    monkeypatch.setattr(choices, "_warned", set())
    x = torch.randn(3, 3)
    with pytest.warns(choices.FallbackWarning, match="aten._linalg_eigh") as caught:
        close(compiled(function, fallback=True)(x), function(x), 1e-3)
    assert [each.category for each in caught].count(choices.FallbackWarning) == 1
    with pytest.raises(Exception, match=r"_linalg_eigh.* turned off"):
        compiled(function)(x)


@pytest.mark.slow
def test_the_data_may_decide_a_length_or_a_branch():
    def function(x):
        picked = x[x > 0] * 2
        return picked.sum() + picked.shape[0] + x.max().item()

    def branching(x):
        return x + 1 if x.sum() > 0 else x - 1

    with warnings.catch_warnings(action="ignore", category=choices.FallbackWarning):
        whole, broken = compiled(function, fallback=True), compiled(branching, fullgraph=False)
        for x in (torch.tensor([1.0, -2, 3]), torch.tensor([-1.0, -2, -3])):
            close((whole(x), broken(x)), (function(x), branching(x)))


def _fused_step(model):
    model.weight.grad = torch.ones_like(model.weight)
    torch.optim.AdamW([model.weight], 0.1, fused=True).step()


WRITES = [
    lambda model: model.weight.mul_(2),
    lambda model: model.weight.data.add_(1),
    lambda model: model.weight.data[0].zero_(),
    _fused_step,
    lambda model: model.load_state_dict(nn.Linear(8, 8).state_dict()),
    lambda model: setattr(model.weight, "data", torch.randn(8, 8)),
    lambda model: model.load_state_dict(nn.Linear(8, 8).state_dict(), assign=True),
    lambda model: model.weight.detach().numpy().fill(3),
]


@torch.no_grad()
def test_packed_weights_follow_every_kind_of_write(monkeypatch):
    model, x, packed = nn.Linear(8, 8), torch.randn(8, 8), []
    read = weights.shared_array
    monkeypatch.setattr(weights, "shared_array", lambda tensor: (packed.append(1), read(tensor))[1])
    readers = [compiled(model), compiled(lambda x: model(x) + 0)]
    for write in [lambda model: None, *WRITES]:
        write(model)
        close([reader(x) for reader in readers], [model(x)] * 2)
        before = len(packed)
        readers[0](x)
        assert len(packed) == before
    assert len(packed) >= 2 * (len(WRITES) - 1)


@pytest.mark.parametrize("lend", [np.from_dlpack, torch.Tensor.numpy])
@torch.no_grad()
def test_a_weight_that_was_lent_out_earlier_is_never_stale(lend):
    model, other, x = nn.Linear(8, 8), nn.Linear(8, 8), torch.randn(8, 8)
    array, ours = lend(model.weight.detach()), compiled(lambda model: model(x))
    for _ in range(2):
        close([ours(model), ours(other)], [model(x), other(x)])
        array += 1


def test_dropout_repeats_with_the_seed_and_its_gradient_has_the_same_mask():
    ours, x = compiled(lambda x: functional.dropout(x, 0.25)), torch.ones(100, 100, requires_grad=True)
    torch.manual_seed(1)
    first, second = ours(x), ours(x)
    torch.manual_seed(1)
    assert torch.equal(ours(x), first) and not torch.equal(first, second)
    assert abs((first == 0).float().mean() - 0.25) < 0.02
    close(torch.autograd.grad(first.sum(), x)[0], first)


@pytest.mark.slow
def test_random_ops_have_pytorchs_distributions():
    def draw(x):
        uniform = [torch.rand_like(x), torch.rand(x.shape), x.clone().uniform_(-2, 1), torch.randint(-3, 5, x.shape)]
        normal = [torch.randn_like(x), torch.normal(x, 2.0), x.clone().normal_(1, 3), x.clone().log_normal_(0, 0.3)]
        others = [torch.bernoulli(x), x.clone().bernoulli_(0.8), x.clone().exponential_(2), torch.randint_like(x, 4)]
        return torch.stack([*uniform, *normal, *others])

    x = torch.full((40000,), 0.3)
    actual, expected = compiled(draw)(x), draw(x)
    close(torch.std_mean(actual, 1), torch.std_mean(expected, 1), 0.04)
    close(torch.corrcoef(actual), torch.eye(len(actual)), 0.03)


@pytest.mark.slow
def test_autocast_gives_pytorchs_types():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()), torch.randn(4, 8)
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = compiled(model)(x), model(x)
    close(actual, expected, 3e-2)
    close(*(torch.autograd.grad(y.sum(), model[0].weight) for y in (actual, expected)), 0.1)


def test_an_index_out_of_range_names_the_users_line():
    with pytest.raises(af.Error, match=r"index 7 is out of range.*test_compile\.py"):
        compiled(lambda x, at: x[at])(torch.ones(3), torch.tensor([-3, 7]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precison": "fp16"}, 'Did you mean "precision"'),
        ({"precision": "fp8"}, "one of fp32"),
        ({"fallback": "no"}, "or False"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(Exception, match=message):
        compiled(torch.sin, **options)(torch.ones(2))


@pytest.mark.slow
def test_neither_package_brings_in_more_than_it_must():
    script = """
import sys, axfuse
axfuse.executor
assert "torch" not in sys.modules
import torch
assert torch.compile(torch.neg, backend="axfuse")(torch.ones(2)).tolist() == [-1, -1]
assert "axfuse.torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_the_fused_layers_that_pytorch_calls_in_inference(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 12, activation="gelu", batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 4, 8), torch.tensor([[False] * 4, [False, False, True, True]])

    def function(x):
        causal = torch.ones(4, 4, dtype=torch.bool).triu(1)
        return layer(x), layer(x, causal), layer(x, src_key_padding_mask=padding), layer.self_attn(x, x, x, padding)

    close(compiled(function)(x), function(x))


@pytest.mark.slow
def test_the_manuals_examples(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text("utf-8")
    blocks = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert blocks
    for block in blocks:
        subprocess.run([sys.executable, "-c", block], check=True, cwd=tmp_path)


@pytest.mark.slow
def test_a_position_may_change_its_sign_between_calls():
    def function(x, place):
        return torch.slice_scatter(x, torch.ones(4)[: x[place:].shape[0]], 0, place), x.select_scatter(x[0], 0, place)

    ours, x = compiled(function, dynamic=True), torch.randn(4)
    for place in (2, -3, 3):
        close(ours(x, place), function(x, place))


def test_equal_results_share_no_memory_and_a_freed_input_is_refused():
    ours, x = compiled(lambda x: (x.clone(), x.clone(), x + 1, x + 1)), torch.ones(20000)
    assert len({each.data_ptr() for each in (x, *ours(x))}) == 5
    x.untyped_storage().resize_(0)
    with pytest.raises(af.Error, match="no memory for its values"):
        ours(x)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_in_training_keeps_its_scores_out_of_memory(causal, monkeypatch):
    made, executor = [], af.executor
    monkeypatch.setattr(af, "executor", lambda *given, **named: made.append(executor(*given, **named)) or made[-1])
    q, k, v = (torch.randn(2, 3, 40, 16, requires_grad=True) for _ in range(3))
    attend = functional.scaled_dot_product_attention
    close(compiled(attend)(q, k, v, is_causal=causal), attend(q, k, v, is_causal=causal))
    if not made[0].device.target.gpu:
        assert "contract" not in [kernel.name.split("_")[0] for kernel in made[0].plan.kernels]
        assert any("attention" in kernel.name for kernel in made[0].plan.kernels)


def test_what_only_the_backward_pass_lacks_is_reported_when_that_runs():
    class Inverting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, upstream):
            return torch.linalg.inv(upstream)

    compiled = torch.compile(lambda x: Inverting.apply(x) + 1, backend="axfuse", options={"fallback": False})
    result = compiled(torch.ones(3, 3, requires_grad=True))
    assert result.sum() == 27
    with pytest.raises(af.Error, match="linalg_inv"):
        result.backward(torch.eye(3))


@pytest.mark.slow
@pytest.mark.parametrize("softmax", [torch.softmax, torch.log_softmax])
def test_a_wide_softmax_saves_its_narrow_scores(softmax):
    def loss(x):
        return softmax((x @ x.T).flatten().view(32, 8).float(), 1).gather(1, labels).sum()

    x, labels, saved = torch.randn(16, 4).bfloat16().requires_grad_(), torch.randint(8, (32, 1)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        actual = compiled(loss)(x)
    assert {each.dtype for each in saved if each.numel() == 256} == {torch.bfloat16}
    close(*(torch.autograd.grad(y, x) for y in (actual, loss(x))), 0.1)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_padding_up_to_whole_windows_takes_any_length(mode):
    def function(x):
        return functional.pad(x, (1, -x.shape[-1] % 4), mode)

    ours = compiled(function, dynamic=True)
    for length in (5, 7, 8):
        x = torch.randn(2, 3, length, requires_grad=True)
        close(found := ours(x), wanted := function(x))
        close(*(torch.autograd.grad(y.square().sum(), x) for y in (found, wanted)))
