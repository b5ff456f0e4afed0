"""A run of converted ops, as one executor."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node

import axfuse as af
from axfuse._positional import make_axes, transpose
from axfuse._torch import residence
from axfuse._torch.aliasing import base_of, is_view
from axfuse._torch.complex_numbers import as_stored, from_stored, stored_values
from axfuse._torch.conversion import Conversion, example
from axfuse._torch.results import Results
from axfuse._torch.symbols import SYMBOLIC, Bindings, evaluate, expression, is_dense
from axfuse._torch.tensors import Unsupported, graph_dtype, inverse, memory_order, packed, shared_array, shared_tensor
from axfuse._torch.weights import Weight
from axfuse.graph.dtypes import DType
from axfuse.graph.tensor import Tensor
from axfuse.graph.walk import in_order

MakeExecutor = Callable[..., Any]


class _Port(NamedTuple):
    """A tensor that enters or leaves. Its axes are the node's dimensions in the order of its memory."""

    node: Node
    order: list[int]
    tensor: Tensor


class Segment:
    """It is given nodes with `add` and `export`, then finished, and then run any number of times."""

    def __init__(self, weights: Mapping[Node, Weight]) -> None:
        self.computed: list[Node] = []
        self.inputs: list[_Port] = []
        self.outputs: list[_Port] = []
        self._weights = weights
        self._taken: dict[Node, bool] = {}
        self._conversion = Conversion(self._enter)

    def add(self, node: Node) -> None:
        """Raises `af.Error` if the node cannot be converted."""
        if any(user.users and isinstance(example(user), SYMBOLIC) for user in node.users if user.target is getitem):
            raise Unsupported("PyTorch needs a number that it computes")
        self._conversion.values[node] = self._conversion.convert(node)
        self.computed.append(node)

    def can_take(self, view: Node) -> bool:
        """Whether the view, and each view between it and its base, has a converter."""
        if view not in self._taken:
            self._taken[view] = False
            source = view.args[0]
            # Dynamo does not guard where an input starts in its storage, which `as_strided` counts from.
            absolute = view.target is torch.ops.aten.as_strided.default and base_of(view).op == "placeholder"
            if not absolute and (not is_view(source) or self.can_take(source)):
                with contextlib.suppress(af.Error):
                    self._conversion.values[view] = self._conversion.convert(view)
                    self._taken[view] = True
        return self._taken[view]

    def export(self, node: Node) -> None:
        if (like := example(node)).is_complex() and residence.is_resident(like):
            raise Unsupported(f"the device cannot hold a tensor of {like.dtype}")
        order = _stored_order(like)
        self.outputs.append(_Port(node, order, transpose(as_stored(self._conversion.value(node)), order)))

    def _enter(self, node: Node) -> Any:
        """A view of what is outside is taken here again, where it fuses, unless only PyTorch can take it."""
        if is_view(node) and self.can_take(node):
            return self._conversion.values[node]
        like = example(node)
        if not isinstance(like, torch.Tensor):
            raise af.Error(f"axfuse cannot read a {type(like).__name__}")
        dtype, order = graph_dtype(like), _stored_order(like)
        if node in self._weights:
            return transpose(self._weights[node].variable, inverse(order))
        axes = self._conversion.stored_axes(like)
        self.inputs.append(_Port(node, order, af.placeholder([axes[dim] for dim in order], dtype, node.name)))
        return from_stored(transpose(self.inputs[-1].tensor, inverse(order)), like)

    def finish(self, make_executor: MakeExecutor) -> None:
        conversion, roots = self._conversion, [port.tensor for port in self.outputs]
        used = set(in_order(roots))
        self.inputs = [port for port in self.inputs if port.tensor in used]
        self._scalars = {key: tensor for key, tensor in conversion.numbers.fed.items() if tensor in used}
        # A length need not be that of any input. An empty array brings it in.
        shown = {extent for port in self.inputs for extent in port.tensor.axes.extents}
        self._lengths = {expr: length for expr, length in conversion.lengths.unknowns.items() if length not in shown}
        carriers = [af.placeholder(make_axes("LE", [length, 0])) for length in self._lengths.values()]
        self._random = conversion.random
        self._resident = any(residence.is_resident(example(port.node)) for port in (*self.inputs, *self.outputs))
        self._leaving = [n for n, port in enumerate(self.outputs) if not residence.is_resident(example(port.node))]
        self._orders = [None if x.order == sorted(x.order) else tuple(x.order) for x in self.inputs]
        self._turned = [(place, order) for place, order in enumerate(self._orders) if order]
        self._gapped = {port.node for port in self.outputs if not is_dense(example(port.node))}
        self._complex = {port.node for port in (*self.inputs, *self.outputs) if example(port.node).is_complex()}
        placeholders = [*(port.tensor for port in self.inputs), *self._scalars.values(), *carriers]
        self.executor = make_executor(roots, placeholders, self._resident)
        self._results = Results(self.executor, [(example(x.node).dtype.to_real(), x.order) for x in self.outputs])
        del self._conversion

    def run(self, values: dict[Node, Any], bindings: Bindings) -> None:
        tensors = [values[port.node] for port in self.inputs]
        tensors = list(map(stored_values, tensors)) if self._complex else tensors
        numbers = [_as_array(evaluate(expr, bindings), dtype) for expr, dtype in self._scalars]
        numbers += [np.empty((evaluate(expr, bindings), 0), np.float32) for expr in self._lengths]
        if self._random is not None:  # from PyTorch's generator, so that `torch.manual_seed` repeats the draws
            self._random.state.assign(torch.randint(2**32, (2,), device="cpu").numpy())
        results = self._on_device(tensors, numbers) if self._resident else self._on_host(tensors, numbers)
        for (node, _, _), result in zip(self.outputs, results):
            result = torch.view_as_complex(result).detach() if node in self._complex else result
            values[node] = _with_gaps(result, example(node), bindings) if node in self._gapped else result

    def _on_host(self, tensors: list[torch.Tensor], numbers: list[np.ndarray]) -> list[torch.Tensor]:
        given = [shared_array(packed(x.permute(order) if order else x)) for x, order in zip(tensors, self._orders)]
        arrays = self.executor(*given, *numbers)
        return [_permuted(shared_tensor(array), inverse(port.order)) for port, array in zip(self.outputs, arrays)]

    def _on_device(self, tensors: list[torch.Tensor], numbers: list[np.ndarray]) -> list[torch.Tensor]:
        given = residence.leases_of([x for x, order in zip(tensors, self._orders) if not order])
        shapes: list[Any] = [x.shape for x in tensors]
        for place, order in self._turned:
            given.insert(place, residence.lease_in(order, tensors[place]))
            shapes[place] = tuple([shapes[place][dim] for dim in order])
        results = self._results((*shapes, *[x.shape for x in numbers]), [*given, *map(residence.numbers, numbers)])
        for place in self._leaving:
            results[place] = residence.download(results[place])
        return results


def _stored_order(like: torch.Tensor) -> list[int]:
    return memory_order(like) + [like.dim()] * like.is_complex()


@np.errstate(over="ignore")
def _as_array(number: float, dtype: DType) -> np.ndarray:
    return np.asarray(number, dtype)


def _permuted(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    """Detached, so that autograd does not take a result for a view."""
    return x if order == sorted(order) else x.permute(order).detach()


def _with_gaps(result: torch.Tensor, like: torch.Tensor, bindings: Bindings) -> torch.Tensor:
    """`result` with the strides and the offset that PyTorch expects."""
    *strides, offset = (int(evaluate(expression(n), bindings)) for n in (*like.stride(), like.storage_offset()))
    if (tuple(strides), offset) == (result.stride(), 0) or (0 in strides and result.numel()):
        return result
    storage = result.new_empty(offset + residence.span(result.shape, strides))
    return storage.as_strided(result.shape, strides, offset).copy_(result).detach()
