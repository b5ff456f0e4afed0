import argparse
import importlib
from pathlib import Path

import numpy as np
import onnx
import pytest

import axfuse as af
from axfuse.tools import cli, run
from axfuse.tools.onnx_input import make_feeds, onnx_graph

X = np.arange(6, dtype="float32").reshape(2, 3)


@pytest.fixture
def command(model, tmp_path, monkeypatch):
    """Runs `axfuse run m.onnx ...` in a folder that holds the model, x.npy and both.npz."""
    monkeypatch.chdir(tmp_path)
    proto = model("g (float[batch, 3] x, float[batch, 3] z) => (file, y) { file = Add (x, z) y = Neg (x) }")
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    np.save("x.npy", X)
    np.savez("both.npz", x=X, z=X * 2)
    parser = argparse.ArgumentParser()
    run.add_arguments(parser)
    return lambda line: run.run(parser.parse_args(["m.onnx", *line.split()]))


@pytest.mark.parametrize(("inputs", "factor"), [("both.npz", 3), ("x.npy x.npy", 2), ("-i z=x.npy -i x.npy", 2)])
def test_inputs_from_files(command, inputs, factor):
    assert command(f"{inputs} -o out.npz") == 0
    with np.load("out.npz") as saved:
        assert np.array_equal(saved["file"], X * factor) and np.array_equal(saved["y"], -X)


@pytest.mark.parametrize(("line", "batch"), [("", 1), ("--shape batch=4", 4), ("--shape z=5x3", 5), ("x.npy", 2)])
def test_random_inputs_share_named_lengths(command, capsys, line, batch):
    command(line)
    assert capsys.readouterr().out.count(f"float32 ({batch}, 3)") == 4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent.npy", "cannot read absent.npy"),
        ("m.onnx", "not a whole .npy"),
        ("-i q=x.npy", 'no input "q"'),
        ("x.npy x.npy x.npy", "more input files"),
        ("--shape batch", "is written as in"),
        ("--shape size=3", '"x", "z", "batch"'),
        ("--shape x=2,4", "must have length 3"),
        ("-o out.npy", "holds one array"),
        ("-o missing/out.npz", "folder that exists"),
    ],
)
def test_wrong_arguments(command, line, message):
    with pytest.raises(af.Error, match=message):
        command(line)


def test_the_graph_for_other_commands(command):
    outputs, placeholders, arrays, _ = onnx_graph("m.onnx", ["both.npz"])
    assert [x.shape for x in placeholders] == [(2, 3), (2, 3)]
    assert np.array_equal(af.reference(outputs, *placeholders)(*arrays), [X * 3, -X])


@pytest.mark.parametrize("array", [X.astype("float64"), X.astype("int32"), X.astype(">f4"), np.asfortranarray(X)])
def test_arrays_are_converted_as_for_a_script(command, array):
    np.save("other.npy", array)
    command("other.npy other.npy -o out.npz")
    assert np.array_equal(np.load("out.npz")["y"], -X)


def test_integers_are_widened_but_floats_are_no_integers(command, model):
    onnx.save(model("g (int64[2, 3] x) => (y) { y = Neg (x) }"), "m.onnx")
    np.save("narrow.npy", X.astype("int32"))
    command("narrow.npy -o out.npy")
    assert np.array_equal(np.load("out.npy"), -X)
    with pytest.raises(af.Error, match='input "x" holds int64, but got float32'):
        command("x.npy")


@pytest.mark.parametrize("line", ["unnamed.npz", "x.npy z.npz", "-i z=z.npz -i x.npy", "z.pb input_0.pb"])
def test_arrays_that_a_program_named(command, line):
    np.savez("unnamed.npz", X, X * 2)
    np.savez("z.npz", X * 2)
    onnx.save_tensor(onnx.numpy_helper.from_array(X), "input_0.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(X * 2, "z"), "z.pb")
    command(f"{line} -o out.npz")
    with np.load("out.npz") as saved:
        assert np.array_equal(saved["file"], X * 3) and np.array_equal(saved["y"], -X)


@pytest.mark.parametrize("name", ["x.npy", "both.npz", "packed.npz", "x.pb"])
def test_a_damaged_file_is_read_or_refused_in_one_line(command, name):
    np.savez_compressed("packed.npz", x=X)
    onnx.save_tensor(onnx.numpy_helper.from_array(X), "x.pb")
    whole, refusals = Path(name).read_bytes(), 0
    for start in range(0, len(whole), 10):
        for damaged in (whole[:start], whole[:start] + b"\xff" * 20 + whole[start + 20 :]):
            Path(name).write_bytes(damaged)
            try:
                make_feeds([], [name], [])
            except af.Error as error:
                assert "\n" not in str(error)
                refusals += name in str(error)
    assert refusals >= len(whole) // 10


def test_spellings_on_the_command_line(command, model, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    onnx.save(model("g (float[2, 3] x) => (y) { y = Neg (x) }"), "m.onnx")
    assert cli.main(["run", "m.onnx", "-o", "O.NPY", "x.npy"]) == 0
    assert cli.main(["run", "~/m.onnx", "--input=x=~/O.NPY", "--output=~/o.NPZ"]) == 0
    assert np.array_equal(np.load("o.NPZ")["y"], X)
    Path("S.PY").write_text("import axfuse as af\nf = af.exp(af.placeholder({'N': 2}))")
    assert cli.main(["dump", "S.PY:f"]) == 0


@pytest.mark.parametrize("disguised", [False, True])
def test_ctrl_c_during_an_import_is_silent(monkeypatch, capsys, disguised):
    def interrupted(name):
        if disguised:
            raise ImportError("initialization failed") from KeyboardInterrupt()
        raise KeyboardInterrupt

    monkeypatch.setattr(importlib, "import_module", interrupted)
    assert cli.main(["run", "m.onnx"]) == 130
    assert capsys.readouterr() == ("", "")


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("name", ["m.textproto", "m.json", "m.onnxtxt"])
def test_models_in_text(command, model, capsys, name):
    onnx.save(model("g (float[2, 3] x) => (float[2, 3] y) { y = Neg (x) }"), name)
    text = Path(name).read_text()
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        Path(name).write_text(text, encoding)
        assert cli.main(["run", name, "x.npy", "-o", "out.npy"]) == 0
        assert np.array_equal(np.load("out.npy"), -X)
    Path(name).write_text(text[:-10])
    assert cli.main(["run", name]) == 1
    assert "cut off" in capsys.readouterr().err
