import weakref

import numpy as np
import onnx
import onnxruntime
import pytest

import axfuse.onnx
from axfuse.onnx import trace


@pytest.fixture(scope="session")
def model():
    """Makes a ModelProto from a graph in ONNX's text syntax, with initializers from keyword arguments."""

    def make(text, opset=21, **weights):
        proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>\n{text}')
        proto.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
        return proto

    return make


@pytest.fixture(scope="session")
def agrees():
    """Checks a model against ONNX Runtime for some feeds, to a share of each output's largest value."""

    def check(source, *all_feeds, tolerance=1e-5):
        source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        theirs, ours = onnxruntime.InferenceSession(source, options), axfuse.onnx.Session(source)
        for feeds in all_feeds:
            for info, found, wanted in zip(
                ours.get_outputs(), ours.run(None, feeds), theirs.run(None, feeds), strict=True
            ):
                assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), info.name
                largest = np.abs(wanted[np.isfinite(wanted)].astype("float64")).max(initial=0)
                allowed = tolerance * largest if wanted.dtype.kind == "f" else 0
                np.testing.assert_allclose(found, wanted, rtol=0, atol=allowed, err_msg=info.name)
        return ours

    return check


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape).astype("float32")


@pytest.fixture
def compiled(cache_folder, monkeypatch):
    """Weak references to the programs that sessions make."""
    made, original = [], trace.Runnable

    def counting(*arguments):
        runnable = original(*arguments)
        made.append(weakref.ref(runnable))
        return runnable

    monkeypatch.setattr(trace, "Runnable", counting)
    return made
