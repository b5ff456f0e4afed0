"""Activations that exporters spell out. As one op they are quicker, and round only once."""

from __future__ import annotations

import math

import axfuse as af
from axfuse.graph.dtypes import as_scalar, is_float
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.leaves import Fill
from axfuse.graph.primitives.scalar import ScalarOp, applies
from axfuse.graph.tensor import Tensor


def as_activation(product: Tensor) -> Tensor:
    """`x * sigmoid(x)`, or `x * (1 + erf(x / sqrt(2))) * 0.5` in any order. Other products stay as they are."""
    if not is_float(product.dtype):
        return product
    for x, gate in _sides(product, scalar.MULTIPLY):
        if applies(gate, scalar.SIGMOID) and gate.inputs[0] is x:
            return af.silu(x)
    for pair, third in _sides(product, scalar.MULTIPLY):
        for first, second in _sides(pair, scalar.MULTIPLY):
            for half, x, gate in ((first, second, third), (first, third, second), (third, first, second)):
                if _is(half, 0.5) and _is_gate_of(gate, x):
                    return af.gelu(x)
    return product


def _sides(node: Tensor, op: ScalarOp) -> list[tuple[Tensor, ...]]:
    return [node.inputs, node.inputs[::-1]] if applies(node, op) else []


def _is(node: Tensor, number: float) -> bool:
    """As nearly as its type can say."""
    return isinstance(node.op, Fill) and node.op.value == as_scalar(number, node.dtype)


def _is_gate_of(gate: Tensor, x: Tensor) -> bool:
    for one, erf in _sides(gate, scalar.ADD):
        if _is(one, 1) and applies(erf, scalar.ERF):
            (scaled,) = erf.inputs
            divided = any(a is x and _is(b, math.sqrt(2)) for a, b in _sides(scaled, scalar.DIVIDE)[:1])
            return divided or any(a is x and _is(b, math.sqrt(0.5)) for a, b in _sides(scaled, scalar.MULTIPLY))
    return False
