"""Where a device's own exponential, error function or division is slow, kernels call those of functions.cl.j2."""

from __future__ import annotations

import re
from collections.abc import Sequence

from axfuse.codegen.emit.kernel import Writer
from axfuse.graph.dtypes import FLOAT64, HALVES
from axfuse.graph.primitives import scalar
from axfuse.passes.lowered.values import Apply, Literal, Value

_SLOW_BUILTINS = re.compile(r"\b(exp|expm1|erf|erfc)\(")
_ALWAYS_INLINED = re.compile(r"\b(erfc)\(")
# A correctly rounded division takes as long as all the rest of these. NVIDIA's own errs by two last places.
_ON_NVIDIA = {scalar.SIGMOID: "native_recip(1.0f + exp(-{0}))", scalar.SILU: "native_divide({0}, 1.0f + exp(-{0}))"}
# These need a builtin only over a part of its range.
_NARROWER = {
    scalar.SIGMOID: ("exp", "beside_one"),
    scalar.SILU: ("exp", "beside_one"),
    scalar.SOFTPLUS: ("log1p", "short_log1p"),
}
_SHORTER_FOR_HALVES = ("sigmoid", "silu", "gelu", "approximate_gelu")  # on NVIDIA's GPUs


def faster_form(writer: Writer, value: Apply, plain: str, operands: Sequence[str], width: int) -> str:
    """An expression to use in place of `plain`."""
    op, target = value.op, writer.target
    if value.operands[-1].dtype == FLOAT64:
        return plain

    def helper(name: str) -> str:
        if target.has.slow_builtins and name in ("erf", "erfc", "beside_one"):
            writer.helper("decay_x", width)  # they call it
        return writer.helper(f"{name}_x", width)

    if target.cuda_capability:
        if op.name in _SHORTER_FOR_HALVES and value.dtype in HALVES:
            return f"{helper(f'half_{op.name}')}({operands[0]})"
        if op is scalar.EXP and _is_shifted_half(value.operands[0]):
            return f"{helper('quick_exp')}({operands[0]})"
        if op is scalar.DIVIDE and isinstance(by := value.operands[1], Literal) and 2**-30 < by.number < 2**30:
            return f"{helper('by_constant')}({', '.join(operands)})"
        plain = _ON_NVIDIA[op].format(*operands) if op in _ON_NVIDIA else plain
    if (target.cuda_capability or target.has.slow_builtins) and op in (scalar.GELU, scalar.GELU_SLOPE):
        return f"{helper(op.name)}({operands[0]})"
    if target.has.slow_builtins and op is scalar.TANH:
        return f"{helper('tanh')}({operands[0]})"
    if target.has.slow_builtins and op in _NARROWER:
        builtin, own = _NARROWER[op]
        plain = plain.replace(f"{builtin}(", f"{helper(own)}(")
    return (_SLOW_BUILTINS if target.has.slow_builtins else _ALWAYS_INLINED).sub(lambda x: f"{helper(x[1])}(", plain)


def _is_shifted_half(value: Value) -> bool:
    """As the scores of a softmax are. Their own rounding is a thousand times the error of a quick exponential."""
    shifted = False
    while isinstance(value, Apply) and value.op is scalar.SUBTRACT:
        value, shifted = value.operands[0], True
    return shifted and isinstance(value, Apply) and value.op is scalar.CAST and value.operands[0].dtype in HALVES
