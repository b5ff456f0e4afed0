"""The walk that turns a model's nodes into a graph, for one set of inputs."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import onnx

from axfuse._assumptions import NeedsShapes
from axfuse.graph.errors import Error
from axfuse.graph.ops.randomness import RandomState
from axfuse.graph.origin import Origin, inheriting
from axfuse.graph.tensor import Tensor
from axfuse.onnx.converters import CONVERTERS
from axfuse.onnx.element_types import CODES
from axfuse.onnx.folding import Folder
from axfuse.onnx.model import (
    MEASURING_OPS,
    Graph,
    Inherited,
    Model,
    Node,
    default_attributes,
    find_schema,
    parse_function,
)
from axfuse.onnx.registry import NEWEST_OPSET, Call, Converter, Value
from axfuse.onnx.support import check_size, problems
from axfuse.onnx.tiny import Tiny, codes_of

_MOST_ELEMENTS = 2**33  # in one tensor: a few bytes of file can declare any size
_MOST_AXES = 32
_INVALID = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, onnx.shape_inference.InferenceError)
# These never look at a value, so they work on the bits of a tiny type.
_MOVING = {
    *("Concat", "Constant", "ConstantOfShape", "Expand", "Flatten", "Gather", "Pad", "Reshape", "Slice", "Split"),
    *("Squeeze", "TensorScatter", "Tile", "Transpose", "Unsqueeze"),
}


class _Scope(NamedTuple):
    values: ChainMap[str, Any]
    attributes: Mapping[str, Any]  # of the function that is being expanded
    standard: bool  # in the expansion of a standard op, whose own node is the one to name in errors


class _NodeError(Exception):
    """Carries an error that already names its node out through the enclosing nodes."""


def import_graph(model: Model, given: Mapping[str, Value], folder: Folder, random: RandomState) -> Mapping[str, Value]:
    """Every value of the main graph by name. `given` has the inputs, and may stand in for weights."""
    try:
        return _Importer(model, folder, random).run(model.graph, given, _Scope(ChainMap(), {}, False))
    except _NodeError as carrier:
        if isinstance(carrier.args[0], NeedsShapes):  # in a later part, the length would be that of an input
            folder.step_if_possible()
        raise carrier.args[0] from carrier.__cause__


class _Importer:
    """It recurses only into subgraphs and functions, whose depth `check_support` has bounded."""

    def __init__(self, model: Model, folder: Folder, random: RandomState) -> None:
        self._model, self._folder, self._random = model, folder, random
        self._steps = 0

    def run(self, graph: Graph, given: Mapping[str, Value], outer: _Scope) -> Mapping[str, Value]:
        scope = outer._replace(values=outer.values.new_child({**graph.weights, **given}))
        self._steps += len(graph.nodes) + 1
        self._reserve(0)
        for node in graph.nodes:
            if graph is self._model.graph:
                self._folder.outermost = node
            with nullcontext() if scope.standard else _blaming(node):
                results = self._convert(node, graph, scope)
                if any(node.outputs[len(results) :]):
                    raise Error(f"only its first {len(results)} outputs are supported.")
                for name, result in zip(node.outputs, results):
                    if name:
                        scope.values[name] = self._finish(result)
        return scope.values

    def _call(self, scope: _Scope, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        if len(arguments) > len(graph.inputs):
            raise Error(f"its body takes {len(graph.inputs)} inputs, but gets {len(arguments)}.")
        omitted = dict.fromkeys(info.name for info in graph.inputs if info.name not in graph.weights)
        values = self.run(graph, omitted | {info.name: value for info, value in zip(graph.inputs, arguments)}, scope)
        return [values.get(info.name) for info in graph.outputs]

    def _convert(self, node: Node, graph: Graph, scope: _Scope) -> Sequence[Value]:
        inputs = [scope.values[name] if name else None for name in node.inputs]
        while inputs and not node.inputs[len(inputs) - 1]:
            inputs.pop()
        attributes = {
            name: scope.attributes[value.name] if isinstance(value, Inherited) else value
            for name, value in node.attributes.items()
            if not isinstance(value, Inherited) or value.name in scope.attributes
        }
        if body := self._model.function(node):
            return self._call(_Scope(ChainMap(), body.defaults | attributes, False), body, inputs)
        if scope.standard and (problem := next(problems(node), None)):
            raise Error(f"it needs {problem}, which is not supported.")
        attributes = default_attributes(node.op, node.domain, node.opset) | attributes
        if converter := CONVERTERS.get(node.full_op):
            run = partial(self._call, scope)
            call = Call(node, graph, self._folder, run, self._reserve, self._random, self._attempt)
            understood = {name: value for name, value in attributes.items() if name in converter.attributes}
            return _applied(converter, call, inputs, understood)
        body = _expansion(node.op, node.domain, node.opset, _with_attributes(node, attributes), _types(node, inputs))
        return self._call(_Scope(ChainMap(), attributes, True), body, inputs)

    def _attempt(self, build: Callable[[], Any]) -> Any:
        with suppress(Error, _NodeError, *_INVALID), self._folder.in_body():
            return build()
        return None

    def _finish(self, x: Any) -> Any:
        if isinstance(x, Tiny):
            return replace(x, codes=self._finish(x.codes))
        if not isinstance(x, Tensor):
            return x
        if len(x.axes) > _MOST_AXES or math.prod(length or 1 for length in x.shape) > _MOST_ELEMENTS:
            raise Error(f"its result, of shape {x.shape}, has over {_MOST_ELEMENTS:,} elements or {_MOST_AXES} axes.")
        return self._folder.simplify(x)

    def _reserve(self, steps: int) -> None:
        check_size(self._steps + steps)


def _applied(converter: Converter, call: Call, inputs: Sequence[Value], attributes: Mapping[str, Any]) -> Sequence[Any]:
    op, tiny = call.node.full_op, next((x for x in (*inputs, *attributes.values()) if isinstance(x, Tiny)), None)
    if tiny is None or converter.tiny:
        results = converter.function(call, *inputs, **attributes)
        return results if isinstance(results, tuple) else (results,)
    if op not in _MOVING | MEASURING_OPS:
        raise Error(f"it does not take the type {tiny.dtype}. Cast or dequantise that first.")
    bits = _applied(converter, call, list(map(codes_of, inputs)), {name: codes_of(x) for name, x in attributes.items()})
    return [Tiny(codes, tiny.dtype) for codes in bits] if op in _MOVING else bits


@contextmanager
def _blaming(node: Node) -> Iterator[None]:
    """Names `node` in errors, both now and when the kernels run."""
    subject = f"{node.label} ({node.full_op})"
    try:
        with inheriting(Origin(subject)):
            yield
    except Error as error:
        raise _NodeError(type(error)(f"cannot import {subject}: {error}")) from None
    except _INVALID as error:
        message = f"cannot import {subject}: its inputs or attributes are not valid ({error})."
        raise _NodeError(Error(message)) from error


def _with_attributes(node: Node, attributes: Mapping[str, Any]) -> bytes:
    """The node's source with what it inherits from a function filled in."""
    if not node.source or not any(isinstance(value, Inherited) for value in node.attributes.values()):
        return node.source
    proto = onnx.NodeProto.FromString(node.source)
    kept = [each for each in proto.attribute if not each.ref_attr_name]
    filled = [each.name for each in proto.attribute if each.ref_attr_name and each.name in attributes]
    del proto.attribute[:]
    proto.attribute.extend([*kept, *(onnx.helper.make_attribute(name, attributes[name]) for name in filled)])
    return proto.SerializeToString()


def _types(node: Node, inputs: Sequence[Value]) -> tuple[bytes, ...]:
    def describe(value: Value) -> onnx.TypeProto:
        if isinstance(value, list):
            return onnx.helper.make_sequence_type_proto(describe(value[0] if value else None))
        if value is None:
            return onnx.TypeProto()
        return onnx.helper.make_tensor_type_proto(CODES[value.dtype], value.shape)

    padded = [*inputs, *[None] * (len(node.inputs) - len(inputs))]
    return tuple(describe(value).SerializeToString() for value in padded) if node.source else ()


@lru_cache(maxsize=256)
def _expansion(op: str, domain: str, opset: int, source: bytes, types: tuple[bytes, ...]) -> Graph:
    """The body that the standard gives for an op, in terms of other ops."""
    schema = find_schema(op, domain, opset)
    versions = schema.context_dependent_function_opset_versions if source else schema.function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    if source:
        body = schema.get_context_dependent_function_with_opset_version(version, source, list(types))
    else:
        body = schema.get_function_with_opset_version(version)
    if not body:
        raise Error("ONNX defines no expansion of it for these inputs.")
    return parse_function(onnx.FunctionProto.FromString(body), {"": NEWEST_OPSET, domain: version})
