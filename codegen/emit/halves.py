"""Arithmetic in OpenCL's `half`, where a GPU has it. Many do two such operations in the time of one in float.

Only ops that give the same bits either way are done so. A sum or a product of two halves that is rounded to float
first, and then to half, is the correctly rounded one, since a float has more than twice the digits.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from axfuse.codegen.emit.c_types import vector
from axfuse.graph.dtypes import Scalar
from axfuse.graph.primitives import scalar

_ROUNDING = (scalar.ADD, scalar.SUBTRACT, scalar.MULTIPLY)
SAME_IN_HALF = (*_ROUNDING, scalar.NEGATIVE, scalar.ABSOLUTE, scalar.RELU, scalar.MAXIMUM, scalar.MINIMUM)


@np.errstate(over="ignore")
def is_half(number: Scalar) -> bool:
    """A number in arithmetic with halves keeps the precision of float32, so it need not be one."""
    return bool(np.float32(np.float16(number)) == np.float32(number))


def in_half(op: scalar.ScalarOp, operands: Sequence[str], width: int) -> str:
    """The operands and the result are floats that hold halves. Between two such ops, compilers drop the conversions."""
    kind = vector("half", width)
    text = op.c.format(*(f"convert_{kind}({operand})" for operand in operands), T=kind)
    return f"convert_{vector('float', width)}({text})"
