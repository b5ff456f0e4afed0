"""Rows for products, and for windows and sampling."""

import math

import torch
import torch.nn.functional as F
from sweep.onnx_rows import HALVES, evaluated, float32, row
from sweep.operands import Integers
from sweep.public_ops import (
    OF_THE_ROW,
)

# Products

row("MatMul (a, b)", torch.matmul, "N1HC", "KCW")
row("MatMul (b, a)", lambda a, b: b @ a, "NCH", "C")
row("Gemm (a, b, c)", lambda a, b, c: a @ b + c, "NC", "CK", "K")
row("Gemm <alpha = 0.125, beta = 0.75, transB = 1> (a, b, c)", lambda a, b, c: a @ b.T / 8 + c * 0.75, "NL", "KL", "N1")
row("com.microsoft.FusedMatMul <alpha = 0.125> (a, b)", lambda a, b: a @ b / 8, "NL", "LK")
row("com.microsoft.TransposeMatMul <transA = 1> (a, b)", lambda a, b: a.T @ b, "CN", "CK")
row('com.microsoft.FusedGemm <activation = "Relu"> (a, b, c)', lambda a, b, c: (a @ b + c).relu(), "NC", "CK", "K")
for equation, operands in {"nc,ck,kh->nh": ("NC", "CK", "KH"), "nc,hk->n": ("NC", "HK"), "...cc": ("NCC",)}.items():
    row(
        f'Einsum <equation = "{equation}"> ({", ".join("abc"[: len(operands)])})',
        lambda *xs, equation=equation: torch.einsum(equation, *xs),
        *operands,
        skip=("not finite",),
    )


def determinant(x):
    """Written out, since PyTorch's own has no second derivative at a singular matrix."""
    return (x[:, 0] * torch.linalg.cross(x[:, 1], x[:, 2])).sum(1)


