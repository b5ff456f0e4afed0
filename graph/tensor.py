"""The one node type of a graph."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeAlias, cast

import numpy as np

from axfuse.graph.axes import Axes, AxesLike
from axfuse.graph.dtypes import DType, Scalar
from axfuse.graph.errors import Error
from axfuse.graph.habits import ForeignHabits
from axfuse.graph.index import Resolve
from axfuse.graph.lengths import Length, Size
from axfuse.graph.origin import Origin, current_origin

Operand: TypeAlias = "Tensor | Scalar"

next_serial = itertools.count().__next__


@dataclass(frozen=True)
class Op:
    """A primitive with its attributes. Primitives see axes by position; names are checked by the ops above them."""

    transparent: ClassVar[bool] = False  # the value is the first input's; only `grad` or the executor sees the op

    @property
    def label(self) -> str:
        return type(self).__name__.lower()

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor | None:
        """The gradient to `node.inputs[position]`, with its axes, or None where it is zero."""
        return None

    def gradients(self, node: Tensor, upstream: Tensor, positions: Sequence[int]) -> Iterable[Tensor | None]:
        """`gradient` for each of `positions`. An op whose gradients come from one computation defines this instead."""
        return [self.gradient(node, upstream, position) for position in positions]

    def bind(self, resolve: Resolve) -> Self:
        """This op with other open lengths, and without requirements."""
        return self

    def open_lengths(self) -> Iterable[Size]:
        """Those that it holds itself, beside its node's and its inputs'."""
        return ()


# What a tensor's methods do. All of it is built on Tensor, so it enters itself here: see primitives/methods.py.
METHODS: dict[str, Callable[..., Any]] = {}


def _method(name: str, reflected: bool = False) -> Callable[..., Tensor]:
    def method(self: Tensor, *others: Any) -> Tensor:
        return cast(Tensor, METHODS[name](*others, self) if reflected else METHODS[name](self, *others))

    return method


def _operators(name: str) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    return _method(name), _method(name, reflected=True)


class Tensor(ForeignHabits):
    """A value in a graph: an op applied to inputs. It is immutable, and hashed by identity."""

    __slots__ = ("__weakref__", "axes", "dtype", "inputs", "op", "origin", "serial")
    __array_ufunc__ = None  # so that `numpy_scalar * tensor` reaches __rmul__

    op: Op
    inputs: tuple[Tensor, ...]
    axes: Axes
    dtype: DType
    origin: Origin
    serial: int  # later tensors have greater ones

    def __init__(
        self, op: Op, inputs: Iterable[Tensor], axes: AxesLike, dtype: DType, origin: Origin | None = None
    ) -> None:
        _set_op(self, op)
        _set_inputs(self, tuple(inputs))
        _set_axes(self, axes if type(axes) is Axes else Axes(axes))
        _set_dtype(self, dtype)
        _set_origin(self, origin or current_origin())
        _set_serial(self, next_serial())

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a tensor is immutable, so its {name} cannot be set")

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The lengths in order; None where each call binds one."""
        return self.axes.lengths

    def rename(self, mapping: Mapping[str, str] | None = None, /, **names: str) -> Tensor:
        """The same values under other axis names: `x.rename(K="C")`."""
        return _method("rename")(self, {**(mapping or {}), **names})

    def order(self, *names: str | Sequence[str]) -> Tensor:
        """The same values with the axes in this order, which matters only to NumPy and to `merge`."""
        return _method("order")(self, names[0] if len(names) == 1 else names)

    def astype(self, dtype: Any) -> Tensor:
        """The values converted to `dtype`."""
        return _method("cast")(self, dtype)

    def eval(self) -> np.ndarray:
        """The values of a tensor that reads no placeholder, computed on the default device."""
        return cast(np.ndarray, METHODS["eval"](self))

    __getitem__ = _method("subscript")
    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("power")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__ = _operators("left_shift")
    __rshift__, __rrshift__ = _operators("right_shift")
    __lt__, __gt__ = _operators("less")
    __le__, __ge__ = _operators("less_equal")
    __eq__ = _method("equal")  # type: ignore[assignment]
    __ne__ = _method("not_equal")  # type: ignore[assignment]
    __neg__ = _method("negative")
    __abs__ = _method("absolute")
    __invert__ = _method("invert")
    __hash__ = object.__hash__
    __iter__ = None

    def __bool__(self) -> bool:
        raise Error("a tensor has no truth value until an executor runs. Use af.where to choose between values.")

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _method("deepcopy")(self, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.op, self.inputs, self.axes, self.dtype, self.origin)

    def _repr_svg_(self) -> Any:
        """Notebooks draw the graph."""
        return METHODS["picture"](self) if "picture" in METHODS else None

    def __repr__(self) -> str:
        return f"<{self.op.label} {self.axes} {self.dtype}>"


_set_op, _set_inputs, _set_axes, _set_dtype, _set_origin, _set_serial = (
    vars(Tensor)[name].__set__ for name in ("op", "inputs", "axes", "dtype", "origin", "serial")
)


def check_tensors(action: str, *values: object) -> None:
    for value in values:
        if not isinstance(value, Tensor):
            raise Error(f"cannot {action} a {type(value).__name__}: it needs a tensor. Wrap an array in af.constant.")


def sizes(node: Tensor) -> tuple[Size, ...]:
    """The shape, with a formula for each open length."""
    return node.axes.extents


def count(node: Tensor) -> Size:
    """The number of elements."""
    return node.axes._count


def open_lengths(node: Tensor) -> tuple[Length, ...]:
    """Those of its axes and of its op."""
    held = node.op.open_lengths()
    return (*node.axes._open, *(size for size in held if isinstance(size, Length))) if held else node.axes._open


def is_open(node: Tensor) -> bool:
    return bool(open_lengths(node))


def typical_count(node: Tensor) -> int:
    """The number of elements for which choices of speed are made."""
    return node.axes._typical_count


def typical_bytes(node: Tensor) -> int:
    return typical_count(node) * node.dtype.itemsize


def fixed_shape(node: Tensor) -> tuple[int, ...]:
    """The shape of a node that has no open length."""
    return cast(tuple[int, ...], node.axes.extents)


def with_op(node: Tensor, **attributes: Any) -> Tensor:
    """`node` with some attributes of its op changed."""
    return Tensor(replace(node.op, **attributes), node.inputs, node.axes, node.dtype, node.origin)


def with_inputs(node: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """`node` reading other inputs."""
    if len(inputs) == len(node.inputs) and all(map(operator.is_, inputs, node.inputs)):
        return node
    return Tensor(node.op, inputs, node.axes, node.dtype, node.origin)
