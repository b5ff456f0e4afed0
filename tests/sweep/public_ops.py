"""A row for every public op and operator: how axfuse is called, how PyTorch is, and the operands."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from sweep.judging import Row, as_list
from sweep.operands import FEW_POINTS, ONE, TWO, Given, Integers, extremes, grid, mask, positive

import axfuse as af

# The public names that are no ops. Every other one needs a row.
NOT_OPS = {"apply", "device", "devices", "dump", "executor", "grad", "load", "placeholder", "reference", "to_networkx"}

JUDGES_NOISE = 1e-14  # PyTorch makes these tails from the result, or from 1 + erf, so even float64 loses them
OF_THE_ROW = 2e-6  # the error of a softmax goes with its greatest term, and that of a sum with its terms
IMAGE = {"H": "3", "W": "2"}


@dataclass(kw_only=True)
class PublicOp(Row):
    ours: Callable
    theirs: Callable

    def build(self, arrays, is_open):
        inputs = []
        for each, array in zip(self.operands, arrays):
            axes = {name: None if is_open and name.isalpha() else n for name, n in zip(each.axes, array.shape)}
            inputs.append(af.placeholder(axes, array.dtype))
        return inputs, as_list(self.ours(*inputs))

    def judge(self, *tensors):
        return self.theirs(*tensors)


ROWS = []


def row(name, ours, theirs, *operands, **options):
    """`name` starts with the public name that the row covers."""
    ROWS.append(PublicOp(name=name, ours=ours, theirs=theirs, operands=operands, **options))


def plain(name, theirs, operands=ONE, **options):
    row(name, getattr(af, name), theirs, *operands, **options)


def sign(x):
    return torch.where(x.isnan(), x, x.sign())  # PyTorch's own gives 0 for NaN


def elu(x, alpha=1.0):
    """At 0, PyTorch's own takes its slope from the left and its curvature from the right."""
    return torch.where(x > 0, x, torch.where(x > 0, 0, x).expm1() * alpha)


def softplus(x):
    return F.softplus(x, threshold=700)


def hard_sigmoid(x):
    return F.hardtanh(x + 3, 0, 6) / 6  # PyTorch's own has no second derivative


for name in ("abs", "ceil", "cos", "erf", "exp", "floor", "isnan", "log", "log1p", "relu", "round", "rsqrt"):
    plain(name, getattr(torch, name))
for name in ("isfinite", "isinf", "log2", "sin", "sqrt", "tan", "trunc"):
    plain(name, getattr(torch, name))
for name in ("expm1", "sigmoid", "tanh"):
    plain(name, getattr(torch, name), floor=JUDGES_NOISE)
for name in ("gelu", "mish", "silu"):
    plain(name, getattr(F, name), floor=JUDGES_NOISE)
plain("elu", elu, floor=JUDGES_NOISE)
plain("sign", sign)
plain("softplus", softplus, floor=JUDGES_NOISE)
plain("leaky_relu", F.leaky_relu)
plain("hard_sigmoid", hard_sigmoid)
plain("hard_swish", lambda x: x * hard_sigmoid(x))
plain("maximum", torch.maximum, TWO)
plain("atan2", torch.atan2, TWO)
plain("minimum", torch.minimum, TWO)
plain("prelu", lambda x, slope: torch.where(x > 0, x, x * slope), TWO)
plain("stop_gradient", torch.detach)
plain("ones_like", torch.ones_like)
plain("zeros_like", torch.zeros_like)
row("gelu by tanh", lambda x: af.gelu(x, True), lambda x: F.gelu(x, approximate="tanh"), *ONE, floor=JUDGES_NOISE)
row("elu with alpha", lambda x: af.elu(x, 0.25), lambda x: elu(x, 0.25), *ONE, floor=JUDGES_NOISE)
row("clip", lambda x: af.clip(x, -1, 3), lambda x: x.clamp(-1, 3), *ONE)
row(
    "custom_gradient",
    af.custom_gradient(af.exp, lambda upstream, result, x: upstream * result),
    torch.exp,
    *ONE,
)
row("recompute", af.recompute(lambda x: af.sin(af.abs(x))), lambda x: x.abs().sin(), *ONE)
row("debug_print", af.debug_print, lambda x: x, Given(1))
row("where", af.where, torch.where, mask("NC"), "NC", "C")

