"""One ATen op at a time, from PyTorch's graph into ours."""

from __future__ import annotations

import inspect
import math
import operator
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

import axfuse as af
from axfuse._assumptions import NeedsShapes
from axfuse._positional import expand, leaf, make_axes, scalar, usual_names
from axfuse._torch import ops  # noqa: F401  (it fills the table of converters)
from axfuse._torch.complex_numbers import Complex, from_stored, is_complex, stored_values
from axfuse._torch.control import CONTROL_FLOW
from axfuse._torch.numbers import Numbers
from axfuse._torch.registry import CONVERTERS, ON_COMPLEX, Call, converter_for
from axfuse._torch.symbols import SYMBOLIC, Lengths
from axfuse._torch.tensors import Unsupported, graph_dtype, shared_array
from axfuse.graph.dtypes import FLOAT32, FLOAT64
from axfuse.graph.origin import Origin, inheriting
from axfuse.graph.tensor import Tensor

aten = torch.ops.aten

_CHECKS = (aten._assert_tensor_metadata.default, aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)
_TAKE_TENSOR_PLACES = (aten.select.int, aten.select_scatter.default)
# The example of the result already shows what these ask for.
_SHOWN_BY_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad"}
_FRAME = re.compile(r'File "(.+)", line (\d+)')


def example(node: Any) -> Any:
    """What PyTorch's tracing saw as the value of a node, or of each node in a list."""
    return torch.fx.node.map_arg(node, lambda each: each.meta.get("val"))


def examples_around(node: Node) -> list[Any]:
    """Those of its results and of its arguments."""
    return list(torch.utils._pytree.tree_leaves(example([node, node.args, node.kwargs])))


def is_formula(node: Node) -> bool:
    """Whether the node is a number that follows from the shapes and from other numbers."""
    is_number = isinstance(example(node), (*SYMBOLIC, int, float))
    reads_data = isinstance(node.target, torch._ops.OpOverload) and "sym_" not in node.target.__name__
    return is_number and node.op == "call_function" and not reads_data and node.target is not operator.getitem


def computes(node: Node) -> bool:
    """Whether a whole graph's conversion has to convert the node."""
    return node.op == "call_function" and not is_formula(node) and node.target not in _CHECKS


def arguments(node: Node) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of an op's node, by position and by name as its schema has them, with the defaults."""
    positional, named = [], {}
    for place, parameter in enumerate(node.target._schema.arguments):
        value = node.args[place] if place < len(node.args) else node.kwargs.get(parameter.name, parameter.default_value)
        if parameter.kwarg_only:
            named[parameter.name] = value
        else:
            positional.append(value)
    return positional, named


