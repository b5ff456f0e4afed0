"""Reverse-mode differentiation. The rules stand beside their primitives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

from axfuse.graph.dtypes import is_float
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.origin import inheriting
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.leaves import ones_like, zeros_like
from axfuse.graph.primitives.views import align
from axfuse.graph.tensor import Op, Tensor, check_tensors
from axfuse.graph.walk import in_order


@dataclass(frozen=True)
class StopGradient(Op):
    transparent = True


def stop_gradient(x: Tensor) -> Tensor:
    """`x`, treated as a constant by `grad`."""
    check_tensors("stop the gradient of", x)
    return Tensor(StopGradient(), [x], x.axes, x.dtype)


@overload
def grad(y: Tensor, targets: Tensor, upstream: Tensor | None = None) -> Tensor: ...
@overload
def grad(y: Tensor, targets: Sequence[Tensor], upstream: Tensor | None = None) -> list[Tensor]: ...


def grad(y: Tensor, targets: Tensor | Sequence[Tensor], upstream: Tensor | None = None) -> Tensor | list[Tensor]:
    """The gradient of `sum(y * upstream)` to each target, with that target's axes and type.

    `upstream` has the axes of `y`, and is needed unless `y` has none. A target that `y` does not depend on gets zeros.
    """
    wanted = [targets] if isinstance(targets, Tensor) else list(targets)
    check_tensors("differentiate", y, *wanted)
    for node in (y, *wanted):
        if not is_float(node.dtype):
            raise Error(f"gradients are for floats, but {node!r} made at {node.origin} is {node.dtype}.")

    nodes = in_order([y])
    on_a_path = set(wanted)
    for node in nodes:
        if is_float(node.dtype) and any(source in on_a_path for source in node.inputs):
            on_a_path.add(node)

    gradients = {y: _seed(y, upstream)}
    for node in reversed(nodes):
        if node not in gradients:
            continue
        with inheriting(node.origin):
            for position, source in enumerate(node.inputs):
                part = node.op.gradient(node, gradients[node], position) if source in on_a_path else None
                if part is not None:
                    part = align(part, source.axes, "differentiate")
                    gradients[source] = gradients[source] + part if source in gradients else part
    results = [gradients[target] if target in gradients else zeros_like(target) for target in wanted]
    return results[0] if isinstance(targets, Tensor) else results


def _seed(y: Tensor, upstream: Tensor | None) -> Tensor:
    if upstream is None:
        if y.axes:
            raise AxisError(f"cannot differentiate {y.axes}: reduce it to no axes first, or give upstream=.")
        return ones_like(y)
    check_tensors("differentiate with", upstream)
    if set(upstream.axes.names) != set(y.axes.names):
        raise AxisError(f"upstream has the axes {upstream.axes}, but needs those of y, {y.axes}.")
    return align(cast(upstream, y.dtype), y.axes, "multiply y and upstream,")
