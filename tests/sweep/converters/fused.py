"""Rows for the fused ops that ONNX Runtime's optimiser writes, in each form of their inputs."""

import numpy as np
from sweep.onnx_rows import by_runtime
from sweep.operands import Floats, Integers

MS = "com.microsoft"


def weights(*shape):
    return np.random.default_rng(shape).standard_normal(shape) / 2


def int32(values):
    return np.array(values, "int32")


by_runtime(f"{MS}.FusedMatMul <transBatchA = 1, transBatchB = 1, transB = 1> (a, b)", "H2C", "K2C")

# Attention with its projections

PROJECTED = {"w": weights(4, 24), "bias": weights(24)}
KEPT = int32([[1, 1, 0], [1, 1, 1]])
by_runtime(f"{MS}.Attention <num_heads = 2> (a, w, bias)", "NH4", **PROJECTED)
by_runtime(
    f"{MS}.Attention <num_heads = 2, qkv_hidden_sizes = [6, 6, 12]> (a, w, bias, , , b)", "NH4", "12HH", **PROJECTED
)
for name, kept in {
    "ends": int32([2, 3]),
    "ends_and_starts": int32([2, 3, 0, 1]),
    "keys": KEPT,
    "nothing": KEPT * 0,
    "pairs": np.tril(np.ones((2, 3, 3), "int32")),
}.items():
    options = "num_heads = 2, scale = 0.25" + ", mask_filter_value = -3.0" * (name == "nothing")
    by_runtime(f"{MS}.Attention <{options}> (a, w, bias, {name})", "234", **PROJECTED, **{name: kept})
by_runtime(
    f"y0, y1 = {MS}.Attention <num_heads = 2, unidirectional = 1> (a, w, bias, , b)", "NH4", "2N2W4", **PROJECTED
)
by_runtime(
    f"{MS}.QAttention <num_heads = 2> (a, w, bias, scale, scale, kept, zero, zero)",
    Integers("234", 256, dtype="uint8"),
    w=np.random.default_rng(0).integers(256, size=(4, 24), dtype="uint8"),
    **{"bias": weights(24).astype("float32"), "scale": np.float32(0.005), "kept": KEPT, "zero": np.uint8(120)},
)

# Attention without them

HEADS = f"{MS}.MultiHeadAttention <num_heads = 2"
by_runtime(f"{HEADS}> (a, b, c, bias, , d)", "NH8", "NW8", "NW6", "N1HW", bias=weights(22))
by_runtime(f"{HEADS}, scale = 0.25> (a, b, c, , kept)", "2H8", "238", "238", kept=KEPT)
by_runtime(f"{HEADS}> (a, b, c, , ends)", "2H8", "238", "238", ends=int32([2, 3]))
by_runtime(f"{HEADS}> (a, b, c)", "NH8", "N2W4", "N2W4")
by_runtime(f"y0, y1, y2 = {HEADS}, unidirectional = 1> (a, b, c, , , , d, e)", *["NH8"] * 3, "N2W4", "N2W4")

GROUPED = f"y0, y1, y2 = {MS}.GroupQueryAttention <num_heads = 4, kv_num_heads = 2"
TURNS = {"cos": np.cos(weights(9, 8) * 4), "sin": np.sin(weights(9, 8) * 4)}


def grouped(options, rest, batch, count, past, lengths, *others, joined=False, **constants):
    """Heads of 16 features, which is the least that ONNX Runtime turns."""
    widths = [128] if joined else [64, 32, 32]
    operands = [Floats([str(batch), str(count), str(width)]) for width in widths]
    names = "a, , " if joined else "a, b, c"
    caches = {"keys": weights(batch, 2, past, 16), "values": weights(batch, 2, past, 17)[..., 1:]}
    last, total = int32(lengths) - 1, int32(max(lengths))
    text = f"{GROUPED}{options}> ({names}, keys, values, last, total{rest})"
    by_runtime(text, *operands, last=last, total=total, **caches, **constants)


grouped("", "", 2, 3, 0, [3, 3])
grouped(", scale = 0.5", "", 2, 1, 4, [5, 3])
grouped(", softcap = 0.5, local_window_size = 2", "", 1, 3, 4, [7], joined=True)
grouped(", do_rotary = 1", ", cos, sin", 2, 1, 4, [5, 2], **TURNS)
grouped(", do_rotary = 1, rotary_interleaved = 1", ", cos, sin", 1, 2, 3, [5], **TURNS)
grouped(", do_rotary = 1, scale = 0.125", ", cos, sin, ids", 2, 1, 4, [5, 5], ids=[[7], [2]], **TURNS)
grouped(", smooth_softmax = 1", ", , , , bias", 1, 2, 3, [5], bias=weights(1, 4, 2, 5))
grouped(", local_window_size = 3", ", , , , , sink", 2, 1, 4, [5, 4], sink=weights(4))
grouped(", do_rotary = 1", ", cos, sin", 2, 4, 0, [4, 2], **TURNS)

TURNED = f"{MS}.RotaryEmbedding"
by_runtime(f"{TURNED} (a, b, c, d)", "NH8", Integers("NH", 9), "92", "92")
by_runtime(f"{TURNED} <interleaved = 1> (a, first, b, c)", "NKH4", "92", "92", first=[3])
by_runtime(f"{TURNED} <num_heads = 1, rotary_embedding_dim = 4> (a, b, c, d)", "NH8", Integers("NH", 9), "92", "92")

# Embeddings

IDS = Integers("NH", 7, dtype="int32"), Integers("NH", 2, dtype="int32")
by_runtime(f"y0, y1, y2 = {MS}.EmbedLayerNormalization (f, g, a, b, c, d, e)", "7C", "6C", "2C", "C", "C", *IDS)
by_runtime(
    f"y0, y1 = {MS}.EmbedLayerNormalization (e, , a, b, , c, d, kept, f)",
    *("7C", "6C", "C", "C", Integers("23", 7, dtype="int32"), Integers("13", 6, dtype="int32")),
    kept=KEPT,
)
by_runtime(
    f"y0, y1 = {MS}.QEmbedLayerNormalization (f, g, a, b, c, d, e, {', scale' * 5}{', zero' * 5})",
    *(Integers(axes, 256, dtype="uint8") for axes in ("74", "64", "24", "4", "4")),
    *IDS,
    scale=np.float32(0.01),
    zero=np.uint8(120),
)
