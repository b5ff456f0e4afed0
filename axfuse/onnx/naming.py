"""Names for the axes of a model's inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from axfuse._positional import make_axes, named, usual_names
from axfuse.graph.axes import Axes
from axfuse.graph.dtypes import DType, is_float
from axfuse.graph.lengths import Size
from axfuse.graph.tensor import Tensor
from axfuse.onnx.interface import ValueInfo


def input_axes(info: ValueInfo, extents: Sequence[Size], dtype: DType) -> Axes:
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