for name in ("add", "sub", "mul", "truediv", "lt", "le", "gt", "ge", "eq", "ne"):
    row(f"operator {name}", getattr(operator, name), getattr(operator, name), *TWO)
MODERATE = grid([x for x in FEW_POINTS if abs(x) < 100], [x for x in FEW_POINTS if abs(x) < 100 and x != 1e-10])
row("operator pow", operator.pow, operator.pow, *TWO, orders=0)
row("operator pow, moderate", operator.pow, operator.pow, *MODERATE, orders=1)
row("operator pow, smooth", operator.pow, operator.pow, *grid([1e-4, 0.5, 1, 3], [-2, 0.5, 1, 2, 2.5]))
row("operator mod", operator.mod, operator.mod, *MODERATE)
row("operator floordiv", operator.floordiv, operator.floordiv, *MODERATE, orders=0)
row("operator neg", operator.neg, operator.neg, *ONE)
for n in (-1, -0.5, 0, 0.5, 1, 2, 3, 4):
    row(f"operator pow {n}", lambda x, n=n: x**n, lambda x, n=n: x**n, *ONE)
for dtype in ("int8", "uint8", "int32", "int64"):
    pairs, counts = grid(extremes(dtype), extremes(dtype), dtype=dtype), grid(extremes(dtype), [0, 1, 7], dtype=dtype)
    for name, operands in {"add sub mul floordiv mod lt and_ or_ xor": pairs, "lshift rshift": counts}.items():
        functions = [getattr(operator, each) for each in name.split()]
        row(
            f"operator {name} in {dtype}",
            lambda a, b, functions=functions: [f(a, b) for f in functions] + [~a, -a, abs(a)],
            lambda a, b, functions=functions: [f(a.numpy(), b.numpy()) for f in functions] + [~a, -a, abs(a)],
            *operands,
        )

for name, theirs in {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}.items():
    row(name, lambda x, name=name: getattr(af, name)(x, "L"), lambda x, f=theirs: f(x, 1), "NL")
row("argmax", lambda x: af.argmax(x, "L"), lambda x: x.argmax(1), "NL")
row("argmin", lambda x: af.argmin(x, "L"), lambda x: x.argmin(1), "NL")
row("prod", lambda x: af.prod(x, "C"), lambda x: x.prod(1), "NC")
row("prod of many", lambda x: af.prod(x, ("N", "L")), torch.prod, "NL", skip=("tails", "offset", "not finite"))
row("var", lambda x: af.var(x, "L", 1), lambda x: x.var(1), "NL", skip=("all ones",))
row("moments", lambda x: af.moments(x, "L"), lambda x: (x.mean(1), x.var(1, correction=0)), "NL")
row("std", lambda x: af.std(x, "L"), lambda x: x.std(1, correction=0), "NL", orders=1)
row("logsumexp", lambda x: af.logsumexp(x, "C"), lambda x: x.logsumexp(1), "NC", floor=OF_THE_ROW)
row("any", lambda x: af.any(x, "C"), lambda x: x.any(1), "NC")
row("all", lambda x: af.all(x, "C"), lambda x: x.all(1), "NC")
for p in (1, 2, 3, math.inf):
    row(f"norm {p}", lambda x, p=p: af.norm(x, "L", p), lambda x, p=p: x.norm(p, 1), "NL", floor=1e-12)
