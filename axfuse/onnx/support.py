"""The check before anything is imported: one error that lists all that a model needs and axfuse lacks."""

from __future__ import annotations

from collections.abc import Iterator

import onnx

from axfuse.graph.errors import Error
from axfuse.onnx.converters import CONVERTERS
from axfuse.onnx.element_types import DTYPES
from axfuse.onnx.model import Graph, Inherited, Model, Node, Unreadable, default_attributes, find_schema
from axfuse.onnx.reading import type_name
from axfuse.onnx.registry import NEWEST_OPSET

MOST_NODES = 200_000  # with functions expanded and loops unrolled
DEEPEST = 32

_OLDEST_OPSET = 7
# ONNX Runtime runs these in the standard domain, also in opsets that do not define them.
_UNOFFICIAL_OPS = {
    *("Affine", "Crop", "DynamicSlice", "ImageScaler", "ParametricSoftplus", "Scale", "ScaledTanh", "ThresholdedRelu"),
    *("LayerNormalization", "MeanVarianceNormalization", "SimplifiedLayerNormalization"),
    *("MemcpyFromHost", "MemcpyToHost"),
}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_NODES_SHOWN = 8  # of each problem


def check_support(model: Model) -> None:
    survey = _Survey(model)
    for info in (*model.graph.inputs, *model.graph.outputs):
        if info.type and info.dtype is None:
            survey.note(f"the type {info.type}", f'"{info.name}"')
    size, _ = survey.measure(model.graph, 0)
    if survey.problems:
        lines = [f"  {problem}: {_listed(places)}" for problem, places in survey.problems.items()]
        raise Error("\n".join(["the model needs what axfuse does not support:", *lines]))
    check_size(size)


def check_size(nodes: int) -> None:
    if nodes > MOST_NODES:
        raise Error(f"with its functions expanded and its loops unrolled, the model has over {MOST_NODES:,} nodes.")


class _Survey:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._measured: dict[Graph, tuple[int, int]] = {}
        self.problems: dict[str, list[str]] = {}

    def note(self, problem: str, place: str) -> None:
        self.problems.setdefault(problem, []).append(place)

    def measure(self, graph: Graph, depth: int) -> tuple[int, int]:
        """Note the graph's problems, and give its number of nodes and the depth of the graphs in it."""
        if depth + self._measured.get(graph, (0, 0))[1] > DEEPEST:
            raise Error(f"the model nests functions and subgraphs over {DEEPEST} deep, or a function calls itself.")
        if graph not in self._measured:
            inner = []
            for name, weight in graph.weights.items():
                if isinstance(weight, Unreadable):
                    self.note(f"the type {weight.type}", f'"{name}"')
            for node in graph.nodes:
                body = self._model.function(node)
                for problem in () if body else problems(node):
                    self.note(problem, node.label)
                inner += [self.measure(each, depth + 1) for each in (*node.subgraphs, body) if each]
            size = len(graph.nodes) + sum(nodes for nodes, _ in inner)
            self._measured[graph] = size, max((height + 1 for _, height in inner), default=0)
        return self._measured[graph]


def problems(node: Node) -> Iterator[str]:
    """What stands in the way of importing a node that is not one of the model's own functions."""
    schema, converter = node.schema, CONVERTERS.get(node.full_op)
    if not node.domain and (node.opset or 0) > onnx.defs.onnx_opset_version():
        yield f"opset {node.opset}, which needs a later onnx package than {onnx.__version__}"
    elif converter and not schema and node.full_op in _UNOFFICIAL_OPS:
        yield from _attribute_problems(node, converter.attributes)
    elif not (converter and (schema or node.domain)) and not _is_function(node):
        yield _unknown(node)
    elif converter and not node.domain and not _has_known_meaning(node):
        yield f"{node.op} of opset {node.opset} ({_OLDEST_OPSET} to {NEWEST_OPSET} are supported)"
    else:
        yield from _attribute_problems(node, converter.attributes if converter else frozenset(schema.attributes))


def _unknown(node: Node) -> str:
    """Names an op that has no meaning here, and the reason if there is one."""
    if node.domain == "com.microsoft.nchwc":
        return f"{node.full_op}, whose layout suits one processor (save the model with ORT_ENABLE_EXTENDED)"
    if node.opset is None and not node.domain:
        return f"{node.full_op}, for whose domain the model names no opset"
    if node.schema is None and node.opset is not None:
        later = range(max(node.opset, 0) + 1, onnx.defs.onnx_opset_version() + 1)
        if first := next((opset for opset in later if find_schema(node.op, node.domain, opset)), None):
            return f"{node.full_op} in opset {node.opset} (ONNX defines it from opset {first})"
    return node.full_op


def _is_function(node: Node) -> bool:
    return node.schema is not None and (node.schema.has_function or node.schema.has_context_dependent_function)


def _has_known_meaning(node: Node) -> bool:
    nearest = find_schema(node.op, "", min(max(node.opset or 0, _OLDEST_OPSET), NEWEST_OPSET))
    return nearest is not None and nearest.since_version == node.schema.since_version


def _attribute_problems(node: Node, understood: frozenset[str]) -> Iterator[str]:
    defaults = default_attributes(node.op, node.domain, node.opset)
    for name, value in node.attributes.items():
        if isinstance(value, Unreadable):
            yield f"the type {value.type}"
        elif name in _TYPE_ATTRIBUTES and isinstance(value, int) and value and value not in DTYPES:
            yield f"the type {type_name(value)}"
        elif name not in understood and not isinstance(value, Inherited) and not _same(value, defaults.get(name)):
            yield f'{node.full_op} with the attribute "{name}"'


def _same(value: object, default: object) -> bool:
    return isinstance(value, int | float | str | list) and value == default


def _listed(places: list[str]) -> str:
    more = len(places) - _NODES_SHOWN
    return ", ".join(places[:_NODES_SHOWN]) + (f" and {more} more" if more > 0 else "")
