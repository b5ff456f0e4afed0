"""The ops on lists of tensors that optimisers use. Each is one program, however long its lists are."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import axfuse as af
from axfuse._torch import residence
from axfuse._torch.options import Options
from axfuse._torch.residence import METADATA_ONLY, is_resident
from axfuse._torch.results import Results
from axfuse._torch.tensors import DTYPES
from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import DType, carried
from axfuse.graph.primitives.elementwise import widen
from axfuse.graph.primitives.leaves import Donated, Placeholder
from axfuse.graph.tensor import Tensor
from axfuse.runtime.launch.quantities import Shapes
from axfuse.torch import _eager

aten = torch.ops.aten

Lists = Sequence[Sequence[torch.Tensor]]
Formula = Callable[..., Sequence[Tensor]]

_MOST_PROGRAMS = 256
_SHAPE, _DTYPE = operator.attrgetter("shape"), operator.attrgetter("dtype")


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
_FORMULAS |= {f"{name}.Tensor": _FORMULAS[f"{name}.List"] for name in ("add", "mul", "div")}


class _Program(NamedTuple):
    executor: af.Executor
    results: Results
    number_type: DType


@functools.lru_cache(_MOST_PROGRAMS)
def _program(
    formula: Formula, count: int, written: int, shapes: Shapes, dtypes: tuple[torch.dtype, ...], options: Options
) -> _Program:
    """The inputs are lists of `count` tensors, one after the other, and then rows of numbers."""
    inputs = [
        Tensor(Donated(None, n) if n < written * count else Placeholder(None), (), numbered(shape), DTYPES[dtype])
        for n, (shape, dtype) in enumerate(zip(shapes, dtypes))
    ]
    wide = functools.reduce(np.promote_types, {carried(x.dtype) for x in inputs[:count]})
    table, rows = af.placeholder(dict(zip(("place", "number"), shapes[-1])), wide), []
    for place, row in enumerate(inputs[place::count] for place in range(count)):
        numbers = table[{"place": place % shapes[-1][0]}].astype(carried(row[0].dtype))
        own = [numbers[{"number": n}] for n in range(shapes[-1][1])]
        rows.append([result.astype(x.dtype) for result, x in zip(formula(*map(widen, row), *own), row)])
    executor = options.make_executor([x for column in zip(*rows) for x in column], [*inputs, table], True)
    return _Program(executor, Results(executor, [(dtype, None) for dtype in dtypes]), wide)


def compute(formula: Formula, lists: Lists, numbers: Sequence[Sequence[float]], written: int) -> Any:
    """`formula` takes an element of each list, and a row of `numbers`, of which one may serve all places.

    Its results replace the first `written` lists, or without any are returned.
    """
    count, tensors = len(lists[0]), [x for each in lists for x in each]
    shapes = (*map(_SHAPE, tensors), (len(numbers), len(numbers[0])))
    program = _program(formula, count, written, shapes, tuple(map(_DTYPE, tensors)), _eager.options())
    with np.errstate(over="ignore"):
        table = residence.numbers(np.array(numbers, program.number_type))
    read = [*residence.leases_of(tensors[written * count :]), table]
    if written:
        return residence.overwrite(program.executor, shapes, tensors[: written * count], read)
    return program.results(shapes, read)


def _are_plain(lists: Lists, written: bool) -> bool:
    """Whether each place has float tensors of one kind, and no write can show in another place."""
    first, *others = lists
    dtypes = list(map(_DTYPE, first))
    if not first or not all(dtype.is_floating_point for dtype in set(dtypes)):
        return False
    if any(list(map(_DTYPE, x)) != dtypes or list(map(_SHAPE, x)) != list(map(_SHAPE, first)) for x in others):
        return False
    if (own := residence.own_memories(first)) is None:
        if not all(is_resident(x) and x.is_contiguous() for x in first):
            return False
        own = list(map(residence.memory_of, first))
    if not all(is_resident(x) for each in others for x in each):
        return False
    if not written:
        return True
    places = dict(zip(own, itertools.count()))
    read = (enumerate(map(residence.memory_of, each)) for each in others)
    return len(places) == len(own) and all(places.get(x, place) == place for each in read for place, x in each)


@functools.cache
def with_flags(formula: Formula, *flags: Any) -> Formula:
    """The same object each time, so that its programs are found again."""
    return functools.partial(formula, *flags)


def _single(name: str, *operands: Tensor) -> list[Tensor]:
    return [_FORMULAS[name](*operands)]


@functools.cache
def _signature(op: Any) -> tuple[int, bool, list[tuple[str, Any]]]:
    """How many lists of tensors it takes, whether it writes to the first, and each parameter's name and default."""
    parameters = op._schema.arguments
    count = sum(str(each.type) == "List[Tensor]" for each in parameters)
    return count, op._schema.is_mutable, [(each.name, each.default_value) for each in parameters]


def _for_each(op: Any, name: str, *positional: Any, **named: Any) -> Any:
    """Whatever is not plain goes to PyTorch's loop over the lists."""
    count, writes, defaults = _signature(op)
    given = [*positional, *(named.get(*each) for each in defaults[len(positional) :])]
    lists, length = given[:count], len(given[0])
    shared = [x for x in given[count:] if isinstance(x, torch.Tensor) and is_resident(x) and not x.dim()]
    numbers = given[count + len(shared) :]
    rows = length if any(isinstance(x, list | tuple) for x in numbers) else 1
    columns = [x if isinstance(x, list | tuple) else [x] * rows for x in numbers]
    real = all(len(each) == rows and all(type(x) in (int, float) for x in each) for each in columns)
    if not real or not _are_plain(lists, writes):
        return op.redispatch(METADATA_ONLY, *positional, **named)
    lists += [[x] * length for x in shared]
    return compute(with_flags(_single, name), lists, list(zip(*columns)) or [()], int(writes))


def _norm(order: float, x: Tensor) -> list[Tensor]:
    axes = x.axes.names
    return [af.sqrt(af.sum(x * x, axes)) if order == 2 else (af.sum if order == 1 else af.max)(abs(x), axes)]


def _norms(tensors: Sequence[torch.Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    if dtype is None and ord in (1, 2, math.inf) and _are_plain([tensors], False) and all(x.numel() for x in tensors):
        return compute(with_flags(_norm, ord), [tensors], [()], 0)
    return aten._foreach_norm.Scalar.redispatch(METADATA_ONLY, tensors, ord, dtype)


def kernels() -> dict[Any, Callable[..., Any]]:
    found: dict[Any, Callable[..., Any]] = {aten._foreach_norm.Scalar: _norms}
    for name in _FORMULAS:
        packet, overload = name.split(".")
        for op in (getattr(getattr(aten, f"_foreach_{packet}{end}"), overload) for end in ("", "_")):
            found[op] = functools.partial(_for_each, op, name)
    return found
