"""Attention as one kernel: where the pass fires, and that nothing changes but the memory."""

import shutil
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from compiling import CPU, GPU, Leaves, as_graph, output_of, planned, start_python, values, with_portable_dots
from fuzz.checks import poisoned_memory
from marks import slow

import axfuse as af
from axfuse.passes.context import Context
from axfuse.passes.pipeline import optimise
from axfuse.passes.rewrites import fuse_attention

SMALL_GPU = {"gpu": True, "units": 8, "max_group": 256, "local_bytes": 32768}
HOPPER = replace(GPU, units=132, local_bytes=49152, cuda_capability=90, tensor_cores="mma")


@pytest.fixture
def eager(monkeypatch):
    """The pass fires also where it would not pay."""
    monkeypatch.setattr(fuse_attention, "_pays", lambda *sizes: True)


def operands(new, dtype="float32", rows=20, keys=70, features=8, columns=8, **batch):
    q, k = new.data(dtype, **batch, T=rows, D=features), new.data(dtype, **batch, S=keys, D=features)
    return q * 4, k, new.data(dtype, **batch, S=keys, E=columns)


def by_hand(q, k, v, change=lambda scores: scores, weigh=lambda weights: weights):
    return af.dot(weigh(af.softmax(change(af.dot(q, k, "D")), "S")), v, "S")


def without_nan(weights):
    return af.where(af.isnan(weights), 0, weights)


def shapes_and_layouts(dtype):
    new = Leaves()
    mask, bias = new.given(values((33, 130)) > 0, "T", "S"), new.data(dtype, S=70)
    grouped = new.data(dtype, B=2, T=9, G=3, D=16), new.data(dtype, S=40, B=2, D=16), new.data(dtype, B=2, S=40, D=16)
    sideways = new.data(dtype, D=24, T=40), new.data(dtype, D=24, S=72), new.data(dtype, E=40, S=72)
    image = new.data(dtype, T=5, D=4), new.data(dtype, Y=5, X=7, D=4), new.data(dtype, X=7, Y=5, E=6)
    (q, k, v), table = operands(new, dtype), new.data(dtype, S=70, R=3)
    return [
        af.attention(*operands(new, dtype, 64, 128, 64, 64, B=2), "D", "S"),
        af.attention(*operands(new, dtype, 33, 130, 5, 3, B=2), "D", "S", mask),
        af.attention(*operands(new, dtype, 70, 3, 100, 136), "D", "S"),
        af.attention(*grouped, "D", "S"),
        af.attention(*sideways, "D", "S"),
        af.attention(*image, "D", ("Y", "X")),
        af.relu(by_hand(*operands(new, dtype), lambda scores: scores + bias) + new.data(dtype, E=8)),
        by_hand(*operands(new, dtype), lambda scores: af.tanh(scores) * scores),
        af.dot(v, af.softmax(af.dot(k, q, "D"), "S"), "S"),
        by_hand(*operands(new, dtype), lambda scores: scores + af.dot(new.data(dtype, T=20, R=3), table, "R")),
    ]


def special_values(dtype):
    """The rows are: all masked, masked for whole tiles, masked at the end, NaN, infinite, and hugely negative."""
    new, added = Leaves(), np.zeros((8, 150), dtype)
    added[0], added[1, :140], added[2, 3:] = -np.inf, -np.inf, -np.inf
    added[3, 2], added[4, 80], added[5, :70] = np.nan, np.inf, ml_dtypes.finfo(dtype).min
    mask, spoilt = new.given(added, "T", "S"), values((150, 8), dtype)
    spoilt[5, 1] = np.nan

    def fresh():
        return *operands(new, dtype, rows=8, keys=150)[:2], new.given(spoilt, "S", "E")

    return [
        af.attention(*fresh(), "D", "S", mask),
        by_hand(*fresh(), lambda scores: scores + mask),
        by_hand(*fresh(), lambda scores: scores + mask, without_nan),
    ]


def compare_with_unfused(outputs, device):
    feeds = as_graph(outputs).feeds
    with poisoned_memory(), af.executor(outputs, *feeds, device=device, disable="fuse_decoding") as fused:
        assert fused.plan.rewrites["fuse_attention"] == len(outputs)
        results = fused(*feeds.values())
    for result, wanted in zip(results, af.reference(outputs, *feeds)(*feeds.values()), strict=True):
        tolerance = {"float32": 2e-5, "float16": 8e-3, "bfloat16": 6e-2}[str(result.dtype)]
        np.testing.assert_allclose(result.astype(np.float64), wanted, rtol=0, atol=tolerance)


def masked_rows(dtype):
    return special_values(dtype)[:1]


