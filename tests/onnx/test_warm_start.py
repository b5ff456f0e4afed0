"""What a session takes from the cache saves work, and never changes an answer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import axfuse as af
from axfuse.onnx import Session, trace
from axfuse.runtime.build import cache

ROWS, COLUMNS = 600, 512  # enough for the file to be copied into the cache and mapped
X = np.ones((3, ROWS), "float32")
PROGRAM = f"""
import json, sys
import numpy as np
from axfuse.onnx import Session
(y,) = Session(sys.argv[1]).run(None, {{"x": np.ones({X.shape}, "float32")}})
heavy = [name for name in sys.modules if name in ("onnx", "pyopencl.array") or "axfuse.passes.rewrites" in name]
print(json.dumps([np.unique(y).tolist(), heavy]))
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AXFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_SETTLED_NS", 0)  # so that digests are remembered, as those of older files are


@pytest.fixture
def save(model, tmp_path):
    """Writes a model whose weights all have one value. A file that is there keeps its inode, its size and its mtime."""

    def write(value, external=False):
        weights = np.full((ROWS, COLUMNS), value, "float32")
        proto = model(f"g (float[n, {ROWS}] x) => (y) {{ y = MatMul (x, w) }}", w=weights)
        if external:
            onnx.external_data_helper.set_external_data(proto.graph.initializer[0], "weights")
            proto.graph.initializer[0].ClearField("raw_data")
            overwrite(tmp_path / "weights", weights.tobytes())
        overwrite(tmp_path / "model.onnx", proto.SerializeToString())
        return tmp_path / "model.onnx"

    return write


@pytest.fixture
def traces(monkeypatch):
    """An entry for each time that a model is imported."""
    made, original = [], trace.Trace

    def counting(*arguments, **options):
        made.append(None)
        return original(*arguments, **options)

    monkeypatch.setattr(trace, "Trace", counting)
    return made


def overwrite(path, data):
    before = path.stat() if path.exists() else None
    with path.open("r+b" if before else "wb") as file:
        file.write(data)
    if before:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def weight_seen_by(session):
    with session:
        (y,) = session.run(None, {"x": X})
    return np.unique(y).item() / ROWS


def test_a_second_process_neither_parses_nor_optimises(save):
    path = save(2)
    assert weight_seen_by(Session(path)) == 2
    printed = subprocess.run([sys.executable, "-c", PROGRAM, path], capture_output=True, text=True, check=True).stdout
    assert json.loads(printed) == [[2 * ROWS], []]


@pytest.mark.parametrize("external", [False, True])
def test_changed_weights_are_noticed_and_an_open_session_keeps_its_own(save, external, traces):
    path = save(2, external)
    assert weight_seen_by(Session(path)) == 2
    warm = Session(path)
    save(3, external)
    assert (weight_seen_by(warm), len(traces)) == (2, 1)
    assert weight_seen_by(Session(path)) == 3
    assert warm.run(None, {"x": X[:1]})[0][0, 0] == 2 * ROWS  # a new program, from the old weights
    assert weight_seen_by(Session(path)) == 3


@pytest.mark.parametrize("change", ["precision", "disable", "specialize", "limits", "identity", "compiler"])
def test_another_setting_gets_its_own_program(save, change, traces, monkeypatch):
    path, device = save(2), af.device()
    assert [weight_seen_by(Session(path)) for _ in range(2)] == [2, 2] and len(traces) == 1
    options = {
        "precision": {"precision": "bf16"},
        "disable": {"disable": ["fuse_kernels"]},
        "specialize": {"specialize": True},
        "limits": {"device": device.imitating(units=device.target.units + 1)},
    }
    if change == "identity":
        monkeypatch.setattr(device, "identity", device.identity + " with another driver")
    if change == "compiler":
        monkeypatch.setattr(cache, "source_digest", lambda: "edited")
    assert (weight_seen_by(Session(path, **options.get(change, {}))), len(traces)) == (2, 2)


@pytest.mark.parametrize("damage", ["a changed byte", "cut short", "emptied"])
@pytest.mark.parametrize("copies", [False, True], ids=["entries", "mapped copies"])
def test_a_damaged_cache_costs_only_time(save, damage, copies):
    path = save(2)
    assert [weight_seen_by(Session(path)) for _ in range(2)] == [2, 2]
    entries = [each for each in Path(cache.cache_folder(), "programs").iterdir() if (each.suffix == ".file") == copies]
    assert entries
    for entry in entries:
        data = bytearray(entry.read_bytes())
        if damage == "a changed byte":
            data[len(data) // 2 : len(data) // 2 + 4] = b"AAAA"
            overwrite(entry, data)
        else:
            os.truncate(entry, len(data) // 2 if damage == "cut short" else 0)
    assert weight_seen_by(Session(path)) == 2
