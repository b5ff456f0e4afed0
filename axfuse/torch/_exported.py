"""The graph of a program from `torch.export`."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

import axfuse as af
from axfuse._positional import leaf, make_axes, named, usual_names
from axfuse._torch.complex_numbers import as_stored, from_stored, stored_values
from axfuse._torch.conversion import Conversion, computes, example
from axfuse._torch.decompositions import decompositions
from axfuse._torch.registry import as_tensor
from axfuse._torch.tensors import graph_dtype, shared_array
from axfuse.graph.axes import suggestion
from axfuse.graph.dtypes import INT64
from axfuse.graph.primitives.leaves import Variable
from axfuse.graph.tensor import Tensor

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


@dataclass(frozen=True)
class Imported:
    """The graph of an exported program. The axes of each tensor have PyTorch's order.

    A complex tensor has one more axis, for its two parts, as after `torch.view_as_real`.
    """

    inputs: dict[str, Tensor]  # placeholders, under the names of the program's arguments
    outputs: list[Tensor]  # nested results are flattened
    weights: dict[str, Variable]  # the trainable parameters, and the buffers that the program changes
    updates: dict[Variable, Tensor]  # those buffers' next values

    def executor(self, **options: Any) -> af.Executor:
        """`af.executor` of the outputs and the updates, with these options."""
        return af.executor(self.outputs, *self.inputs.values(), updates=self.updates, **options)


def load(program: ExportedProgram, *, trainable: bool | Collection[str] = False, seed: int = 0) -> Imported:
    """The graph of what `torch.export.export` or `torch.export.load` gave, with a copy of its weights.

    A dynamic dimension becomes a None length. `trainable` makes variables of the float parameters, or of those that
    it names. `seed` decides the draws of random ops. Nothing falls back to PyTorch: a missing op is an error.
    """
    if not isinstance(program, ExportedProgram):
        advice = "torch.export.load" if isinstance(program, str | os.PathLike) else "torch.export.export"
        raise af.Error(f"load needs an ExportedProgram, but got {type(program).__name__}. Call {advice} first.")
    program = program.run_decompositions(decompositions())
    signature, conversion = program.graph_signature, Conversion(_not_converted)
    conversion.random = af.RandomState(seed)
    varying = {*_trainable_names(program, trainable), *signature.buffers_to_mutate.values()}
    stored = {**program.state_dict, **program.constants}
    inputs: dict[str, Tensor] = {}
    weights: dict[str, Variable] = {}
    for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        if spec.kind in _STORED:
            weight = _weight(stored[spec.target], spec.target, spec.target in varying)
            conversion.values[node] = from_stored(weight, stored[spec.target])
            weights |= {spec.target: weight} if isinstance(weight, Variable) else {}
        elif isinstance(like := example(node), torch.Tensor):
            inputs[node.name] = af.placeholder(conversion.stored_axes(like), graph_dtype(like), node.name)
            conversion.values[node] = from_stored(inputs[node.name], like)
    _convert_all(program, conversion)
    _check_numbers(conversion, inputs.values())

    outputs, updates = [], {}
    for spec, result in zip(signature.output_specs, program.graph.output_node().args[0], strict=True):
        if spec.kind == OutputKind.BUFFER_MUTATION:
            updates[weights[spec.target]] = named(as_stored(conversion.value(result)), weights[spec.target].axes.names)
        elif spec.kind != OutputKind.USER_OUTPUT:
            raise af.Error(f'the program changes "{spec.target}" in place, and only a buffer can be changed.')
        elif isinstance(like := example(result), int | torch.SymInt):
            outputs.append(as_tensor(conversion.numbers.operand(like, INT64), INT64))
        elif like is not None:
            outputs.append(as_stored(conversion.value(result)) if isinstance(result, Node) else af.full((), like))
    return Imported(inputs, outputs, weights, updates)


def _trainable_names(program: ExportedProgram, trainable: bool | Collection[str]) -> list[str]:
    floats = [name for name, parameter in program.named_parameters() if parameter.dtype.to_real().is_floating_point]
    if isinstance(trainable, bool):
        return floats if trainable else []
    names = [trainable] if isinstance(trainable, str) else list(trainable)
    if missing := [name for name in names if name not in floats]:
        raise af.Error(f'the program has no float parameter "{missing[0]}".{suggestion(missing, floats)}')
    return names


def _weight(tensor: torch.Tensor, name: str, varies: bool) -> Tensor:
    tensor = stored_values(tensor.detach().cpu())
    dtype, array = graph_dtype(tensor), shared_array(tensor.contiguous())
    if varies:
        return af.variable(array, make_axes(usual_names(array.ndim), array.shape).names, name, dtype)
    return leaf(array.copy(), name=name)


def _not_converted(node: Node) -> Tensor:
    raise af.Error(f'it reads "{node.name}", which is no tensor of the graph')


def _convert_all(program: ExportedProgram, conversion: Conversion) -> None:
    """One error lists all the ops that are missing."""
    missing: dict[str, af.Error] = {}
    for node in program.graph.nodes:
        if not computes(node):
            continue
        try:
            conversion.values[node] = conversion.convert(node)
        except af.Error as reason:
            missing.setdefault(str(node.target), reason)
            conversion.values[node] = torch.utils._pytree.tree_map_only(
                torch.Tensor, lambda like: _stand_in(like, conversion), example(node)
            )
    if missing:
        listing = "; ".join(f"{op}: {reason}" for op, reason in missing.items())
        raise af.Error(f'cannot load the program. {listing}. torch.compile(backend="axfuse") runs such ops in PyTorch.')


def _stand_in(like: torch.Tensor, conversion: Conversion) -> Any:
    dtype = "float32" if like.is_complex() else graph_dtype(like)
    return from_stored(af.placeholder(conversion.stored_axes(like), dtype), like)


def _check_numbers(conversion: Conversion, inputs: Collection[Tensor]) -> None:
    shown = {extent for x in inputs for extent in x.axes.extents}
    hidden = [expr for expr, length in conversion.lengths.unknowns.items() if length not in shown]
    if numbers := [*hidden, *(expr for expr, _ in conversion.numbers.fed)]:
        raise af.Error(f"cannot load the program: it computes with {numbers[0]}, which is no length of an input.")
