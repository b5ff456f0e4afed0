"""A model as plain objects. It is parsed once, so each weight is one leaf for every input shape."""

from __future__ import annotations

import graphlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto

from axfuse._positional import leaf, reshape, usual_names
from axfuse.graph.errors import Error
from axfuse.graph.origin import Origin, inheriting
from axfuse.graph.tensor import Tensor
from axfuse.onnx.element_types import DTYPES, TINY_BITS, TINY_TENSORS
from axfuse.onnx.interface import Interface, ValueInfo
from axfuse.onnx.metadata import ModelMetadata
from axfuse.onnx.outline import inferred_outputs, metadata_of, outline_of
from axfuse.onnx.reading import read_array, read_model, read_packed, read_sparse_array, type_name
from axfuse.onnx.source import ModelFiles
from axfuse.onnx.tiny import Tiny, unpacked

MEASURING_OPS = {"Shape", "Size"}  # they never look at a value


class Unreadable(NamedTuple):
    """Stands for a tensor of a type that is not supported, so that one error can list them all."""

    type: str


class Inherited(NamedTuple):
    """Stands for an attribute of the function that a node is in."""

    name: str


@dataclass(eq=False)
class Node:
    op: str
    domain: str
    overload: str
    opset: int | None
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    source: bytes  # the NodeProto, where ONNX needs it to expand the op

    @property
    def schema(self) -> Any:
        return find_schema(self.op, self.domain, self.opset)

    @property
    def full_op(self) -> str:
        return f"{self.domain}.{self.op}" if self.domain else self.op

    @property
    def label(self) -> str:
        return f'node "{self.name}"' if self.name else f'the node that makes "{next(iter(self.outputs), "")}"'

    @property
    def subgraphs(self) -> list[Graph]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    @property
    def reads(self) -> set[str]:
        return {name for name in self.inputs if name}.union(*(graph.captures for graph in self.subgraphs))


@dataclass(eq=False)
class Graph:
    """The main graph, a branch, a loop's body or a function's body."""

    inputs: list[ValueInfo]
    outputs: list[ValueInfo]
    nodes: list[Node]
    weights: dict[str, Tensor | Tiny | Unreadable]
    defaults: dict[str, Any] = field(default_factory=dict)  # of a function's attributes
    captures: set[str] = field(init=False)  # the names that it reads from enclosing graphs

    def __post_init__(self) -> None:
        self.nodes = _in_order(self.nodes)
        defined = {info.name for info in self.inputs}.union(self.weights, *(node.outputs for node in self.nodes))
        self.captures = {info.name for info in self.outputs}.union(*(node.reads for node in self.nodes)) - defined

    def only_reader(self, name: str) -> Node | None:
        """The node that reads a value, if there is just one and the value is no output."""
        readers = [node for node in self.nodes if name in node.reads]
        return readers[0] if len(readers) == 1 and all(info.name != name for info in self.outputs) else None


@dataclass(eq=False)
class Model:
    graph: Graph
    functions: dict[tuple[str, str, str], Graph]
    metadata: ModelMetadata
    outline: onnx.ModelProto | None  # kept for `infer_outputs`, if an output's type or shape is left open
    is_part: bool = False  # of a model that the host steps through

    @property
    def interface(self) -> Interface:
        graph = self.graph
        return Interface(
            graph.inputs, graph.outputs, [info.name for info in graph.inputs if info.name in graph.weights]
        )

    def infer_outputs(self) -> None:
        """Complete what the outputs declare. Only for a model whose size and depth have been checked."""
        if self.outline is not None:
            self.graph.outputs, self.outline = list(map(_info, inferred_outputs(self.outline))), None

    def function(self, node: Node) -> Graph | None:
        """The body of the model's own function that `node` calls."""
        return self.functions.get((node.domain, node.op, node.overload))


def parse_model(files: ModelFiles) -> Model:
    proto, raw = read_model(files)
    opsets = _opsets(proto.opset_import)
    graph = _Parser(opsets, files).graph(proto.graph, raw)
    if graph.captures:
        raise Error(f'the model is not valid: it reads "{min(map(str, graph.captures))}", which nothing defines.')
    functions = {
        (_domain(each.domain), each.name, each.overload): parse_function(each, opsets, files)
        for each in proto.functions
    }
    declared = all(info.ranked and all(isinstance(length, int) for length in info.shape) for info in graph.outputs)
    return Model(graph, functions, metadata_of(proto), None if declared else outline_of(proto, raw))


def parse_function(proto: onnx.FunctionProto, opsets: Mapping[str, int], files: ModelFiles | None = None) -> Graph:
    parser = _Parser({**opsets, **_opsets(proto.opset_import)}, files)
    inputs, outputs = ([ValueInfo(name, [], "") for name in names] for names in (proto.input, proto.output))
    defaults = {each.name: parser.attribute(each) for each in proto.attribute_proto}
    return Graph(inputs, outputs, [parser.node(node) for node in proto.node], {}, defaults)


@cache
def find_schema(op: str, domain: str, opset: int | None) -> Any:
    try:
        return onnx.defs.get_schema(op, opset, domain) if opset else None
    except (onnx.defs.SchemaError, TypeError, UnicodeDecodeError):
        return None


