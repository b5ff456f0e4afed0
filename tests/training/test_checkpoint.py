"""Checkpoints resume exactly, and a bad one changes nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import axfuse as af
from axfuse import checkpoint, nn, optim
from axfuse._files import replacing

VERSION_1 = Path(__file__).parent / "data" / "version1.safetensors"


def make_state(seed):
    rng = np.random.default_rng(seed)
    model = nn.Sequential(
        nn.Conv(2, 4, {"T": 3}, rng=rng),
        nn.BatchNorm({"C": 4}),
        nn.Dropout(0.3, af.RandomState(seed)),
        nn.Linear({"C": 4, "T": 3}, {"K": 2}, rng=rng),
    )
    scaling, schedule = optim.LossScale(64, growth_interval=2), optim.cosine_decay(6)
    return {"model": model, "optimizer": optim.AdamW(model.parameters(), 0.05, schedule=schedule, loss_scale=scaling)}


def make_step(state, dtype):
    x = af.placeholder({"N": 6, "C": 2, "T": 5})
    loss = af.mean(state["model"](x.astype(dtype)).astype("float32") ** 2, ("N", "K"))
    return af.executor(loss, x, updates=state["optimizer"].minimize(loss))


def every_variable(state):
    return [variable for part in state.values() for variable in part.variables().values()]


def bits(state):
    return [variable.numpy().tobytes() for variable in every_variable(state)]


@pytest.fixture
def path(tmp_path):
    checkpoint.save(tmp_path / "run.safetensors", make_state(0), extra={"epoch": 3})
    return tmp_path / "run.safetensors"


def check_refused(path, message):
    state = make_state(1)
    before = bits(state)
    with pytest.raises(af.Error, match=message):
        checkpoint.load(path, state)
    assert bits(state) == before


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_resuming_gives_the_same_bits_as_never_stopping(path, dtype):
    batches = np.random.default_rng(0).normal(size=(6, 6, 2, 5))
    state, resumed = make_state(0), make_state(1)
    step, resumed_step = make_step(state, dtype), make_step(resumed, dtype)
    for batch in batches[:3]:
        step(batch)
    state["optimizer"].lr = 0.02
    checkpoint.save(path, state, extra={"batch": 3})
    losses = [step(batch) for batch in batches[3:]]

    resumed_step(batches[0])  # so that the load has to replace values that are on the device
    assert checkpoint.load(path, resumed) == {"batch": 3}
    assert [resumed_step(batch) for batch in batches[3:]] == losses
    assert bits(resumed) == bits(state) and resumed["optimizer"].steps == 6


def test_version_1_always_loads():
    """Never write this file again: it stands for users' files, and fixes the layers' and optimisers' names too."""
    state = make_state(1)
    assert checkpoint.load(VERSION_1, state) == {"epoch": 3}
    for part in state.values():
        for name, variable in part.variables().items():
            expected = np.arange(variable.numpy().size).reshape(variable.shape) + sum(name.encode())
            np.testing.assert_array_equal(variable.numpy(), expected)


def test_every_type_and_shape_comes_back(path):
    integers = [f"{sign}int{width}" for sign in ("", "u") for width in (8, 16, 32, 64)]
    arrays = [np.array([0, 1, 100]).astype(dtype) for dtype in ("bool", *integers)]
    arrays += [np.array([-0.0, np.nan, 0.1]).astype(dtype) for dtype in ("float16", "bfloat16", "float32", "float64")]
    arrays += [np.array(2.5, "float32"), np.zeros(0, "float32")]
    saved = [af.variable(array, ["é"] * array.ndim, dtype=array.dtype) for array in arrays]
    loaded = [af.variable(np.ones_like(array), ["é"] * array.ndim, dtype=array.dtype) for array in arrays]
    checkpoint.save(path, saved)
    assert checkpoint.load(path, loaded) is None
    assert [variable.numpy().tobytes() for variable in loaded] == [array.tobytes() for array in arrays]


def test_other_programs_can_read_it(path):
    with safetensors.safe_open(path, "pt") as file:
        assert file.get_tensor("model.layers.0.weight").shape == (4, 2, 3)
        assert json.loads(file.metadata()["axfuse.axes"])["model.layers.0.weight"] == ["C_out", "C", "T"]


