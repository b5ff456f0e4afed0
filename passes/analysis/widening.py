"""Casts from a half type to the type that carries it, which change no value."""

from __future__ import annotations

from axfuse.graph.dtypes import HALVES, carried
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.scalar import applies
from axfuse.graph.tensor import Tensor


def widens(node: Tensor) -> bool:
    casts = applies(node, scalar.CAST)
    return casts and node.inputs[0].dtype in HALVES and node.dtype == carried(node.inputs[0].dtype)


def before_widening(x: Tensor) -> Tensor:
    return x.inputs[0] if widens(x) else x
