"""Attention with Hopper's bulk copies. Running it needs that GPU; writing its kernels does not."""

from dataclasses import asdict

import numpy as np
import pytest

import axfuse as af
from axfuse.codegen.compilation import Compilation
from axfuse.graph.binding import BoundGraph
from axfuse.passes.context import Context
from axfuse.passes.target import Target

HOPPER = Target(gpu=True, units=132, max_group=1024, local_bytes=49152, cuda_capability=90, tensor_cores="bulk")

# heads, queries for each head of keys, queries, keys, features, columns
SHAPES = [
    (140, 1, 197, 197, 64, 64),
    (50, 4, 50, 77, 80, 128),
    (70, 3, 70, 1001, 128, 40),
    (26, 1, 1100, 1050, 32, 64),
    (5, 4, 1, 3000, 128, 128),
    (2, 3, 30, 2001, 64, 64),
    (7, 1, 1, 2500, 64, 64),
]
MASKS = {
    "none": lambda i, j: None,
    "causal": lambda i, j: j <= i,
    "window": lambda i, j: (j <= i - 200) & (j > i - 500),  # hides the first rows wholly
    "added": lambda i, j: af.where(j <= i, af.where(j < 300, 0.0, -1.5), -np.inf),
}


@pytest.fixture
def hopper(device):
    if device.target.tensor_cores != "bulk":
        pytest.skip("the device has no bulk copies")
    return device


def attention(shape, mask, dtype="float16"):
    heads, group, queries, keys, features, columns = shape
    q = af.placeholder({"H": heads, "G": group, "T": queries, "D": features}, dtype)
    # An open length on a first axis would be taken for a small batch.
    k = af.placeholder(
        {"S": keys, "H": heads, "D": features} if keys else {"H": heads, "S": keys, "D": features}, dtype
    )
    v = af.placeholder({"H": heads, "S": keys, "E": columns}, dtype)
    plane = [q.axes["T"], k.axes["S"]]
    return af.attention(q, k, v, "D", "S", mask=mask(af.iota(plane, "T"), af.iota(plane, "S"))), [q, k, v]


def random_arrays(inputs):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(x.shape, np.float32).astype(x.dtype) for x in inputs]


def check_like_unfused(y, inputs, arrays, device):
    f = af.executor(y, *inputs, device=device)
    assert any(
        "queries" in kernel.source and "cp.async.bulk" in kernel.source for kernel in f.plan_for(*arrays).kernels
    )
    wanted = af.executor(y, *inputs, device=device.imitating(tensor_cores=""), disable=["fuse_attention"])(*arrays)
    got, tolerance = f(*arrays), 4e-3 if y.dtype == "float16" else 3e-2
    np.testing.assert_allclose(got.astype(np.float32), wanted.astype(np.float32), rtol=tolerance, atol=tolerance)
    assert np.array_equal(got.view(np.uint16), f(*arrays).view(np.uint16))


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("shape", SHAPES)
def test_it_agrees_with_three_kernels(hopper, shape, mask):
    y, inputs = attention(shape, MASKS[mask], "bfloat16" if mask == "causal" else "float16")
    check_like_unfused(y, inputs, random_arrays(inputs), hopper)


@pytest.mark.parametrize("mask", ["causal", "window", "added"])
def test_nan_and_infinity_in_hidden_tiles_have_their_effect(hopper, mask):
    y, inputs = attention(SHAPES[3], MASKS[mask])
    q, k, v = arrays = random_arrays(inputs)
    v[0, 640, 3], k[600, 2, 0], k[400, 3, 1], q[4, 0, 7, 0] = np.nan, np.nan, np.inf, np.nan
    v[1, 500, 5], q[1] = np.inf, 0  # equal weights, of which none underflows
    q[5] *= 3000
    check_like_unfused(y, inputs, arrays, hopper)


def test_a_mask_may_be_an_input(hopper):
    present = af.placeholder({"H": 10, "S": 1050}, "bool")
    y, inputs = attention((10, 1, 2100, 1050, 32, 64), lambda i, j: present)
    lengths = np.arange(10)[:, None] * 120
    check_like_unfused(y, [*inputs, present], [*random_arrays(inputs), np.arange(1050) < lengths], hopper)


@pytest.mark.parametrize("mask", ["none", "causal", "added"])
def test_lengths_may_be_open(hopper, mask):
    y, inputs = attention((None, 2, None, None, 64, 64), MASKS[mask])
    for heads, queries, keys in ((40, 300, 300), (3, 1025, 1500), (30, 129, 2), (2, 1, 5000), (200, 1, 700)):
        q, _, v = random_arrays(attention((heads, 2, queries, keys, 64, 64), MASKS["none"])[1])
        check_like_unfused(y, inputs, [q, v[..., ::-1].copy(), v], hopper)


@pytest.mark.parametrize("group", [1, 4])
def test_a_query_attends_to_the_filled_part_of_a_cache(hopper, group):
    q, filled = af.placeholder({"H": 6, "G": group, "D": 128}, "float16"), af.placeholder({}, "int32")
    cache = af.placeholder({"kv": 2, "H": 6, "S": 9000, "D": 128}, "float16")
    past = cache[{"S": slice(filled)}]
    y, arrays = af.attention(q, past[{"kv": 0}], past[{"kv": 1}], "D", "S"), random_arrays([q, cache])
    for length in (9000, 4097, 770, 5, 1, 0):
        arrays[1][:, :, length:] = np.nan
        check_like_unfused(y, [q, cache, filled], [*arrays, np.int32(length)], hopper)


@pytest.mark.parametrize("shape", SHAPES)
def test_its_kernel_is_written_for_hopper(shape):
    y, inputs = attention(shape, MASKS["causal"])
    [source] = [
        kernel.source
        for kernel in Compilation(BoundGraph([y], inputs), Context(HOPPER)).kernels
        if "queries" in kernel.source
    ]
    assert "cp.async.bulk" in source
    assert ("hidden &=" in source) == (shape == SHAPES[3])


@pytest.mark.parametrize("unknown", ["N", "T"])
def test_open_lengths_get_this_kernel_too(device, unknown):
    lengths = {"N": 2, "T": 1024} | {unknown: None}
    x = af.placeholder({**lengths, "C": 128}, "float16")
    weights = [af.variable(np.ones((128, 128)), ("K", "C"), dtype="float16") for _ in "qkv"]
    q, k, v = (af.dot(x, w, "C") for w in weights)
    k, v = k.rename(T="S"), v.rename(T="S")
    plane = [q.axes["T"], k.axes["S"]]
    y = af.attention(q, k, v, "K", "S", mask=af.iota(plane, "S") <= af.iota(plane, "T"))
    hopper = device.imitating(**asdict(HOPPER))
    hopper.proven.add("tensor_cores")
    plan = af.executor(y, x, device=hopper).plan_for((20, 1024, 128) if unknown == "N" else (2, 4000, 128))
    assert plan.rewrites["join_products"] == 3
    assert ["cp.async.bulk" in kernel.source for kernel in plan.kernels if "queries" in kernel.source] == [True]
