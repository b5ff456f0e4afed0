"""`tensor.eval()`. It needs the runtime, which the graph knows nothing of, so it enters itself among the methods."""

from __future__ import annotations

import numpy as np

from axfuse.graph.errors import Error
from axfuse.graph.primitives.leaves import Placeholder, Variable
from axfuse.graph.tensor import METHODS, Tensor
from axfuse.graph.walk import in_order
from axfuse.runtime.factory import executor


def evaluate(x: Tensor) -> np.ndarray:
    if isinstance(x, Variable):
        return x.numpy()
    for node in in_order([x]):
        if isinstance(node.op, Placeholder):
            raise Error(
                f"cannot eval a tensor that reads {node!r}, made at {node.origin}. "
                "Write af.executor(x, *placeholders)(*arrays)."
            )
    with executor(x) as compute:
        return compute()


METHODS["eval"] = evaluate
