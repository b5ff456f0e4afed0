"""`axfuse compile`, and the ways to run what it saves."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from saved_cases import LAYER, RANDOM, RESHAPE, assert_same_bits, normal, write_model

import axfuse as af
from axfuse.onnx import Session
from axfuse.tools.cli import main


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compiled(text, *options):
    assert main(["compile", write_model(text), "-o", "net.axf", *options]) == 0
    return Session("net.axf"), Session("model.onnx")


def test_a_saved_model_stands_in_for_the_model(capsys):
    saved, original = compiled(LAYER)
    assert (saved.get_inputs(), saved.get_outputs()) == (original.get_inputs(), original.get_outputs())
    assert saved.get_modelmeta() == original.get_modelmeta()
    for feeds in ({"x": normal(n, 32)} for n in (1, 5, 2000)):
        assert_same_bits(saved.run(["total", "y"], feeds), original.run(["y", "total"], feeds)[::-1])
    assert saved.compilations == 3
    assert_same_bits(af.load("net.axf")(**feeds), original.run(None, feeds))
    assert_same_bits([x.numpy() for x in saved.run_with_ort_values(None, feeds)], original.run(None, feeds))
    assert main(["run", "net.axf", "--shape", "batch=5"]) == 0
    assert "output y: float32 (5, 16)" in capsys.readouterr().out
    with pytest.raises(af.Error, match="compiled already"):
        Session("net.axf", precision="fp16")


def test_random_ops_draw_as_in_a_session():
    saved, original = compiled(RANDOM)
    loaded, feeds = af.load("net.axf"), {"x": normal(5)}
    for _ in range(2):
        assert_same_bits(saved.run(None, feeds), wanted := original.run(None, feeds))
        assert_same_bits(loaded(**feeds), wanted)


def test_sequences_and_tiny_types_among_the_outputs():
    saved, original = compiled(
        "g (float[5] x) => (seq(float[5]) both, float8e4m3fn[5] tiny) "
        "{ both = SequenceConstruct (x, x)  tiny = Cast <to = 17> (x) }"
    )
    assert_same_bits(saved.run(None, {"x": normal(5)}), wanted := original.run(None, {"x": normal(5)}))
    assert_same_bits(af.load("net.axf")(normal(5)), wanted)
    assert main(["compile", "model.onnx", "--c", "c"]) == 1


def test_values_that_are_compiled_in_are_asked_for_and_checked(capsys):
    compiled(RESHAPE)
    assert 'depend on the values of "axes"' in capsys.readouterr().err
    np.save("one.npy", [1])
    np.save("two.npy", [2])
    saved, _ = compiled(RESHAPE, "-i", "axes=one.npy", "-i", "axes=two.npy")
    assert not capsys.readouterr().err
    assert [saved.run(None, {"x": normal(2, 3), "axes": [n]})[0].shape for n in (1, 2)] == [(2, 1, 3), (2, 3, 1)]
    with pytest.raises(af.Error, match="other values of the inputs"):
        saved.run(None, {"x": normal(2, 3), "axes": [0]})


@pytest.mark.slow
def test_the_greatest_length_that_a_model_takes_is_served():
    saved, original = compiled("""g (float[n, 16] x) => (y) <int64[1] zero = {0}> {
        n = Shape <end = 1> (x)  positions = Slice (w, zero, n)  y = Add (x, positions) }""")
    for feeds in ({"x": normal(n, 16)} for n in (1, 2, 31, 32)):
        assert_same_bits(saved.run(None, feeds), original.run(None, feeds))
    with pytest.raises(af.AxisError):
        saved.run(None, {"x": normal(33, 16)})


def test_lengths_without_names():
    saved, _ = compiled("g (float[?, ?] x, float[2, ?, 1] state) => (y) { y = Add (x, state) }", "--shape", "x=3,7")
    assert saved.run(None, {"x": normal(5, 4), "state": normal(2, 5, 1)})[0].shape == (2, 5, 4)


def test_a_device_that_is_not_here(capsys):
    assert main(["devices", "--json"]) == 0
    Path("here.json").write_text(text := capsys.readouterr().out, "utf-16")  # as PowerShell redirects
    saved, original = compiled(LAYER, "--target", "here.json", "--shape", "x=5,32")
    assert_same_bits(saved.run(None, {"x": normal(5, 32)}), original.run(None, {"x": normal(5, 32)}))

    (board := json.loads(text)["devices"][0])["target"] |= {"gpu": not af.device().target.gpu, "quirks": []}
    Path("board.json").write_text(json.dumps({"devices": [board | {"name": "Board"}]}))
    assert main(["compile", "model.onnx", "-o", "net.axf", "--target", "board.json", "--shape", "batch=5"]) == 0
    with pytest.raises(af.DeviceError, match="was compiled for Board"):
        af.load("net.axf", af.device())


def test_an_executor_in_a_python_file():
    Path("model.py").write_text("import axfuse as af\nx = af.placeholder({'N': None})\ny = x * 2")
    assert main(["compile", "model.py:y", "-o", "net.axf", "--shape", "input0=3"]) == 0
    assert Session("net.axf").run(["output0"], {"input0": [1, 2]})[0].tolist() == [2, 4]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "say where the result goes"),
        ("-o model.onnx", "is not a saved program, so it is left alone"),
        ("-o nowhere/net.axf", "a folder that exists"),
        ("-o net.axf --shape rows=3", '"x", "batch"'),
        ("-o net.axf --shape x=3,31", "must have length 32"),
        ("-o net.axf --target model.onnx", "is not what `axfuse devices --json`"),
    ],
)
def test_bad_arguments(arguments, words, capsys):
    assert main(["compile", write_model(LAYER), *arguments.split()]) == 1
    assert words in capsys.readouterr().err
    assert onnx.load("model.onnx").graph.node and not Path("net.axf").exists()
