"""The names of the package `axfuse`."""

import axfuse._evaluate
import axfuse._saved.executors  # noqa: F401
from axfuse._dump import dump
from axfuse._networkx import to_networkx
from axfuse._publishing import publish
from axfuse._saved.loaded import LoadedProgram, load
from axfuse.graph.axes import Axes, Axis
from axfuse.graph.elementwise import apply
from axfuse.graph.errors import AxisError, DeviceError, Error
from axfuse.graph.ops.activations import elu, gelu, hard_sigmoid, hard_swish, leaky_relu, mish, prelu, silu, softplus
from axfuse.graph.ops.attention import attention
from axfuse.graph.ops.classes import cross_entropy, one_hot
from axfuse.graph.ops.control import cond, scan, while_loop
from axfuse.graph.ops.convolution import conv, conv_transpose
from axfuse.graph.ops.ctc import ctc_loss
from axfuse.graph.ops.differentiation import custom_gradient, grad
from axfuse.graph.ops.fourier import fft, rfft
from axfuse.graph.ops.losses import mse_loss, svm_loss
from axfuse.graph.ops.normalization import batch_norm, batch_norm_with_statistics, group_norm, lrn, normalize, rms_norm
from axfuse.graph.ops.numbers import atan2, isfinite, isinf, log2
from axfuse.graph.ops.ordering import argsort, bincount, cummax, median, quantile, searchsorted, sort, top_k
from axfuse.graph.ops.padding import pad, roll
from axfuse.graph.ops.patches import sliding_windows
from axfuse.graph.ops.pooling import avg_pool, max_pool, max_pool_with_indices, max_unpool
from axfuse.graph.ops.quantized import quantize, quantized
from axfuse.graph.ops.randomness import RandomState, dropout, random_categorical, random_normal, random_uniform
from axfuse.graph.ops.recomputation import recompute
from axfuse.graph.ops.resampling import upsample
from axfuse.graph.ops.rotary import rotary_embedding
from axfuse.graph.ops.statistics import all, any, logsumexp, norm, std
from axfuse.graph.ops.trigonometry import tan
from axfuse.graph.primitives.accumulation import cumsum
from axfuse.graph.primitives.contraction import dot
from axfuse.graph.primitives.elementwise import absolute as abs
from axfuse.graph.primitives.elementwise import (
    ceil,
    clip,
    cos,
    erf,
    exp,
    expm1,
    floor,
    isnan,
    log,
    log1p,
    maximum,
    minimum,
    relu,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sqrt,
    tanh,
    trunc,
    where,
)
from axfuse.graph.primitives.elementwise import rint as round
from axfuse.graph.primitives.gradient import stop_gradient
from axfuse.graph.primitives.indexing import scatter, take
from axfuse.graph.primitives.joining import concat, stack
from axfuse.graph.primitives.leaves import Variable, constant, full, iota, ones_like, placeholder, variable, zeros_like
from axfuse.graph.primitives.reductions import (
    argmax,
    argmin,
    log_softmax,
    max,
    mean,
    min,
    moments,
    prod,
    size,
    softmax,
    sum,
    var,
)
from axfuse.graph.primitives.slicing import set_slice
from axfuse.graph.primitives.views import broadcast, flip, merge, split, tile
from axfuse.graph.printing import debug_print
from axfuse.graph.scalar import ScalarOp
from axfuse.graph.tensor import Tensor
from axfuse.runtime.device.devices import Device, device, devices
from axfuse.runtime.diagnostics.profiling import Profile
from axfuse.runtime.executor import Executor
from axfuse.runtime.factory import executor
from axfuse.runtime.reference import reference

__all__ = [
    "Axes",
    "Axis",
    "AxisError",
    "Device",
    "DeviceError",
    "Error",
    "Executor",
    "LoadedProgram",
    "Profile",
    "RandomState",
    "ScalarOp",
    "Tensor",
    "Variable",
    "abs",
    "all",
    "any",
    "apply",
    "argmax",
    "argmin",
    "argsort",
    "atan2",
    "attention",
    "avg_pool",
    "batch_norm",
    "batch_norm_with_statistics",
    "bincount",
    "broadcast",
    "ceil",
    "clip",
    "concat",
    "cond",
    "constant",
    "conv",
    "conv_transpose",
    "cos",
    "cross_entropy",
    "ctc_loss",
    "cummax",
    "cumsum",
    "custom_gradient",
    "debug_print",
    "device",
    "devices",
    "dot",
    "dropout",
    "dump",
    "elu",
    "erf",
    "executor",
    "exp",
    "expm1",
    "fft",
    "flip",
    "floor",
    "full",
    "gelu",
    "grad",
    "group_norm",
    "hard_sigmoid",
    "hard_swish",
    "iota",
    "isfinite",
    "isinf",
    "isnan",
    "leaky_relu",
    "load",
    "log",
    "log1p",
    "log2",
    "log_softmax",
    "logsumexp",
    "lrn",
    "max",
    "max_pool",
    "max_pool_with_indices",
    "max_unpool",
    "maximum",
    "mean",
    "median",
    "merge",
    "min",
    "minimum",
    "mish",
    "moments",
    "mse_loss",
    "norm",
    "normalize",
    "one_hot",
    "ones_like",
    "pad",
    "placeholder",
    "prelu",
    "prod",
    "quantile",
    "quantize",
    "quantized",
    "random_categorical",
    "random_normal",
    "random_uniform",
    "recompute",
    "reference",
    "relu",
    "rfft",
    "rms_norm",
    "roll",
    "rotary_embedding",
    "round",
    "rsqrt",
    "scan",
    "scatter",
    "searchsorted",
    "set_slice",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "size",
    "sliding_windows",
    "softmax",
    "softplus",
    "sort",
    "split",
    "sqrt",
    "stack",
    "std",
    "stop_gradient",
    "sum",
    "svm_loss",
    "take",
    "tan",
    "tanh",
    "tile",
    "to_networkx",
    "top_k",
    "trunc",
    "upsample",
    "var",
    "variable",
    "where",
    "while_loop",
    "zeros_like",
]

globals().update({name: publish(name, globals()[name]) for name in __all__})
