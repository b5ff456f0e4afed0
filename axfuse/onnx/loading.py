"""A model as an axfuse graph, to build on or to fine-tune."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from axfuse.graph.axes import suggestion
from axfuse.graph.dtypes import is_float
from axfuse.graph.errors import Error
from axfuse.graph.lengths import Size, Unknown
from axfuse.graph.ops.randomness import RandomState
from axfuse.graph.primitives.leaves import Constant, Contents, Fill, Placeholder, State, Variable, placeholder
from axfuse.graph.tensor import Tensor, check_tensors, fixed_shape
from axfuse.graph.walk import in_order
from axfuse.onnx.element_types import TINY_TENSORS
from axfuse.onnx.folding import Folder
from axfuse.onnx.importer import import_graph
from axfuse.onnx.interface import ValueInfo, check_names, check_shape
from axfuse.onnx.model import Graph, parse_model
from axfuse.onnx.naming import input_axes, name_output
from axfuse.onnx.source import ModelFiles, Source
from axfuse.onnx.support import check_support
from axfuse.onnx.writing import write_model

# The inputs of an op that hold settings or statistics, and that training leaves alone.
_NOT_LEARNT = {
    "BatchNormalization": slice(3, None),
    "Range": slice(None),
    **dict.fromkeys(("Clip", "DequantizeLinear", "Pad", "Pow", "QuantizeLinear", "Resize", "Upsample"), slice(1, None)),
}


@dataclass(frozen=True)
class Imported:
    """The graph of an ONNX model. Each field maps the model's own names to tensors, whose axes have ONNX's order."""

    inputs: dict[str, Tensor]  # the placeholders that `load` made
    outputs: dict[str, Tensor]
    weights: dict[str, Variable]  # the trainable ones
    values: dict[str, Tensor] = field(repr=False)  # every tensor, to put a new head on
    _source: Any = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model that was loaded, with the current values of `weights`, as an ONNX file."""
        write_model(ModelFiles(self._source), {name: w.numpy() for name, w in self.weights.items()}, Path(path))


def load(
    model: Source,
    *,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    inputs: Mapping[str, Tensor] | None = None,
    trainable: bool | Collection[str] = False,
    seed: int = 0,
) -> Imported:
    """The graph of an ONNX model, given as a path, bytes or a ModelProto.

    A length that the model leaves open stays None, unless `shapes` fixes it by input name. `inputs` puts tensors of
    your own in the place of placeholders; an input that decides a shape needs a constant there. `trainable` makes
    variables of the float weights, or of those that it names. `seed` decides the draws of random ops.
    """
    parsed = parse_model(ModelFiles(model))
    check_support(parsed)
    graph, shapes, inputs = parsed.graph, shapes or {}, inputs or {}
    check_names([*shapes, *inputs], graph.inputs, "input")
    for info in graph.inputs:
        if info.name in inputs:
            _check_input(info, inputs[info.name])
    lengths = _named_lengths(graph, {**shapes, **{name: x.axes.extents for name, x in inputs.items()}})
    made = {
        info.name: _placeholder(info, shapes.get(info.name), lengths)
        for info in parsed.interface.required_inputs
        if info.name not in inputs
    }
    weights = {name: _variable(name, graph) for name in _trainable_names(graph, trainable) if name not in inputs}
    folder = Folder(_refuse_probe, keeps_gradients=True)
    found = import_graph(parsed, {**made, **inputs, **weights}, folder, RandomState(seed))
    values = {name: value for name, value in found.items() if isinstance(value, Tensor)}
    if others := [info.name for info in graph.outputs if info.name not in values]:
        raise Error(f'the output "{others[0]}" is not a tensor of an ordinary type. Run the model with a Session.')
    outputs = {
        info.name: name_output(info, values[info.name], [*made.values(), *inputs.values()]) for info in graph.outputs
    }
    source = Path(model).absolute() if isinstance(model, str | os.PathLike) else model
    return Imported(made, outputs, weights, values, source)


def _check_input(info: ValueInfo, x: Tensor) -> None:
    check_tensors(f'give the input "{info.name}"', x)
    check_shape(info, x.shape)
    if info.dtype is not None and x.dtype != info.dtype:
        raise Error(f'input "{info.name}" takes {info.dtype}, but got {x.dtype}. Use .astype("{info.dtype}").')


def _named_lengths(graph: Graph, shapes: Mapping[str, Sequence[Size | None]]) -> dict[str, Size]:
    """The lengths that `shapes` gives to the model's names for them, so that other inputs follow."""
    pairs = (pair for info in graph.inputs for pair in zip(info.shape, shapes.get(info.name, ())))
    return {name: length for name, length in pairs if isinstance(name, str) and length is not None}


def _placeholder(info: ValueInfo, shape: Sequence[int | None] | None, lengths: dict[str, Size]) -> Tensor:
    if info.dtype is None or not info.type.startswith("tensor") or info.type in TINY_TENSORS:
        raise Error(f'the input "{info.name}" is not a tensor of an ordinary type. Run the model with a Session.')
    if shape is None and not info.ranked:
        raise Error(f'the model declares no shape for the input "{info.name}". Give one with shapes=.')
    shape = [None] * len(info.shape) if shape is None else shape
    check_shape(info, shape)
    extents: list[Size] = []
    for given, declared in zip(shape, info.shape if info.ranked else shape):
        if given is None and isinstance(declared, str):
            extents.append(lengths.setdefault(declared, Unknown()))
        else:
            extents.append(given if given is not None else declared if isinstance(declared, int) else Unknown())
    return placeholder(input_axes(info, extents, info.dtype), info.dtype, info.name)


def _trainable_names(graph: Graph, trainable: bool | Collection[str]) -> list[str]:
    floats = {name: x for name, x in graph.weights.items() if isinstance(x, Tensor) and is_float(x.dtype)}
    if not isinstance(trainable, bool):
        names = [trainable] if isinstance(trainable, str) else list(trainable)
        if missing := [name for name in names if name not in floats]:
            raise Error(f'the model has no float weight "{missing[0]}".{suggestion(missing[:1], list(floats))}')
        return names
    copies = {node.outputs[0]: node.inputs[0] for node in graph.nodes if node.op == "Identity" and node.inputs}
    settings = {
        copies.get(name, name) for node in graph.nodes for name in node.inputs[_NOT_LEARNT.get(node.op, slice(0))]
    }
    return [name for name, x in floats.items() if trainable and x.axes and name not in settings]


def _variable(name: str, graph: Graph) -> Variable:
    x = graph.weights[name]
    assert isinstance(x, Tensor) and isinstance(x.op, Constant | Fill)
    array = x.op.array if isinstance(x.op, Constant) else np.full(fixed_shape(x), x.op.value, x.dtype)
    return Variable(State(name, Contents(array)), (), x.axes, x.dtype)


def _refuse_probe(x: Tensor) -> np.ndarray:
    sources = ", ".join(node.op.label for node in in_order([x]) if isinstance(node.op, Placeholder)) or x.op.label
    raise Error(
        f"a shape or a branch depends on the values of {sources}. Put a constant there with inputs=, or run the model "
        "with a Session."
    )
