"""Reading a model file and the arrays in it, with a clear error for each way that a file can be wrong."""

from __future__ import annotations

import json
import math
import warnings
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from axfuse.graph.dtypes import DType
from axfuse.graph.errors import Error
from axfuse.onnx.element_types import DTYPES, TINY_BITS
from axfuse.onnx.source import MAIN, ModelFiles
from axfuse.onnx.wire import parse_without_weights

_MOST_SPARSE_ELEMENTS = 2**26  # a few bytes of file can declare any size


def type_name(code: int) -> str:
    return TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else f"number {code}"


def any_type(code: int) -> DType:
    if code not in DTYPES:
        raise Error(f"the type {type_name(code)} is not supported.")
    return DTYPES[code]


def element_type(code: int) -> DType:
    """A type that a graph can compute in."""
    if (dtype := any_type(code)) in TINY_BITS:
        raise Error(f"the type {type_name(code)} is not supported here.")
    return dtype


class ModelFile(NamedTuple):
    proto: onnx.ModelProto
    raw: dict[str, memoryview]  # the data that was left out of the main graph's initializers, by name


def read_model(files: ModelFiles) -> ModelFile:
    if files.proto is not None:
        return ModelFile(_checked(files.proto, files.label), {})
    data, form = files.read[MAIN].data, onnx.serialization.registry.get_format_from_file_extension(files.suffix)
    if form not in (None, "protobuf"):
        return ModelFile(_from_text(bytes(data), form, files.label), {})
    return _parsed(memoryview(data), files.label)


def _from_text(data: bytes, form: str, what: str) -> onnx.ModelProto:
    """A model in one of the text forms that `onnx.save` writes."""
    try:
        with warnings.catch_warnings(action="ignore"):  # that one form is experimental
            model = onnx.load_model_from_string(data.decode(json.detect_encoding(data)), form)
    except Exception as error:  # each form's parser has errors of its own
        said = error.args[0] if error.args else ""
        reason = " ".join((said.decode(errors="replace") if isinstance(said, bytes) else str(error)).split())[:200]
        raise Error(f"{what} is not an ONNX model in the form {form}, or is cut off: {reason}") from None
    return _checked(model, what)


def _parsed(data: memoryview, what: str) -> ModelFile:
    if bytes(data[:32]).startswith(b"version https://git-lfs"):
        raise Error(f"{what} is a Git LFS pointer, not an ONNX model. Fetch the model with `git lfs pull`.")
    try:
        model, raw = parse_without_weights(data)
    except (DecodeError, UnicodeDecodeError):
        raise Error(f"{what} is not an ONNX model, or is cut off: its {len(data):,} bytes do not parse.") from None
    return ModelFile(_checked(model, what), raw)


def _checked(model: onnx.ModelProto, what: str) -> onnx.ModelProto:
    if not model.graph.output:
        raise Error(f"{what} is not an ONNX model, or is cut off: it has no graph with outputs.")
    if not model.opset_import:
        raise Error(f"{what} is not a whole ONNX model, or is cut off: it names no opset.")
    return model


def read_array(tensor: TensorProto, files: ModelFiles | None, raw: memoryview | None = None) -> np.ndarray:
    """The values of a tensor whose type is supported, read-only."""
    dtype, shape = element_type(tensor.data_type), tuple(tensor.dims)
    try:
        if min(shape, default=0) < 0:
            raise ValueError("a length is negative")
        if tensor.data_location == TensorProto.EXTERNAL:
            array = _read_external(tensor, math.prod(shape) * dtype.itemsize, files).view(dtype)
        elif raw is not None or tensor.HasField("raw_data"):
            array = np.frombuffer(tensor.raw_data if raw is None else raw, dtype)
        else:
            array = numpy_helper.to_array(tensor).ravel().view(dtype)
        array = array.reshape(shape)
    except ValueError as error:
        raise Error(f'the data of "{tensor.name}" does not fit its shape {shape} and type {dtype}: {error}.') from None
    array.flags.writeable = False
    return array


def read_packed(tensor: TensorProto, files: ModelFiles | None, raw: memoryview | None = None) -> tuple[np.ndarray, int]:
    """The bytes of a tensor of a tiny type as they are stored, flat, and how many bits each value takes in them."""
    bits, shape = TINY_BITS[DTYPES[tensor.data_type]], tuple(tensor.dims)
    if min(shape, default=0) < 0:
        raise Error(f'the shape {shape} of "{tensor.name}" has a negative length.')
    if tensor.int32_data and 8 % bits:
        bits = 8
    as_bytes = TensorProto()
    as_bytes.CopyFrom(tensor)
    as_bytes.data_type, as_bytes.dims[:] = TensorProto.UINT8, [(math.prod(shape) * bits + 7) // 8]
    return read_array(as_bytes, files, raw), bits


def read_sparse_array(tensor: onnx.SparseTensorProto, files: ModelFiles | None) -> np.ndarray:
    values, indices = read_array(tensor.values, files), read_array(tensor.indices, files)
    shape, name = tuple(tensor.dims), tensor.values.name
    if math.prod(shape) > _MOST_SPARSE_ELEMENTS:
        raise Error(f'the sparse tensor "{name}" of shape {shape} has over {_MOST_SPARSE_ELEMENTS:,} elements.')
    try:
        array = np.zeros(shape, values.dtype)
        array[tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, shape)] = values
    except (ValueError, IndexError, TypeError) as error:
        raise Error(f'the sparse tensor "{name}" does not fit its shape {shape}: {error}.') from None
    array.flags.writeable = False
    return array


def _read_external(tensor: TensorProto, size: int, files: ModelFiles | None) -> np.ndarray:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), int(entries.get("offset", 0))
    subject = f'the weights file "{location}", which holds "{tensor.name}",'
    assert files is not None, "the standard's own tensors are never external"
    data = files.beside(location, subject).data
    if offset < 0 or int(entries.get("length", size)) != size:
        raise ValueError(f"its place in {location} is given as {entries}")
    if len(data) < offset + size:
        raise Error(f"{subject} is cut off: it has {len(data):,} bytes, and needs {offset + size:,}.")
    return np.frombuffer(data, np.uint8, size, offset)
