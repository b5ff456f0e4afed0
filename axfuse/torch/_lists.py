"""The ops on lists of tensors that optimisers use. Each is one program, however long its lists are."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import axfuse as af
from axfuse._torch import residence
from axfuse._torch.options import Options
from axfuse._torch.residence import METADATA_ONLY, is_resident
from axfuse._torch.tensors import DTYPES
from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import carried
from axfuse.graph.primitives.elementwise import widen
from axfuse.graph.tensor import Tensor
from axfuse.torch import _eager

aten = torch.ops.aten

Lists = Sequence[Sequence[torch.Tensor]]
Formula = Callable[..., Sequence[Tensor]]

_MOST_PROGRAMS = 256


def _between(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    """From the nearer end, as PyTorch does."""
    return af.where(abs(weight) < 0.5, x + weight * (y - x), y - (y - x) * (1 - weight))


# Each takes an element of each list, and then the number if there is one.
_WITH_NUMBER: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "lerp": _between,
    "addcmul": lambda x, a, b, factor: x + factor * a * b,
    "addcdiv": lambda x, a, b, factor: x + factor * (a / b),
}
_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "add.List": lambda x, y, alpha: x + alpha * y,
    "sub.List": lambda x, y, alpha: x - alpha * y,
    "mul.List": operator.mul,
    "div.List": operator.truediv,
    "maximum.List": af.maximum,
    "sqrt.default": af.sqrt,
    "neg.default": operator.neg,
    **{f"{name}.{end}": formula for name, formula in _WITH_NUMBER.items() for end in ("Scalar", "ScalarList")},
}


@functools.lru_cache(_MOST_PROGRAMS)
def _executor(
    formula: Formula, flags: tuple[Any, ...], layouts: tuple[Any, ...], numbers: int, options: Options
) -> Any:
    """`layouts` has, for each place in the lists, the shapes and types there. Each place has so many `numbers`."""
    rows = [[af.placeholder(numbered(shape), dtype) for shape, dtype in row] for row in layouts]
    wide = functools.reduce(np.promote_types, {carried(row[0].dtype) for row in rows})
    table, outputs = af.placeholder({"place": len(rows), "number": numbers}, wide), []
    for place, row in enumerate(rows):
        own = [table[{"place": place, "number": n}].astype(carried(row[0].dtype)) for n in range(numbers)]
        results = formula(*flags, *map(widen, row), *own)
        outputs += [result.astype(x.dtype) for result, x in zip(results, row)]
    return options.make_executor(outputs, [*(x for row in rows for x in row), table], True), wide


def _compute(formula: Formula, flags: tuple[Any, ...], lists: Lists, numbers: Sequence[Sequence[float]]) -> list[Any]:
    """The results, place by place. `formula` takes the `flags`, an element of each list, and a row of `numbers`."""
    rows = [list(map(residence.device_array, row)) for row in zip(*lists, strict=True)]
    layouts = tuple([tuple([(x.shape, x.dtype) for x in row]) for row in rows])
    executor, wide = _executor(formula, flags, layouts, len(numbers[0]), _eager.options())
    with np.errstate(over="ignore"):
        table = residence.numbers(np.array(numbers, wide))
    return residence.enqueue(executor, [*(x for row in rows for x in row), table])


def _are_plain(lists: Lists, written: bool) -> bool:
    """Whether each place has float tensors of one kind, and no write can show in another place."""
    first = lists[0]
    if not first or any(len(each) != len(first) for each in lists):
        return False
    for x, *others in zip(*lists):
        if not (x.is_floating_point() and is_resident(x) and x.is_contiguous()):
            return False
        if not all(y.dtype is x.dtype and y.shape == x.shape and is_resident(y) for y in others):
            return False
    places = {residence.memory_of(x): place for place, x in enumerate(first)} if written else {}
    return all(places.get(residence.memory_of(x), n) == n for each in lists if places for n, x in enumerate(each))


def _single(name: str, *operands: Tensor) -> list[Tensor]:
    return [_FORMULAS[name](*operands)]


def _for_each(op: Any, name: str, *positional: Any, **named: Any) -> Any:
    """Whatever is not plain goes to PyTorch's loop over the lists."""
    parameters = op._schema.arguments
    given = [*positional, *(named.get(each.name, each.default_value) for each in parameters[len(positional) :])]
    count = sum("Tensor" in str(each.type) for each in parameters)
    lists, writes = given[:count], op._schema.is_mutable
    numbers = [list(x) if isinstance(x, list | tuple) else [x] * len(lists[0]) for x in given[count:]]
    real = all(len(each) == len(lists[0]) and all(type(x) in (int, float) for x in each) for each in numbers)
    if not real or not _are_plain(lists, writes):
        return op.redispatch(METADATA_ONLY, *positional, **named)
    results = _compute(_single, (name,), lists, list(zip(*numbers)) or [()] * len(lists[0]))
    if not writes:
        return [residence.resident_tensor(array, x.dtype) for array, x in zip(results, lists[0])]
    for x, array in zip(lists[0], results):
        residence.store(x, array)
    return None