row("norm at the extremes", lambda x: af.norm(x, "Q"), lambda x: x.norm(2, 1), Given([[3e20, 4e20], [3e-30, 4e-30]]))
row("size", lambda x: af.size(x, ("N", "C"), "int32"), torch.numel, "NC")
row("cumsum", lambda x: af.cumsum(x, "L"), lambda x: x.cumsum(1), "NL")
row("cumsum backwards", lambda x: af.cumsum(x, "L", reverse=True), lambda x: x.flip(1).cumsum(1).flip(1), "NL")
row("softmax", lambda x: af.softmax(x, "C"), lambda x: x.softmax(1), "NC", orders=0)
row("softmax gradients", lambda x: af.softmax(x, "C"), lambda x: x.softmax(1), "NC", floor=OF_THE_ROW)
row("log_softmax", lambda x: af.log_softmax(x, "C"), lambda x: x.log_softmax(1), "NC", floor=OF_THE_ROW)

LABELS = Integers("N", "C")
row(
    "cross_entropy",
    lambda x, labels, weights: af.cross_entropy(x, labels, "C", weights),
    lambda x, labels, weights: F.cross_entropy(x, labels, reduction="none") * weights[labels],
    *("NC", LABELS, positive("C")),
    floor=OF_THE_ROW,
)
row(
    "svm_loss",
    lambda x, labels: af.svm_loss(x, labels, "C", 2),
    lambda x, labels: (torch.relu(1 + x * (1 - 2 * F.one_hot(labels, x.shape[1]))) ** 2).mean(1),
    *("NC", LABELS),
)
row(
    "cross_entropy with smoothing",
    lambda x, labels: af.cross_entropy(x, labels, "C", ignore_index=1, label_smoothing=0.25),
    lambda x, labels: F.cross_entropy(x, labels, reduction="none", ignore_index=1, label_smoothing=0.25),
    *("NC", LABELS),
    floor=OF_THE_ROW,
)
row(
    "cross_entropy with probabilities",
    lambda x, wanted: af.cross_entropy(x, wanted, "C"),
    lambda x, wanted: F.cross_entropy(x, wanted, reduction="none"),
    *("NC", positive("NC")),
    floor=OF_THE_ROW,
)
row("one_hot", lambda at: af.one_hot(at, {"K": 3}, "int32"), lambda at: F.one_hot(at, 3), Integers("NC", 3))
row("mse_loss", af.mse_loss, F.mse_loss, "NC", "NC")


def standardised(x, over, eps=1e-5):
    return (x - x.mean(over, keepdim=True)) / (x.var(over, correction=0, keepdim=True) + eps).sqrt()


def per_channel(x):
    return x[:, None, None]


row(
    "normalize",
    lambda x, scale, bias: af.normalize(x, "L", 1e-5, scale, bias),
    lambda x, scale, bias: F.layer_norm(x, x.shape[1:], scale, bias),
    *("NL", "L", "L"),
    skip=(("offset", "bfloat16"),),  # only two values are left, and the rounding of their mean shows
)
row(
    "rms_norm",
    lambda x, scale: af.rms_norm(x, "L", 1e-5, scale),
    lambda x, scale: F.rms_norm(x, x.shape[1:], scale, 1e-5),
    *("NL", "L"),
    skip=("all ones",),
)
row(
    "group_norm",
    lambda x, scale, bias: af.group_norm(x, "4", 2, ("H", "W"), scale, bias),
    lambda x, scale, bias: F.group_norm(x, 2, scale, bias),
    *("N4HW", "4", "4"),
    skip=("all ones",),  # of two values only the sign is left, so the gradient is all rounding
)
row(
    "batch_norm",
    lambda x, mean, var, scale, bias: af.batch_norm(x, "N", mean, var, scale, bias),
    lambda x, mean, var, scale, bias: (x - mean) / (var + 1e-5).sqrt() * scale + bias,
    *("NC", "C", positive("C"), "C", "C"),
)
row(
    "batch_norm_with_statistics",
    lambda x, scale: af.batch_norm_with_statistics(x, ("N", "H", "W"), None, None, scale, training=True)[0],
    lambda x, scale: standardised(x, (0, 2, 3)) * per_channel(scale),
    *("NCHW", "C"),
    orders=1,
)
for beta in (0.5, 0.75, 0.6):
    row(
        f"lrn {beta}",
        lambda x, beta=beta: af.lrn(x, {"C": 3}, 0.1, beta),
        lambda x, beta=beta: F.local_response_norm(x, 3, 0.1, beta),
        "NCH",
        floor=1e-12,
    )

