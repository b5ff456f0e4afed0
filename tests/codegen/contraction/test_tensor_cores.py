"""The tensor-core paths, at awkward sizes. Running them needs an NVIDIA GPU; writing their kernels does not."""

from dataclasses import replace

import numpy as np
import pytest

import axfuse as af
from axfuse.codegen.compilation import Compilation
from axfuse.graph.binding import BoundGraph
from axfuse.passes.context import Context
from axfuse.passes.target import Target
from axfuse.passes.tiling import choice
from axfuse.passes.tiling.bulk_tiles import BULK_TILES
from axfuse.passes.tiling.gpu_tiles import TensorTile
from axfuse.runtime.proofs import tensor_cores

TYPES = [("float16", "fp32"), ("bfloat16", "fp32"), ("float32", "tf32"), ("float32", "fp16"), ("float32", "bf16")]
HOPPER = Target(gpu=True, units=132, max_group=1024, local_bytes=49152, cuda_capability=90, tensor_cores="bulk")
WINDOW = {"H": "R", "W": "S"}


def products(dtype):
    """Each way for the operands to lie, with and without whole vectors, and a sum long enough to be split."""
    for orders, m, n, k in [
        ("MK NK", 200, 136, 328),
        ("MK KN", 67, 192, 64),
        ("KM KN", 136, 64, 9001),
        ("KM NK", 131, 37, 53),
        ("BMK BKN", 9, 2, 8),
        ("BMK BKN", 300, 324, 116),
        ("MK NK", 150, 58, 190),
    ]:
        lengths = {"B": 3, "M": m, "N": n, "K": k}
        a, b = (af.placeholder({name: lengths[name] for name in order}, dtype) for order in orders.split())
        yield [af.dot(a, b, "K")], [a, b]


def convolutions(dtype):
    for order, channels, filters, options in [
        ("NHWC", 64, 72, {"pad": 1}),
        ("NHWC", 24, 64, {"pad": 1, "stride": 2}),
        ("NHWC", 16, 24, {"pad": 1}),
        ("NCHW", 3, 17, {"pad": 2, "dilation": 2}),
    ]:
        lengths = {"N": 3, "H": 13, "W": 11, "C": channels}
        x = af.placeholder({name: lengths[name] for name in order}, dtype)
        values = np.random.default_rng(0).integers(-1, 2, (filters, channels, 3, 3))
        w, b = af.variable(values, tuple("KCRS"), dtype=dtype), af.placeholder({"K": filters}, dtype)
        y = af.conv(x, w, "C", WINDOW, **options) + b
        delta = af.placeholder(y.axes, dtype)
        yield [af.relu(y), *af.grad(y, [x, w, b], delta)], [x, b, delta]


def filter_gradients(dtype):
    """Slices of several images, tiles of several taps, and biases beside few rows and beside many."""
    for lengths, filters, size, options in [
        ({"N": 16, "H": 6, "W": 10, "C": 64}, 128, 3, {"pad": 1}),
        ({"N": 7, "H": 8, "W": 8, "C": 128}, 328, 3, {"pad": 1, "stride": 2}),
        ({"N": 4, "H": 10, "W": 6, "C": 192}, 64, 3, {}),
        ({"N": 9, "H": 16, "W": 20, "C": 136}, 192, 1, {}),
    ]:
        x = af.placeholder(lengths, dtype)
        w = af.full({"R": size, "S": size, "C": lengths["C"], "K": filters}, 0, dtype)
        b = af.full({"K": filters}, 0, dtype)
        y = af.conv(x, w, "C", WINDOW, **options) + b
        delta = af.placeholder({name: y.axes[name].length for name in "NHWK"}, dtype)
        yield af.grad(y, [w, b], delta), [x, delta]


def together(cases):
    outputs, inputs = zip(*cases)
    return [y for each in outputs for y in each], [x for each in inputs for x in each]


def epilogues(dtype):
    """More tiles than the device has units, with reads along the rows and the columns, and results of two types."""
    for m, n, k, order in [
        (9000, 328, 136, "NK"),
        (2100, 1001, 72, "NK"),
        (36000, 40, 24, "NK"),
        (9000, 264, 40, "KN"),
    ]:
        a, b = (af.placeholder({x: {"M": m, "N": n, "K": k}[x] for x in names}, dtype) for names in ("MK", order))
        bias, scale, residual = (af.placeholder(axes, dtype) for axes in ({"N": n}, {"M": m}, {"M": m, "N": n}))
        y = af.relu(af.dot(a, b, "K") + bias) * scale + residual
        yield [y, y.astype("float32") * 2, y > 3], [a, b, bias, scale, residual]


