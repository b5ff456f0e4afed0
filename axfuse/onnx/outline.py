"""A model without its large weights, and what can be learnt from that: its metadata, and its outputs' shapes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress

import onnx

from axfuse.onnx.metadata import ModelMetadata

_LONGEST_KEPT = 256  # elements of a weight; longer ones decide no shape


def metadata_of(proto: onnx.ModelProto) -> ModelMetadata:
    texts = proto.producer_name, proto.graph.name, proto.domain, proto.doc_string, proto.graph.doc_string
    producer, name, domain, description, graph_description = map(_text, texts)
    custom = {_text(entry.key): _text(entry.value) for entry in proto.metadata_props}
    return ModelMetadata(producer, name, domain, description, graph_description, proto.model_version, custom)


def outline_of(proto: onnx.ModelProto, raw: Mapping[str, memoryview]) -> onnx.ModelProto:
    """`raw` has the data that was left out of the initializers."""
    outline = onnx.ModelProto(ir_version=proto.ir_version, opset_import=proto.opset_import, functions=proto.functions)
    graph, inputs = outline.graph, {each.name for each in proto.graph.input}
    for part in ("node", "input", "output", "value_info"):
        getattr(graph, part).extend(getattr(proto.graph, part))
    for weight in proto.graph.initializer:
        if weight.name in inputs or not isinstance(weight.name, str):  # a run may give it other values
            continue
        if math.prod(weight.dims) <= _LONGEST_KEPT and weight.data_location != onnx.TensorProto.EXTERNAL:
            graph.initializer.append(weight)
            if weight.name in raw:
                graph.initializer[-1].raw_data = bytes(raw[weight.name])
        else:
            graph.input.append(onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
    return outline


def inferred_outputs(outline: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """As declared, if ONNX's inference fails. The import will then say what is wrong, if anything is."""
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
        declared = {dim.dim_param for each in (*outline.graph.input, *outline.graph.output) for dim in _dims(each)}
        outputs = list(onnx.shape_inference.infer_shapes(outline, data_prop=True).graph.output)
        for dim in (dim for each in outputs for dim in _dims(each)):
            if dim.HasField("dim_param") and dim.dim_param not in declared:  # inference makes names up
                dim.ClearField("dim_param")
        return outputs
    return list(outline.graph.output)


def _dims(value: onnx.ValueInfoProto) -> list[onnx.TensorShapeProto.Dimension]:
    return list(value.type.tensor_type.shape.dim)


def _text(text: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return text.decode(errors="replace") if isinstance(text, bytes) else text
