"""Products with quantised weights, in each method and each skeleton."""

import re

import numpy as np
import pytest
from compiling import WINDOW, Leaves, check, planned, values, with_portable_dots
from marks import one_in, slow

import axfuse as af
from axfuse.graph.ops.block_formats import FORMATS
from axfuse.graph.ops.quantized import packed_codes
from axfuse.graph.primitives.elementwise import cast
from axfuse.runtime.build import builder
from axfuse.runtime.proofs import cpu_dots, gpu_dots


def weight(format, rows=37, length=512):
    return af.quantize(values((rows, length)), ("N", "K"), "K", format)


# As NVIDIA's manual lays out the operands of `mma` with bytes.
MMA = """
#ifndef EMULATED
#define EMULATED
#define HAS_multiply_bytes_x16
#define HAS_multiply_bytes_x32
#define multiply_bytes_x32(a, more, b, sums) emulated(more, b.y, emulated(a, b.x, sums, registers), registers)
#define multiply_bytes_x16(a, b, sums) emulated(a, b, sums, registers)
static int4 emulated(uint2 a, uint b, int4 sums, local uint *registers) {
    const int me = get_local_id(0), first = me - me % 32, lane = me % 32;
    barrier(CLK_LOCAL_MEM_FENCE);
    vstore3((uint3)(a, b), me, registers);
    barrier(CLK_LOCAL_MEM_FENCE);
    int d[4] = {sums.x, sums.y, sums.z, sums.w};
    for (int n = 0; n < 64; n++) {
        const int i = lane / 4 + n / 32 * 8, j = lane % 4 * 2 + n / 16 % 2, k = n % 16;
        d[n / 16] += ((local uchar *)registers)[((first + i % 8 * 4 + k / 4) * 3 + i / 8) * 4 + k % 4]
            * ((local char *)registers)[((first + j * 4 + k / 4) * 3 + 2) * 4 + k % 4];
    }
    return vload4(0, d);
}
#endif
"""


def emulate_mma(monkeypatch):
    def with_emulation(kernel):
        source = re.sub(r"const int me = .* warp = ", r"local uint registers[3 * 512];\n\g<0>", kernel.source)
        return kernel._replace(source=MMA + source) if source != kernel.source else kernel

    build = builder.build
    monkeypatch.setattr(builder, "build", lambda kernels, device: build(list(map(with_emulation, kernels)), device))


@pytest.fixture(params=["own", "quads", "pairs", "narrow", "khr", slow("dp4a"), slow("mma")])
def each_method(request, device, gpu_skeleton):
    """The instructions that the host lacks run in their portable form, or are emulated."""
    if request.param in ("khr", "dp4a", "mma"):
        if request.param == "mma" and device.target.byte_dots != "mma":
            emulate_mma(request.getfixturevalue("monkeypatch"))
        other = gpu_skeleton.imitating(byte_dots=request.param)
        other.proven.add("byte_dots")
        return other
    if request.param == "own":
        return device
    if device.target.gpu:
        pytest.skip("these methods need a CPU")
    if request.param == "narrow":
        return device.imitating(integer_dots="", vector_width=4)
    return with_portable_dots(device, 16 if request.param == "quads" else 8, integer_dots=request.param)


def integers(shape, dtype, seed=0):
    limits = np.iinfo(dtype)
    array = np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape).astype(dtype)
    array[0] = limits.min or limits.max
    return array


@pytest.mark.parametrize("format", one_in(3, list(FORMATS)))
def test_float_products_round_nothing(format, each_skeleton):
    make, w = Leaves(), weight(format)
    check([af.relu(af.dot(make.data(M=m, K=512), w, "K") + make.weight(N=37)) for m in (1, 23)], each_skeleton)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("format", one_in(2, ["q4_0", "q6_k", "q8_0", "q4_k"]))
def test_one_program_serves_few_rows_and_many(format, precision, device):
    x, w = af.placeholder({"N": None, "T": None, "K": 512}), weight(format, rows=70).rename(N="O")
    y = af.relu(af.dot(x, w, "K"))
    f = af.executor(y, x, precision=precision, device=device)
    for shape in (2, 2), (2, 4), (3, 3), (2, 0), (2, 35), (3, 2):
        data = values((*shape, 512))
        np.testing.assert_allclose(f(data), af.reference(y, x)(data), atol=1e-4 if precision == "fp32" else 0.3)
    assert f.compilations == 1


