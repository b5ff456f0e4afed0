"""A model's inputs: checking what is fed against what is declared, and the placeholders that stand for them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from axfuse._positional import make_axes, named, usual_names
from axfuse.graph.axes import Axes, suggestion
from axfuse.graph.dtypes import DType, as_dtype, convert, is_float
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.index import IndexLike
from axfuse.graph.tensor import Tensor
from axfuse.onnx.model import Graph, ValueInfo

Feed: TypeAlias = "np.ndarray | list[np.ndarray] | None"


def check_names(names: Iterable[str], declared: Sequence[ValueInfo], what: str) -> None:
    known = [info.name for info in declared]
    for name in names:
        if name not in known:
            listed = ", ".join(f'"{each}"' for each in known[:20]) or "none"
            raise Error(f'the model has no {what} "{name}". It has {listed}.{suggestion([str(name)], known)}')


def required_inputs(graph: Graph) -> list[ValueInfo]:
    """The inputs without those that a weight gives a default."""
    return [info for info in graph.inputs if info.name not in graph.weights]


def check_feeds(graph: Graph, feeds: Mapping[str, Any]) -> dict[str, Feed]:
    """The feeds as arrays, in the order of the inputs."""
    if not isinstance(feeds, Mapping):
        raise Error(f"feeds are a dict of arrays by input name, but got {type(feeds).__name__}.")
    check_names(feeds, graph.inputs, "input")
    checked: dict[str, Feed] = {}
    for info in graph.inputs:
        data = feeds.get(info.name)
        if data is None:
            if info.name in graph.weights:
                continue
            if not info.type.startswith("optional"):
                raise Error(f'the feeds lack the input "{info.name}", a {info.type} of shape {info.shape}.')
            checked[info.name] = None
        elif "seq(" in info.type:
            if not isinstance(data, list | tuple):
                raise Error(f'input "{info.name}" is a sequence, so it takes a list of arrays.')
            checked[info.name] = [_as_array(info, item) for item in data]
        else:
            checked[info.name] = array = _as_array(info, data)
            check_shape(info, array.shape)
    return checked


def _as_array(info: ValueInfo, data: Any) -> np.ndarray:
    """Python's numbers and lists take the input's type. An array must have it, as in ONNX Runtime."""
    typed = isinstance(data, np.ndarray | np.generic)
    if typed and info.dtype is not None and data.dtype.name != info.dtype.name:
        raise Error(f'input "{info.name}" takes {info.dtype}, but got {data.dtype}. Use .astype("{info.dtype}").')
    return convert(data, as_dtype(data.dtype) if typed else info.dtype, f'input "{info.name}"')


def check_shape(info: ValueInfo, shape: Sequence[int | None]) -> None:
    if not info.ranked:
        return
    start = f'input "{info.name}" has the shape {info.shape}, but got {list(shape)}'
    if len(shape) != len(info.shape):
        raise AxisError(f"{start}: {len(shape)} axes, not {len(info.shape)}.")
    for number, (declared, length) in enumerate(zip(info.shape, shape)):
        if isinstance(declared, int) and length not in (declared, None):
            raise AxisError(f"{start}: axis {number} must have length {declared}.")


def input_axes(info: ValueInfo, extents: Sequence[IndexLike], dtype: DType) -> Axes:
    """The model's own names for its open lengths, and the customary ones for the rest."""
    names = usual_names(len(extents))
    if len(extents) == 4 and extents[3] in (1, 3, 4) and extents[1] not in (1, 3, 4):
        names = "NHWC"
    elif len(extents) <= 2 and not is_float(dtype):
        names = "NT"[: len(extents)]
    return make_axes(_declared_names(info, names), extents)


def name_output(info: ValueInfo, x: Tensor, inputs: Iterable[Tensor]) -> Tensor:
    """An output under the model's names. An axis with the open length of an input's axis has that one's name."""
    of_inputs = {axis.extent: axis.name for each in inputs for axis in each.axes if axis.length is None}
    return named(x, _declared_names(info, [of_inputs.get(axis.extent, axis.name) for axis in x.axes]))


def _declared_names(info: ValueInfo, others: Sequence[str]) -> Sequence[str]:
    if len(info.shape) != len(others):
        return others
    return [name if _is_meaningful(name) else other for name, other in zip(info.shape, others)]  # type: ignore[misc]


def _is_meaningful(name: object) -> bool:
    """Exporters make up names such as "unk__12", "s77", "Addlogits_dim_0" and "2*batch"."""
    return isinstance(name, str) and name.isidentifier() and not name[-1].isdigit()
