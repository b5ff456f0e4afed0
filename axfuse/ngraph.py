"""The spelling of Intel Nervana graph, for its commonest ops: `import axfuse.ngraph as ng`.

Axes there are objects whose lengths may be set later, and a convolution finds its axes by position. A placeholder
takes the lengths that its axes have at that moment. Every tensor here is an ordinary axfuse tensor.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Self, TypeAlias

import numpy as np

import axfuse as af
from axfuse import executor

__all__ = [
    "Axes",
    "Axis",
    "RandomTensorGenerator",
    "ax",
    "axes_with_order",
    "bprop_conv",
    "cast_axes",
    "constant",
    "convolution",
    "deconvolution",
    "deriv",
    "dot",
    "executor",
    "make_axes",
    "make_axis",
    "output_dim",
    "placeholder",
    "pooling",
    "rng",
    "sum",
    "update_conv",
    "variable",
]

_DATA, _FILTER, _RESULT = "CDHWN", "CTRSK", "KDHWN"
_PARAMS = [f"{kind}_{axis}" for kind in ("pad", "str", "dil") for axis in "dhw"]
_POOL_PARAMS = ["op", *"JTRS", *(f"{kind}_{axis}" for kind in ("pad", "str") for axis in "cdhw")]
_BATCH = "N"
_unnamed = itertools.count()


class _ShapeError(af.AxisError, ValueError):
    """Nervana graph's callers expect a ValueError."""


class Axis:
    """A name, and a length that may be set later."""

    def __init__(self, length: int | None = None, name: str | None = None) -> None:
        self.length = length
        self.name = f"axis {next(_unnamed)}" if name is None else name

    def named(self, name: str) -> Self:
        self.name = name
        return self

    def __repr__(self) -> str:
        return f"{self.name}={self.length}"


_AnyAxes: TypeAlias = Iterable[Axis | af.Axis]


class Axes(tuple[Axis, ...]):
    """Axes in order. A slice or a sum of them shares the axis objects."""

    @property
    def lengths(self) -> tuple[int | None, ...]:
        return tuple(axis.length for axis in self)

    def set_shape(self, shape: Sequence[int]) -> None:
        """Give each axis its length."""
        if len(shape) != len(self):
            raise _ShapeError(f"cannot give the {len(self)} axes {self} the shape {tuple(shape)}.")
        for axis, length in zip(self, shape):
            axis.length = length

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return Axes(found) if isinstance(key, slice) else found

    def __add__(self, other: Any) -> Axes:
        return make_axes([*self, *other])


def make_axis(length: int | None = None, name: str | None = None) -> Axis:
    """A new axis."""
    return Axis(length, name)


def make_axes(axes: _AnyAxes | Axis = ()) -> Axes:
    """`axes` in order. The axes of a tensor are accepted too."""
    members = [axes] if isinstance(axes, Axis | af.Axis) else list(axes)
    if not all(isinstance(axis, Axis | af.Axis) for axis in members):
        raise _ShapeError(f"axes come from make_axis, but got {axes!r}.")
    if len({axis.name for axis in members}) != len(members):
        raise _ShapeError(f"the axes {members} have a name twice.")
    return Axes(axis if isinstance(axis, Axis) else Axis(axis.length, axis.name) for axis in members)


ax = SimpleNamespace(**{name: Axis(name=name) for name in "NCDHWTRSKMPQ"})  # shared axes; N is the batch


class RandomTensorGenerator:
    """Seeded NumPy arrays in the shape of some axes."""

    def __init__(self, seed: int = 0, dtype: Any = np.float32) -> None:
        self._random, self._dtype = np.random.RandomState(seed), dtype

    def uniform(self, low: float, high: float, axes: _AnyAxes) -> np.ndarray:
        lengths: tuple[Any, ...] = make_axes(axes).lengths
        if None in lengths:
            raise _ShapeError(f"cannot fill {axes}: a length is missing. Call set_shape first.")
        return self._random.uniform(low, high, lengths).astype(self._dtype)


rng = RandomTensorGenerator()


def output_dim(length: int, window: int, pad: int, stride: int, *, dilation: int = 1) -> int:
    """The length of a convolution's result."""
    return (length + 2 * pad - dilation * (window - 1) - 1) // stride + 1


