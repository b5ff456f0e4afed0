"""Attention's gradients on NVIDIA's tensor cores. Running them needs such a GPU; writing their kernels does not."""

from dataclasses import replace

import numpy as np
import pytest

import axfuse as af
from axfuse.codegen.compilation import Compilation
from axfuse.graph.binding import BoundGraph
from axfuse.passes.context import Context
from axfuse.passes.rewrites import fuse_attention_gradients, survey_masks
from axfuse.passes.target import Target

PASS = "fuse_attention_gradients"
HOPPER = Target(gpu=True, units=132, max_group=1024, local_bytes=49152, cuda_capability=90, tensor_cores="bulk")

# heads, queries for each head of keys, queries, keys, features, columns
SHAPES = [
    (70, 1, 512, 512, 64, 64),
    (40, 3, 197, 197, 64, 64),
    (20, 4, 50, 77, 80, 128),
    (9, 2, 1100, 1050, 128, 40),
    (3, 1, 70, 2300, 32, 64),
    (5, 2, 19, 33, 20, 7),
]


def with_mask(mask):
    def attend(q, k, v):
        plane = [q.axes["T"], k.axes["S"]]
        return af.attention(q, k, v, "D", "S", mask=mask(af.iota(plane, "T"), af.iota(plane, "S")))

    return attend


def spelt_out(change):
    def attend(q, k, v):
        plane = [q.axes["T"], k.axes["S"]]
        scores = af.where(af.iota(plane, "S") > af.iota(plane, "T"), -np.inf, change(af.dot(q, k, "D") / 8))
        return af.dot(af.softmax(scores, "S"), v, "S")

    return attend


KINDS = {
    "no mask": with_mask(lambda i, j: None),
    "causal": with_mask(lambda i, j: j <= i),
    "window": with_mask(lambda i, j: (j <= i - 100) & (j > i - 400)),  # hides the first rows wholly
    "added": with_mask(lambda i, j: af.where(j <= i, af.where(j < 300, 0.0, -1.5), -np.inf)),
    "spelt out": spelt_out(lambda scores: scores),
    "capped": spelt_out(lambda scores: af.tanh(scores / 4) * 4),
}


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(fuse_attention_gradients, "_pays", lambda *sizes: True)
    monkeypatch.setattr(survey_masks, "_SHORTEST", 128)
    monkeypatch.setattr(survey_masks, "_FEWEST_SCORES", 0)


@pytest.fixture(params=["mma", "bulk"])
def nvidia(device, request):
    if device.target.tensor_cores not in ("bulk", request.param):
        pytest.skip("the device lacks these instructions")
    return device.imitating(tensor_cores=request.param)


def graph(shape, kind, dtype):
    heads, group, queries, keys, features, columns = shape
    q = af.placeholder({"H": heads, "G": group, "T": queries, "D": features}, dtype)
    k = af.placeholder({"S": keys, "H": heads, "D": features}, dtype)
    v = af.placeholder({"H": heads, "S": keys, "E": columns}, dtype)
    u = af.placeholder({"T": queries, "H": heads, "G": group, "E": columns}, dtype)
    y = KINDS[kind](q, k, v).order(u.axes.names)
    return [y, *af.grad(y, [q, k, v], u)], [q, k, v, u]


def random_arrays(shape, dtype):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(x.shape, np.float32).astype(x.dtype) for x in graph(shape, "no mask", dtype)[1]]


def check_like_float32(shape, kind, arrays, device, heads=(0, -1)):
    outputs, inputs = graph(shape, kind, arrays[0].dtype)
    f = af.executor(outputs, *inputs, device=device)
    assert sum("narrow_slopes" in kernel.source for kernel in f.plan_for(*arrays).kernels) == 2
    results = f(*arrays)
    assert [x.tobytes() for x in results] == [x.tobytes() for x in f(*arrays)]
    wide, wide_inputs = graph((1, *shape[1:]), kind, "float32")
    reference, tolerance = af.reference(wide, *wide_inputs), 5e-3 if arrays[0].dtype == "float16" else 3e-2

    def of_head(head, arrays, tensors):
        return [x.take([head], like.axes.names.index("H")).astype(np.float32) for x, like in zip(arrays, tensors)]

    for head in heads:
        for got, wanted in zip(of_head(head, results, outputs), reference(*of_head(head, arrays, inputs))):
            finite = np.isfinite(wanted)
            assert np.array_equal(np.isfinite(got), finite)
            scale = max(np.abs(wanted[finite]).max(initial=0), 1)
            np.testing.assert_allclose(got[finite], wanted[finite], rtol=tolerance, atol=tolerance * scale / 2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_they_agree_with_float32(nvidia, shape, kind):
    check_like_float32(shape, kind, random_arrays(shape, "bfloat16" if kind == "causal" else "float16"), nvidia)


@pytest.mark.parametrize("kind", ["causal", "window", "added"])
def test_nan_in_hidden_tiles_has_its_effect(nvidia, kind):
    q, k, v, u = arrays = random_arrays(SHAPES[3], "float16")
    v[0, 640, 3], k[600, 1, 0], q[2, 0, 7, 0], u[150, 3, 1, 5] = np.nan, np.nan, np.nan, np.nan
    check_like_float32(SHAPES[3], kind, arrays, nvidia, heads=range(5))


def test_large_scores_keep_their_weights(nvidia):
    q, k, _, _ = arrays = random_arrays(SHAPES[0], "float16")
    q[..., 0], k[..., 0] = 64, 128  # adds 1,024 to every score
    outputs, inputs = graph(SHAPES[0], "causal", "float16")
    f = af.executor(outputs[3], *inputs, device=nvidia)
    shifted = f(*arrays)
    q[..., 0] = 0
    np.testing.assert_allclose(shifted, f(*arrays), rtol=1e-2, atol=1e-2)


def test_lengths_may_be_open(nvidia):
    for queries, keys in ((300, 300), (257, 411), (2100, 2200), (2500, 3)):
        arrays = random_arrays((4, 2, queries, keys, 64, 64), "float16")
        check_like_float32((4, 2, None, None, 64, 64), "causal", arrays, nvidia)


@pytest.mark.parametrize("kind", [x if x == "causal" else pytest.param(x, marks=pytest.mark.slow) for x in KINDS])
@pytest.mark.parametrize("instructions", ["mma", "bulk"])
def test_their_kernels_are_written_for_nvidia(kind, instructions):
    kernels = Compilation(
        BoundGraph(*graph(SHAPES[1], kind, "float16")), Context(replace(HOPPER, tensor_cores=instructions))
    ).kernels
    sources = [kernel.source for kernel in kernels if "narrow_slopes" in kernel.source]
    assert [("cp.async.bulk" in x, "hidden &=" in x) for x in sources] == [
        (instructions == "bulk", kind != "no mask")
    ] * 2
    assert all(("quick_terms" in x) == (instructions == "bulk") for x in sources)
