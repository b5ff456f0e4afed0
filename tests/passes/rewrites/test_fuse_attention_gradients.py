"""Attention's backward pass in kernels that hold no scores: where it fires, and that the values stay."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from compiling import CPU, GPU, Leaves, as_graph, output_of, planned, start_python, values
from fuzz.checks import poisoned_memory
from marks import slow

import axfuse as af
from axfuse.passes.context import Context
from axfuse.passes.pipeline import optimise
from axfuse.passes.rewrites import fuse_attention, fuse_attention_gradients

PASS = "fuse_attention_gradients"
HOPPER = replace(GPU, local_bytes=49152, cuda_capability=90, tensor_cores="bulk")
SMALL_GPU = {"gpu": True, "units": 8, "max_group": 256, "local_bytes": 32768, "tensor_cores": ""}


@pytest.fixture
def eager(monkeypatch):
    """The pass fires also where it would not pay."""
    for module in (fuse_attention, fuse_attention_gradients):
        monkeypatch.setattr(module, "_pays", lambda *sizes: True)


def operands(new, dtype="float32", rows=20, keys=70, features=8, columns=8, **batch):
    q, k = new.data(dtype, **batch, T=rows, D=features), new.data(dtype, **batch, S=keys, D=features)
    return q, k, new.data(dtype, **batch, S=keys, E=columns)


def band(q, k, behind=10**6):
    plane = [q.axes["T"], k.axes["S"]]
    return (af.iota(plane, "S") <= af.iota(plane, "T")) & (af.iota(plane, "S") > af.iota(plane, "T") - behind)


def by_hand(q, k, v, change=lambda scores: scores):
    return af.dot(af.softmax(change(af.dot(q, k, "D")), "S"), v, "S")


def with_merged_heads(q, k, v):
    """As an exported model has it: the products see one batch axis, and the softmax two."""
    q, k, v = (af.merge(x, ("B", "H"), "BH") for x in (q, k, v))
    scores = af.split(af.dot(q, k, "D"), "BH", {"B": 2, "H": None})
    return af.dot(af.merge(af.softmax(scores / 3, "S"), ("B", "H"), "BH"), v, "S")


def with_gradients(new, y, targets):
    upstream = new.data(y.dtype, **dict(zip(y.axes.names, y.shape)))
    return [y, *af.grad(y, list(targets), upstream)]


def causal(dtype):
    new = Leaves()
    q, k, v = operands(new, dtype, 83, 83, 16, 16)
    return [with_gradients(new, af.attention(q, k, v, "D", "S", band(q, k)), (q, k, v))]


def shapes_and_layouts(dtype):
    new, cases = Leaves(), []

    def add(given, attend=lambda q, k, v: af.attention(q, k, v, "D", "S"), wanted=slice(None)):
        cases.append(with_gradients(new, attend(*given), given[wanted]))

    mask, bias = new.given(values((33, 130)) > 0, "T", "S"), new.data(dtype, S=70)
    add(operands(new, dtype, 64, 128, 64, 64, B=2))
    add(operands(new, dtype, 33, 130, 5, 3, B=2), lambda q, k, v: af.attention(q, k, v, "D", "S", mask))
    add(operands(new, dtype, 150, 140, 24, 40), lambda q, k, v: af.attention(q, k, v, "D", "S", band(q, k, 30)))
    add((new.data(dtype, B=2, T=9, G=3, D=16), new.data(dtype, S=40, B=2, D=16), new.data(dtype, B=2, S=40, E=16)))
    add((new.data(dtype, D=24, T=40), new.data(dtype, D=24, S=72), new.data(dtype, E=20, S=72)))
    image = new.data(dtype, T=17, D=4), new.data(dtype, Y=5, X=7, D=4), new.data(dtype, X=7, Y=5, E=6)
    add(image, lambda q, k, v: af.attention(q, k, v, "D", ("Y", "X")))
    add(operands(new, dtype), lambda q, k, v: by_hand(q, k, v, lambda scores: af.tanh(scores) * 3 + bias))
    add(operands(new, dtype), lambda q, k, v: af.dot(v, af.softmax(af.dot(k, q, "D"), "S"), "S"))
    add(operands(new, dtype, B=2, H=3), with_merged_heads)
    add(operands(new, dtype), wanted=slice(1))
    add(operands(new, dtype), wanted=slice(1, None))
    return cases


def special_values(dtype):
    """A row that may attend nowhere, and then a NaN in each operand, in a line that the mask hides from many."""
    new, cases = Leaves(), []
    for spoilt in (None, 0, 1, 2):
        arrays = [values((90, 8), dtype, seed) for seed in range(3)]
        if spoilt is not None:
            arrays[spoilt][80 if spoilt else 3, 1] = np.nan
        q, k, v = (new.given(array, *names) for array, names in zip(arrays, ("TD", "SD", "SE")))
        mask = band(q, k) & (af.iota([q.axes["T"]], "T") != 7)
        cases.append(with_gradients(new, af.attention(q, k, v, "D", "S", mask), (q, k, v)))
    return cases


def compare_with_unfused(cases, device):
    outputs = [y for case in cases for y in case]
    feeds = as_graph(outputs).feeds
    with poisoned_memory(), af.executor(outputs, *feeds, device=device) as fused:
        assert fused.plan.rewrites[PASS] == len(cases)
        results, again = fused(*feeds.values()), fused(*feeds.values())
    for result, second, wanted in zip(results, again, af.reference(outputs, *feeds)(*feeds.values()), strict=True):
        tolerance = {"float32": 2e-5, "float16": 8e-3}[str(result.dtype)]
        np.testing.assert_allclose(result.astype(np.float64), wanted, rtol=tolerance, atol=tolerance)
        assert result.tobytes() == second.tobytes()


CASES = [
    (causal, "float32"),
    slow(shapes_and_layouts, "float32"),
    slow(shapes_and_layouts, "float16"),
    slow(special_values, "float32"),
]


@pytest.mark.parametrize(("cases", "dtype"), CASES)
def test_results_on_a_gpu(cases, dtype, device, eager):
    compare_with_unfused(cases(dtype), device.imitating(**SMALL_GPU))


@pytest.mark.parametrize(("cases", "dtype"), CASES)
@pytest.mark.parametrize("width", [8, slow(4), slow(16)])
def test_results_on_a_cpu(cases, dtype, width, device, eager):
    if not device.is_cpu:
        pytest.skip("these kernels are for a CPU")
    imitated = device.imitating(gpu=False, units=3, vector_width=width, vector_registers=max(2 * width, 16))
    compare_with_unfused(cases(dtype), imitated)


@pytest.mark.parametrize("target", [CPU, GPU])
def test_every_stage_keeps_the_values(target, eager):
    cases = shapes_and_layouts("float32")[1::2]
    assert planned([y for case in cases for y in case], target=target).rewrites[PASS] == len(cases)


@pytest.mark.parametrize(("features", "fused", "on_tensor_cores"), [(64, 1, 3), (160, 0, 6)])
def test_half_types_beside_tensor_cores(features, fused, on_tensor_cores, eager):
    new = Leaves()
    q, k, v = operands(new, "float16", 128, 128, features, features, H=2)
    plan = planned(with_gradients(new, af.attention(q, k, v, "D", "S", band(q, k)), (q, k, v)), target=HOPPER)
    assert plan.rewrites[PASS] == fused
    assert sum("mma" in kernel.source for kernel in plan.kernels) == on_tensor_cores


@pytest.mark.slow
def test_one_program_serves_many_lengths(each_skeleton, eager):
    q, k, v, u = (af.placeholder({"H": 2, time: None, "D": 8}) for time in "TSST")
    y = af.attention(q, k, v, "D", "S", band(q, k))
    outputs = [y, *af.grad(y, [q, k, v], u)]
    fused, reference = af.executor(outputs, q, k, v, u, device=each_skeleton), af.reference(outputs, q, k, v, u)
    for rows, keys in ((100, 100), (67, 131), (3, 70), (70, 2), (0, 70), (70, 0)):
        arrays = [values((2, length, 8), seed=seed) for seed, length in enumerate((rows, keys, keys, rows))]
        for result, wanted in zip(fused(*arrays), reference(*arrays)):
            np.testing.assert_allclose(result, wanted, atol=2e-5)
        assert fused.plan_for(*arrays).rewrites[PASS] == 1 or not rows * keys


def test_memory_is_linear_in_the_length(device):
    def peak(length):
        q, k, v = (af.placeholder({"H": 4, time: length, "D": 16}) for time in "TSS")
        loss = af.sum(af.attention(q, k, v, "D", "S", band(q, k)) ** 2, ("H", "T", "D"))
        cpu = device.imitating(gpu=False, units=2)
        return af.executor(af.grad(loss, [q, k, v]), q, k, v, device=cpu).plan.peak_bytes

    assert peak(4096) <= 4 * peak(1024)


def test_what_is_left_alone(eager):
    new = Leaves()
    (q, k, v), bias = operands(new, rows=20, keys=20), new.data(T=20, S=20)
    weights = af.softmax(af.dot(q, k, "D") + bias, "S")
    loss = af.sum(af.dot(weights, v, "S") ** 2, ("T", "E"))
    to_q = af.grad(loss, q)
    others = [
        [to_q, weights],
        af.grad(loss, [q, bias]),
        af.grad(loss + af.sum(weights * weights, ("T", "S")), [q, k]),
        af.grad(af.sum(to_q * to_q, ("T", "D")), [q, k, v]),  # a second derivative
    ]
    assert [planned(outputs).rewrites[PASS] for outputs in others] == [0] * len(others)
    assert planned(to_q).rewrites[PASS] == 1


@pytest.mark.parametrize(
    ("target", "dtype", "length", "fires"),
    [
        (CPU, "float32", 256, True),
        (CPU, "float32", 8, False),
        (GPU, "float32", 1024, False),
        (GPU, "float32", 8192, True),
        (HOPPER, "bfloat16", 128, True),
        (HOPPER, "bfloat16", 8, False),
    ],
)
def test_it_fires_where_it_pays(target, dtype, length, fires):
    q, k, v, u = (af.placeholder({"H": 16, time: length, "D": 64}, dtype) for time in "TSST")
    y = af.attention(q, k, v, "D", "S")
    assert optimise([y, *af.grad(y, [q, k, v], u)], Context(target)).rewrites[PASS] == fires


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")
def test_oclgrind_finds_nothing(tmp_path):
    script = f"""
        import runpy
        import axfuse as af
        from axfuse.passes.rewrites import fuse_attention, fuse_attention_gradients

        fuse_attention._pays = fuse_attention_gradients._pays = lambda *sizes: True
        tests = runpy.run_path({__file__!r})
        cases = [tests["shapes_and_layouts"]("float32")[n] for n in (1, 5)]
        tests["compare_with_unfused"](cases, af.device().imitating(**{SMALL_GPU}))
        tests["compare_with_unfused"](cases, af.device().imitating(gpu=False, vector_width=4))
    """
    log = tmp_path / "oclgrind.log"
    wrapper = ("oclgrind", "--data-races", "--uniform-writes", "--log", str(log))
    output_of(start_python(script, *wrapper, AXFUSE_CACHE_DIR=tmp_path, AXFUSE_DEVICE="oclgrind"))
    assert not log.read_text()
