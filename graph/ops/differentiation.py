"""The gradients that users ask for: of trees, for each sample, and by rules of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

from axfuse.graph.errors import AxisError, Error
from axfuse.graph.ops.per_sample import per_sample_gradients
from axfuse.graph.origin import warn
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.gradient import backpropagate, check_differentiable, seed, stop_gradient
from axfuse.graph.primitives.views import within
from axfuse.graph.tensor import Op, Tensor
from axfuse.graph.trees import Tree, flatten_request
from axfuse.graph.walk import in_order


@overload
def grad(y: Tensor, targets: Tensor, upstream: Tensor | None = None, per: str | None = None) -> Tensor: ...
@overload
def grad(
    y: Tensor, targets: Sequence[Tensor], upstream: Tensor | None = None, per: str | None = None
) -> list[Tensor]: ...
@overload
def grad(y: Tensor, targets: Tree, upstream: Tensor | None = None, per: str | None = None) -> Tree: ...


def grad(y: Tensor, targets: Tree, upstream: Tensor | None = None, per: str | None = None) -> Tree:
    """The gradient of `sum(y * upstream)` to each tensor of the tree `targets`, in a tree of the same structure.

    `upstream` has the axes of `y`, and is needed unless `y` has none. A target that `y` does not depend on gets zeros.
    With `per="N"`, `y` holds a loss for each position of "N", and each gradient has that axis too.
    """
    if isinstance(targets, Iterable) and not isinstance(targets, (Mapping, tuple, str)):
        targets = list(targets)
    if targets is None or callable(getattr(targets, "parameters", None)):
        raise Error(f"cannot differentiate to a {type(targets).__name__}. Pass tensors, such as model.parameters().")
    wanted, structure = flatten_request(targets)
    check_differentiable(y, *wanted)
    _warn_of_unread(y, wanted)
    if per is None:
        return structure.rebuild(backpropagate({y: seed(y, upstream)}, wanted))
    return structure.rebuild(per_sample_gradients(y, wanted, upstream, per))


def _warn_of_unread(y: Tensor, targets: Sequence[Tensor]) -> None:
    """An unused weight is common. An unused view, cast or product of one was nearly always meant as the weight."""
    computed = [target for target in targets if target.inputs]
    read = set(in_order([y])) if computed else set()
    for target in computed:
        if target not in read:
            warn(
                f"the gradient to {target!r}, made at {target.origin}, is all zeros, because the loss never read it. "
                "A view, a cast or any other op gives a new tensor. Take the gradient to the tensor that the loss was "
                "built from, and apply the op to that gradient."
            )


@dataclass(frozen=True)
class _UsersRule:
    """A user's `backward`. Its repr is the same in every process, since ranks compare their graphs."""

    name: str
    backward: Callable[..., Any] = field(repr=False)
    arguments: tuple[Any, ...] = field(repr=False, compare=False)  # with _TENSOR for each that is an input


_TENSOR = Ellipsis


@dataclass(frozen=True)
class CustomGradient(Op):
    """Its first input, which a user's function made from the others without letting their gradients through."""

    rule: _UsersRule
    transparent = True

    @property
    def label(self) -> str:
        return self.rule.name

    def gradients(self, node: Tensor, upstream: Tensor, positions: Sequence[int]) -> list[Tensor | None]:
        tensors = iter(node.inputs[1:])
        arguments = [next(tensors) if each is _TENSOR else each for each in self.rule.arguments]
        returned = self.rule.backward(upstream, node, *arguments)
        parts = returned if isinstance(returned, (tuple, list)) else [returned]
        if len(parts) != len(arguments):
            raise Error(
                f"the backward function of {self.label}, called at {node.origin}, must give a gradient or None for "
                f"each of its {len(arguments)} inputs, but gave {len(parts)}."
            )
        found: list[Tensor | None] = [upstream]  # this reaches only what the function read from outside
        for number, (argument, part) in enumerate(zip(arguments, parts)):
            if isinstance(argument, Tensor):
                found.append(None if part is None else self._fitted(part, argument, number))
        return [found[position] for position in positions]

    def _fitted(self, part: Tensor, argument: Tensor, number: int) -> Tensor:
        what = f"the gradient to input {number} of {self.label}"
        if isinstance(part, Tensor) and (stray := part.axes.without(argument.axes.names)):
            raise AxisError(f"{what} has the axes {part.axes}, but the input {argument.axes}. Sum over {stray.names}.")
        return cast(within(part, argument.axes, what), argument.dtype)


def custom_gradient(forward: Callable[..., Tensor], backward: Callable[..., Any]) -> Callable[..., Tensor]:
    """The function `forward`, with `backward(upstream, result, *inputs)` as its gradient.

    `backward` gives a gradient, or None, for each input. Tensors that `forward` reads from outside, such as a layer's
    weights, get their ordinary gradients.
    """
    if not callable(forward) or not callable(backward):
        raise Error(f"custom_gradient takes two functions, but got {forward!r} and {backward!r}.")
    return functools.update_wrapper(functools.partial(_call, forward, backward), forward, updated=())


def _call(forward: Callable[..., Tensor], backward: Callable[..., Any], *inputs: Any) -> Tensor:
    result = forward(*(stop_gradient(each) if isinstance(each, Tensor) else each for each in inputs))
    if not isinstance(result, Tensor):
        raise Error(f"a function with a custom gradient must give one tensor, but gave a {type(result).__name__}.")
    name = getattr(forward, "__name__", "")
    arguments = tuple(_TENSOR if isinstance(each, Tensor) else each for each in inputs)
    rule = _UsersRule(name if name.isidentifier() else "custom", backward, arguments)
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    return Tensor(CustomGradient(rule), [result, *tensors], result.axes, result.dtype)