@cache
def default_attributes(op: str, domain: str, opset: int | None) -> dict[str, Any]:
    schema = find_schema(op, domain, opset)
    defaults = {name: each.default_value for name, each in schema.attributes.items()} if schema else {}
    return {name: _Parser({}, None).attribute(value) for name, value in defaults.items() if value.type}


@dataclass
class _Parser:
    """Protobuf refuses deep nesting, which bounds the recursion through subgraphs."""

    opsets: Mapping[str, int]
    files: ModelFiles | None

    def graph(self, proto: onnx.GraphProto, raw: Mapping[str, memoryview]) -> Graph:
        nodes = [self.node(node) for node in proto.node]
        readers = {name: node for node in nodes for name in node.inputs[:2]}
        weights = {
            each.name: self.tensor(each, readers.get(each.name), raw.get(each.name)) for each in proto.initializer
        }
        for sparse in proto.sparse_initializer:
            weights[sparse.values.name] = leaf(read_sparse_array(sparse, self.files))
        return Graph([_info(each) for each in proto.input], [_info(each) for each in proto.output], nodes, weights)

    def node(self, proto: onnx.NodeProto) -> Node:
        domain = _domain(proto.domain)
        opset = self.opsets.get(domain)
        schema = find_schema(proto.op_type, domain, opset)
        source = proto.SerializeToString() if schema and schema.has_context_dependent_function else b""
        attributes = {each.name: self.attribute(each) for each in proto.attribute}
        inputs, outputs = list(proto.input), list(proto.output)
        return Node(proto.op_type, domain, proto.overload, opset, proto.name, inputs, outputs, attributes, source)

    def attribute(self, proto: AttributeProto) -> Any:
        if proto.ref_attr_name:
            return Inherited(proto.ref_attr_name)
        if proto.type == AttributeProto.GRAPH:
            return self.graph(proto.g, {})
        if proto.type == AttributeProto.TENSOR:
            return self.tensor(proto.t)
        if proto.type == AttributeProto.SPARSE_TENSOR:
            return leaf(read_sparse_array(proto.sparse_tensor, self.files))
        if proto.type == AttributeProto.STRING:
            return proto.s.decode(errors="replace")
        if proto.type == AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in proto.strings]
        return onnx.helper.get_attribute_value(proto)

    def tensor(
        self, proto: onnx.TensorProto, reader: Node | None = None, raw: memoryview | None = None
    ) -> Tensor | Tiny | Unreadable:
        if proto.data_type not in DTYPES:
            return Unreadable(type_name(proto.data_type))
        with inheriting(Origin(f'the model\'s tensor "{proto.name}"' if proto.name else "a constant of the model")):
            dtype, names = DTYPES[proto.data_type], _weight_names(len(proto.dims), reader)
            if dtype not in TINY_BITS:
                return leaf(read_array(proto, self.files, raw), names, proto.name)
            data, bits = read_packed(proto, self.files, raw)
            if bits == 8:
                return Tiny(leaf(data.reshape(proto.dims), names, proto.name), dtype)
            codes = unpacked(leaf(data, name=proto.name), bits, math.prod(proto.dims))
            return Tiny(reshape(codes, proto.dims, names or usual_names(len(proto.dims))), dtype, is_weight=True)


def _weight_names(rank: int, reader: Node | None) -> Sequence[str] | None:
    op = reader.op if reader else None
    if op in ("Conv", "ConvTranspose") and 3 <= rank <= 5:
        return ("KC" if op == "Conv" else "CK") + ("R", "RS", "TRS")[rank - 3]
    if reader and rank == 2:
        return "VC" if op == "Gather" else "KC" if op == "Transpose" or reader.attributes.get("transB") else "CK"
    return None


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in imports}


def _info(proto: onnx.ValueInfoProto) -> ValueInfo:
    declared, pattern = proto.type, "{}"
    while (kind := declared.WhichOneof("value")) in ("optional_type", "sequence_type"):
        pattern = pattern.format("seq({})" if kind == "sequence_type" else "optional({})")
        declared = getattr(declared, kind).elem_type
    if kind != "tensor_type":
        return ValueInfo(proto.name, [], pattern.format((kind or "").removesuffix("_type")))
    tensor = declared.tensor_type
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    spelling = pattern.format(f"tensor({type_name(tensor.elem_type)})") if tensor.elem_type else ""
    dtype = DTYPES.get(tensor.elem_type)
    if dtype in TINY_BITS:
        dtype = np.dtype("uint8") if spelling in TINY_TENSORS else None
    return ValueInfo(proto.name, shape, spelling, dtype, tensor.HasField("shape"))


def _in_order(nodes: list[Node]) -> list[Node]:
    """The nodes after those that they read. Files should have them so, but half-precision converters do not."""
    maker = {name: number for number, node in enumerate(nodes) for name in node.outputs}
    sources = {number: {maker[name] for name in node.reads if name in maker} for number, node in enumerate(nodes)}
    if all(source < number for number, found in sources.items() for source in found):
        return nodes
    try:
        return [nodes[number] for number in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        raise Error(f"the model is not valid: {nodes[error.args[1][0]].label} depends on itself.") from None
