"""NonMaxSuppression over many windows, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import axfuse as af
from axfuse.onnx import Session, load


@pytest.mark.parametrize("constant_limit", [True, False])
def test_crowds_and_chains_of_boxes(constant_limit, each_skeleton):
    given, fixed = ("", "int64[1] most = {70}, ") if constant_limit else (", int64[1] most", "")
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[2, T, 4] b, float[2, 3, T] s{given}) => (int64[?, 3] y)
        <{fixed}float[1] overlap = {{0.3}}, float[1] least = {{0.2}}>
        {{ y = NonMaxSuppression <center_point_box = {constant_limit:d}> (b, s, most, overlap, least) }}"""
    ).SerializeToString()
    ours, theirs = Session(model, device=each_skeleton), onnxruntime.InferenceSession(model)
    rng, chains = np.random.default_rng(0), [(150, 0, 0), (700, 0, 999)]
    for count, field, most in [(300, 40, 2**62), (1411, 400, 2**62), (411, 400, 70), (200, 3, 5), *chains]:
        starts = rng.uniform(0, field, (2, count, 2)) if field else np.zeros((2, 1, 2)) + np.arange(count)[:, None]
        sides = rng.uniform(5, 20, starts.shape) if field else np.full(starts.shape, 5)
        boxes = np.concatenate([starts, sides if constant_limit else starts + sides], 2).astype("float32")
        scores = rng.integers(0, 50, (2, 3, count)) / 50 if field else np.zeros((2, 3, 1)) + np.linspace(1, 0, count)
        feeds = {"b": boxes, "s": scores.astype("float32")} | ({} if constant_limit else {"most": np.array([most])})
        np.testing.assert_array_equal(ours.run(None, feeds)[0], theirs.run(None, feeds)[0])


@pytest.mark.parametrize("count", [1, 15, 16, 17, 47, 257])
def test_odd_scores_and_boxes_agree_with_the_reference(count, each_skeleton):
    model = load(
        onnx.parser.parse_model(
            f"""<ir_version: 8, opset_import: ["": 17]>
            g (float[1, {count}, 4] b, float[1, 2, {count}] s) => (int64[?, 3] y)
            <int64[1] most = {{999}}, float[1] overlap = {{0.25}}>
            {{ y = NonMaxSuppression (b, s, most, overlap) }}"""
        )
    )
    rng, inputs = np.random.default_rng(count), list(model.inputs.values())
    boxes = rng.choice([*range(8), np.nan, np.inf], (1, count, 4)).astype("float32")
    scores = rng.choice([-np.inf, -1, -0.0, 0, 1, np.inf, np.nan], (1, 2, count)).astype("float32")
    found = af.executor(model.outputs["y"], *inputs, device=each_skeleton)(boxes, scores)
    np.testing.assert_array_equal(found, af.reference(model.outputs["y"], *inputs)(boxes, scores))
    assert len(found) and not np.isnan(scores[tuple(found.T)]).any()
