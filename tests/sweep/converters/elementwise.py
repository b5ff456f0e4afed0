"""Rows for functions of single values."""

import operator

import numpy as np
import torch
import torch.nn.functional as F
from sweep.onnx_rows import evaluated, row
from sweep.operands import ONE, TWO, Given, extremes, grid, mask
from sweep.public_ops import (
    JUDGES_NOISE,
    MODERATE,
    elu,
    hard_sigmoid,
    sign,
    softplus,
)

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
