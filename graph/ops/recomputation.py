"""Trading work for memory: a function's inner values are computed again when its gradient needs them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from axfuse.graph.computation import Updating
from axfuse.graph.dtypes import is_float
from axfuse.graph.errors import Error
from axfuse.graph.primitives.gradient import Forgetful
from axfuse.graph.primitives.leaves import Constant, State
from axfuse.graph.primitives.loops import Result
from axfuse.graph.primitives.reductions import sum
from axfuse.graph.primitives.scalar import AFTER, Map, applies
from axfuse.graph.primitives.views import align
from axfuse.graph.printing import Print
from axfuse.graph.tensor import Op, Tensor, with_inputs
from axfuse.graph.trees import flatten
from axfuse.graph.walk import post_order

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Argument(Op):
    """Its input, where it enters a function that is recomputed."""

    transparent = True

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor:
        return upstream


@dataclass(frozen=True)
class Recomputed(Forgetful):
    """Its first input, which a function made from the others."""

    def stand_ins(self, node: Tensor, upstream: Tensor, earlier: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        result, *arguments = node.inputs
        copies = {x: _after(earlier.get(x, x), upstream) for x in arguments}
        for inner in _made_since(arguments, result):
            # A loop keeps what its gradient needs, and the values that it gives.
            if inner not in copies and not isinstance(inner.op, Result) and any(x in copies for x in inner.inputs):
                inputs = [copies.get(x, x) for x in inner.inputs]
                has_effect = isinstance(inner.op, (Updating, Print))
                copies[inner] = inputs[0] if has_effect else with_inputs(inner, inputs)
        return copies


def _after(x: Tensor, upstream: Tensor) -> Tensor:
    """`x`, once `upstream` is there. What follows from it is not shared with the forward pass, nor begun early."""
    if applies(x, AFTER):  # for another result of the same call
        return x
    apart = [axis.name for axis in upstream.axes if axis.name not in x.axes or x.axes[axis.name].extent != axis.extent]
    awaited = align(sum(upstream, apart).astype(x.dtype), x.axes, "recompute")
    return Tensor(Map(AFTER), [x, awaited], x.axes, x.dtype)


def _made_since(arguments: Sequence[Tensor], result: Tensor) -> list[Tensor]:
    """The nodes under `result` that are no older than `arguments`, in order."""
    first = min(x.serial for x in arguments)
    return post_order([result], lambda node: [x for x in node.inputs if x.serial >= first])


def recompute(function: Function) -> Function:
    """The same function, but a gradient computes its inner values again from its arguments, and need not keep them.

    The arguments and the result may be trees. `function` may be a layer, and is called once for each call.
    """
    if not callable(function):
        raise Error(f"recompute takes a function or a layer, but got {function!r}.")
    return cast(Function, functools.update_wrapper(functools.partial(_call, function), function, updated=()))


def _call(function: Callable[..., Any], /, *positional: Any, **named: Any) -> Any:
    given, structure = flatten((positional, named))
    arguments = {x: Tensor(Argument(), [x], x.axes, x.dtype) for x in given if _is_activation(x)}
    positional, named = structure.rebuild(arguments[x] if _is_activation(x) else x for x in given)
    returned = function(*positional, **named)
    if not arguments:
        return returned
    results, structure = flatten(returned)
    return structure.rebuild(_marked(y, list(arguments.values())) if _is_activation(y) else y for y in results)


def _is_activation(x: object) -> bool:
    return isinstance(x, Tensor) and is_float(x.dtype) and not isinstance(x.op, (State, Constant))


def _marked(result: Tensor, arguments: Sequence[Tensor]) -> Tensor:
    inside = set(_made_since(arguments, result))
    read = [x for x in arguments if x in inside]
    return Tensor(Recomputed(), [result, *read], result.axes, result.dtype) if read else result