def placeholder(axes: _AnyAxes, dtype: Any = "float32") -> af.Tensor:
    """An input. An axis without a length gets one at each call."""
    return af.placeholder({axis.name: axis.length for axis in make_axes(axes)}, dtype)


def variable(axes: _AnyAxes, dtype: Any = "float32", initial_value: Any = 0) -> af.Variable:
    """A variable. `initial_value` is a number, an array, or a function from the axes to one of them."""
    axes = make_axes(axes)
    values = initial_value(axes) if callable(initial_value) else initial_value
    return af.variable(_filled(values, axes), _names(axes), dtype=dtype)


def constant(const: Any, axes: _AnyAxes = (), dtype: Any = "float32") -> af.Tensor:
    """A number at every position of `axes`, or an array that has their lengths."""
    axes = make_axes(axes)
    return af.constant(_filled(const, axes), _names(axes), dtype=dtype)


def cast_axes(tensor: af.Tensor, axes: _AnyAxes) -> af.Tensor:
    """`tensor` with `axes` in the place of its own, by position. The lengths must agree."""
    return _as_result(tensor, axes, "the tensor")


def axes_with_order(x: af.Tensor, axes: _AnyAxes) -> af.Tensor:
    """`x` with its axes in the order of `axes`."""
    with _as_value_errors():
        return x.order(_names(axes))


def dot(x: af.Tensor, y: af.Tensor) -> af.Tensor:
    """The sum of `x * y` along every axis that both have."""
    with _as_value_errors():
        return af.dot(x, y, [name for name in x.axes.names if name in y.axes])


def sum(x: af.Tensor, reduction_axes: _AnyAxes | None = None, out_axes: _AnyAxes | None = None) -> af.Tensor:
    """The sum along `reduction_axes`, or along all but `out_axes`, or else along all but the batch axis "N"."""
    if reduction_axes is not None and out_axes is not None:
        raise _ShapeError("give reduction_axes or out_axes, but not both.")
    with _as_value_errors():
        if reduction_axes is not None:
            return af.sum(x, _names(reduction_axes))
        if out_axes is None:
            return af.sum(x, x.axes.without(_BATCH).names)
        return af.sum(x, x.axes.without(_names(out_axes)).names).order(_names(out_axes))


def deriv(dependent: af.Tensor, independent: af.Tensor, error: af.Tensor | None = None) -> af.Tensor:
    """The gradient of `sum(dependent * error)` to `independent`. `error` defaults to ones."""
    with _as_value_errors():
        return af.grad(dependent, independent, af.ones_like(dependent) if error is None else error)


def convolution(params: Mapping[str, int], inputs: af.Tensor, filters: af.Tensor, axes: _AnyAxes) -> af.Tensor:
    """(C, D, H, W, N) by (C, T, R, S, K) to `axes`, which are (K, M, P, Q, N): by position, whatever the names.

    `params` holds `pad_`, `str_` and `dil_` for `d`, `h` and `w`. Those left out are 0, 1 and 1.
    """
    geometry = _geometry(params)
    x, w = _by_position(inputs, _DATA, "convolution input"), _by_position(filters, _FILTER, "convolution filter")
    with _as_value_errors():
        return _as_result(af.conv(x, w, "C", dict(zip("DHW", "TRS")), *geometry), axes, "the convolution")


def deconvolution(params: Mapping[str, int], inputs: af.Tensor, filters: af.Tensor, axes: _AnyAxes) -> af.Tensor:
    """The transpose of `convolution`: (K, M, P, Q, N) by (C, T, R, S, K) to `axes`, which are (C, D, H, W, N)."""
    geometry, wanted = _geometry(params), make_axes(axes)
    x, w = _by_position(inputs, _RESULT, "deconvolution input"), _by_position(filters, _FILTER, "deconvolution filter")
    sizes = {name: length for name, length in zip("DHW", wanted.lengths[1:]) if length is not None}
    with _as_value_errors():
        y = af.conv_transpose(x, w, "K", dict(zip("DHW", "TRS")), *geometry, out_size=sizes)
    return _as_result(y, wanted, "the deconvolution")