class Conversion:
    """A graph being built. `outside` gives the tensor for a node that has not been converted."""

    def __init__(self, outside: Callable[[Node], Any]) -> None:
        self.values: dict[Node, Any] = {}
        self.lengths = Lengths()
        self.numbers = Numbers(self.lengths)
        self.random: af.RandomState | None = None
        self._outside = outside

    def value(self, node: Node) -> Any:
        if node not in self.values:
            self.values[node] = self._outside(node)
        return self.values[node]

    def stored_axes(self, like: torch.Tensor) -> af.Axes:
        """Those of an input that looks `like` this. A complex one has one more, for its parts."""
        shape = [*like.shape, *[2] * like.is_complex()]
        return make_axes(usual_names(len(shape)), map(self.lengths.of, shape))

    def convert(self, node: Node) -> Any:
        """The node's tensor, or its list of tensors. Raises `af.Error` if it cannot be converted."""
        if node.target is operator.getitem:
            return self.value(node.args[0])[node.args[1]]
        if node.target is aten._local_scalar_dense.default:
            return self.numbers.bound(scalar(self._argument(node.args[0])), example(node))
        if isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() in CONTROL_FLOW:
            return self._control_flow(node)
        seen = examples_around(node)
        on_complex = any(map(is_complex, seen))
        table = ON_COMPLEX if on_complex else CONVERTERS
        converter = converter_for(node.target, table) or converter_for(_view_copied_by(node.target), table)
        if converter is None:
            raise Unsupported("axfuse has no such op" + " for complex numbers" * on_complex)
        several = isinstance(example(node), list | tuple)
        results = list(example(node)) if several else [example(node)]
        positional, named = arguments(node)
        call = Call(example(positional), results, self.lengths, self._random)
        with inheriting(_origin(node)):
            positional, named = self._operands(node, seen, positional, named)
            try:
                inspect.signature(converter).bind(call, *positional, **named)
            except TypeError:
                raise Unsupported("axfuse does not take these arguments") from None
            try:
                made = converter(call, *positional, **named)
            except NeedsShapes:
                raise Unsupported("it needs a fixed length here, and PyTorch has made that length dynamic") from None
            conformed = [self._conform(x, like) for x, like in zip(made if several else [made], results, strict=True)]
        return conformed if several else conformed[0]

    def _control_flow(self, node: Node) -> list[Any]:
        if any(node.kwargs.values()):
            raise Unsupported("axfuse does not take these arguments")
        with inheriting(_origin(node)), self.numbers.in_control_flow(node.meta.get("unbacked_bindings", ())):
            made = CONTROL_FLOW[node.target.name()](*torch.fx.node.map_arg(node.args, self._argument))
            return [
                self.numbers.bound(x, like) if isinstance(like, SYMBOLIC) else self._conform(x, like)
                for x, like in zip(made, example(node), strict=True)
            ]

    def _argument(self, node: Node) -> Any:
        if node.op == "get_attr":
            found = operator.attrgetter(node.target)(node.graph.owning_module)
            if isinstance(found, GraphModule):
                return partial(self._inner, found)
        if is_complex(like := example(node)):
            raise Unsupported("axfuse cannot pass a complex value there")
        return self.value(node) if isinstance(like, torch.Tensor) else self.numbers.operand(like, FLOAT64)

    def _inner(self, module: GraphModule, given: Sequence[Any]) -> list[Any]:
        """The results of a branch's or a body's graph."""
        for node, x in zip(module.graph.find_nodes(op="placeholder"), given, strict=True):
            self.values[node] = self.numbers.bound(x, example(node))
        for node in module.graph.nodes:
            if node.op == "get_attr" and isinstance(x := operator.attrgetter(node.target)(module), torch.Tensor):
                array = shared_array(stored_values(x.detach().cpu()).contiguous())
                self.values[node] = from_stored(leaf(array.copy()), x)
            elif computes(node):
                try:
                    self.values[node] = self.convert(node)
                except af.Error as reason:
                    raise Unsupported(f"it holds {node.target}, and {reason}") from None
        results = torch.fx.node.map_arg(module.graph.output_node().args[0], self._argument)
        return list(results) if isinstance(results, list | tuple) else [results]

    def _random(self) -> af.RandomState:
        self.random = self.random or af.RandomState(0)
        return self.random

    def _operands(
        self, node: Node, seen: list[Any], positional: list[Any], named: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        if named.pop("generator", None) is not None:
            raise Unsupported("axfuse cannot draw from a torch.Generator")
        double = any(isinstance(x, torch.Tensor) and x.dtype in (torch.float64, torch.complex128) for x in seen)
        kinds = {parameter.name: str(parameter.type) for parameter in node.target._schema.arguments}

        def operand(value: Any, kind: str) -> Any:
            if isinstance(value, list | tuple):
                return [operand(item, kind) for item in value]
            if not isinstance(value, Node):
                return value
            number = example(value)
            if isinstance(number, int | float):
                return number
            if not isinstance(number, SYMBOLIC):
                return self.value(value)
            if "int" in kind and not (node.target in _TAKE_TENSOR_PLACES and self.numbers.is_computed(number)):
                return self.lengths.of(number)
            return self.numbers.operand(number, FLOAT64 if double else FLOAT32)

        named = {name: operand(value, kinds[name]) for name, value in named.items() if name not in _SHOWN_BY_RESULT}
        return [operand(value, kind) for value, kind in zip(positional, kinds.values())], named

    def _conform(self, x: Tensor | Complex | None, like: torch.Tensor | None) -> Any:
        if like is None:
            return None
        if isinstance(x, Complex):
            return x.each(lambda part: self._conform(part, like))
        dtype, extents = graph_dtype(like), [self.lengths.of(length) for length in like.shape]
        if x is None:  # a result that PyTorch leaves empty
            if math.prod(extents) != 0:
                raise Unsupported("axfuse does not give all of its results")
            return af.full(make_axes("D" * len(extents), extents), 0, dtype)
        if len(x.axes) != len(extents) or any(own == 1 != wanted for own, wanted in zip(x.axes.extents, extents)):
            raise Unsupported(f"axfuse would give the shape {x.shape}, and PyTorch {tuple(like.shape)}")
        return expand(x.astype(dtype), make_axes(x.axes.names, extents))


def _view_copied_by(op: Any) -> Any:
    """The graphs of a scan's gradient spell each view as a copy, and PyTorch does not take those apart."""
    if torch.Tag.view_copy not in getattr(op, "tags", ()):
        return None
    return getattr(getattr(aten, op.overloadpacket.__name__.removesuffix("_copy"), None), op._overloadname, None)


def _origin(node: Node) -> Origin:
    """The last line of the user's own code that led to the node."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [(file, line) for file, line in frames if not file.startswith(torch.__path__[0])]
    return Origin(own[-1][0], int(own[-1][1])) if own else Origin(str(node.target))
