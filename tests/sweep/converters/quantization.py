"""Rows for quantised ops."""

import math

import ml_dtypes
import numpy as np
import torch
from sweep.onnx_rows import HALVES, by_runtime, evaluated, float32, row
from sweep.operands import FEW_POINTS, Floats, Given, Integers, mask

BYTES, ZERO = {"high": 256, "dtype": "uint8"}, np.uint8(120)
for domain in ("", "com.microsoft."):
    row(
        f"{domain}QuantizeLinear (a, scale, zero)",
        lambda x: ((x * 2).round() + 120).clamp(0, 255).byte(),
        Given([x for x in [*FEW_POINTS, 0.25, 0.75] if not math.isnan(x)]),
        scale=0.5,
        zero=ZERO,
    )
    row(
        f"{domain}DequantizeLinear (b, a, zero)",
        lambda scale, x: (x.double() - 120) * scale,
        "",
        Integers("NC", **BYTES),
        zero=ZERO,
    )
row(
    "t = Cast <to = 1> (a) y0, y1, y2 = DynamicQuantizeLinear (t)",
    lambda x: (torch.tensor([0, 51, 52, 255]), 0.5, 51),
    Given([-25.5, 0, 0.5, 102]),
    orders=0,
)
evaluated("MatMulInteger (a, b, zero, zero)", Integers("NL", **BYTES), Integers("LK", **BYTES), zero=ZERO)
evaluated("ConvInteger (a, b, zero)", Integers("NC44", **BYTES), Integers("KC22", **BYTES), zero=ZERO)
SCALES = {"zero": ZERO, "scale": float32(0.125), "last": float32(8)}
LINEAR = "(a, scale, zero, b, scale, zero, last, zero)"
evaluated(f"QLinearMatMul {LINEAR}", Integers("NL", **BYTES), Integers("LK", **BYTES), **SCALES)
evaluated(f"QLinearConv {LINEAR}", Integers("NC44", **BYTES), Integers("KC22", **BYTES), **SCALES)
evaluated(
    "y0 = Pack <bits = 4> (a) y1 = Unpack <bits = 4> (y0, count)",
    Integers("N6", 16, dtype="uint8"),
    count=6,
    opset=29,
    skip=("open",),
)


# ONNX Runtime's own. The scales are such that no result lies halfway between two codes.

MS = "com.microsoft"
EACH = {"s": float32(0.0137), "t": float32(0.0291), "u": float32(0.0353), "zero": ZERO, "other": np.uint8(99)}
FROM_ONE, FROM_TWO = "(a, s, zero, t, other)", "a, s, zero, b, t, other"


def codes(*axes):
    return [Integers(each, **BYTES) for each in axes]


for op in ("Add", "Mul"):
    by_runtime(f"{MS}.QLinear{op} ({FROM_TWO}, u, zero)", *codes("NC", "C"), **EACH)
for op in ("Sigmoid", "LeakyRelu <alpha = 0.3>"):
    by_runtime(f"{MS}.QLinear{op} {FROM_ONE}", *codes("NL"), **EACH)
for opset in (11, 13):
    text = f"{MS}.QLinearSoftmax <opset = {opset}, axis = 1> (a, s, zero, step, least)"
    by_runtime(text, *codes("N43"), step=float32(1 / 256), least=np.uint8(0), **EACH)
by_runtime(f"{MS}.QLinearWhere (c, {FROM_TWO}, u, zero)", *codes("NC", "NC"), mask("NC"), **EACH)
by_runtime(f"{MS}.QLinearConcat <axis = 1> (u, zero, {FROM_TWO})", *codes("NC", "NK"), **EACH)
for last in (0, 1):
    by_runtime(f"{MS}.QLinearGlobalAveragePool <channels_last = {last}> {FROM_ONE}", *codes("NCHW"), **EACH)
    window = f"channels_last = {last}, kernel_shape = [3, 2], pads = [1, 0, 1, 1]"
    by_runtime(f"{MS}.QLinearAveragePool <{window}> {FROM_ONE}", *codes("N444"), **EACH)