def force_bulk_tile(monkeypatch, name):
    ranked = choice.candidates
    monkeypatch.setattr(choice, "candidates", lambda *given: [replace(ranked(*given)[0], bulk=name)])


def check_exact(outputs, inputs, instruction, **options):
    rng = np.random.default_rng(1)
    arrays = [rng.integers(-1, 2, x.shape).astype(x.dtype) for x in inputs]
    f = af.executor(outputs, *inputs, **options)
    assert any(f"{instruction}." in kernel.source for kernel in f.plan.kernels)
    for number, (got, wanted) in enumerate(zip(f(*arrays), af.reference(outputs, *inputs)(*arrays))):
        assert np.array_equal(got, wanted.astype(got.dtype)), f"output {number}"


@pytest.mark.parametrize("cases", [products, convolutions])
@pytest.mark.parametrize(("dtype", "precision"), TYPES)
@pytest.mark.parametrize("instruction", ["mma", "wgmma"])
def test_small_integers_multiply_exactly(device, instruction, dtype, precision, cases):
    if device.target.tensor_cores not in (instruction, "wgmma", "bulk"):
        pytest.skip(f"the device has no {instruction}")
    check_exact(
        *together(cases(dtype)), instruction, device=device.imitating(tensor_cores=instruction), precision=precision
    )


@pytest.mark.parametrize(("dtype", "precision"), [("float16", "fp32"), ("float32", "tf32")])
@pytest.mark.parametrize("name", [tile.name for tile in BULK_TILES])
def test_every_tile_with_bulk_copies_multiplies_exactly(device, monkeypatch, name, dtype, precision):
    if device.target.tensor_cores != "bulk":
        pytest.skip("the device has no bulk copies")
    force_bulk_tile(monkeypatch, name)
    cases = [*products(dtype), *convolutions(dtype), *epilogues(dtype)]
    check_exact(*together(cases), "cp.async.bulk", device=device, precision=precision)


@pytest.mark.parametrize(("m", "n", "k"), [(2048, 2048, 1024), (700, 100, 4000)])
def test_tf32_operands_are_read_as_they_lie(m, n, k):
    a, b = af.placeholder({"M": m, "K": k}), af.placeholder({"K": k, "N": n})
    kernels = Compilation(BoundGraph([af.dot(a, b, "K")], [a, b]), Context(HOPPER, "tf32")).kernels
    assert "cp.async.bulk" in kernels[0].source
    assert {a, b} <= set(kernels[0].arguments)


@pytest.mark.parametrize(("k", "copy"), [(120, "COPY_CHUNK("), (116, "COPY_PIECE("), (58, "COPY_PIECE(")])
def test_rows_of_even_length_are_copied_in_the_background(k, copy):
    a, b = (af.placeholder({name: 512, "K": k}, "float16") for name in "MN")
    ampere = replace(HOPPER, cuda_capability=80, tensor_cores="mma")
    (kernel,) = Compilation(BoundGraph([af.dot(a, b, "K")], [a, b]), Context(ampere)).kernels
    assert f"{copy}destination" in kernel.source
    assert "STORE_CHUNK(destination" not in kernel.source


def test_a_turned_product_shares_its_sum_and_takes_open_rows(device):
    if device.target.tensor_cores != "bulk":
        pytest.skip("the device has no bulk copies")
    a, b = af.placeholder({"M": 70, "K": 1024}), af.placeholder({"K": 1024, "N": 200})
    check_exact([af.dot(a, b, "K")], [a, b], "atom.acq_rel", device=device, precision="tf32")
    rng, a = np.random.default_rng(4), af.placeholder({"M": None, "K": 1024})
    f = af.executor(af.dot(a, b, "K"), a, b, device=device, precision="tf32")
    for rows in (17, 64, 333):
        left, right = rng.integers(-1, 2, (rows, 1024)), rng.integers(-1, 2, b.shape)
        assert np.array_equal(f(left, right), left @ right)