@pytest.mark.parametrize(
    ("cases", "dtype"),
    [
        (masked_rows, "float32"),
        *(slow(cases, dtype) for cases in (shapes_and_layouts, special_values) for dtype in ("float32", "float16")),
    ],
)
def test_results(cases, dtype, device, eager):
    compare_with_unfused(cases(dtype), device if device.target.gpu else device.imitating(**SMALL_GPU))


@pytest.mark.parametrize(("width", "dtype"), [(4, "float32"), slow(8, "float16"), slow(16, "float32")])
def test_results_on_a_cpu(width, dtype, device, eager):
    if not device.is_cpu:
        pytest.skip("these kernels are for a CPU")
    outputs = [*shapes_and_layouts(dtype), *special_values(dtype)]
    enough = [y for y in outputs if y.axes["T"].length >= width]
    compare_with_unfused(enough, device.imitating(gpu=False, vector_width=width, vector_registers=max(2 * width, 16)))


@pytest.mark.parametrize(("width", "portable"), [(4, True), slow(16, True), slow(16, False)])
def test_a_cpu_multiplies_bfloat16_in_pairs(width, portable, device, eager):
    if device.target.gpu or not (portable or device.target.bfloat16_dots == "pairs"):
        pytest.skip("this device has no such instructions")
    device = with_portable_dots(device, width, bfloat16_dots="pairs") if portable else device
    outputs = [y for y in (*shapes_and_layouts("bfloat16"), *special_values("bfloat16")) if y.axes["T"].length >= width]
    assert "dot_bfloat16_pairs" in planned(outputs[0], target=device.target).kernels[-1].source
    compare_with_unfused(outputs, device)


@pytest.mark.parametrize("low", [-np.inf, np.finfo("float32").min])
def test_a_cpu_skips_what_an_added_mask_hides_only_where_that_changes_nothing(low, device, eager):
    q, k, v, mask = map(af.placeholder, ({"T": 40, "D": 8}, {"S": 90, "D": 8}, {"S": 90, "E": 8}, {"T": 40, "S": 90}))
    y = by_hand(q, k, v, lambda scores: scores / 2 + mask)
    f, plain = (af.executor(y, q, k, v, mask, device=device, disable=x) for x in ((), "fuse_attention"))
    ahead = np.arange(90) - np.arange(40)[:, None]
    spoilers = [(0, 0, 1), (0, 3, np.nan), (0, 39, 3e38), (1, 80, np.inf), (1, 2, 3e38), (2, 89, np.nan), (3, 17, low)]
    for operand, line, value in spoilers:
        arrays = [values(x.shape, seed=seed) for seed, x in enumerate((q, k, v))]
        arrays.append(np.where((ahead < 10) | (ahead > 30), low, 0).astype("float32"))
        arrays[operand][line, : 1 if operand < 3 else None] = value
        np.testing.assert_allclose(f(*arrays), plain(*arrays), atol=2e-5)


def test_a_cpu_shares_out_any_number_of_queries(device, eager):
    q, (_, k, v) = af.placeholder({"T": None, "D": 8}), operands(Leaves())
    y, others = af.attention(q, k, v, "D", "S"), as_graph([k, v]).feeds
    f, reference = af.executor(y, q, *others, device=device), af.reference(y, q, *others)
    for rows in (16, 17, 33, 49, 64, 65, 81, 97, 129, 145):
        arrays = values((rows, 8)), *others.values()
        np.testing.assert_allclose(f(*arrays), reference(*arrays), atol=2e-5)


def test_a_bias_that_is_looked_up_for_each_score_at_any_length(device, eager):
    q, (_, k, v) = af.placeholder({"T": None, "D": 8}), operands(Leaves())
    buckets, table = af.placeholder({"T": None, "S": 70}, "int64"), af.constant(values((32,)), "B")
    y = by_hand(q, k, v, lambda scores: scores + af.take(table, abs(buckets) - 1, "B"))
    inputs, others = (q, buckets), as_graph([k, v]).feeds
    f, reference = af.executor(y, *inputs, *others, device=device), af.reference(y, *inputs, *others)
    for rows in (33, 16, 15, 3, 17):
        arrays = values((rows, 8)), np.random.default_rng(0).integers(1, 33, (rows, 70)), *others.values()
        np.testing.assert_allclose(f(*arrays), reference(*arrays), atol=2e-5)
    arrays[1][11, 40] = 0
    with pytest.raises(af.Error, match="index -1 is out of range"):
        f(*arrays)


def test_a_cpu_copies_values_that_would_crowd_its_cache(device, eager):
    new = Leaves()
    q, k, v = new.data(T=20, H=8, D=8), new.data(S=203, H=8, D=8), new.data(S=203, H=8, E=64)
    compare_with_unfused([af.attention(q, k, v, "D", "S")], device)


def test_a_weak_device_gets_a_smaller_tile(device, eager):
    weak = device.imitating(gpu=True, max_group=32, local_bytes=16384, tensor_cores="")
    compare_with_unfused(shapes_and_layouts("float32")[:3], weak)