row("dot", lambda a, b: af.dot(a, b, "L"), torch.matmul, "NL", "LK")
row(
    "conv",
    lambda x, w: af.conv(x, w, "C", IMAGE, stride=2, pad=1),
    lambda x, w: F.conv2d(x, w, stride=2, padding=1),
    *("NCHW", "KC32"),
    skip=("no columns",),
)
row(
    "conv_transpose",
    lambda x, w: af.conv_transpose(x, w, "C", IMAGE, stride=2),
    lambda x, w: F.conv_transpose2d(x, w, stride=2),
    *("NCHW", "CK32"),
)
for orders, skipped in {0: (), 2: ("tails",)}.items():  # with scores in the tails, large terms of the gradient cancel
    row(
        f"attention with {orders} derivatives",
        lambda q, k, v, allowed: af.attention(q, k, v, "C", "W", allowed),
        F.scaled_dot_product_attention,
        *("NHC", "NWC", "NWC", mask("HW")),
        orders=orders,
        floor=OF_THE_ROW,
        skip=("float16", "bfloat16", "not finite", *skipped),
    )


def rotated(x):
    angles = torch.arange(x.shape[1])[:, None] * 10_000.0 ** (torch.arange(2, dtype=x.dtype) / -2)
    turned = torch.complex(x[..., :2], x[..., 2:]) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], -1)


row("rotary_embedding", lambda x: af.rotary_embedding(x, "4", "H"), rotated, "NH4", skip=("not finite",))

POOL = {"window": {"H": 3, "W": 2}, "stride": 2, "pad": 1}
row("max_pool", lambda x: af.max_pool(x, **POOL), lambda x: F.max_pool2d(x, (3, 2), 2, 1), "NCHW")
row(
    "max_pool_with_indices",
    lambda x: af.max_pool_with_indices(x, **POOL, ceil=True),
    lambda x: F.max_pool2d(x, (3, 2), 2, 1, ceil_mode=True, return_indices=True),
    "NCHW",
)
row(
    "max_unpool",
    lambda x: af.max_unpool(*af.max_pool_with_indices(x, {"4": 2}), {"4": 4}),
    lambda x: F.max_unpool1d(*F.max_pool1d(x, 2, return_indices=True), 2),
    "NC4",
)
for counted in (True, False):
    row(
        f"avg_pool counting {counted}",
        lambda x, counted=counted: af.avg_pool(x, **POOL, ceil=True, count_pad=counted),
        lambda x, counted=counted: F.avg_pool2d(x, (3, 2), 2, 1, True, counted),
        "NCHW",
    )
row("upsample", lambda x: af.upsample(x, {"W": 3}), lambda x: F.interpolate(x, scale_factor=3), "NCW")
for corners in (True, False):
    row(
        f"upsample linear {corners}",
        lambda x, corners=corners: af.upsample(x, {"W": 3}, "linear", corners),
        lambda x, corners=corners: F.interpolate(x, scale_factor=3, mode="linear", align_corners=corners),
        "NCW",
        skip=("not finite",),
    )

row("broadcast", lambda x: af.broadcast(x, {"K": 3}), lambda x: x[..., None].expand(-1, -1, 3), "NC")
row("concat", lambda a, b: af.concat([a, b, a], "C"), lambda a, b: torch.cat([a, b, a], 1), "NC", "NC")
row("stack", lambda a, b: af.stack([a, b], "S"), lambda a, b: torch.stack([a, b]), "NC", "NC")
row("flip", lambda x: af.flip(x, "C"), lambda x: x.flip(1), "NC")
row("merge", lambda x: af.merge(x, ("C", "N"), "M"), lambda x: x.T.flatten(), "NC")
row("split", lambda x: af.split(x, "6", {"A": 2, "B": None}), lambda x: x.unflatten(1, (2, 3)), "N6")
row("pad", lambda x: af.pad(x, {"C": (1, 2)}, -math.inf), lambda x: F.pad(x, (1, 2), value=-math.inf), "NC")
for mode, name in {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}.items():
    row(
        f"pad {mode}",
        lambda x, mode=mode: af.pad(x, {"H": (1, 2)}, mode=mode),
        lambda x, name=name: F.pad(x, (1, 2), name),
        "NCH",
    )
