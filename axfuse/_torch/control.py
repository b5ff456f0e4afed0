"""PyTorch's branches and loops. Their graphs arrive as functions from a list of values to a list of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import axfuse as af
from axfuse._positional import named, scalar
from axfuse._torch.registry import as_tensor
from axfuse._torch.tensors import Unsupported
from axfuse.graph.dtypes import BOOL, INT64
from axfuse.graph.tensor import Tensor

Body: TypeAlias = Callable[[Sequence[Any]], list[Any]]


def _cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> list[Any]:
    taken: list[Any] = []

    def first() -> list[Any]:
        taken.extend(if_true(operands))
        return taken

    return list(af.cond(_truth(predicate), first, lambda: _alike(if_false(operands), taken)))


def _while_loop(condition: Body, body: Body, carried: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    state = [x if isinstance(x, Tensor) else as_tensor(x, INT64) for x in carried]
    found: list[Any] = af.while_loop(
        lambda now: _truth(condition([*now, *others])[0]), lambda now: _alike(body([*now, *others]), now), state
    )
    return found


def _scan(step: Body, first: Sequence[Tensor], xs: Sequence[Tensor], others: Sequence[Any]) -> list[Any]:
    def advance(carry: list[Tensor], rows: list[Tensor]) -> tuple[list[Any], list[Any]]:
        results = step([*carry, *rows, *others])
        return _alike(results[: len(carry)], carry), results[len(carry) :]

    last, stacks = af.scan(advance, list(first), [x.rename({x.axes.names[0]: "trip"}) for x in xs], "trip")
    return [*last, *(x if x is None else x.rename(trip=x.axes.fresh_name("T")) for x in stacks)]


def _truth(x: Any) -> Tensor:
    return scalar(as_tensor(x, BOOL))


def _alike(values: Sequence[Any], models: Sequence[Any]) -> list[Any]:
    def matched(x: Any, model: Any) -> Any:
        if not isinstance(model, Tensor) or x is None:
            return x
        if (x := x if isinstance(x, Tensor) else as_tensor(x, model.dtype)).axes.extents != model.axes.extents:
            raise Unsupported("its shapes differ between its branches or its trips")
        return named(x, model.axes.names)

    return list(map(matched, values, models))


CONTROL_FLOW: dict[str, Callable[..., list[Any]]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda body, xs, others: _scan(body, [], xs, others),
}
