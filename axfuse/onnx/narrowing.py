"""Running a model that has float64 inside on a device that has none. Exporters leave it in constants by accident."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from axfuse._positional import leaf
from axfuse.graph.dtypes import FLOAT32, FLOAT64
from axfuse.graph.origin import warn
from axfuse.graph.primitives.leaves import Constant, Fill, Placeholder, State
from axfuse.graph.primitives.scalar import BITS_OF_DOUBLE, FROM_BITS, applies
from axfuse.graph.tensor import Tensor
from axfuse.graph.walk import in_order, rewrite
from axfuse.onnx.folding import Folder


def without_float64(outputs: Sequence[Tensor]) -> list[Tensor]:
    """What follows from constants alone is worked out in float64 and then rounded. The rest is computed in float32.

    A model whose inputs or outputs are float64, or that reads its bits, asks for that precision and stays as it is.
    """
    nodes = in_order(outputs)
    wide = {node for node in nodes if node.dtype == FLOAT64}
    if not wide or not wide.isdisjoint(outputs) or any(isinstance(node.op, Placeholder | State) for node in wide):
        return list(outputs)
    if any(applies(node, BITS_OF_DOUBLE) or (applies(node, FROM_BITS) and node in wide) for node in nodes):
        return list(outputs)
    folder, computed = Folder(_no_probe), []

    def known(node: Tensor) -> np.ndarray | None:
        if isinstance(node.op, Fill):
            return np.array(node.op.value)
        return node.op.array if isinstance(node.op, Constant) else folder.literal(node)

    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        if original not in wide and wide.isdisjoint(original.inputs):
            return None
        dtype = FLOAT32 if original in wide else original.dtype
        if (values := known(original)) is not None:
            return Tensor(leaf(_rounded(values, dtype)).op, (), node.axes, dtype)
        if original in wide and not wide.isdisjoint(original.inputs):
            computed.append(original)
        return Tensor(node.op, node.inputs, node.axes, dtype)

    narrowed, _ = rewrite(outputs, rule)
    if computed:
        warn(f"this device has no float64, so float32 is used in its place, first for {computed[0].origin}.")
    return narrowed


def _rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):
        return values.astype(dtype, order="C")


def _no_probe(x: Tensor) -> np.ndarray:
    raise AssertionError("a literal needs no device")
