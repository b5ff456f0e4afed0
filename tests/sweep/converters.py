"""A row for every ONNX converter, and for every op that ONNX defines as a function of other ops."""

import math
import operator

import numpy as np
import torch
import torch.nn.functional as F
from sweep.onnx_rows import Nodes, SessionNodes
from sweep.operands import FEW_POINTS, ONE, TWO, Given, Integers, extremes, grid, mask, positive
from sweep.public_ops import (
    JUDGES_NOISE,
    MODERATE,
    OF_THE_ROW,
    SAMPLING_ERROR,
    elu,
    hard_sigmoid,
    per_channel,
    sign,
    softplus,
    standardised,
)

ROWS = []
HALVES = ("float16", "bfloat16")


def row(text, theirs, *operands, kind=Nodes, opset=24, orders=2, floor=0, skip=(), **constants):
    """A float64 constant takes the type of the first operand."""
    text = text if " = " in text.split("<")[0] else f"y = {text}"
    types = sorted({each.dtype for each in operands if getattr(each, "dtype", None)})
    name = " ".join([" ".join(text.split())[:90], *types])
    options = {"orders": orders if theirs else min(orders, 1), "differenced": not theirs, "floor": floor, "skip": skip}
    ROWS.append(
        kind(name=name, text=text, theirs=theirs, operands=operands, opset=opset, constants=constants, **options)
    )


def evaluated(text, *operands, **options):
    row(text, None, *operands, **options)


def in_session(text, *operands, theirs=None, **options):
    row(text, theirs, *operands, kind=SessionNodes, orders=0, **options)


def float32(values):
    return np.array(values, "float32")


# Functions of one value

for op in (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan"),
    *("Abs", "Ceil", "Erf", "Exp", "Floor", "IsInf", "IsNaN", "Log", "Log1p", "Neg", "Reciprocal"),
    *("Relu", "Round", "Sqrt"),
):
    row(f"{op} (a)", getattr(torch, op.lower()), *ONE, opset=29)
for op in ["Expm1", "Sigmoid", "Tanh"]:
    row(f"{op} (a)", getattr(torch, op.lower()), *ONE, opset=29, floor=JUDGES_NOISE)
for text, theirs in {
    "Sign (a)": sign,
    "Softplus (a)": softplus,
    "Softsign (a)": F.softsign,
    "Mish (a)": F.mish,
    "Gelu (a)": F.gelu,
    'Gelu <approximate = "tanh"> (a)': lambda x: F.gelu(x, approximate="tanh"),
    "com.microsoft.Gelu (a)": F.gelu,
    "com.microsoft.FastGelu (a)": lambda x: F.gelu(x, approximate="tanh"),
    "com.microsoft.QuickGelu <alpha = 1.75> (a)": lambda x: x * torch.sigmoid(x * 1.75),
    "Swish (a)": F.silu,
    "Swish <alpha = 0.5> (a)": lambda x: x * torch.sigmoid(x / 2),
    "Elu <alpha = 0.5> (a)": lambda x: elu(x, 0.5),
    "Celu <alpha = 2.0> (a)": lambda x: elu(x / 2) * 2,
    "Selu <alpha = 1.5, gamma = 0.75> (a)": lambda x: elu(x, 1.5) * 0.75,
    "LeakyRelu <alpha = 0.125> (a)": lambda x: F.leaky_relu(x, 0.125),
    "HardSigmoid <alpha = 0.25> (a)": lambda x: F.hardtanh(x / 4 + 0.5, 0, 1),
    "HardSwish (a)": lambda x: x * hard_sigmoid(x),
    "ThresholdedRelu <alpha = 0.9999> (a)": lambda x: torch.where(x > 0.9999, x, 0),
    "Shrink <bias = 0.25, lambd = 0.9999> (a)": lambda x: torch.where(x.abs() > 0.9999, x - x.sign() / 4, 0),
    "Affine <alpha = 0.5, beta = 1.5> (a)": lambda x: x * 0.5 + 1.5,
    "Scale <scale = 0.75> (a)": lambda x: x * 0.75,
    "ScaledTanh <alpha = 1.5, beta = 0.75> (a)": lambda x: torch.tanh(x * 0.75) * 1.5,
    "ParametricSoftplus <alpha = 0.5, beta = 0.75> (a)": lambda x: softplus(x * 0.75) * 0.5,
    "t = MemcpyFromHost (a) u = Identity (t) y = MemcpyToHost (u)": lambda x: x,
    "Dropout (a)": lambda x: x,
}.items():
    row(text, theirs, *ONE, floor=JUDGES_NOISE)
