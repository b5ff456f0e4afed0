"""Reverse-mode differentiation. The rules stand beside their primitives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import overload

from axfuse.graph.collector import collector_paused
from axfuse.graph.dtypes import is_float
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.origin import inheriting
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.leaves import ones_like, zeros_like
from axfuse.graph.primitives.loop_gradient import loop_gradients
from axfuse.graph.primitives.loops import Result
from axfuse.graph.primitives.views import align
from axfuse.graph.tensor import Op, Tensor, check_tensors
from axfuse.graph.walk import in_order


@dataclass(frozen=True)
class StopGradient(Op):
    transparent = True


@dataclass(frozen=True)
class Forgetful(Op):
    """Its first input. The gradient rules of the nodes beneath it read other nodes that have the same values."""

    transparent = True

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor | None:
        return upstream if position == 0 else None

    def stand_ins(self, node: Tensor, upstream: Tensor, earlier: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Those other nodes, given the ones that are in force so far."""
        raise NotImplementedError


def stop_gradient(x: Tensor) -> Tensor:
    """`x`, treated as a constant by `grad`."""
    check_tensors("stop the gradient of", x)
    return Tensor(StopGradient(), [x], x.axes, x.dtype)


@overload
def grad(y: Tensor, targets: Tensor, upstream: Tensor | None = None) -> Tensor: ...
@overload
def grad(y: Tensor, targets: Sequence[Tensor], upstream: Tensor | None = None) -> list[Tensor]: ...


def grad(y: Tensor, targets: Tensor | Sequence[Tensor], upstream: Tensor | None = None) -> Tensor | list[Tensor]:
    """The gradient of `sum(y * upstream)` to one target or to each of a list. `af.grad` builds on it."""
    wanted = [targets] if isinstance(targets, Tensor) else list(targets)
    check_differentiable(y, *wanted)
    results = backpropagate({y: seed(y, upstream)}, wanted)
    return results[0] if isinstance(targets, Tensor) else results


@collector_paused()
def backpropagate(
    seeds: Mapping[Tensor, Tensor], targets: Sequence[Tensor], within: Sequence[Tensor] | None = None
) -> list[Tensor]:
    """The gradient to each target of the sum of `y * upstream`, for each `y` and `upstream` in `seeds`.

    It passes only through the nodes `within`, given in order, if there are any.
    """
    nodes = in_order(seeds) if within is None else within
    on_a_path = set(targets)
    for node in nodes:
        if not on_a_path.isdisjoint(node.inputs) and is_float(node.dtype) and not isinstance(node.op, StopGradient):
            on_a_path.add(node)

    gradients = dict(seeds)
    of_results: dict[Tensor, dict[Op, Tensor]] = {}  # for each loop
    stand_ins: dict[Tensor, Tensor] = {}
    for node in reversed(nodes):
        positions = [position for position, source in enumerate(node.inputs) if source in on_a_path]
        if not positions or (node not in gradients and node not in of_results):
            continue
        if isinstance(node.op, Result):
            own = of_results.setdefault(node.inputs[0], {})
            own[node.op] = own[node.op] + gradients[node] if node.op in own else gradients[node]
            continue
        with inheriting(node.origin.noting(gradient_of=node.origin.gradient_of or node.op.label)):
            parts: Iterable[Tensor | None]
            if isinstance(node.op, Forgetful):
                stand_ins |= node.op.stand_ins(node, gradients[node], stand_ins)
            if node in of_results:
                parts = loop_gradients(node, of_results[node], positions, backpropagate)
            else:
                parts = node.op.gradients(stand_ins.get(node, node), gradients[node], positions)
            for position, part in zip(positions, parts, strict=True):
                if part is not None:
                    source = node.inputs[position]
                    part = align(part, source.axes, "differentiate")
                    gradients[source] = gradients[source] + part if source in gradients else part
    return [gradients[target] if target in gradients else zeros_like(target) for target in targets]


def seed(y: Tensor, upstream: Tensor | None) -> Tensor:
    """`upstream` with the axes and the type of `y`, or 1 if it is None and `y` has no axes."""
    if upstream is None:
        if y.axes:
            raise AxisError(f"cannot differentiate {y.axes}: reduce it to no axes first, or give upstream=.")
        return ones_like(y)
    check_tensors("differentiate with", upstream)
    if set(upstream.axes.names) != set(y.axes.names):
        raise AxisError(f"upstream has the axes {upstream.axes}, but needs those of y, {y.axes}.")
    return align(cast(upstream, y.dtype), y.axes, "multiply y and upstream,")


def check_differentiable(*nodes: Tensor) -> None:
    check_tensors("differentiate", *nodes)
    for node in nodes:
        if not is_float(node.dtype):
            raise Error(f"gradients are for floats, but {node!r} made at {node.origin} is {node.dtype}.")
