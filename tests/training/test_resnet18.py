"""The ResNet-18 example against the same network written with torch.nn.functional."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from huggingface_hub.errors import LocalEntryNotFoundError

import axfuse as af
from axfuse import optim


def peer_resnet18(x, w, training=False):
    def norm(x, name):
        return F.batch_norm(x, *(w[f"{name}.{k}"] for k in ("running_mean", "running_var", "weight", "bias")), training)

    x = F.max_pool2d(F.relu(norm(F.conv2d(x, w["conv1.weight"], None, 2, 3), "bn1")), 3, 2, 1)
    for name in (f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)):
        shrinks = f"{name}.downsample.0.weight" in w
        y = F.relu(norm(F.conv2d(x, w[f"{name}.conv1.weight"], None, 1 + shrinks, 1), f"{name}.bn1"))
        y = norm(F.conv2d(y, w[f"{name}.conv2.weight"], None, 1, 1), f"{name}.bn2")
        if shrinks:
            x = norm(F.conv2d(x, w[f"{name}.downsample.0.weight"], None, 2), f"{name}.downsample.1")
        x = F.relu(x + y)
    return F.linear(F.adaptive_avg_pool2d(x, 1).flatten(1), w["fc.weight"], w["fc.bias"])


@pytest.fixture(scope="module")
def resnet(example):
    return example("resnet18")


@pytest.fixture(scope="module")
def pretrained(resnet):
    try:
        return resnet.download_weights()
    except LocalEntryNotFoundError:
        pytest.skip("the model hub cannot be reached")


@pytest.mark.slow
def test_logits_agree_with_pytorch(resnet, pretrained):
    pixels = resnet.read_photo(resnet.DEFAULT_PHOTO)
    x = af.placeholder({"N": None, "H": 224, "W": 224, "C": 3})
    with af.executor(resnet.resnet18(x, resnet.as_variables(pretrained)), x) as f:
        logits = f(pixels)
    weights = {name: torch.from_numpy(array) for name, array in pretrained.items()}
    expected = peer_resnet18(torch.from_numpy(pixels).permute(0, 3, 1, 2), weights)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)


def test_it_names_the_cat(resnet, pretrained, capsys):
    resnet.main([])
    assert "cat" in capsys.readouterr().out.splitlines()[0]


def test_a_file_that_is_no_photograph_is_named(resnet):
    with pytest.raises(SystemExit, match="cannot read"):
        resnet.main([__file__])


def fresh_weights(rng):
    """He's initialisation, for ten classes."""
    arrays = {"fc.weight": rng.normal(0, 0.02, (10, 512)), "fc.bias": np.zeros(10)}

    def add(conv, norm, outputs, inputs, taps):
        arrays[f"{conv}.weight"] = rng.normal(0, np.sqrt(2 / inputs) / taps, (outputs, inputs, taps, taps))
        for part, value in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            arrays[f"{norm}.{part}"] = np.full(outputs, value)

    add("conv1", "bn1", 64, 3, 7)
    for stage, (inputs, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], start=1):
        for block, conv in [(0, 1), (0, 2), (1, 1), (1, 2)]:
            name = f"layer{stage}.{block}"
            add(f"{name}.conv{conv}", f"{name}.bn{conv}", width, inputs if (block, conv) == (0, 1) else width, 3)
        if inputs != width:
            add(f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1", width, inputs, 1)
    return {name: array.astype("float32") for name, array in arrays.items()}


def peer_losses(arrays, images, labels, dtype, settings):
    weights = {k: torch.tensor(array, dtype=dtype, requires_grad="running" not in k) for k, array in arrays.items()}
    optimizer = torch.optim.SGD([weight for weight in weights.values() if weight.requires_grad], **settings)
    losses = []
    for batch, classes in zip(torch.tensor(images, dtype=dtype), torch.from_numpy(labels)):
        optimizer.zero_grad()
        loss = F.cross_entropy(peer_resnet18(batch, weights, training=True), classes)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


@pytest.mark.slow
def test_twenty_sgd_steps_follow_pytorch(resnet):
    """The task is learnable and the rate small: on noise, rounding grows as large as the loss and any run passes."""
    rng = np.random.default_rng(0)
    arrays, labels = fresh_weights(rng), rng.integers(10, size=(20, 8))
    images = (rng.normal(size=(10, 3, 64, 64))[labels] + 0.3 * rng.normal(size=(20, 8, 3, 64, 64))).astype("float32")
    settings = {"lr": 0.001, "momentum": 0.9, "weight_decay": 1e-4}

    weights = resnet.as_variables(arrays)
    x, y = af.placeholder({"N": 8, "C": 3, "H": 64, "W": 64}), af.placeholder({"N": 8}, "int32")
    loss = af.mean(af.cross_entropy(resnet.resnet18(x, weights, training=True), y, "K"), "N")
    optimizer = optim.SGD([weight for name, weight in weights.items() if "running" not in name], **settings)
    with af.executor(loss, x, y, updates=optimizer.minimize(loss)) as step:
        ours = np.array([step(*batch) for batch in zip(images, labels)])

    single, double = (peer_losses(arrays, images, labels, dtype, settings) for dtype in (torch.float32, torch.float64))
    drift, peer_drift = np.abs(ours - double).max(), np.abs(single - double).max()
    print(f"loss {double[0]:.2f} to {double[-1]:.2f}; drift from float64 {drift:.1e}, PyTorch's {peer_drift:.1e}")
    assert peer_drift < (double[0] - double[-1]) / 50
    assert drift <= 3 * peer_drift