@pytest.mark.parametrize("format", one_in(4, ["q4_0", "q6_k", "q5_1", "q8_0", "q4_k", "q4_1", "q5_0", "q5_k"]))
def test_int8_rounds_the_other_operand_in_blocks(format, each_method):
    x, w = af.placeholder({"M": None, "K": 512}), weight(format)
    f = af.executor(af.dot(x, w, "K"), x, precision="int8", device=each_method)
    for rows in (1, 53):
        data = values((rows, 16, 32))
        data[0, 1] = 0
        step = np.maximum(np.abs(data).max(-1, keepdims=True) / 127, 1e-30)
        seen = np.rint(data / step) * step if each_method.target.integer_dots or each_method.target.byte_dots else data
        in_shorts = format == "q8_0" and each_method.target.integer_dots == "pairs" and not each_method.target.gpu
        if in_shorts:
            step = np.abs(data).max((1, 2), keepdims=True) / 32767
            seen = np.rint(data / step) * step
        wanted = seen.reshape(rows, -1) @ af.reference(w)().T
        assert np.abs(f(data.reshape(rows, -1)) - wanted).mean() < 1e-4


def test_int8_keeps_a_nan_in_its_row(each_method):
    x, data = af.placeholder({"M": 2, "K": 512}), values((2, 512))
    data[1, 70] = np.nan
    found = af.executor(af.dot(x, weight("q4_0"), "K"), x, precision="int8", device=each_method)(data)
    assert np.isfinite(found[0]).all() and np.isnan(found[1]).all()


@pytest.mark.parametrize(
    "left, right", [("uint8", "int8"), slow("uint8", "uint8"), slow("int8", "int8"), slow("int8", "uint8")]
)
def test_integer_products_are_exact(left, right, each_method):
    a, b, zeros = integers((29, 75), left), integers((21, 75), right, 1), integers(21, right, 2)
    x, zero = af.placeholder({"M": None, "K": 75}, left), af.placeholder({}, left)
    w = cast(af.constant(b, ("N", "K"), right), "int32") - cast(af.constant(zeros, "N", right), "int32")
    y = af.dot(cast(x, "int32") - cast(zero, "int32"), w, "K")
    f = af.executor(y, x, zero, device=each_method)
    for rows in (1, 29):
        wanted = (a[:rows].astype(int) - 3) @ (b.astype(int) - zeros[:, None]).T
        np.testing.assert_array_equal(f(a[:rows], np.array(3, left)), wanted)


@pytest.mark.parametrize("columns", [slow(128), 96, slow(160)])
def test_a_tile_of_several_panels(columns, device):
    wide = device.imitating(vector_width=16, vector_registers=32)
    make, codes = Leaves(), af.constant(integers((columns, 75), "int8"), ("N", "K"), "int8")
    data = cast(make.given(integers((29, 75), "uint8"), "M", "K"), "int32") - 3
    exact = af.dot(data, cast(codes, "int32") - af.iota({"N": columns}, "N") % 3, "K")
    x = make.data(M=29, K=256)
    floats = af.relu(af.dot(x, weight("q5_k", columns, 256), "K") + make.weight(N=columns))
    check([exact, floats], wide)

    y, whole = af.dot(x, weight("q6_k", columns, 256), "K"), np.sign(values((29, 256)))
    found = af.executor(y, x, precision="int8", device=wide)(whole)
    np.testing.assert_allclose(found, af.reference(y, x)(whole), atol=1e-3)


def dequantised(codes, zero, scale):
    return cast(cast(codes, "int32") - zero, "float32") * scale


def test_a_convolution_of_dequantised_values_runs_in_integers(each_skeleton):
    make = Leaves()
    x = dequantised(make.given(integers((2, 48, 9, 7), "uint8"), "N", "C", "H", "W") ^ 5, 121, 0.01)
    codes = af.constant(integers((21, 48, 3, 3), "int8"), ("K", "C", "R", "S"), "int8")
    w = dequantised(codes, 0, af.constant(values((21,)) / 99, "K"))
    y = af.relu(af.conv(x, w, "C", WINDOW, pad=1) + make.weight(K=21))
    if each_skeleton.target.integer_dots and not each_skeleton.target.gpu:
        assert planned(y, target=each_skeleton.target).rewrites["pack_weights"]
    check([y, x + 1], each_skeleton)


# Channels, taps, and what else the convolution is given
FEW_CHANNELS = [
    (3, 7, {"stride": 2, "pad": 3}),
    (24, 3, {"pad": 1}),
    slow(5, 3, {}),
    slow(18, 5, {"stride": 3, "pad": 4}),
    slow(10, 3, {"pad": 2, "dilation": {"H": 2}}),
]