row("roll", lambda x: af.roll(x, {"C": 3}), lambda x: x.roll(3, 1), "NC")
row("sliding_windows", lambda x: af.sliding_windows(x, {"L": 3}, "R", 2), lambda x: x.unfold(1, 3, 2), "NL")
row("tile", lambda x: af.tile(x, {"C": 3}), lambda x: x.tile(1, 3), "NC")
row("operator getitem", lambda x: x[{"C": slice(1, None, 2)}].order("C", "N"), lambda x: x[:, 1::2].T, "NC")
row(
    "set_slice",
    lambda x, new: af.set_slice(x, {"C": 0}, new),
    lambda x, new: x.select_scatter(new, 1, 0),
    *("NC", "N"),
)
row("take", lambda x, at: af.take(x, at, "C"), lambda x, at: x[:, at], "NC", Integers("W", "C"))
row(
    "scatter",
    lambda x, at, new: af.scatter(x, at, new, "C", add=True),
    lambda x, at, new: x.index_add(1, at, new),
    *("NC", Integers("W", "C"), "NW"),
    skip=("no columns",),
)

row("iota", lambda x: af.iota(x.axes, "C"), lambda x: torch.arange(x.shape[1]).expand(x.shape), "NC")
row("full", lambda x: af.full(x.axes, 0.1, x.dtype), lambda x: torch.full_like(x, 0.1), "NC")
for name in ("constant", "variable"):
    row(
        name,
        lambda x, name=name: getattr(af, name)(np.array(FEW_POINTS), "P", dtype=x.dtype),
        lambda x: x.detach(),
        Given(FEW_POINTS),
    )


def statistics(x):
    return af.moments(x.astype("float32"), "D")


DRAWS, SAMPLING_ERROR = {"D": 2**14}, 0.05
row(
    "random_uniform",
    lambda x: statistics(af.random_uniform(DRAWS, 0, 1, 3, x.dtype)),
    lambda x: (2.0, 1 / 3),
    Given(0),
    floor=SAMPLING_ERROR,
)
row(
    "random_normal",
    lambda x: statistics(af.random_normal(DRAWS, 0, 3, 0.5, x.dtype)),
    lambda x: (3.0, 0.25),
    Given(0),
    floor=SAMPLING_ERROR,
)
row(
    "dropout",
    lambda x: statistics(af.dropout(af.broadcast(x, DRAWS), 0.25, 0)),
    lambda x: (x, x * x / 3),
    Given(1),
    floor=SAMPLING_ERROR,
)
row(
    "random_categorical",
    lambda x: statistics(af.random_categorical(af.broadcast(x, DRAWS), "P", 0)),
    lambda x: (1.0, 0.5),
    Given(np.log([1, 2, 1])),
    floor=SAMPLING_ERROR,
    orders=0,
)


def stable_sort(x, descending):
    return x.sort(dim=1, descending=descending, stable=True)


for down in (False, True):
    row(f"sort {down}", lambda x, down=down: af.sort(x, "L", down), lambda x, down=down: stable_sort(x, down)[0], "NLK")
    row(
        f"argsort {down}",
        lambda x, down=down: af.argsort(x, "L", down),
        lambda x, down=down: stable_sort(x, down)[1],
        "NL",
    )