def pooling(params: Mapping[str, Any], inputs: af.Tensor, axes: _AnyAxes) -> af.Tensor:
    """(C, D, H, W, N) pooled to `axes`, by position. Padding is ignored.

    `params` holds `op`, which is "max" or "avg", the window's sizes `J`, `T`, `R` and `S`, and `pad_` and `str_` for
    `c`, `d`, `h` and `w`. Sizes and strides that are left out are 1, and pads 0.
    """
    _check_params(params, _POOL_PARAMS, "pooling")
    if params.get("op") not in ("max", "avg"):
        raise _ShapeError(f'the "op" of a pooling is "max" or "avg", but got {params.get("op")!r}.')
    x = _by_position(inputs, _DATA, "pooling input")
    window = {name: params.get(size, 1) for name, size in zip("CDHW", "JTRS")}
    geometry = _per_axis(params, "str", "CDHW", 1), _per_axis(params, "pad", "CDHW", 0)
    with _as_value_errors():
        if params["op"] == "max":
            return _as_result(af.max_pool(x, window, *geometry), axes, "the pooling")
        return _as_result(af.avg_pool(x, window, *geometry, count_pad=False), axes, "the pooling")


def bprop_conv(errors: af.Tensor, inputs: af.Tensor, filters: af.Tensor, output: af.Tensor) -> af.Tensor:
    """The gradient to `inputs` of the convolution `output`, given its own gradient `errors`."""
    return af.grad(output, inputs, _by_position(errors, output.axes.names, "errors"))


def update_conv(errors: af.Tensor, inputs: af.Tensor, filters: af.Tensor, output: af.Tensor) -> af.Tensor:
    """The gradient to `filters` of the convolution `output`, given its own gradient `errors`."""
    return af.grad(output, filters, _by_position(errors, output.axes.names, "errors"))


def _by_position(x: af.Tensor, names: Sequence[str], what: str) -> af.Tensor:
    if not isinstance(x, af.Tensor):
        raise af.Error(f"{what} must be a tensor, but got a {type(x).__name__}.")
    if len(x.axes) != len(names):
        raise _ShapeError(f"{what} shape must be length {len(names)}, found {len(x.axes)}")
    return x.rename(dict(zip(x.axes.names, names)))


def _as_result(y: af.Tensor, axes: _AnyAxes, what: str) -> af.Tensor:
    """`y` under the names of `axes`, whose lengths it must have."""
    wanted = make_axes(axes)
    agree = all(None in (given, found) or given == found for given, found in zip(wanted.lengths, y.shape))
    if len(wanted) != len(y.axes) or not agree:
        raise _ShapeError(f"{what} gives the lengths {y.shape}, but axes is {wanted}.")
    return _by_position(y, _names(wanted), what)


def _names(axes: _AnyAxes) -> list[str]:
    return [axis.name for axis in make_axes(axes)]


def _filled(values: Any, axes: Axes) -> np.ndarray:
    lengths: tuple[Any, ...] = axes.lengths
    if None in lengths or np.shape(values) not in ((), lengths):
        raise _ShapeError(f"cannot fill the axes {axes} with values of the shape {np.shape(values)}.")
    return np.broadcast_to(values, lengths)


def _geometry(params: Mapping[str, int]) -> tuple[dict[str, int], dict[str, int], dict[str, int]]:
    """A convolution's stride, pad and dilation."""
    _check_params(params, _PARAMS, "convolution")
    return _per_axis(params, "str", "DHW", 1), _per_axis(params, "pad", "DHW", 0), _per_axis(params, "dil", "DHW", 1)


def _per_axis(params: Mapping[str, int], kind: str, names: str, default: int) -> dict[str, int]:
    return {name: params.get(f"{kind}_{name.lower()}", default) for name in names}


def _check_params(params: Mapping[str, Any], known: Sequence[str], what: str) -> None:
    if stray := [key for key in params if key not in known]:
        raise _ShapeError(f'"{stray[0]}" is not a {what} parameter. They are {", ".join(known)}.')


@contextmanager
def _as_value_errors() -> Iterator[None]:
    try:
        yield
    except af.AxisError as error:
        raise _ShapeError(str(error)) from None
