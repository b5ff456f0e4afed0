"""Writing a model back with new weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import EncodeError

from axfuse._files import replacing
from axfuse.graph.errors import Error
from axfuse.onnx.reading import read_array, read_model
from axfuse.onnx.source import ModelFiles


def write_model(files: ModelFiles, weights: Mapping[str, np.ndarray], path: Path) -> None:
    """One file that holds all of the data. An earlier file at `path` stays whole until the new one is."""
    source, model = read_model(files), onnx.ModelProto()
    model.CopyFrom(source.proto)
    for tensor in model.graph.initializer:
        if tensor.name in weights:
            _fill(tensor, weights[tensor.name])
        elif tensor.name in source.raw:
            tensor.raw_data = bytes(source.raw[tensor.name])
    for tensor in _tensors(model):
        if tensor.data_location == tensor.EXTERNAL:
            _fill(tensor, read_array(tensor, files))
    try:
        with replacing(path) as file:
            file.write(model.SerializeToString())
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}.") from None
    except (EncodeError, ValueError):
        raise Error("a model over 2 GB does not fit one ONNX file. Save its weights with axfuse.checkpoint.") from None


def _fill(tensor: onnx.TensorProto, array: np.ndarray) -> None:
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    bodies = [model.graph, *model.functions]
    while bodies:
        body = bodies.pop()
        yield from getattr(body, "initializer", ())
        for attribute in (each for node in body.node for each in node.attribute):
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                bodies.append(attribute.g)