@pytest.mark.parametrize("channels, taps, geometry", FEW_CHANNELS)
def test_a_window_of_few_channels_runs_in_integers(channels, taps, geometry, device):
    if device.target.gpu:
        pytest.skip("this layout is for a CPU")
    quads = with_portable_dots(device, integer_dots="quads")
    given = af.placeholder({"N": 2, "C": channels, "H": 9, "W": None}, "uint8")
    codes = af.constant(integers((21, channels, taps, taps), "int8"), ("K", "C", "R", "S"), "int8")
    y = af.conv(dequantised(given, 121, 0.5), dequantised(codes, 3, 0.25), "C", WINDOW, **geometry)
    f = af.executor(y, given, device=quads)
    for width in (13, 20):
        data = integers((2, channels, 9, width), "uint8")
        assert any("contract_8bit" in kernel.source for kernel in f.plan_for(data).kernels)
        np.testing.assert_array_equal(f(data), af.reference(y, given)(data))


def test_a_run_is_not_padded_with_a_zero_point_that_is_no_byte(device):
    if device.target.gpu:
        pytest.skip("this layout is for a CPU")
    x = cast(Leaves().given(integers((3, 9, 40), "uint8"), "C", "H", "W"), "int32") - 300
    w = cast(af.constant(integers((20, 3, 7, 7), "int8"), ("K", "C", "R", "S"), "int8"), "int32")
    check(af.conv(x[{"W": slice(0, 12)}], w, "C", WINDOW), with_portable_dots(device, integer_dots="quads"))


