import copy
import io
import pickle

import pytest
import torch
from marks import slow
from torch import nn
from torch.nn import functional

import axfuse as af
import axfuse.torch
from axfuse._torch import options, residence
from axfuse.torch import _eager


@pytest.fixture(autouse=True)
def no_fallback(fresh_dynamo):
    axfuse.torch.configure(fallback=False)
    yield
    axfuse.torch.configure()


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)


def train(model, x, labels, make_optimizer, steps=3):
    optimizer = make_optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
    return loss.item(), optimizer


def convolutional():
    layers = [nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 5)), torch.randn(4, 3, 6, 6)


def attending():
    layer = nn.TransformerEncoderLayer(8, 2, 8, 0.0, "gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(9, 8), layer, nn.Flatten(), nn.Linear(24, 5)), torch.randint(9, (4, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "make_optimizer", "compiles"),
    [
        (convolutional, lambda parameters: torch.optim.AdamW(parameters, 0.01), False),
        (attending, lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9, weight_decay=0.01), False),
        (convolutional, lambda parameters: torch.optim.AdamW(parameters, 0.01), True),
    ],
)
def test_a_training_script_needs_only_its_device_changed(make, make_optimizer, compiles):
    (theirs, x), labels = make(), torch.tensor([0, 4, 1, 2])
    ours = copy.deepcopy(theirs).to("axfuse")
    if compiles:
        ours.compile(backend="axfuse", options={"fallback": False})
    loss, optimizer = train(ours, x.to("axfuse"), labels.to("axfuse"), make_optimizer)
    close(loss, train(theirs, x, labels, make_optimizer)[0])
    close(ours.state_dict(), theirs.state_dict())
    moments = [value for state in optimizer.state.values() for value in state.values() if value.dim()]
    assert {value.device.type for value in moments} == {"axfuse"}
    with torch.no_grad():
        close(ours.eval()(x.to("axfuse")), theirs.eval()(x))


def test_an_optimisers_changing_numbers_compile_nothing():
    weight, twin = (torch.ones(3, device=device, requires_grad=True) for device in ("axfuse", "cpu"))
    optimizer, programs = torch.optim.Adam([weight, twin], 0.1), []
    for _ in range(3):
        optimizer.zero_grad()
        for each in (weight, twin):
            (each * each).sum().backward()
        optimizer.step()
        programs.append(_eager._program.cache_info().misses)
    close(weight, twin)
    assert programs[0] == programs[-1]


