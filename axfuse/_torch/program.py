"""PyTorch's graph as steps: segments that run on the device, and between them whatever PyTorch has to run."""

from __future__ import annotations

import operator
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch.fx import GraphModule, Node

import axfuse as af
from axfuse._torch.aliasing import base_of, is_view
from axfuse._torch.complex_numbers import is_complex
from axfuse._torch.conversion import example, examples_around, is_formula
from axfuse._torch.options import Options
from axfuse._torch.residence import is_resident
from axfuse._torch.segment import Segment
from axfuse._torch.symbols import Bindings, evaluate, expression, numbers, places
from axfuse._torch.tensors import Unsupported
from axfuse._torch.weights import Weight

aten = torch.ops.aten

# These compute nothing: they read a number back, or check one.
_BOOKKEEPING = (
    aten._local_scalar_dense.default,
    aten._assert_scalar.default,
    aten._assert_async.default,
    aten._assert_async.msg,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)


def _is_complex_on_the_host(node: Node) -> bool:
    seen = examples_around(node)
    return any(map(is_complex, seen)) and not any(isinstance(x, torch.Tensor) and is_resident(x) for x in seen)


class Program:
    """Called with a list of the graph's inputs, which it empties, so that each can be freed after its last use."""

    def __init__(self, module: GraphModule, options: Options, weights: Mapping[Node, Weight] | None = None) -> None:
        self._module, self._options, self._weights = module, options, weights or {}
        self._inputs = module.graph.find_nodes(op="placeholder")
        self._output = module.graph.output_node()
        self.steps: list[Node | Segment] = []
        self._ready = set(self._inputs)  # what PyTorch holds once the steps so far have run
        self._ahead = set(module.graph.nodes)
        self._segment = Segment(self._weights)
        self._pending: set[Node] = set()  # what that segment computes
        for node in module.graph.nodes:
            self._place(node)
            self._ahead.remove(node)
        self._symbols = {node: found for node in self._ready if (found := places(example(node)))}
        first_with = {symbol: node for node in self._inputs[::-1] for symbol, _ in self._symbols.get(node, ())}
        self._symbolic_inputs = [*dict.fromkeys(first_with.values())]
        self._dead = self._last_uses()
        self._lock = threading.RLock()

    def _place(self, node: Node) -> None:
        if node.op == "output":
            self._fetch(node.all_input_nodes)
        elif node in self._ready or is_view(node) or is_formula(node):
            return  # views and formulas are taken where they are needed
        elif node.target is aten._assert_tensor_metadata.default:
            return  # tracing has checked it
        elif (
            node.op == "get_attr"
            or node.target in _BOOKKEEPING
            or (node.target is operator.getitem and node.args[0] in self._ready)
        ):
            self._in_pytorch(node)
        else:
            self._convert(node)

    def _convert(self, node: Node) -> None:
        for view in filter(is_view, node.all_input_nodes):
            if not self._segment.can_take(view):  # PyTorch takes it from its stored base, which computes nothing
                self._fetch([view])
        try:
            if _is_complex_on_the_host(node) and self._options.leaves_complex_to_pytorch():
                raise Unsupported("on a CPU, PyTorch is faster with complex numbers")
            self._segment.add(node)
            self._pending.add(node)
        except af.Error as reason:
            self._options.fall_back(node.target, reason)
            self._in_pytorch(node)

    def _in_pytorch(self, node: Node) -> None:
        self._fetch(node.all_input_nodes)
        self.steps.append(node)
        self._ready.add(node)

    def _fetch(self, nodes: Sequence[Node]) -> None:
        """Add the steps that give PyTorch the values of `nodes`."""
        if any(base_of(node) in self._pending for node in nodes):
            self._finish_segment()
        for node in nodes:
            if node not in self._ready and is_view(node):
                self._in_pytorch(node)

    def _finish_segment(self) -> None:
        segment = self._segment
        for node in segment.computed:
            if isinstance(example(node), list | tuple):
                for item in filter(self._ahead.__contains__, node.users):
                    segment.add(item)
            elif self._is_read_later(node):
                segment.export(node)
                self._ready.add(node)
        self._ready.update(node for node in segment.computed if node in self._ahead)
        segment.finish(self._options.make_executor)
        self.steps.append(segment)
        self._segment, self._pending = Segment(self._weights), set()

    def _is_read_later(self, node: Node) -> bool:
        return any(
            self._is_read_later(user) if is_view(user) else user in self._ahead and not is_formula(user)
            for user in node.users
        )

    def _last_uses(self) -> list[list[Node]]:
        """For each step, the values that no later one reads."""
        needed, dead = set(self._output.all_input_nodes), []
        for step in reversed(self.steps):
            read = {port.node for port in step.inputs} if isinstance(step, Segment) else set(step.all_input_nodes)
            dead.append(list(read - needed))
            needed |= read
        return dead[::-1]

    def building(self) -> Self:
        """The driver starts on its kernels, while PyTorch goes on."""
        for step in self.steps:
            if isinstance(step, Segment) and isinstance(step.executor, af.Executor):
                step.executor._build_ahead()
        return self

    def __call__(self, arguments: list[Any]) -> Any:
        values, bindings = dict(zip(self._inputs, arguments, strict=True)), Bindings()
        arguments.clear()

        def value(node: Node) -> Any:
            return values[node] if node in values else evaluate(expression(example(node)), bindings)

        for node in self._symbolic_inputs:
            self._bind(node, values, bindings)
        with self._lock, torch.no_grad(), torch._C._DisableAutocast():
            for step, dead in zip(self.steps, self._dead):
                if isinstance(step, Segment):
                    step.run(values, bindings)
                elif step.op == "get_attr":
                    values[step] = operator.attrgetter(step.target)(self._module)
                else:
                    positional, named = torch.fx.node.map_arg((step.args, step.kwargs), value)
                    values[step] = step.target(*positional, **named)
                    self._bind(step, values, bindings)
                for node in dead:
                    values.pop(node, None)
        return torch.fx.node.map_arg(self._output.args[0], value)

    def _bind(self, node: Node, values: Mapping[Node, Any], bindings: Bindings) -> None:
        if node in self._symbols:
            seen = numbers(values[node])
            for symbol, place in self._symbols[node]:
                bindings.setdefault(symbol, seen[place])