@pytest.mark.parametrize("bits, block", [(4, 32), slow(4, 16), slow(2, 64), slow(8, 128), slow(4, 8)])
def test_weights_spelt_as_codes_and_scales(bits, block, each_skeleton):
    data = af.constant(integers((19, 128 * bits // 8), "uint8"), ("N", "K"), "uint8")
    scales = af.constant(values((19, 128 // block)), ("N", "B"))
    spread = af.merge(af.broadcast(scales, {"N": 19, "B": 128 // block, "I": block}), ("B", "I"), "K")
    w = dequantised(packed_codes(data, bits, 128), 2 ** (bits - 1), spread)
    check(af.dot(Leaves().data(M=3, K=128), w, "K"), each_skeleton)


@pytest.mark.parametrize("format", ["q5_0", slow("q4_k")])
def test_lookups_and_gradients_read_the_packed_weights(format, each_skeleton):
    make, w = Leaves(), weight(format)
    x, rows = make.data(M=9, K=512), make.given(np.array([36, 0, 17], np.int32), "T")
    y = af.dot(x, w, "K")
    check([y, af.grad(af.sum(y * y, ("M", "N")), x), af.take(w, rows, "N")], each_skeleton)


def test_weights_take_their_own_size_on_the_device(each_skeleton):
    x, w = af.placeholder({"M": 2, "K": 1024}), weight("q4_0", 256, 1024)
    plan = af.executor(af.dot(x, w, "K"), x, device=each_skeleton).plan
    assert plan.peak_bytes < 1.5 * 256 * 1024 * 18 / 32


def test_integer_dots_that_fail_their_trial_are_not_used(device, monkeypatch, cache_folder):
    monkeypatch.setattr(cpu_dots.sys, "executable", "false")
    other, x = device.imitating(gpu=False, integer_dots="quads"), af.placeholder({"K": 512})
    with pytest.warns(UserWarning, match="failed their trial"):
        f = af.executor(af.dot(x, weight("q4_0"), "K"), x, precision="int8", device=other)
    assert not other.target.integer_dots
    np.testing.assert_allclose(f(values((512,))), af.reference(weight("q4_0"))() @ values((512,)), atol=1e-4)


def test_the_devices_own_dots_pass_their_trial(device):
    own = device.imitating()
    cpu_dots.prove_dots(own, "integer_dots")
    cpu_dots.prove_dots(own, "bfloat16_dots")
    assert own.target == device.target and cpu_dots.multiplies_integers(own)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", slow("float16")])
def test_a_single_row_streams_float_weights_in_their_own_type(dtype, device):
    make = Leaves()
    y = af.dot(make.data(M=1, K=300), make.weight(dtype, K=300, N=250).astype("float32"), "K")
    y = af.relu(y + make.weight(N=250))
    assert planned(y).rewrites["pack_floats"] == 1
    check(y, device)


@pytest.mark.slow
def test_weights_of_a_reduced_range_do_not_saturate_nor_lend_their_program_to_others(each_method):
    x, data = af.placeholder({"M": 7, "K": 64}, "int8"), integers((7, 64), "int8")
    data[1] = 127
    for most in (64, 65):
        weights = integers((17, 64), "int8", 1).clip(-most, most)
        weights[1] = most
        y = af.dot(cast(x, "int32"), cast(af.constant(weights, ("N", "K"), "int8"), "int32"), "K")
        np.testing.assert_array_equal(af.executor(y, x, device=each_method)(data), data.astype(int) @ weights.T)


def test_only_weights_that_cannot_overflow_add_their_pairs_in_shorts(each_method):
    x, weights = af.placeholder({"M": 9, "K": 160}, "uint8"), integers((40, 160), "int8", 1) // 8
    weights[3, 32:40], weights[5, 64:72], weights[20, 96:104], weights[21, 128:136] = 32, -32, 33, -33
    y = af.dot(cast(x, "int32"), cast(af.constant(weights, ("N", "K"), "int8"), "int32"), "K")
    data = integers((9, 160), "uint8")
    np.testing.assert_array_equal(af.executor(y, x, device=each_method)(data), data.astype(int) @ weights.T)


@pytest.mark.parametrize("dtype, zero", [("int8", 128), slow("uint8", -7), slow("uint8", 300)])
def test_padding_is_zero_even_if_no_code_stands_for_that(dtype, zero, device):
    x = dequantised(Leaves().given(integers((16, 4, 4), dtype), "C", "H", "W"), zero, 0.01)
    w = dequantised(af.constant(integers((5, 16, 3, 3), "int8") // 2, ("K", "C", "R", "S"), "int8"), 0, 0.01)
    check(af.conv(x, w, "C", WINDOW, pad=1), device)


@pytest.mark.parametrize("terms, zero", [(64, -(2**20)), slow(40_000, 0)])
def test_a_float_sum_of_codes_may_pass_32_bits(terms, zero, device):
    x, codes = af.placeholder({"K": terms}, "uint8"), np.full((2, terms), 255, np.uint8)
    y = af.dot(dequantised(x, zero, 1), dequantised(af.constant(codes, ("N", "K"), "uint8"), 0, 1), "K")
    np.testing.assert_allclose(af.executor(y, x, device=device)(codes[0]), terms * 255.0 * (255 - zero), rtol=1e-3)


def test_a_product_with_a_fixed_operand_runs_only_after_that_has_changed(each_skeleton):
    x, table = af.placeholder({"T": 3, "N": 37}), af.variable(values((3, 64)), ("T", "K"))
    y = x * af.dot(table, weight("q4_0", 37, 64), "K")
    f, data = af.executor(y, x, device=each_skeleton), values((3, 37))
    assert not any("contract" in kernel.name for kernel in f.plan.kernels)
    for _ in range(2):
        np.testing.assert_allclose(f(data), af.reference(y, x)(data), rtol=1e-4, atol=1e-4)
        table.assign(table.numpy()[::-1] * 2)


def test_an_infinity_keeps_its_sign_past_weights_with_a_shift(each_skeleton):
    x, data = af.placeholder({"K": 64}), values((64,))
    y, data[3] = af.dot(x, weight("q4_1", 17, 64), "K"), np.inf
    np.testing.assert_array_equal(af.executor(y, x, device=each_skeleton)(data), af.reference(y, x)(data))


def test_a_gpus_dots_prove_themselves(gpu_skeleton, monkeypatch):
    kind = gpu_skeleton.target.byte_dots or "khr"
    gpu_dots.prove_byte_dots(sound := gpu_skeleton.imitating(byte_dots=kind))
    assert sound.target.byte_dots == kind

    monkeypatch.setattr(gpu_dots, "_failure", lambda device: "it failed.")
    with pytest.warns(UserWarning, match="are not used"):
        gpu_dots.prove_byte_dots(faulty := gpu_skeleton.imitating(byte_dots="mma"))
    assert not faulty.target.byte_dots


@pytest.mark.parametrize("precision, error", [("fp32", 1e-5), slow("int8", 0.02)])
def test_a_gpu_takes_a_single_rows_norm_inside_its_product(precision, error, gpu_skeleton):
    x, data = af.placeholder({"M": 1, "K": 2080}), values((1, 2080)) * 3
    y = af.dot(af.rms_norm(x, "K", 2.0, af.constant(values((2080,)), "K")), weight("q5_1", 150, 2080), "K")
    f = af.executor(y, x, precision=precision, device=gpu_skeleton.imitating(byte_dots="khr"))
    wanted = af.reference(y, x)(data)
    assert len(f.plan.kernels) == 1 and np.linalg.norm(f(data) - wanted) < error * np.linalg.norm(wanted)


@pytest.mark.parametrize(("format", "columns"), [("q8_0", 215), slow("q4_k", 208), slow("q5_1", 100), slow("q6_k", 33)])
def test_a_single_rows_streams_need_not_share_the_panels_evenly(format, columns, device):
    device = device.imitating(streams_unaided=bool(columns % 2))
    make, w = Leaves(), weight(format, columns)
    x = make.data(M=1, K=512)
    y, data = af.dot(x, w, "K") + make.weight(N=columns), values((1, 512))
    check(y, device)
    rounded = af.executor(y, x, precision="int8", device=device)(data)
    assert np.abs(rounded - af.reference(y, x)(data)).max() < 0.02 * np.abs(rounded).max()