row(
    "top_k",
    lambda x: af.top_k(x, 3, "L"),
    lambda x: [each.narrow(1, 0, 3) for each in stable_sort(x, True)],
    "NL",
)
row("median", lambda x: af.median(x, "C"), lambda x: x.quantile(0.5, 1), "NC", skip=("not finite",))
row(
    "quantile",
    lambda x: af.quantile(x, 0.3, "H"),
    lambda x: x.quantile(0.3, 1),
    "NH",
    skip=("not finite",),
)
row("cummax", lambda x: af.cummax(x, "L"), lambda x: x.cummax(1).values, "NL")
for side in ("left", "right"):
    row(
        f"searchsorted {side}",
        lambda table, x, side=side: af.searchsorted(af.sort(table, "L"), x, "L", side),
        lambda table, x, side=side: torch.searchsorted(table.sort().values, x, side=side),
        *("NL", "NW"),
        skip=("not finite",),  # PyTorch's search does not count NaN as the greatest, though its sort does
    )
row("bincount", lambda at: af.bincount(at, "L", 5), lambda at: at.bincount(minlength=5), Integers("L", 5))
row(
    "bincount weighted",
    lambda x, at: af.bincount(at, "L", 5, x),
    lambda x, at: x.new_zeros(5).index_add(0, at, x),
    *("L", Integers("L", 5)),
)


def parts(z):
    return z.real, z.imag.resolve_neg()


SPECTRAL = {"skip": ("not finite", "offset", "tails"), "floor": OF_THE_ROW * 4}  # errors go with the greatest term
row("fft", lambda a, b: af.fft(a, b, "L"), lambda a, b: parts(torch.fft.fft(a + 1j * b)), "NL", "NL", **SPECTRAL)
row("fft inverse", lambda x: af.fft(x, None, "W", True), lambda x: parts(torch.fft.ifft(x)), "NW", **SPECTRAL)
row("rfft", lambda x: af.rfft(x, "H"), lambda x: parts(torch.fft.rfft(x)), "NH", **SPECTRAL)
row(
    "ctc_loss",
    lambda x, labels: af.ctc_loss(af.log_softmax(x, "C"), labels, "C", "W"),
    lambda x, labels: F.ctc_loss(x.log_softmax(2), labels, [len(x)] * len(labels), [2] * len(labels), reduction="none"),
    *("WNC", Integers("N2", "C", 1)),
    orders=1,
    floor=OF_THE_ROW,
    skip=("all ones", "no columns", "not finite", "float16", "bfloat16"),
)


def recurrence(xs, w, state, reverse):
    rows = state.new_zeros(len(xs), *state.shape)
    for t in sorted(range(len(xs)), reverse=reverse):
        rows = rows.select_scatter(state * xs[t], 0, t)
        state = torch.maximum(state * w, xs[t] + 0.25)
    return state, rows


for reverse in (False, True):
    row(
        f"scan {reverse}",
        lambda xs, w, first, reverse=reverse: af.scan(
            lambda state, x: (af.maximum(state * w, x + 0.25), state * x), first, xs, "C", reverse
        ),
        lambda *tensors, reverse=reverse: recurrence(*tensors, reverse),
        *("CNK", "K", "NK"),
        skip=("float16", "bfloat16"),  # each trip rounds
    )
row(
    "while_loop",
    lambda x, trips: af.while_loop(lambda s: s[0] < trips, lambda s: (s[0] + 1, s[1] * -2), (trips * 0, x))[1],
    lambda x, trips: x * (-2) ** trips,
    *("NC", Integers("", 12, 9)),
    orders=0,
)
for chosen in (False, True):
    row(
        f"cond {chosen}",
        lambda x, y, flag: af.cond(flag, lambda: x * y, lambda: x - y),
        lambda x, y, flag: x * y if flag else x - y,
        *("NC", "C", Given(chosen, "bool")),
    )

WHOLE = np.arange(32.0) % 16 - 8  # which q4_0 holds exactly
BLOCK = np.array([0, 0x3C, *range(0, 256, 17)], np.uint8)  # the same, with a scale of 1
for name, make in {"quantize": (af.quantize, WHOLE), "quantized": (af.quantized, BLOCK)}.items():
    row(
        name,
        lambda x, make=make: x * make[0](make[1], "Q", "Q", "q4_0")[{"Q": 21}].astype(x.dtype),
        lambda x: x * -3,
        *ONE,
    )