def test_bulk_copies_serve_open_lengths(device):
    """The last convolution has nothing but padding to read where the height is 20."""
    if device.target.tensor_cores != "bulk":
        pytest.skip("the device has no bulk copies")
    rng, x = np.random.default_rng(2), af.placeholder({"N": None, "H": None, "W": None, "C": 64}, "float16")
    w = af.constant(rng.integers(-1, 2, (128, 3, 3, 64)), tuple("KRSC"), "float16")
    outputs = [af.conv(x, w, "C", WINDOW, stride, 2) for stride in (1, 2)]
    outputs += [af.dot(x, w[{"R": 0, "S": 1}], "C"), af.conv(x[{"H": slice(20, None)}], w, "C", WINDOW, 1, 2)]
    f = af.executor(outputs, x, device=device)
    for shape in [(9, 30, 33), (8, 20, 31), (11, 27, 40)]:
        data = rng.integers(-1, 2, (*shape, 64)).astype("float16")
        assert sum("cp.async.bulk" in kernel.source for kernel in f.plan_for(data).kernels) >= 3
        assert all(map(np.array_equal, f(data), af.reference(outputs, x)(data)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_chain_of_long_sums_is_shared_among_work_groups(device, dtype):
    if device.target.tensor_cores != "bulk":
        pytest.skip("the device has no bulk copies")
    rng, x = np.random.default_rng(3), af.placeholder({"M": 70, "C": 2880}, dtype)
    y = x
    for before, after in [(2880, 200), (200, 2880)] * 3:
        weights = rng.integers(-1, 2, (before, after)) * (rng.random((before, after)) < 0.05)
        y = af.clip(af.dot(y, af.constant(weights, ("C", "K"), dtype), "C"), -1, 1).rename(K="C")
    check_exact([y], [x], "atom.acq_rel", device=device)


@pytest.mark.parametrize("name", [tile.name for tile in BULK_TILES])
def test_every_tile_with_bulk_copies_gives_exact_filter_gradients(device, monkeypatch, name):
    if device.target.tensor_cores != "bulk":
        pytest.skip("the device has no bulk copies")
    force_bulk_tile(monkeypatch, name)
    check_exact(*together(filter_gradients("float16")), "cp.async.bulk", device=device)


def test_filter_gradients_and_their_biases_can_use_bulk_copies(monkeypatch):
    force_bulk_tile(monkeypatch, "128x128/2x1")
    kernels = Compilation(BoundGraph(*together(filter_gradients("float16"))), Context(HOPPER)).kernels
    assert ["cp.async.bulk" in x.source for x in kernels if x.groups[0].bias_gradient is not None] == [True] * 4


@pytest.mark.parametrize(("dtype", "precision"), [*TYPES, ("float32", "fp32")])
def test_only_strict_float32_keeps_off_tensor_cores(dtype, precision):
    hopper = Target(gpu=True, units=132, local_bytes=49152, cuda_capability=90, tensor_cores="wgmma")
    plan = Compilation(BoundGraph(*together(products(dtype))), Context(hopper, precision))
    tiles = [group.anchor.op.tile for kernel in plan.kernels for group in kernel.groups if group.anchor is not None]
    assert [isinstance(tile, TensorTile) for tile in tiles] == [(dtype, precision) != ("float32", "fp32")] * 7


def test_a_path_that_fails_its_proof_is_not_used(device, monkeypatch):
    claiming = device.imitating(gpu=True, max_group=256, tensor_cores="bulk")
    if device.target.tensor_cores:
        monkeypatch.setattr(tensor_cores, "_failure", lambda device: "it computed a known product wrongly.")
    a, b = af.placeholder({"M": 5, "K": 7}), af.placeholder({"K": 7, "N": 6})
    with pytest.warns(UserWarning, match="mma is not used") as warned:
        f = af.executor(af.dot(a, b, "K"), a, b, device=claiming, precision="tf32")
    assert len(warned) == 3
    assert f.plan.compiler.context.target == replace(claiming.target, tensor_cores="")
    assert np.array_equal(f(np.ones((5, 7)), np.ones((7, 6))), np.full((5, 6), 7))


def test_the_proof_runs_both_of_hoppers_kernels():
    compiler, _, _ = tensor_cores.known_products(HOPPER)
    sources = [kernel.source for kernel in compiler.compilation.kernels]
    assert sorted("cp.async.bulk" in source for source in sources if "wgmma" in source) == [False] * 2 + [True] * 3


@pytest.mark.parametrize(("dtype", "precision"), [("float16", "fp32"), ("float32", "tf32")])
def test_a_profile_judges_a_product_by_the_limit_of_its_type(device, dtype, precision):
    if not device.target.tensor_cores:
        pytest.skip("the device has no tensor cores")
    a, b = (af.placeholder({name: 2048, "K": 2048}, dtype) for name in "MN")
    f = af.executor(af.dot(a, b, "K"), a, b, device=device, precision=precision)
    profile = f.profile(*[np.ones((2048, 2048), dtype)] * 2)
    [kernel], limit = profile.kernels, profile.tensor_gflops["half" if dtype == "float16" else "TF32"]
    assert kernel.share_of_limit >= kernel.gflops / limit * 0.999
    assert kernel.bound == "memory" or kernel.share_of_limit == pytest.approx(kernel.gflops / limit)