@pytest.mark.parametrize(("dtype", "target"), [("float32", GPU), ("float16", HOPPER)])
def test_every_stage_keeps_the_values(dtype, target, eager):
    outputs = [*shapes_and_layouts(dtype), *special_values(dtype)]
    rewrites = planned(outputs, target=target).rewrites
    assert rewrites["fuse_attention"] + rewrites["fuse_decoding"] == len(outputs)


def test_one_kernel_with_its_epilogue_and_no_scores():
    q, k, v = (Leaves().data("float16", H=2, **{name: 256}, D=16) for name in "TSS")
    plan = planned(af.relu(af.attention(q, k, v, "D", "S")), target=HOPPER)
    assert len(plan.kernels) == 1 and "mma.sync" in plan.kernels[0].source
    assert not plan.slots and not plan.prepared


def test_what_is_left_alone(eager):
    q, k, v = operands(Leaves(), rows=12, keys=12)
    scores = af.dot(q, k, "D")
    weights = af.softmax(scores, "S")
    result = af.dot(weights, v, "S")
    others = [
        [result, weights],
        [result, af.sum(scores, "T")],
        [result, *af.grad(af.sum(result * result, ("T", "E")), [k])],
        [af.dot(af.softmax(scores, "T"), v, "S")],
        [af.dot(af.softmax(scores, ("T", "S")), v, "S")],
        [af.dot(weights[{"S": slice(6)}], v[{"S": slice(6)}], "S")],
        [af.dot(weights * weights, v, "S")],
        [by_hand(q, k, v, lambda scores: scores - af.mean(scores, "T"))],
        [by_hand(q, k, v, lambda scores: scores + scores.rename(T="S", S="T"))],
    ]
    assert [planned(outputs, target=GPU).rewrites["fuse_attention"] for outputs in others] == [0] * len(others)
    assert planned(result, target=GPU).rewrites["fuse_attention"] == 1


@pytest.mark.parametrize(
    ("dtype", "precision", "heads", "rows", "keys", "features", "fires"),
    [
        ("float16", "fp32", 384, 128, 128, 64, True),
        ("float32", "fp32", 384, 128, 128, 64, True),
        ("float32", "bf16", 384, 128, 128, 64, True),
        ("float32", "tf32", 384, 128, 128, 64, False),  # it would give the tensor cores up
        ("float32", "tf32", 16, 8192, 8192, 64, True),
        ("float32", "fp32", 384, 128, 128, 128, False),
        ("float32", "fp32", 32, 2048, 2048, 128, True),
        ("float16", "fp32", 4, 64, 4096, 64, False),  # most of the device would idle
        ("float32", "fp32", 9, 1024, 1024, 64, False),
        ("float32", "fp32", 1, 32768, 32768, 64, True),
    ],
)
def test_it_fires_where_it_pays(dtype, precision, heads, rows, keys, features, fires):
    q, k = (af.placeholder({"H": heads, name: n, "D": features}, dtype) for name, n in (("T", rows), ("S", keys)))
    optimised = optimise([af.attention(q, k, k, "D", "S")], Context(HOPPER, precision))
    assert optimised.rewrites["fuse_attention"] == fires


@pytest.mark.parametrize(
    ("heads", "rows", "keys", "features", "fires"),
    [
        (12, 128, 128, 64, True),
        (12, 7, 128, 64, False),  # the queries do not fill a vector
        (12, 128, 8, 64, False),
        (1, 8, 8192, 64, False),  # a core would idle
        (1, 128, 128, 4096, False),  # too much for the stack
    ],
)
def test_it_fires_where_it_pays_on_a_cpu(heads, rows, keys, features, fires):
    q, k = (af.placeholder({"H": heads, name: n, "D": features}) for name, n in (("T", rows), ("S", keys)))
    assert optimise([af.attention(q, k, k, "D", "S")], Context(CPU)).rewrites["fuse_attention"] == fires


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")
def test_oclgrind_finds_nothing(tmp_path):
    script = f"""
        import runpy
        import axfuse as af
        from axfuse.passes.rewrites import fuse_attention

        fuse_attention._pays = lambda *sizes: True
        tests = runpy.run_path({__file__!r})
        outputs = tests["shapes_and_layouts"]("float32")
        tests["compare_with_unfused"]([outputs[n] for n in (1, 2, 5)], af.device().imitating(**{SMALL_GPU}))
        tests["compare_with_unfused"]([outputs[n] for n in (1, 5)], af.device().imitating(gpu=False, vector_width=4))
    """
    log = tmp_path / "oclgrind.log"
    wrapper = ("oclgrind", "--data-races", "--uniform-writes", "--log", str(log))
    output_of(start_python(script, *wrapper, AXFUSE_CACHE_DIR=tmp_path, AXFUSE_DEVICE="oclgrind"))
    assert not log.read_text()