OPTIMISERS = {
    "adam": lambda weights: torch.optim.Adam(weights, 0.1, weight_decay=0.1, amsgrad=True, maximize=True),
    "rmsprop": lambda weights: torch.optim.RMSprop(weights, 0.1, momentum=0.5),
    "fused adam": lambda weights: torch.optim.Adam(
        weights, 0.1, weight_decay=0.1, amsgrad=True, maximize=True, fused=True
    ),
    "fused adamw": lambda weights: torch.optim.AdamW(weights, torch.tensor(0.1), fused=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMISERS)
@pytest.mark.parametrize("in_one_storage", [False, True])
def test_optimisers_step_whole_lists(name, in_one_storage):
    def trained(device):
        flat = torch.linspace(-1, 1, 19).to(device)
        weights = [flat[:12].view(4, 3).T, flat[12:18], flat[18]] if in_one_storage else [flat[:12] + 0, flat[18] + 0]
        optimizer = OPTIMISERS[name]([weight.requires_grad_() for weight in weights])
        for _ in range(3):
            for weight in weights:
                weight.grad = weight.detach() * weight.detach() - 0.3
            optimizer.step()
        return weights, flat

    close(trained("axfuse"), trained("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("overflowed", [0.0, 1.0])
def test_a_fused_step_unscales_its_gradients_or_is_skipped(overflowed):
    def stepped(device):
        weight = torch.linspace(-1, 1, 5).to(device).requires_grad_()
        optimizer, weight.grad = torch.optim.AdamW([weight], 0.1, fused=True), weight.detach() * 8 + 1
        optimizer.grad_scale, optimizer.found_inf = torch.tensor([8.0, overflowed]).to(device)
        optimizer.step()
        return weight, weight.grad, optimizer.state[weight]

    close(stepped("axfuse"), stepped("cpu"))


def test_a_copy_and_its_original_change_apart():
    x = torch.arange(6.0).to("axfuse")
    y, z, alias = x.clone(), x.clone(), x[2:]
    x[3], y[0] = 9, 7
    close(
        [x, y, z], [torch.tensor(each) for each in ([0.0, 1, 2, 9, 4, 5], [7.0, 1, 2, 3, 4, 5], [0.0, 1, 2, 3, 4, 5])]
    )
    x.copy_(y)
    y[2] = 8
    close(alias, torch.tensor([2.0, 3, 4, 5]))
    torch._foreach_mul_([z, z], 2)
    close(z, torch.arange(6.0) * 4)


def test_views_share_memory_and_take_writes():
    def scribble(x):
        x[1:, ::2] = x[:-1, 1::2].clone()
        x.T[0].add_(x[0, :3])
        x[0] = torch.arange(4)
        torch.neg(x[1], out=x[2])
        return x, x.T.contiguous(), x[:, 1].view(torch.int32)

    x = torch.randn(3, 4)
    close(scribble(x.to("axfuse")), scribble(x))


def test_tensors_are_printed_saved_and_copied():
    x = torch.arange(6.0).view(2, 3).to("axfuse").T
    assert repr(x[1]) == "tensor([1., 4.], device='axfuse:0')"
    file = io.BytesIO()
    torch.save({"x": x, "row": x[1], "none": x[:0]}, file)
    for location in (None, "cpu"):
        file.seek(0)
        loaded = torch.load(file, location)
        assert loaded["x"].device.type == (location or "axfuse") and loaded["row"].tolist() == [1, 4]
    twin = copy.deepcopy(x)
    twin.copy_(torch.zeros(3, 2))
    assert x.tolist() == [[0, 3], [1, 4], [2, 5]] and twin.tolist() == [[0, 0]] * 3


def test_a_missing_op_is_an_error_or_runs_on_the_cpu(monkeypatch):
    x = torch.tensor([[2.0, 1], [1, 3]], device="axfuse")
    with pytest.raises(af.Error, match="linalg_eigh"):
        torch.linalg.eigvalsh(x)
    axfuse.torch.configure()
    monkeypatch.setattr(options, "_warned", set())
    with pytest.warns(axfuse.torch.FallbackWarning, match="linalg_eigh"):
        values = torch.linalg.eigvalsh(x)
    assert values.device == x.device
    close(values, torch.linalg.eigvalsh(x.cpu()))


def test_bad_calls_raise():
    x = torch.ones(3, dtype=torch.int32).to("axfuse")
    with pytest.raises(RuntimeError, match="cannot be stored"):
        x.mul_(0.5)
    with pytest.raises(RuntimeError, match="share one place"):
        x.expand(2, 3).copy_(torch.ones(2, 3))
    with pytest.raises(af.Error, match="index 5 is out of range"):
        x[torch.tensor([5])].cpu()
    with pytest.raises(af.Error, match="complex64"):
        torch.zeros(1, dtype=torch.complex64).to("axfuse")
    assert x.tolist() == [1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 4),
        lambda: nn.GRU(4, 4),
        lambda: nn.Sequential(nn.Conv1d(2, 2, 1), nn.Upsample(scale_factor=2), nn.Upsample(5, mode="linear")),
    ],
)
def test_layers_that_pytorch_expects_an_accelerator_to_bring(make):
    theirs, x = make(), torch.randn(2, 2, 4)
    ours = copy.deepcopy(theirs).to("axfuse")
    actual, expected = ours(x.to("axfuse"))[0], theirs(x)[0]
    close(actual, expected)
    close(*(torch.autograd.grad(y.sum(), [*m.parameters()]) for y, m in ((actual, ours), (expected, theirs))))


@pytest.mark.slow
def test_autocast_narrows_products_and_widens_losses():
    theirs, x = nn.Linear(4, 3), torch.randn(2, 4)
    ours = copy.deepcopy(theirs).to("axfuse")
    with torch.autocast("axfuse", torch.bfloat16):
        y = ours(x.to("axfuse"))
        loss = functional.mse_loss(y, torch.zeros(2, 3, device="axfuse"))
    assert (y.dtype, loss.dtype) == (torch.bfloat16, torch.float32)
    close(torch.autograd.grad(loss, ours.weight), torch.autograd.grad(theirs(x).square().mean(), theirs.weight), 2e-2)


def test_factories_loaders_and_pickles():
    close(torch.arange(1, 7, 2, device="axfuse"), torch.tensor([1, 3, 5]))
    (batch,) = torch.utils.data.DataLoader(torch.eye(2), 2, pin_memory=True)
    close(pickle.loads(pickle.dumps(batch.to("axfuse", non_blocking=True))), torch.eye(2))


def test_a_buffer_is_freed_with_its_last_tensor():
    x, alive = torch.ones(5, device="axfuse", requires_grad=True), []
    for _ in range(3):
        (x * 2).sum().backward()
        alive.append(len(residence._storages))
    assert alive[1] == alive[2]


@pytest.mark.parametrize("change", [torch.Tensor.t_, lambda x: x.unsqueeze_(1), lambda x: x.as_strided_((2,), (3,), 1)])
@pytest.mark.parametrize("columns", [3, 4])
def test_a_view_taken_in_place_moves_no_data(change, columns):
    theirs = torch.arange(3.0 * columns).view(3, columns)
    ours = theirs.to("axfuse")
    aliases = ours[:], theirs[:]
    close(change(ours), change(theirs))
    close(*aliases)
    assert ours.stride() == theirs.stride()


def test_a_result_that_is_still_held_keeps_its_values():
    x = torch.arange(6.0, device="axfuse")
    whole, part, storage, copy = x + 1, (x + 2)[3:], (x + 3).untyped_storage(), (x + 4).clone()
    for number in range(5, 9):
        close(x + number, torch.arange(6.0) + number)
    for number, held in enumerate([whole, part, torch.empty(0, device="axfuse").set_(storage), copy], 1):
        close(held, (torch.arange(6.0) + number)[-len(held) :])


def test_a_result_from_inference_mode_does_not_pass_that_on():
    x = torch.ones(7, device="axfuse")
    with torch.inference_mode():
        assert torch.sin(x).is_inference()
    assert not torch.sin(x).is_inference()


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}, {"fused": True, "amsgrad": True}])
def test_an_optimiser_writes_over_its_state_and_spares_copies_of_that(options):
    def train(device):
        torch.manual_seed(0)
        flat = torch.randn(40).to(device)
        weights = [torch.randn(shape).to(device) for shape in [(), (5, 7), (2**16 + 3,)]]
        weights += [flat[:8], flat[8:20], torch.randn(4, 6).to(device).t()]
        optimiser, copies = torch.optim.AdamW(weights, 0.1, **options if device != "cpu" else on_cpu), []
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn(weight.shape).to(device)
            optimiser.step()
            copies += [weights[1].clone(), flat.clone()]
        return optimiser, weights, [*weights, flat, *copies]

    on_cpu = {"amsgrad": options.get("amsgrad", False)}
    optimiser, weights, results = train("axfuse")
    close(results, train("cpu")[2])
    optimiser.step()
    state = [weights[1], optimiser.state[weights[1]]["exp_avg"]]
    before = [residence.memory_of(x).lease for x in state]
    optimiser.step()
    assert "foreach" in options or all(residence.memory_of(x).lease is lease for x, lease in zip(state, before))