by_runtime(f"{MS}.NhwcMaxPool <kernel_shape = [2, 2], pads = [1, 0, 1, 1]> (a)", *codes("N44C"))
by_runtime(f"{MS}.QLinearConv <channels_last = 1> ({FROM_TWO}, u, zero)", *codes("N44C", "KC22"), **EACH)
by_runtime(
    f"{MS}.QGemm <transB = 1> ({FROM_TWO}, c, u, zero)", *codes("NC", "KC"), Integers("K", 999, 0, "int32"), **EACH
)
by_runtime(f"{MS}.QGemm <alpha = 0.5, transA = 1> ({FROM_TWO})", *codes("CN", "CK"), **EACH)
by_runtime(f"{MS}.MatMulIntegerToFloat (b, c, s, a, zero, d, e)", "K", *codes("NHL", "LK", "K"), "K", **EACH)
by_runtime(f"{MS}.DynamicQuantizeMatMul (a, b, s, zero, c)", "NHL", *codes("LK"), "K", skip=("ties",), **EACH)
by_runtime(
    f'y0, y1, y2 = {MS}.DynamicQuantizeLSTM <hidden_size = 2, direction = "bidirectional"> '
    "(a, b, c, , , , , , scales, zeros, scales, zeros)",
    *("3N4", *codes("248", "228")),
    scales=float32([0.004, 0.005]),
    zeros=np.uint8([120, 130]),
    skip=("ties",),
)

# Weights in blocks


def drawn(*shape, dtype="uint8"):
    return np.random.default_rng(shape).integers(256, size=shape, dtype="uint8").astype(dtype)


def steps(*shape):
    return drawn(*shape, dtype="float64") / 2**12 + 0.01


for bits, block, columns, terms in ((4, 32, 19, 96), (4, 16, 3, 40), (8, 64, 17, 100), (2, 32, 16, 160)):
    blocks, text = (
        -(-terms // block),
        f"{MS}.MatMulNBits <bits = {bits}, block_size = {block}, N = {columns}, K = {terms}>",
    )
    stored = {"w": drawn(columns, blocks, block * bits // 8), "s": steps(columns, blocks) / 2**bits}
    left = Floats(["N", "H", str(terms)])
    by_runtime(f"{text} (a, w, s, , , bias)", left, bias=steps(columns), **stored)
    by_runtime(f"{text} (a, w, s, z)", left, z=drawn(columns, -(-blocks * bits // 8)), **stored)
TWO_BLOCKS = f"{MS}.MatMulNBits <block_size = 16, N = 3, K = 32>", Floats(["N", "32"])
STORED = {"w": drawn(3, 2, 8), "s": steps(6)}
by_runtime(f"{TWO_BLOCKS[0]} (a, w, s, fraction)", TWO_BLOCKS[1], fraction=steps(3, 2) * 100, **STORED)
by_runtime(f"{TWO_BLOCKS[0]} (a, w, s, , groups)", TWO_BLOCKS[1], groups=np.arange(32, dtype="int32") % 2, **STORED)
for kind in (0, 1):
    text = f"{MS}.MatMulBnb4 <quant_type = {kind}, block_size = 16, N = 5, K = 24> (a, w, s)"
    by_runtime(text, Floats(["N", "24"]), w=drawn(60), s=steps(8))

PICKS = Integers("NH", 45, -45)  # some are out of range
for bits in (2, 4, 8):
    text = f"{MS}.GatherBlockQuantized <bits = {bits}, block_size = 16>"
    stored = {"w": drawn(40, 6 * bits), "s": float32(steps(40, 3))}
    by_runtime(f"{text} (w, a, s)", PICKS, **stored)
    by_runtime(f"{text} (w, a, s, z)", PICKS, z=drawn(40, -(-3 * bits // 8)), **stored)
for gathered, blocked, dtype in ((0, 1, ml_dtypes.int4), (0, 0, ml_dtypes.uint4), (1, 0, ml_dtypes.int4)):
    shape = (40, 3) if blocked else (3, 37)
    axes = f"gather_axis = {gathered}, quantize_axis = {blocked}"
    by_runtime(
        f"{MS}.GatherBlockQuantized <{axes}, block_size = 16> (w, a, s, z)",
        PICKS,
        **{"w": drawn(40, 37, dtype=dtype), "s": float32(steps(*shape)), "z": drawn(*shape, dtype=dtype)},
    )
by_runtime(
    f"{MS}.GatherBlockQuantized <block_size = 0> (w, a, s)",
    PICKS,
    w=(steps(40, 7) * 100).astype(ml_dtypes.float8_e4m3fn),
    s=float32(steps(40, 1)),
)
for name, (length, size) in {
    "q4_0": (32, 18),
    "q8_0": (32, 34),
    "q6_k": (256, 210),
    "iq4_nl": (32, 18),
    "mxfp4": (32, 17),
}.items():
    evaluated(
        f'w = DequantizePacked <format = "gguf:{name}", shape = [3, {length}]> (data) '
        "t = Cast <to = 1> (a) y = MatMul (t, w)",
        "N3",
        data=drawn(3 * size) % 128 // 8 + 120 if name == "mxfp4" else drawn(3 * size) & 0xBF,
        **{"opset": 29, "orders": 0, "floor": 1e-3, "skip": ("not finite", "float64", *HALVES)},
    )
