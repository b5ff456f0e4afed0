"""Rows for reductions and normalisation."""

import math

import torch
import torch.nn.functional as F
from sweep.onnx_rows import evaluated, row
from sweep.operands import Given, Integers, positive
from sweep.public_ops import (
    JUDGES_NOISE,
    OF_THE_ROW,
    per_channel,
    standardised,
)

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