row("Det (a)", determinant, "N33", orders=1, floor=OF_THE_ROW, skip=("offset", "not finite"))
row("Det (b)", lambda a, b: determinant(b), "N", "N33", skip=("ties",), floor=OF_THE_ROW)
evaluated("GroupedMatMul (a, b, c)", "NC", "KCH", Integers("N2", "K"), opset=29)
row(
    "Attention (a, b, c)",
    lambda q, k, v: (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v,
    *("NKHC", "NKWC", "NKWC"),
    orders=1,
    floor=OF_THE_ROW,
    skip=(*HALVES, "no columns", "not finite"),
)
evaluated("RotaryEmbedding (a, b, c)", "NKH4", "NH2", "NH2")
evaluated(
    "RotaryEmbedding <num_heads = 2, interleaved = 1, rotary_embedding_dim = 2> (a, b, c, d)",
    *("NH8", "51", "51", Integers("NH", 5)),
)
evaluated("y0, y1 = CausalConvWithState (a, b, c)", "NCH", "C13", "C", opset=29)
evaluated(
    'y0, y1 = LinearAttention <q_num_heads = 1, kv_num_heads = 1, update_rule = "linear"> (a, b, c)',
    "N32",
    "N32",
    "N32",
    opset=29,
)
for op, gates in {"RNN": 2, "GRU": 6, "LSTM": 8}.items():
    evaluated(f"y0, y1 = {op} <hidden_size = 2> (a, b, c)", "3NC", f"1{gates}C", f"1{gates}2", floor=OF_THE_ROW)
evaluated("DFT (a)", "N62", skip=("not finite", ("offset", "bfloat16")))
evaluated("STFT (a, step, b)", "N81", "4", step=2, skip=("not finite",))

# Windows and sampling

CONVOLVED = {"skip": ("no columns",)}
row(
    'Conv <auto_pad = "", pads = [1, 1, 1, 1]> (a, b, c)',
    lambda *xs: F.conv2d(*xs, padding=1),
    "NCHW",
    "KC32",
    "K",
    **CONVOLVED,
)
row(
    'com.microsoft.FusedConv <activation = "Relu"> (a, b)',
    lambda x, w: F.conv1d(x, w).relu(),
    "NCH",
    "KC1",
    **CONVOLVED,
)
row("ConvTranspose <strides = [2, 2]> (a, b, c)", lambda *xs: F.conv_transpose2d(*xs, stride=2), "NCHW", "CK32", "K")
evaluated("DeformConv (a, b, c)", "N233", "2212", "N432", skip=("not finite",))
WINDOW = "kernel_shape = [3, 2], strides = [2, 2], pads = [1, 1, 1, 1]"
row(f"MaxPool <{WINDOW}> (a)", lambda x: F.max_pool2d(x, (3, 2), 2, 1), "NCHW")
row(f"AveragePool <{WINDOW}> (a)", lambda x: F.avg_pool2d(x, (3, 2), 2, 1, count_include_pad=False), "NCHW")
for p in (2, 3):
    row(
        f"LpPool <p = {p}, kernel_shape = [2]> (a)",
        lambda x, p=p: x.unfold(2, 2, 1).norm(p, 3),
        "NCH",
        floor=OF_THE_ROW,
    )
row("GlobalLpPool (a)", lambda x: x.norm(dim=2, keepdim=True), "NCH")
row("GlobalAveragePool (a)", lambda x: x.mean(2, keepdim=True), "NCH")
row("GlobalMaxPool (a)", lambda x: x.amax(2, keepdim=True), "NCH")
row(
    "t, at = MaxPool <kernel_shape = [2], strides = [2]> (a) y = MaxUnpool <kernel_shape = [2], strides = [2]> (t, at)",
    lambda x: F.max_unpool1d(*F.max_pool1d(x, 2, return_indices=True), 2),
    "NC4",
)
row("Col2Im (a, image, block)", lambda x: F.fold(x, (3, 4), 2), "N86", image=[3, 4], block=[2, 2])
for mode, name in {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}.items():
    for padding in ("zeros", "border", "reflection"):
        row(
            f'GridSample <mode = "{mode}", padding_mode = "{padding}"> (a, b)',
            lambda x, at, name=name, padding=padding: F.grid_sample(x, at, name, padding, False),
            *("NCHW", "NK12"),
            orders=1,
            skip=("ties", "offset", "not finite"),
            floor=OF_THE_ROW,
        )
    row(
        f'Resize <mode = "{mode}"> (a, , scales)',
        lambda x, name=name: F.interpolate(x, scale_factor=2, mode=name),
        "NCHW",
        scales=float32([1, 1, 2, 2]),
        skip=("not finite",),
    )
row(
    "com.microsoft.GridSample (a, b)",
    lambda x, at: F.grid_sample(x, at),
    "NCHW",
    "NK12",
    orders=0,
    skip=("not finite",),
)
row("Upsample <scales = [1.0, 1.0, 3.0]> (a)", lambda x: F.interpolate(x, scale_factor=3), "NCH", opset=7)
for corners in (0, 1):
    for theta, size in {"N23": [3, 4, 5], "N34": [3, 2, 4, 5]}.items():
        row(
            f"n = Shape <end = 1> (a) s = Concat <axis = 0> (n, to) y = AffineGrid <align_corners = {corners}> (a, s)",
            lambda x, size=size, corners=corners: F.affine_grid(x, [len(x), *size], bool(corners)),
            theta,
            skip=("not finite",),
            to=size,
        )
evaluated(
    "RoiAlign <output_height = 2, output_width = 2, sampling_ratio = 2> (a, boxes, images)",
    "N233",
    boxes=[[0, 0, 2, 2], [0.5, 1, 1.5, 3]],
    images=[0, 0],
    skip=("open", "no rows", "not finite"),
)
row("Crop <border = [1, 0, 2, 1]> (a)", lambda x: x[..., :-1, 1:-2], "NC45")
evaluated("CenterCropPad <axes = [1, 2]> (a, size)", "NCH", size=[2, 8])

# Of ONNX Runtime's optimiser, which runs these only on a GPU

row(
    "com.microsoft.GemmFastGelu (a, b, c)",
    lambda x, w, b: F.gelu(x @ w + b, approximate="tanh"),
    "NC",
    "CK",
    "K",
    floor=OF_THE_ROW,
    skip=("not finite",),
)
row("com.microsoft.BiasAdd (a, b, c)", lambda x, bias, skip: x + bias + skip, "NHC", "C", "NHC")
row(
    "com.microsoft.BiasSplitGelu (a, b)",
    lambda x, b: (x + b)[..., :3] * F.gelu((x + b)[..., 3:]),
    "NH6",
    "6",
    floor=OF_THE_ROW,
    skip=("not finite",),
)
row(
    "com.microsoft.NhwcConv (a, b, c)",
    lambda x, w, bias: F.conv2d(x.movedim(3, 1), w.movedim(3, 1), bias).movedim(1, 3),
    *("NHWC", "K32C", "K"),
    **CONVOLVED,
)
row(
    "com.microsoft.GroupNorm <groups = 2, activation = 1> (a, b, c)",
    lambda x, *rest: F.silu(F.group_norm(x.movedim(3, 1).contiguous(), 2, *rest)).movedim(1, 3),
    *("NHW4", "4", "4"),
    floor=OF_THE_ROW,
    skip=("all ones",),
)
row(
    "com.microsoft.SkipGroupNorm <groups = 2, activation = 0> (a, b, c, d)",
    lambda x, scale, shift, skip: F.group_norm((x + skip).movedim(3, 1).contiguous(), 2, scale, shift).movedim(1, 3),
    *("NHW4", "4", "4", "NHW4"),
    floor=OF_THE_ROW,
    skip=("all ones", "offset"),
)