def test_a_list_that_is_its_own_operand():
    ours, theirs = ([torch.arange(n, 2.0 * n, device=device) for n in (3, 37)] for device in ("axfuse", "cpu"))
    for lists in (ours, theirs):
        torch._foreach_addcmul_(lists, lists, lists, 0.5)
    close(ours, theirs)


@pytest.mark.parametrize(
    ("kind", "settings", "order"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "fused": True}, 2),
        ("SGD", {"maximize": True, "fused": True}, None),
        slow("SGD", {"momentum": 0.5, "dampening": 0.2, "fused": True}, 1),
        slow("Adam", {"weight_decay": 0.1, "fused": True}, None),
        slow("RMSprop", {}, float("inf")),
    ],
)
def test_loss_scaling_and_clipping(kind, settings, order):
    def train(device):
        torch.manual_seed(0)
        model, x = torch.nn.Linear(5, 3).to(device), torch.randn(4, 5).to(device)
        optimiser = getattr(torch.optim, kind)(model.parameters(), 0.1, **settings)
        scaler, seen = torch.amp.GradScaler(device, 4.0, growth_interval=2), []
        for factor in (1, 1, float("inf"), 1, float("nan"), 1):
            optimiser.zero_grad()
            scaler.scale(model(x).square().mean() * factor).backward()
            if order:
                scaler.unscale_(optimiser)
                seen.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5, order).nan_to_num(0, 0))
            scaler.step(optimiser)
            scaler.update()
            seen += [model.weight.detach().clone(), torch.tensor(scaler.get_scale())]
        return seen

    close(train("axfuse"), train("cpu"))