def test_axes_meet_by_name(path):
    square = np.arange(4.0).reshape(2, 2)
    checkpoint.save(path, {"w": af.variable(square, ("K", "C"))})
    turned = af.variable(np.zeros((2, 2)), ("C", "K"))
    checkpoint.load(path, {"w": turned})
    np.testing.assert_array_equal(turned.numpy(), square.T)


def test_a_part_loads_only_on_request(path):
    state = {"model": make_state(1)["model"]}
    with pytest.raises(af.Error, match="partial=True"):
        checkpoint.load(path, state)
    checkpoint.load(path, state, partial=True)
    assert bits(state) == bits({"model": make_state(0)["model"]})


def test_a_cut_off_file_changes_nothing(path):
    whole = path.read_bytes()
    for length in (0, 5, 8, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        check_refused(path, "cut off")


def test_no_flipped_bit_gets_through(path):
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for place in rng.choice(len(whole), 300, replace=False):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << int(rng.integers(8))
        path.write_bytes(damaged)
        check_refused(path, "cannot load")


def test_a_foreign_newer_or_missing_file_changes_nothing(path):
    path.write_bytes(path.read_bytes().replace(b'"axfuse.version":"1"', b'"axfuse.version":"2"'))
    check_refused(path, "version 2")
    safetensors.numpy.save_file({"w": np.zeros(2)}, path)
    check_refused(path, "not an axfuse checkpoint")
    path.write_text("epoch,loss\n1,0.5\n")
    check_refused(path, "not a safetensors file")
    check_refused(path.parent / "absent", "No such file")


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"bias": af.variable(np.ones(3), "K")}, r"\(K=3\) in the file, but \(K=2\) here"),
        ({"bias": af.variable(np.ones(2), "C")}, r"\(C=2\) in the file"),
        ({"bias": af.variable(np.ones(2), "K", dtype="float16")}, "float16 in the file"),
        ({"bias": None, "bais": af.variable(np.ones(2), "K")}, 'lacks "model.layers.3.bias".*Did you mean'),
        ({"gain": af.variable(1.0)}, 'no variable for "model.layers.3.gain"'),
    ],
)
def test_another_models_file_changes_nothing(path, last, message):
    other = make_state(0)
    vars(other["model"].layers[-1]).update(last)
    checkpoint.save(path, other)
    check_refused(path, message)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    old = path.read_bytes()
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(af.Error, match="No space left"):
        checkpoint.save(path, make_state(1))
    assert path.read_bytes() == old and list(path.parent.iterdir()) == [path]


def test_the_next_save_removes_the_draft_of_a_killed_one(path):
    script = f"""
import os
from axfuse._files import replacing
with replacing({str(path)!r}):
    os._exit(1)"""
    subprocess.run([sys.executable, "-c", script], check=False)
    (stale,) = set(path.parent.iterdir()) - {path}
    assert path.name in stale.name
    checkpoint.save(path, make_state(1))
    assert list(path.parent.iterdir()) == [path]


def test_a_save_leaves_a_running_one_its_draft(path):
    with replacing(path) as slower:
        slower.write(b"last")
        checkpoint.save(path, make_state(1))
    assert path.read_bytes() == b"last" and list(path.parent.iterdir()) == [path]


def test_an_extra_that_could_not_be_read_keeps_the_old_file(path, monkeypatch):
    old = path.read_bytes()
    monkeypatch.setattr(checkpoint, "_LONGEST_HEADER", 100_000)
    with pytest.raises(af.Error, match="may take 100,000 bytes"):
        checkpoint.save(path, make_state(1), extra="x" * 100_000)
    assert path.read_bytes() == old and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("state", "extra", "message"),
    [
        ({"epoch": 3}, None, "extra="),
        ({}, None, "no variables"),
        ({"a.b": af.variable(1.0), "a": {"b": af.variable(2.0)}}, None, '"a.b" is taken'),
        ({"w": af.variable(1.0)}, np.ones(2), "JSON"),
    ],
)
def test_what_cannot_be_saved_is_named(tmp_path, state, extra, message):
    with pytest.raises(af.Error, match=message):
        checkpoint.save(tmp_path / "run", state, extra)
    assert not list(tmp_path.iterdir())
