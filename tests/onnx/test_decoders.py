"""ONNX Runtime's GroupQueryAttention over the steps of a decoder, and the memory that quantised weights take."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import axfuse as af
from axfuse.codegen.program import PREPARED, TEMPORARY
from axfuse.onnx import Session, load

DECODER = """g (float[n, t, 64] x, float[n, 1, s, 16] keys, float[n, 1, s, 16] values, int32[n] last, int32 total,
                int32[n] counts) => (y, new_keys, new_values) {{
    y, new_keys, new_values = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1, do_rotary = 1{}>
        (x, , , keys, values, last, total, cos, sin, , , , , , , , counts)
}}"""


@pytest.fixture
def with_contrib(model):
    def make(text, **weights):
        proto = model(text, **weights)
        proto.opset_import.add(domain="com.microsoft", version=1)
        return proto

    return make


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "room"),
    [
        ("", 0),
        (", local_window_size = 3", 32),
        *((", local_window_size = 3, sliding_window_cache = 1", n) for n in (3, 5)),
    ],
    ids=["growing", "fixed", "sliding", "sliding with spare rows"],
)
def test_padded_chunks_and_single_tokens(with_contrib, normal, options, room):
    """Each runtime keeps its own cache. The rows of padding mean nothing."""
    angles = normal(32, 8)
    source = with_contrib(DECODER.format(options), cos=np.cos(angles), sin=np.sin(angles)).SerializeToString()
    sessions = Session(source), onnxruntime.InferenceSession(source)
    caches, lengths = [[np.zeros((2, 1, room, 16), "float32")] * 2 for _ in sessions], np.zeros(2, "int32")
    for counts in np.int32([[7, 2], [1, 1], [1, 0], [3, 4], *[[1, 1]] * 6]):
        total, lengths = np.array(lengths.max() + counts.max()), lengths + counts
        feeds = {"x": normal(2, counts.max(), 64), "last": lengths - 1, "total": total, "counts": counts}
        answers = []
        for session, cache in zip(sessions, caches):
            y, *cache[:] = session.run(None, feeds | dict(zip(("keys", "values"), cache)))
            answers.append(y[np.arange(counts.max()) < counts[:, None]])
        np.testing.assert_allclose(*answers, atol=1e-5)
        assert caches[0][0].shape == caches[1][0].shape
    assert sessions[0].compilations <= 4


SIDE = 256
PRODUCT = "y = MatMul (x, t)"


@pytest.mark.parametrize(
    ("nodes", "dtype", "scales", "bits"),
    [
        (f"t = DequantizeLinear (w, s) {PRODUCT}", "int8", [SIDE], 8),
        (f"t = DequantizeLinear <axis = 0, block_size = 64> (w, s) {PRODUCT}", ml_dtypes.int4, [4, SIDE], 4),
        ("t = DequantizeLinear (w, s) y = Gather (t, ids)", "int8", [], 8),
        ("y = com.microsoft.GatherBlockQuantized <block_size = 64> (w, ids, s)", ml_dtypes.uint4, [SIDE, 4], 4),
        (
            f"y = com.microsoft.MatMulNBits <K = {2 * SIDE}, N = {SIDE}, block_size = 64> (long, w, s)",
            "uint8",
            [SIDE, 8],
            8,
        ),
    ],
)
def test_quantised_weights_are_not_expanded(with_contrib, normal, nodes, dtype, scales, bits):
    codes = np.random.default_rng(0).integers(8, size=(SIDE, SIDE)).astype(dtype)
    text = f"g (float[1, {SIDE}] x, float[1, {2 * SIDE}] long, int64[3] ids) => (y) {{ {nodes} }}"
    graph = load(with_contrib(text, w=codes, s=np.asarray(normal(*scales))))
    program = af.executor(graph.outputs["y"], *graph.inputs.values()).plan.program
    made = [each.size for each in program.buffers if each.role in (PREPARED, TEMPORARY)]
    assert sum(made) < 1.5 * codes.size * bits / 8
