"""Parsing a model while its weights stay where they are. Protobuf would copy each twice, which takes seconds."""

from __future__ import annotations

import onnx
from google.protobuf.message import DecodeError

_VARINT, _LENGTH_DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}


def parse_without_weights(data: memoryview) -> tuple[onnx.ModelProto, dict[str, memoryview]]:
    """The model without the raw data of its initializers, and that data by name."""
    rest, graphs = _extract(data, onnx.ModelProto.GRAPH_FIELD_NUMBER)
    model, raw = onnx.ModelProto.FromString(rest), {}
    for graph in graphs:
        rest, initializers = _extract(graph, onnx.GraphProto.INITIALIZER_FIELD_NUMBER)
        model.graph.MergeFromString(rest)
        for initializer in initializers:
            rest, contents = _extract(initializer, onnx.TensorProto.RAW_DATA_FIELD_NUMBER)
            tensor = model.graph.initializer.add()
            tensor.MergeFromString(rest)
            if contents:
                raw[tensor.name] = contents[-1]
    return model, raw


def _extract(message: memoryview, number: int) -> tuple[bytes, list[memoryview]]:
    """A message without the field `number`, and the contents of each occurrence of that field."""
    kept, found, at, kept_from = [], [], 0, 0
    while at < len(message):
        start = at
        tag, at = _varint(message, at)
        kind = tag & 7
        if tag < 8 or kind not in (_VARINT, _LENGTH_DELIMITED, *_FIXED_SIZES):
            raise DecodeError
        if kind in _FIXED_SIZES:
            at += _FIXED_SIZES[kind]
            continue
        value, at = _varint(message, at)
        if kind == _LENGTH_DELIMITED:
            at += value
            if tag >> 3 == number:
                kept.append(message[kept_from:start])
                found.append(message[at - value : at])
                kept_from = at
    if at > len(message):
        raise DecodeError
    return b"".join([*kept, message[kept_from:]]), found


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            return value, at + place + 1
    raise DecodeError
