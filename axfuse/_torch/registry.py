"""The table of converters, and what a converter is told about its call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

import axfuse as af
from axfuse._positional import expand, make_axes, named, position, usual_names
from axfuse._torch.symbols import Lengths
from axfuse._torch.tensors import graph_dtype
from axfuse.graph.axes import Axes
from axfuse.graph.dtypes import DType, carried, is_float
from axfuse.graph.lengths import Length, Size
from axfuse.graph.primitives.leaves import formula
from axfuse.graph.tensor import Operand, Tensor

Converter = TypeVar("Converter", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}
ON_COMPLEX: dict[str, Callable[..., Any]] = {}  # for the calls in which an argument or a result is complex


def _qualified(name: str) -> str:
    return name if "::" in name else f"aten::{name}"


def converts(*names: str, table: dict[str, Callable[..., Any]] = CONVERTERS) -> Callable[[Converter], Converter]:
    """Enter a converter under names such as "add", for every overload, "max.dim" or "prims::iota".

    It gets a `Call`, then the op's arguments with their defaults filled in. Its results are converted to the types
    that PyTorch expects, and their shapes are checked. It raises `Unsupported` for a use that it does not cover.
    """

    def enter(converter: Converter) -> Converter:
        table.update(dict.fromkeys(map(_qualified, names), converter))
        return converter

    return enter


converts_complex = partial(converts, table=ON_COMPLEX)


def converter_named(name: str) -> Callable[..., Any]:
    """The one for real tensors that was entered under this name."""
    return CONVERTERS[_qualified(name)]


def converter_for(op: Any, table: dict[str, Callable[..., Any]] = CONVERTERS) -> Callable[..., Any] | None:
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return None
    return table.get(f"{op._schema.name}.{op._overloadname}") or table.get(op._schema.name)


@dataclass(frozen=True)
class Call:
    """One use of an op. An example is a tensor with no values, from PyTorch's tracing."""

    examples: Sequence[Any]  # of the arguments that have a position
    results: Sequence[Any]  # examples too
    lengths: Lengths
    random: Callable[[], af.RandomState]

    @property
    def dtype(self) -> DType:
        """The type of the first result, or of its parts if it is complex."""
        return graph_dtype(self.results[0])

    @property
    def wide(self) -> DType:
        """The type in which the first result is computed."""
        return carried(self.dtype)

    def extents(self, result: int = 0) -> list[Size]:
        return [self.lengths.of(length) for length in self.results[result].shape]

    def axes(self, like: Tensor | None = None) -> Axes:
        """The axes of the first result, under the names of `like`."""
        extents = self.extents()
        return make_axes(usual_names(len(extents)) if like is None else like.axes.names, extents)

    def spread(self, value: Operand, dtype: DType | None = None) -> Tensor:
        """A tensor or a number at every position of the first result."""
        x = as_tensor(value, dtype or self.dtype)
        return expand(x, self.axes(x if len(x.axes) == self.results[0].dim() else None))

    @staticmethod
    def spread_as(value: Operand, like: Tensor) -> Tensor:
        return expand(as_tensor(value, like.dtype), like.axes)


def as_tensor(value: Operand | Length, dtype: DType) -> Tensor:
    """A tensor, a number or a length as a tensor of `dtype`. A number is converted as PyTorch converts it."""
    if isinstance(value, Tensor):
        return value.astype(dtype)
    if isinstance(value, Length):
        return formula(value, (), dtype)
    if dtype.kind == "b":
        return af.full((), bool(value), dtype)
    if not is_float(dtype):
        return af.full((), int(value), "int64").astype(dtype)
    return af.full((), value, dtype)


def name_at(x: Tensor, dim: int) -> str:
    return x.axes.names[position(dim, len(x.axes))]


def names_at(x: Tensor, dims: int | Sequence[int] | None) -> list[str]:
    """The axes that an op works along. None, or no dimension, means all. A tensor with no axes accepts 0 and -1."""
    dims = [dims] if isinstance(dims, int) else dims
    return [name_at(x, dim) for dim in dims] if dims and x.axes else list(x.axes.names)


def pull_back(function: Callable[..., Tensor], inputs: Sequence[Tensor], upstream: Tensor) -> list[Tensor]:
    """The gradients of one op. Its inputs are cut off from what they came from, and so from each other."""
    apart = [af.stop_gradient(x) for x in inputs]
    result = function(*apart)
    return af.grad(result, apart, named(upstream, result.axes.names))


def is_number(value: object, number: float) -> bool:
    """Whether an argument, which may be a tensor at run time, is known to be `number`."""
    return isinstance(value, int | float) and value == number