row("Clip (a, low, high)", lambda x: x.clamp(-1, 3), *ONE, low=-1.0, high=3.0)
row("Cast <to = 9> (a)", lambda x: x != 0, *ONE)
row("CastLike (a, like)", lambda x: x.int(), Given([-7.5, -0.5, 0, 0.5, 1.5, 60_000]), like=np.int32(0))
evaluated("BitCast <to = 12> (a)", Given(extremes("int32"), "int32"), opset=26)

# Functions of several values

for op, name in {"Add": "add", "Sub": "sub", "Mul": "mul", "Div": "truediv", "Equal": "eq", "Less": "lt"}.items():
    row(f"{op} (a, b)", getattr(operator, name), *TWO)
for op, theirs in {"Greater": torch.gt, "GreaterOrEqual": torch.ge, "LessOrEqual": torch.le}.items():
    row(f"{op} (a, b)", theirs, *TWO)
row("Max (a, b)", torch.maximum, *TWO)
row("Min (a, b)", torch.minimum, *TWO)
row("PRelu (a, b)", lambda x, slope: torch.where(x > 0, x, x * slope), *TWO)
row("Pow (a, b)", torch.pow, *MODERATE, orders=1)
row("Pow (a, b)", torch.pow, Given([-1, -0.5, 1.001]), Given([2049, -3, 2049], "int64"), orders=1)
row("Mod <fmod = 1> (a, b)", torch.fmod, *MODERATE)
THREE = grid(*[[-60_000, 0.25, 1, 60_000]] * 3)
row("Sum (a, b, c)", lambda a, b, c: a + b + c, *THREE)
row("Mean (a, b, c)", lambda a, b, c: (a + b + c) / 3, *THREE)
row("com.microsoft.BiasGelu (a, b)", lambda x, bias: F.gelu(x + bias), *MODERATE, floor=JUDGES_NOISE)
row("SwiGLU (a, b)", lambda a, b: F.silu(a) * b, *MODERATE, opset=29, floor=JUDGES_NOISE)
row("GeGLU (a, b)", lambda a, b: F.gelu(a) * b, *MODERATE, opset=29, floor=JUDGES_NOISE * 20)
row("Where (a, b, c)", torch.where, mask("N1"), "NC", "1C")
for op in ("And", "Or", "Xor"):
    evaluated(f"t = Not (a) y = {op} (t, b)", mask("NC"), mask("C"))
