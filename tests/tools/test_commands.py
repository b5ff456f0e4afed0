import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import axfuse as af
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.elementwise import apply
from axfuse.tools import programs, selftest
from axfuse.tools.cli import main
from axfuse.tools.selftest_cases import Case

MODEL = """
import axfuse as af
print("loading")
x = af.placeholder({"N": None, "C": 3}, name="x")
w = af.variable([1.0, 2.0, 3.0], "C")
y = af.dot(x, w, "C")
step = af.executor(y, x, updates={w: w * 2}, precision="tf32", disable=["fuse_conv_bias"])
number = 3
def build():
    return [y, y + 1]
def broken():
    return x + af.placeholder({"c": 3})
"""


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(MODEL)
    Path("junk.onnx").write_text("not a model")


def as_json(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("command", ["dump", "profile", "devices", "selftest"])
def test_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert f"example: axfuse {command}" in capsys.readouterr().out


def test_dump_has_an_example_of_its_own(capsys):
    assert main(["dump"]) == 0
    text = capsys.readouterr().out
    assert (
        text.index("== input") < text.index("contract+dbias") < text.index("contract+bias") < text.index("== kernels")
    )


@pytest.mark.parametrize("name", ["y", "step", "build"])
def test_python_programs(name, capsys):
    stages = as_json(capsys, "dump", f"model.py:{name}", "--shape", "N=7")["stages"]
    assert [["N", 7], ["C", 3]] in [node["axes"] for node in stages[0]["nodes"]]


def test_dump_shows_one_ranks_share(capsys):
    assert main(["dump", "--shard", "N", "--ranks", "4", "--stage", "kernels"]) == 0
    text = capsys.readouterr().out
    assert "N=2," in text and "N=8," not in text and "all_reduce" in text


def test_an_executor_keeps_its_options_and_updates():
    executor, arrays, _ = programs.load("model.py:step", disable=["detect_dbias"])
    plan = executor.plan_for(*arrays)
    assert plan.compiler.context.precision == "tf32"
    assert not {"fuse_conv_bias", "detect_dbias"} & {stage.name for stage in plan.compilation.optimised.stages}
    assert executor(*arrays) * 2 == executor(*arrays)


def test_onnx_programs(capsys):
    onnx = pytest.importorskip("onnx")
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[batch, 4] x) => (float[batch, 4] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), "relu.onnx")
    (kernel,) = as_json(capsys, "profile", "relu.onnx", "--shape", "batch=5")["kernels"]
    assert (kernel["ops"], kernel["flops"]) == (["relu"], 20)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dump model.py", "model.py:name"),
        ("dump absent.py:f", "no file"),
        ("dump model.py:stpe", 'Did you mean "step"'),
        ("dump model.py:number", "but gave int"),
        ("dump model.py:broken", "model.py:12: AxisError"),
        ("dump model.py:y --shape Q=3", "--shape"),
        ("dump model.py:y --shape x=3,4", 'needs length 3 on "C"'),
        ("dump --disable simplify", "is needed"),
        ("dump junk.onnx", "onnx"),
        ("dump -o graph.png", "cannot tell the format"),
        ("profile --repeats 0", "repeats"),
        ("selftest --device abacus", "no device matches"),
    ],
)
def test_bad_input_gives_one_line(arguments, message, capsys):
    assert main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.removeprefix("loading\n").splitlines()
    assert message in line


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path, monkeypatch):
    (tmp_path / "s.py").write_text("import axfuse as af\nf = -af.placeholder({'größe': 2})", "utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown := io.BytesIO(), "ascii", write_through=True))
    assert main(["dump", f"{tmp_path / 's.py'}:f"]) == 0
    assert rb"gr\xf6\xdfe" in shown.getvalue()


def test_devices_marks_the_default(capsys, monkeypatch):
    last = len(af.devices()) - 1
    monkeypatch.setenv("AXFUSE_DEVICE", str(last))
    listed = as_json(capsys, "devices")["devices"]
    assert [each["name"] for each in listed] == [device.name for device in af.devices()]
    assert [each["index"] for each in listed if each["default"]] == [last]


@pytest.mark.skipif(sys.platform != "linux", reason=".icd files are Linux's")
def test_devices_explains_broken_drivers(tmp_path):
    Path("gone.icd").write_text(f"{tmp_path}/libgone.so\n")
    Path("other.icd").write_text("libm.so.6\n")
    environment = {**os.environ, "OCL_ICD_VENDORS": str(tmp_path)}
    done = subprocess.run([sys.executable, "-m", "axfuse", "devices"], env=environment, capture_output=True, text=True)
    assert "libgone.so cannot be loaded" in done.stdout
    assert '"libm.so.6", which is not an OpenCL driver' in done.stdout


@pytest.mark.slow
def test_selftest_passes(capsys):
    report = as_json(capsys, "selftest")
    assert report["failed"] == 0 and len(report["cases"]) == len(selftest.CASES)


def test_selftest_reports_a_wrong_kernel_and_goes_on(capsys, monkeypatch):
    halve = scalar.ScalarOp("halve", "{0} * 0.51f", lambda x: x / 2)
    wrong = Case("wrong", lambda new: [apply(halve, new.floats(N=5))])
    monkeypatch.setattr(selftest, "CASES", [wrong, selftest.CASES[0]])
    assert main(["selftest"]) == 1
    report = capsys.readouterr().out
    assert "FAILED kernel 0, halve_" in report and "1 passed, 1 failed" in report


def test_bench_takes_another_device_as_a_peer(capsys, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr("axfuse.tools.bench.timing._MOST_ROUNDS", 5)
    number = str(af.devices().index(af.device()))
    assert main(["bench", "one-kernel", "--versus", number, "--json"]) == 0
    peers = json.loads(capsys.readouterr().out)["workloads"]["one-kernel"]["peers"]
    assert list(peers) == ["bare pyopencl", f"axfuse on {af.device().platform}"]
