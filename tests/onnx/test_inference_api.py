"""The rest of ONNX Runtime's Python API, compared with ONNX Runtime where that has an answer."""

import io
import queue
import subprocess
import sys
import time

import numpy as np
import onnx
import onnxruntime
import pytest

import axfuse as af
from axfuse.onnx import Session
from axfuse.runtime import progress
from axfuse.runtime.device import memory

SCALE = "g (float[batch, 3] x) => (float[batch, 3] y) { y = Mul (x, w) }"
W = np.array([1, 2, 3], "float32")
X = np.ones((2, 3), "float32")
METADATA = "producer_name graph_name domain description graph_description version custom_metadata_map".split()  # noqa: SIM905


@pytest.fixture
def session(model):
    return Session(model(SCALE, w=W))


def test_the_constructor_takes_onnx_runtimes_arguments(model):
    data, options = model(SCALE, w=W).SerializeToString(), onnxruntime.SessionOptions()
    providers = ["CUDAExecutionProvider", ("CPUExecutionProvider", {})]
    session = Session(path_or_bytes=data, sess_options=options, providers=providers, disabled_optimizers=[])
    session.set_providers(["CPUExecutionProvider"], [{}])
    theirs = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    assert session.get_session_options() is options
    assert session.get_providers() == theirs.get_providers()
    assert session.get_provider_options() == theirs.get_provider_options()
    assert Session(data, None, providers, [{}, {}]).get_session_options().intra_op_num_threads == 0
    with pytest.raises(TypeError, match="precission"):
        Session(data, precission="fp16")
    with pytest.raises(af.Error, match="once"):
        Session(data, path_or_bytes=data)


def test_metadata_and_inferred_outputs_are_onnx_runtimes_also_without_onnx(model, tmp_path):
    text = "g (float[n, 300] x) => (y, float[?, ?] z, k) { y = MatMul (x, w) z = Reshape (y, s) k = NonZero (x) }"
    proto = model(text, w=np.ones((300, 4), "float32"), s=np.array([0, 4]))
    proto.producer_name, proto.doc_string, proto.model_version = "a test", "zwölf", 7
    onnx.helper.set_model_props(proto, {"character": "a\n字"})
    onnx.save(proto, path := tmp_path / "model.onnx")
    describe = (
        "[[getattr(session.get_modelmeta(), name) for name in METADATA],"
        " [(x.name, x.type, x.shape) for x in session.get_outputs()]]"
    )
    wanted, found = (
        eval(describe, {"session": make(path), "METADATA": METADATA})
        for make in (onnxruntime.InferenceSession, Session)
    )
    assert found == wanted
    program = f"import sys, axfuse.onnx; session = axfuse.onnx.Session(sys.argv[1]); {METADATA = }; "
    program += f"print(ascii([{describe}, 'onnx' in sys.modules]))"
    printed = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == ascii([wanted, False])


def test_run_async_calls_back_with_outputs_or_an_error(session):
    answers = queue.Queue()
    session.run_async(None, {"x": X}, lambda *answer: answers.put(answer), "mine")
    (y,), data, error = answers.get(timeout=60)
    assert np.array_equal(y, X * W) and (data, error) == ("mine", "")
    session.run_async(["y"], {"x": X[:, :2]}, lambda *answer: answers.put(answer), None)
    assert "axis 1 must have length 3" in answers.get(timeout=60)[2]


def test_a_growing_cache_never_leaves_the_device(model, monkeypatch):
    text = "g (float[n, 3] past, float[1, 3] x) => (present) { y = Mul (x, w) present = Concat <axis = 0> (past, y) }"
    binding = (session := Session(model(text, w=W))).io_binding()
    binding.bind_cpu_input("past", np.zeros((0, 3), "float32"))
    binding.bind_cpu_input("x", x := np.zeros((1, 3), "float32"))
    binding.bind_output("present")
    values = []
    with monkeypatch.context() as patch:
        patch.setattr(memory, "download", None)
        for step in range(5):
            x[...] = step
            session.run_with_iobinding(binding)
            values += binding.get_outputs()
            binding.bind_ortvalue_input("past", values[-1])
    wanted = np.arange(5)[:, None] * W
    assert [(value.shape(), value.device_name()) for value in values] == [([n, 3], "opencl") for n in range(1, 6)]
    assert np.array_equal(values[2].numpy(), wanted[:3]) and np.array_equal(binding.copy_outputs_to_cpu()[0], wanted)
    assert np.array_equal(session.run(None, {"past": values[3], "x": x})[0], wanted)


def test_onnx_runtimes_values_and_addresses_can_be_bound(session):
    binding, y = session.io_binding(), np.zeros_like(X)
    binding.bind_input("x", "cpu", 0, np.float32, X.shape, X.ctypes.data)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    assert np.array_equal(y, X * W)
    value = onnxruntime.OrtValue.ortvalue_from_numpy(y)
    (resident,) = session.run_with_ort_values(None, {"x": value})
    for each, power in ((value, 3), (resident, 4)):
        binding.bind_ortvalue_input("x", each)
        binding.bind_ortvalue_output("y", each)
        session.run_with_iobinding(binding)
        session.run_with_iobinding(binding)
        assert np.array_equal(each.numpy(), X * W**power)


def test_bound_runs_take_measured_shapes_probes_and_bad_indices(model):
    session = Session(model("g (int64[n] i, int64[1] axis) => (k, s, g) { k = NonZero (i) s = Unsqueeze (i, axis) g = Gather (w, i) }", w=W))  # fmt: skip  # noqa: E501
    feeds = {"i": np.array([2, 0, 1]), "axis": np.array([1])}
    for names in (["k"], ["s", "g"]):
        found = session.run_with_ort_values(names, feeds)
        assert [value.numpy().tolist() for value in found] == [y.tolist() for y in session.run(names, feeds)]
    with pytest.raises(af.Error, match="out of range"):
        session.run_with_ort_values(["s", "g"], feeds | {"i": np.array([7, 0, 1])})
    assert session.run_with_ort_values(["s", "g"], feeds)[1].numpy().tolist() == [3, 1, 2]


def test_a_wrong_binding_is_named(session):
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    for act, message in [
        (lambda: session.run_with_iobinding(binding), "no output is bound"),
        (binding.get_outputs, "no outputs yet"),
        (lambda: binding.bind_output("z"), 'no output "z"'),
        (lambda: binding.bind_input("x", "cuda", 0, np.float32, X.shape, X.ctypes.data), '"cuda"'),
    ]:
        with pytest.raises(af.Error, match=message):
            act()
    binding.bind_ortvalue_output("y", onnxruntime.OrtValue.ortvalue_from_numpy(W.copy()))
    with pytest.raises(af.AxisError, match=r'output "y" has the shape \[3\]'):
        session.run_with_iobinding(binding)


def test_an_op_that_is_newer_than_its_opset_says_so(model):
    with pytest.raises(af.Error, match=r"Gelu in opset 17 \(ONNX defines it from opset 20\)"):
        Session(model("g (float[3] x) => (y) { y = Gelu (x) }", 17))


@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_compile_shows_progress_only_on_a_terminal(session, monkeypatch, terminal):
    screen, traced = io.StringIO(), session._routes.traced

    def slowly(*arguments, **options):
        for _ in range(2000 if terminal else 5):
            time.sleep(0 if "optimising" in screen.getvalue() else 0.01)
        return traced(*arguments, **options)

    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "PATIENCE", 0)
    monkeypatch.setattr(session._routes, "traced", slowly)
    session.run(None, {"x": X})
    assert ("Compiling: optimising the graph" in screen.getvalue()) == terminal == bool(screen.getvalue())
