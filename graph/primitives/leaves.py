"""The nodes without inputs: placeholders, variables, constants and counters."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from axfuse.graph.axes import Axes, AxesLike, AxisNames, as_names
from axfuse.graph.dtypes import INT32, DType, Scalar, as_dtype, as_scalar, carried, convert
from axfuse.graph.errors import AxisError
from axfuse.graph.index import Index, IndexLike, Resolve, as_index, counters
from axfuse.graph.lengths import Size
from axfuse.graph.origin import warn
from axfuse.graph.tensor import METHODS, Op, Operand, Tensor


class Resident(Protocol):
    """A variable's values in a device's memory."""

    def read(self) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class Leaf(Op):
    """A value from outside the graph. Two leaves are the same only if they are one object."""

    name: str | None

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def label(self) -> str:
        return super().label + (f' "{self.name}"' if self.name else "")


class Placeholder(Leaf):
    pass


@dataclass(frozen=True, eq=False)
class Donated(Placeholder):
    """An input that the caller gives up, so that the output at this place may be written over it."""

    output: int

    @property
    def label(self) -> str:
        return f"placeholder for output {self.output}"


@dataclass(frozen=True, eq=False)
class Constant(Leaf):
    array: np.ndarray = field(repr=False)

    @cached_property
    def has_reduced_range(self) -> bool:
        """Whether it is int8 within 64 of zero, as quantisers write it for CPUs without VNNI."""
        return bool(self.array.dtype == np.int8 and -64 <= self.array.min(initial=0) <= self.array.max(initial=0) <= 64)


@dataclass(eq=False)
class Contents:
    """Where a variable's values are now. `version` counts changes, so that what was derived from them is redone."""

    values: np.ndarray | Resident
    version: int = 0
    path: str = ""  # under which a model holds the variable, such as "layers.2.weight"

    def read(self) -> np.ndarray:
        return self.values.copy() if isinstance(self.values, np.ndarray) else self.values.read()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle starts on the host, whichever device the values are on."""
        return Contents, (self.read(), 0, self.path)


@dataclass(frozen=True, eq=False)
class State(Leaf):
    contents: Contents = field(repr=False)

    @property
    def label(self) -> str:
        name = self.contents.path or self.name
        return "variable" + (f' "{name}"' if name else "")


@dataclass(frozen=True)
class Fill(Op):
    """One value everywhere."""

    value: Scalar = field(compare=False)
    bits: str = field(init=False, repr=False)  # 0.0 and -0.0 differ, and NaN equals itself

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", repr(self.value))

    @property
    def label(self) -> str:
        return self.bits


@dataclass(frozen=True)
class Iota(Op):
    """A formula of each element's own position, and of the unknown lengths."""

    formula: Index

    def bind(self, resolve: Resolve) -> Self:
        return replace(self, formula=self.formula.bind(resolve))

    def open_lengths(self) -> Iterable[Size]:
        return self.formula.open


def _in_place(name: str) -> Callable[[Variable, Operand], Any]:
    def operator(variable: Variable, other: Operand) -> Any:
        if not isinstance(other, Tensor):  # `h = start; h += x` only builds a graph, but `w *= 0.5` means more
            warn_of_replacement(variable)
        return METHODS[name](variable, other)

    return operator


class Variable(Tensor):
    """A tensor that keeps its values between calls. It lives on the device of the executor that used it last."""

    __slots__ = ()
    op: State

    @property
    def name(self) -> str | None:
        return self.op.name

    def numpy(self) -> np.ndarray:
        """A copy of the current values."""
        return self.op.contents.read()

    def assign(self, array: Any) -> None:
        """Replace the values with a copy of `array`, which has this variable's shape."""
        values = convert(array, self.dtype, self.op.label)
        if values.shape != self.shape:
            raise AxisError(f"cannot assign an array of shape {values.shape} to {self.op.label} {self.axes}.")
        self.op.contents.values = values.copy()
        self.op.contents.version += 1

    __iadd__ = _in_place("add")
    __isub__ = _in_place("subtract")
    __imul__ = _in_place("multiply")
    __itruediv__ = _in_place("divide")
    __ifloordiv__ = _in_place("floor_divide")
    __imod__ = _in_place("remainder")
    __ipow__ = _in_place("power")


def warn_of_replacement(variable: Variable) -> None:
    warn(
        f"this does not change {variable.op.label}. It puts another value in its place, which parameters() leaves out "
        "and no optimiser trains. To change a variable, use assign, as in w.assign(w.numpy() * 0.5), or an executor's "
        "updates=."
    )


def placeholder(axes: AxesLike, dtype: Any = "float32", name: str | None = None) -> Tensor:
    """An input that each call supplies. `axes` maps names to lengths; a length of None is bound at the call."""
    return Tensor(Placeholder(name), (), axes, as_dtype(dtype))


def variable(array: Any, axes: AxisNames = (), name: str | None = None, dtype: Any = None) -> Variable:
    """State that executors read and update, starting as a copy of `array`. float64 needs `dtype="float64"`."""
    values, named = _named_array(array, axes, dtype, "a variable")
    return Variable(State(name, Contents(values)), (), named, values.dtype)


def constant(array: Any, axes: AxisNames = (), name: str | None = None, dtype: Any = None) -> Tensor:
    """A copy of `array` that never changes. float64 needs `dtype="float64"`."""
    values, named = _named_array(array, axes, dtype, "a constant")
    op = Fill(as_scalar(values.item(), values.dtype)) if values.size == 1 else Constant(name, values)
    return Tensor(op, (), named, values.dtype)


def full(axes: AxesLike, value: Scalar, dtype: Any = "float32") -> Tensor:
    """`value` at every position of `axes`."""
    dtype = as_dtype(dtype)
    return Tensor(Fill(as_scalar(value, dtype)), (), axes, dtype)


def coefficient(axes: AxesLike, value: Scalar, dtype: DType) -> Tensor:
    """`value` as an operand of arithmetic that rounds its result. There a half type does not round it as well."""
    return Tensor(Fill(as_scalar(value, carried(dtype))), (), axes, dtype)


def zeros_like(x: Tensor) -> Tensor:
    """Zeros with the axes and type of `x`."""
    return full(x.axes, 0, x.dtype)


def ones_like(x: Tensor) -> Tensor:
    """Ones with the axes and type of `x`."""
    return full(x.axes, 1, x.dtype)


def iota(axes: AxesLike, along: str, dtype: Any = "int32") -> Tensor:
    """Each element's position 0, 1, 2... on the axis `along`."""
    axes = Axes(axes)
    return formula(counters(axes.extents)[axes.position(along, "count along")], axes, as_dtype(dtype))


def formula(index: IndexLike, axes: AxesLike = (), dtype: DType = INT32) -> Tensor:
    """The value of `index`, a form over `counters(axes.extents)` and unknown lengths."""
    return Tensor(Iota(as_index(index)), (), axes, dtype)


def _named_array(array: Any, axes: AxisNames, dtype: Any, what: str) -> tuple[np.ndarray, Axes]:
    values = convert(array, None if dtype is None else as_dtype(dtype), what).copy()
    names = as_names(axes)
    if len(names) != values.ndim:
        raise AxisError(f"{what} of shape {values.shape} needs {values.ndim} axis names, but got {names}.")
    declared = axes.lengths if isinstance(axes, Axes) else axes.values() if isinstance(axes, dict) else values.shape
    if any(length not in (None, found) for length, found in zip(declared, values.shape)):
        raise AxisError(f"{what} of shape {values.shape} cannot have the axes {axes}.")
    values.flags.writeable = False
    return values, Axes(dict(zip(names, values.shape)))
