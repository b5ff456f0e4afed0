"""What a model takes and gives, and checking what is fed against that."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from axfuse.graph.axes import suggestion
from axfuse.graph.dtypes import DType, as_dtype, convert
from axfuse.graph.errors import AxisError, Error
from axfuse.onnx.element_types import TINY_TENSORS
from axfuse.onnx.resident import Resident
from axfuse.onnx.values import unwrapped

Feed: TypeAlias = "np.ndarray | list[np.ndarray] | None"


@dataclass(frozen=True)
class ValueInfo:
    """An input or output as the model declares it. `name`, `shape` and `type` are as in ONNX Runtime."""

    name: str
    shape: list[int | str | None]
    type: str
    dtype: DType | None = field(default=None, repr=False)  # in the graph; None if undeclared or not supported
    ranked: bool = field(default=False, repr=False)  # whether `shape` is declared


class Interface(NamedTuple):
    inputs: Sequence[ValueInfo]
    outputs: Sequence[ValueInfo]
    defaults: Sequence[str]  # the inputs to which a weight gives one

    @property
    def required_inputs(self) -> list[ValueInfo]:
        return [info for info in self.inputs if info.name not in self.defaults]


def flatten(values: Iterable[Any]) -> list[Any]:
    """The tensors or arrays in some values, of which each may be a sequence or None."""
    return [item for value in values if value is not None for item in (value if isinstance(value, list) else [value])]


def check_names(names: Iterable[str], declared: Sequence[ValueInfo], what: str) -> None:
    known = [info.name for info in declared]
    for name in names:
        if name not in known:
            listed = ", ".join(f'"{each}"' for each in known[:20]) or "none"
            raise Error(f'the model has no {what} "{name}". It has {listed}.{suggestion([str(name)], known)}')


def check_feeds(model: Interface, feeds: Mapping[str, Any], resident: bool = False) -> dict[str, Feed]:
    """The feeds as arrays, in the order of the inputs. With `resident`, those on the device stay there."""
    if not isinstance(feeds, Mapping):
        raise Error(f"feeds are a dict of arrays by input name, but got {type(feeds).__name__}.")
    check_names(feeds, model.inputs, "input")
    checked: dict[str, Feed] = {}
    for info in model.inputs:
        data = unwrapped(feeds.get(info.name))
        if data is None:
            if info.name in model.defaults:
                continue
            if not info.type.startswith("optional"):
                raise Error(f'the feeds lack the input "{info.name}", a {info.type} of shape {info.shape}.')
            checked[info.name] = None
        elif "seq(" in info.type:
            if not isinstance(data, list | tuple):
                raise Error(f'input "{info.name}" is a sequence, so it takes a list of arrays.')
            checked[info.name] = [_as_array(info, item, resident) for item in data]
        else:
            checked[info.name] = array = _as_array(info, data, resident)
            check_shape(info, array.shape)
    return checked


def _as_array(info: ValueInfo, data: Any, resident: bool) -> Any:
    """Python's numbers and lists take the input's type. An array must have it, as in ONNX Runtime."""
    if type(data) is np.ndarray and data.dtype is info.dtype and data.flags.c_contiguous:
        return data
    typed = isinstance(data, np.ndarray | np.generic | Resident)
    if (tiny := TINY_TENSORS.get(info.type)) is not None and not (typed and data.dtype == info.dtype):
        if not typed or data.dtype != tiny:
            got = data.dtype if typed else type(data).__name__
            raise Error(f'input "{info.name}" takes an array of ml_dtypes.{tiny}, or its bits as uint8, but got {got}.')
        data = data.view(info.dtype)
    if typed and info.dtype is not None and data.dtype != info.dtype and data.dtype.name != info.dtype.name:
        raise Error(f'input "{info.name}" takes {info.dtype}, but got {data.dtype}. Use .astype("{info.dtype}").')
    if resident and isinstance(data, Resident):
        return data
    return convert(data, as_dtype(data.dtype) if typed else info.dtype, f'input "{info.name}"')


def check_shape(info: ValueInfo, shape: Sequence[int | None]) -> None:
    if not info.ranked:
        return

    if len(shape) != len(info.shape):
        raise _wrong_shape(info, shape, f"{len(shape)} axes, not {len(info.shape)}")
    for number, declared in enumerate(info.shape):
        if shape[number] != declared and type(declared) is int and shape[number] is not None:
            raise _wrong_shape(info, shape, f"axis {number} must have length {declared}")


def _wrong_shape(info: ValueInfo, shape: Sequence[int | None], cause: str) -> AxisError:
    return AxisError(f'input "{info.name}" has the shape {info.shape}, but got {list(shape)}: {cause}.')