for dtype in ("int8", "uint8", "int32", "int64"):
    pairs = grid(extremes(dtype), [x for x in extremes(dtype) if x not in (0, -1)], dtype=dtype)
    ops = ("Add", "Sub", "Mul", "Mod", "Max", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
    evaluated(" ".join(f"y{n} = {op} (a, b)" for n, op in enumerate(ops)) + " y = BitwiseNot (a)", *pairs)
    row("Div (a, b)", lambda a, b: torch.div(a, b, rounding_mode="trunc"), *pairs)
evaluated('BitShift <direction = "LEFT"> (a, b)', *grid(extremes("uint8"), [0, 1, 7], dtype="uint8"))
row("Pow (a, b)", torch.pow, *grid([-3, 0, 1, 7], [0, 1, 11], dtype="int32"))

# Reductions

for op, theirs in {
    "ReduceL1": lambda x: x.abs().sum(1),
    "ReduceLogSumExp": lambda x: x.logsumexp(1),
    "ReduceMax": lambda x: x.amax(1),
    "ReduceMean": lambda x: x.mean(1),
    "ReduceMin": lambda x: x.amin(1),
    "ReduceProd": lambda x: x.prod(1),
    "ReduceSum": lambda x: x.sum(1),
    "ReduceSumSquare": lambda x: (x * x).sum(1),
    "ReduceL2": lambda x: torch.linalg.vector_norm(x, dim=1),
}.items():
    row(f"{op} <keepdims = 0> (a, axes)", theirs, "NC", axes=[1], floor=OF_THE_ROW * (op == "ReduceLogSumExp"))
row("ReduceLogSum (a)", lambda x: x.sum((0, 1), keepdim=True).log(), positive("NC"))
LARGE = Given([[30_000, 40_000], [3 * 4099, 4 * 4099], [2**24 + 1, 0], [2**30, 2**30 + 2]], "int32")
row("ReduceL2 <keepdims = 0> (a, axes)", lambda x: x.double().norm(dim=1).int(), LARGE, axes=[1])
row("ReduceMean <keepdims = 0> (a, axes)", lambda x: x.double().mean(1).int(), LARGE, axes=[1])
row("ReduceLogSum <keepdims = 0> (a, axes)", lambda x: x.double().sum(1).log().int(), LARGE, axes=[1])
row("ReduceLogSumExp <keepdims = 0> (a, axes)", lambda x: x.double().logsumexp(1).int(), LARGE, axes=[1])
row("Shrink <bias = 2.0> (a)", lambda x: torch.where(x > 0, x - 2, 0), LARGE)
row("Gemm <alpha = 0.5> (a, b)", lambda a, b: ((a @ b).double() / 2).int(), LARGE, Given([[1], [-1]], "int32"))
row("ArgMax <axis = 1, keepdims = 0> (a)", lambda x: x.argmax(1), "NC")
evaluated("ArgMin <axis = 1, select_last_index = 1> (a)", "NC")
row("CumSum (a, axis)", lambda x: x.cumsum(1), "NL", axis=1)
row("CumProd (a, axis)", lambda x: x.cumprod(1), "NC", axis=1, opset=26)
row(
    "LogCumSumExp <axis = 1> (a)",
    lambda x: x.logcumsumexp(1),
    "NC",
    opset=29,
    floor=OF_THE_ROW,
    orders=1,
    skip=("open",),
)
row("Softmax (a)", lambda x: x.softmax(1), "NC", floor=OF_THE_ROW)
row("LogSoftmax (a)", lambda x: x.log_softmax(1), "NC", orders=0, floor=JUDGES_NOISE)
row("LogSoftmax <axis = 1> (a)", lambda x: x.log_softmax(1), "NCH", floor=OF_THE_ROW)
evaluated("Hardmax (a)", "NC", orders=0)
for reduction in ("none", "mean"):
    for op, theirs in {"SoftmaxCrossEntropyLoss": F.cross_entropy, "NegativeLogLikelihoodLoss": F.nll_loss}.items():
        row(
            f'{op} <reduction = "{reduction}", ignore_index = 1> (a, b, c)',
            lambda x, labels, weights, f=theirs, how=reduction: f(
                x, labels, weights.detach(), ignore_index=1, reduction=how
            ),
            *("NCH", Integers("NH", "C"), positive("C")),
            orders=0,
            floor=JUDGES_NOISE,
        )
        row(
            f'{op} <reduction = "{reduction}"> (a, b)',
            lambda x, labels, f=theirs, how=reduction: f(x, labels, reduction=how),
            *("NCH", Integers("NH", "C")),
            floor=OF_THE_ROW,
        )

# Normalisation


def by_statistics(x, scale, bias, mean, variance):
    return (x - mean) / (variance + 1e-5).sqrt() * scale + bias


def rms_norm(x, scale):
    return F.rms_norm(x, x.shape[-1:], scale, 1e-5)


def layer_norm(x, scale, bias=None):
    return F.layer_norm(x, x.shape[-1:], scale, bias)


def mean_variance_norm(x):
    centred = x - x.mean((0, 2, 3), keepdim=True)
    deviation = torch.linalg.vector_norm(centred, dim=(0, 2, 3), keepdim=True) / math.sqrt(x[:, 0].numel())
    return centred / (deviation + 1e-9)


row("BatchNormalization (a, b, c, d, e)", by_statistics, "NC", "C", "C", "C", positive("C"))
row("BatchNormalization <spatial = 0> (a, b, c, d, e)", by_statistics, "NCH", "CH", "CH", "CH", positive("CH"), opset=7)
row(
    "BatchNormalization <spatial = 0> (a, b, c, d, e)",
    lambda x, *parameters: by_statistics(x, *map(per_channel, parameters)),
    *("NCHW", "C", "C", "C", positive("C")),
    opset=7,
)
row(
    "InstanceNormalization (a, b, c)",
    lambda x, scale, bias: standardised(x, (2, 3)) * per_channel(scale) + per_channel(bias),
    *("NCHW", "C", "C"),
    skip=("no rows",),
)
row(
    "GroupNormalization <num_groups = 2> (a, b, c)",
    lambda x, *rest: F.group_norm(x, 2, *rest),
    "N4H",
    "4",
    "4",
    skip=("all ones",),
)
row("LayerNormalization (a, b, c)", layer_norm, "NC", "C", "C", floor=OF_THE_ROW)
row("LayerNormalization (a, b)", layer_norm, "NC", "C", opset=11, floor=OF_THE_ROW)
row("RMSNormalization (a, b)", rms_norm, "NC", "C", skip=("all ones",))
row("SimplifiedLayerNormalization (a, b)", rms_norm, "NC", "C", skip=("all ones",))
row(
    "com.microsoft.SkipLayerNormalization <epsilon = 1e-5> (a, b, c, d)",
    lambda x, skip, *rest: layer_norm(x + skip, *rest),
    *("NHC", "NHC", "C", "C"),
    floor=OF_THE_ROW,
    skip=("offset",),
)
row(
    "com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 1e-5> (a, b, c)",
    lambda x, skip, scale: rms_norm(x + skip, scale),
    *("NHC", "NHC", "C"),
)
row("MeanVarianceNormalization (a)", mean_variance_norm, "NCHW")
row("MeanVarianceNormalization <across_channels = 0> (a)", mean_variance_norm, "NCHW", opset=7)
row("LpNormalization (a)", lambda x: x / x.norm(dim=1, keepdim=True), "NC", skip=("zeros",))
row("LpNormalization <p = 1> (a)", lambda x: x / x.norm(1, 1, keepdim=True), "NC", skip=("zeros",))
row("LRN <size = 3, alpha = 0.125> (a)", lambda x: F.local_response_norm(x, 3, 0.125), "NCHW")
row("ImageScaler <scale = 0.5, bias = [1.0, 2.0]> (a)", lambda x: x / 2 + per_channel(torch.tensor([1, 2])), "N2HW")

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

# Rearranging

row("Reshape (a, shape)", lambda x: x.reshape(len(x), 3, 2), "N6", shape=[0, 3, 2])
row("Flatten <axis = 2> (a)", lambda x: x.flatten(0, 1), "NCH")
row("t = Unsqueeze (a, first) y = Squeeze (t, last)", lambda x: x[None, ..., 0], "N1", first=[0], last=[-1])
row("com.microsoft.ExpandDims (a, axis)", lambda x: x[:, None], "NC", axis=np.int32(1))
row("Transpose (a)", lambda x: x.T, "NC")
row("Expand (a, shape)", lambda x: x.expand(2, -1, 3), "N1", shape=[2, 1, 3])
row("Tile (a, counts)", lambda x: x.tile(2, 3), "NC", counts=[2, 3])
row("Concat <axis = 1> (a, b, a)", lambda a, b: torch.cat([a, b, a], 1), "NC", "NK")
row("y0, y1 = Split <axis = 1, num_outputs = 2> (a)", lambda x: x.split(3, 1), "N5")
row("Slice (a, start, end, axes, step)", lambda x: x.flip(1), "NC", start=[-1], end=[-99], axes=[1], step=[-1])
row("DynamicSlice (a, start, end)", lambda x: x[1:], "NC", start=[1], end=[99])
for mode, name in {"constant": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "circular"}.items():
    row(f'Pad <mode = "{mode}"> (a, pads)', lambda x, name=name: F.pad(x, (1, 2), name), "NCH", pads=[0, 0, 1, 0, 0, 2])
row('DepthToSpace <blocksize = 2, mode = "CRD"> (a)', lambda x: F.pixel_shuffle(x, 2), "N8HW", skip=("no rows",))
evaluated("SpaceToDepth <blocksize = 2> (a)", "NC24")
row("Trilu (a, k)", lambda x: x.triu(1), "NCH", k=1)
row("com.microsoft.Trilu <upper = 0> (a)", torch.tril, "NC")
row("Gather <axis = 1> (a, b)", lambda x, at: x[:, at], "N4", Integers("KH", 4, -4))
row("GatherElements <axis = 1> (a, b)", lambda x, at: x.gather(1, at), "NC", Integers("NH", "C"))
for op in ("GatherND", "com.microsoft.GatherND"):
    row(f"{op} (a, b)", lambda x, at: x[at[:, 0], at[:, 1]], "33C", Integers("N2", 3, -3))
row("Scatter <axis = 1> (a, b, c)", lambda x, at, new: x.scatter(1, at, new), "NC", Integers("N1", "C"), "N1", opset=9)
for reduction, name in {"add": "sum", "mul": "prod", "max": "amax"}.items():
    row(
        f'ScatterElements <axis = 1, reduction = "{reduction}"> (a, b, c)',
        lambda x, at, new, name=name: x.scatter_reduce(1, at, new, name),
        *("N3", Integers("NH", 3), "NH"),
        orders=1,
    )
evaluated('ScatterND <reduction = "add"> (a, b, c)', "3C", Integers("N1", 3), "NC")
evaluated("TensorScatter <axis = 1> (a, b, c)", "N4C", "N2C", Integers("N", 3))
evaluated("ReverseSequence (a, b)", "4NC", Integers("N", 5, 1))
row(
    "y0, y1 = TopK (a, k)",
    lambda x: [each[:, :1] for each in x.sort(dim=1, descending=True, stable=True)],
    "NL",
    k=[1],
    skip=("no columns",),
)
in_session("NonZero (a)", "NC", theirs=lambda x: x.nonzero().T)
in_session("Compress <axis = 1> (a, b)", "NC", mask("C"))
in_session("y0, y1, y2, y3 = Unique (a)", "NC", skip=("not finite",))
in_session(
    "NonMaxSuppression (boxes, a, most, overlap)",
    "123",
    boxes=[[[0, 0, 1, 1], [0, 0.125, 1, 1.125], [5, 5, 6, 6]]],
    most=[3],
    overlap=[0.5],
    skip=("zeros", "ties", "not finite", *HALVES),
)

# Constants, sequences and control flow

evaluated("y0 = Shape (a) y1 = Size (a) y2 = ConstantOfShape (y0) y3 = EyeLike <k = 1> (a)", "NC", orders=0)
evaluated(
    "y0 = Constant <value_ints = [1, -2]> () y1 = Range (first, last, step)",
    "N",
    first=9.0,
    last=1.0,
    step=-1.5,
    orders=0,
)
evaluated("OneHot (b, depth, a)", "2", Integers("NC", 3, -3), depth=3, skip=("not finite",))
evaluated(
    "MelWeightMatrix (bins, points, rate, low, high)",
    "1",
    **{"bins": 10, "points": 64, "rate": 8000, "low": np.float32(100), "high": np.float32(3800)},
    orders=0,
)
for op in ("HannWindow", "HammingWindow", "BlackmanWindow"):
    evaluated(f"{op} (size)", "1", size=9, orders=0, floor=OF_THE_ROW)
row(
    """s = SequenceConstruct (a, b) t = SequenceInsert (s, a, zero) u = SequenceErase (t) y0 = SequenceAt (t, last)
    y1 = ConcatFromSequence <axis = 1> (u) empty = SequenceEmpty () y2 = SequenceLength (empty)""",
    lambda a, b: (b, torch.cat([a, a], 1), 0),
    *("NC", "NC"),
    zero=0,
    last=-1,
)
row(
    """s = SplitToSequence <axis = 1> (a) t = SequenceMap <body = g (float[] x) => (float[] z) { z = Mul (x, x) }> (s)
    y = ConcatFromSequence <axis = 1> (t)""",
    lambda x: x * x,
    "N3",
)
row("o = Optional (a) y0 = OptionalGetElement (o) y1 = OptionalHasElement (o)", lambda x: (x, True), "NC")
row(
    "If <then_branch = g () => (z) { z = Sin (a) }, else_branch = h () => (z) { z = Neg (a) }> (yes)",
    *(torch.sin, "NC"),
    yes=True,
)
row(
    "Loop <body = g (i, go, x) => (on, z) { on = Identity (go) z = Max (x, b) }> (trips, yes, a)",
    *(torch.maximum, "NC", "NC"),
    trips=3,
    yes=True,
    skip=("ties",),
)
row(
    "y0, y1 = Scan <num_scan_inputs = 1, body = g (s, x) => (t, z) { t = Identity (x) z = Mul (s, x) }> (a, b)",
    lambda first, xs: (xs[-1], torch.cat([first[None], xs[:-1]]) * xs),
    *("NC", "3NC"),
)

# Quantisation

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

# Random ops, by their mean and mean square

DRAWS = 2**14
MOMENTS = "f = Cast <to = 1> (t) y0 = ReduceMean <keepdims = 0> (f) s = Mul (f, f) y1 = ReduceMean <keepdims = 0> (s)"
for text, moments in {
    f"RandomUniform <shape = [{DRAWS}], low = -1.0> ()": (0.0, 1 / 3),
    f"RandomNormal <shape = [{DRAWS}], mean = 1.0, scale = 0.5> ()": (1.0, 1.25),
    "RandomUniformLike (many)": (0.5, 1 / 3),
    "RandomNormalLike (many)": (0.0, 1.0),
    "Bernoulli (many)": (0.25, 0.25),
    f"Multinomial <sample_size = {DRAWS}> (logits)": (0.75, 0.75),
    "Dropout (many, rate, yes)": (0.25, 0.125),
}.items():
    constants = {"many": [0.25] * DRAWS, "logits": [[0, math.log(3)]], "rate": 0.5, "yes": True}
    row(
        f"t = {text} {MOMENTS}",
        lambda x, moments=moments: moments,
        Given(0),
        orders=0,
        floor=SAMPLING_ERROR,
        **constants,
    )