def _adam_step(
    decoupled: bool, amsgrad: bool, decays: bool, scaled: bool, guarded: bool, *given: Tensor
) -> list[Tensor]:
    """Its operands are those that `_fused_adam` lists, and its results replace the first of them."""
    *tensors, sign, rate, rest1, rest2, decay, eps = given
    count = 4 + amsgrad
    (*state, gradient), (step, *loss_scaling) = tensors[:count], tensors[count:]
    weight, mean, square = state[:3]
    unscaled = gradient / loss_scaling[0] if scaled else gradient
    slope = sign * unscaled + decay * weight if decays and not decoupled else sign * unscaled
    weight = weight - rate * decay * weight if decays and decoupled else weight
    mean, square = mean + rest1 * (slope - mean), square + rest2 * (slope * slope - square)
    greatest = af.maximum(state[3], square) if amsgrad else square
    first, second = (-af.expm1(step * af.log1p(-rest)) for rest in (rest1, rest2))
    weight = weight - rate / first * mean / (af.sqrt(greatest) / af.sqrt(second) + eps)
    results = [weight, mean, square, *[greatest] * amsgrad, *[unscaled] * scaled]
    return [af.where(loss_scaling[-1] == 1, old, new) for old, new in zip(tensors, results)] if guarded else results


def _fused_adam(
    decoupled: bool,
    weights: Any,
    gradients: Any,
    means: Any,
    squares: Any,
    greatest: Any,
    steps: Any,
    *,
    grad_scale: Any = None,
    found_inf: Any = None,
    **how: Any,
) -> None:
    if not weights:
        return
    state = [weights, means, squares, *[greatest] * how["amsgrad"]]
    if any(x.shape != row[0].shape or x.dtype not in DTYPES for row in zip(*state, gradients) for x in row):
        raise RuntimeError("a fused optimiser needs a gradient and moments of each parameter's shape.")
    loss_scaling = [[x.reshape(())] * len(weights) for x in (grad_scale, found_inf) if x is not None]
    flags = decoupled, how["amsgrad"], how["weight_decay"] != 0, grad_scale is not None, found_inf is not None
    numbers = [1 - 2 * how["maximize"], float(how["lr"]), 1 - how["beta1"], 1 - how["beta2"]]
    numbers += [how["weight_decay"], how["eps"]]
    results = iter(_compute(_adam_step, flags, [*state, gradients, steps, *loss_scaling], [numbers] * len(weights)))
    for row in zip(*state, *[gradients] * (grad_scale is not None)):
        for x in row:
            residence.store(x, next(results))


def kernels() -> dict[Any, Callable[..., Any]]:
    found: dict[Any, Callable[..., Any]] = {}
    for name in _FORMULAS:
        packet, overload = name.split(".")
        for op in (getattr(getattr(aten, f"_foreach_{packet}{end}"), overload) for end in ("", "_")):
            found[op] = functools.partial(_for_each, op, name)
    for packet, decoupled in ((aten._fused_adam_, False), (aten._fused_adamw_, True)):
        found |= dict.fromkeys((packet.default, packet.tensor_lr), functools.partial(_fused_adam, decoupled))
    return found
