"""A safetensors file whose tensors are aligned and have a checksum, so that a device can use them where they lie.

The safetensors package neither aligns nor maps, and holds a copy of the whole file while it writes.
"""

from __future__ import annotations

import json
import math
import mmap
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from axfuse.graph.dtypes import BOOL, FLOATS, INTEGERS

Data = bytes | mmap.mmap

LONGEST_HEADER = 100_000_000  # bytes: the limit of the safetensors format
_ALIGNMENT = 256
_BLOCK = 4096
_METADATA, _CHECKSUM, _PADDING = "__metadata__", "axfuse.checksum", "padding."
_START = f'{{"{_METADATA}":{{"{_CHECKSUM}":"'.encode()
_DIGITS = slice(8 + len(_START), 8 + len(_START) + 8)  # where the checksum stands in the file
_DTYPES = {"BOOL": BOOL} | {
    ("BF" if dtype.name == "bfloat16" else dtype.name[0].upper()) + str(8 * dtype.itemsize): dtype
    for dtype in (*INTEGERS, *FLOATS)
}


class Damaged(Exception):
    """Says what is wrong with a file, in words that can follow a colon."""


class TensorFile(NamedTuple):
    data: Data
    metadata: Mapping[str, str]
    tensors: Mapping[str, np.ndarray]  # in the file's order, with the padding

    def verify(self) -> None:
        """Reads the whole file."""
        header = self.data[: 8 + int.from_bytes(self.data[:8], "little")]
        if _checksum(header, self.tensors.values()) != header[_DIGITS]:
            raise Damaged("its contents do not match their checksum")


def is_tensor_file(start: bytes) -> bool:
    """By its first 64 bytes."""
    return start[8 : _DIGITS.start] == _START


def write_tensors(file: BinaryIO, metadata: Mapping[str, str], tensors: Mapping[str, np.ndarray]) -> dict[str, int]:
    """Gives the position of each tensor in the file."""
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    entries: dict[str, Any] = {_METADATA: {_CHECKSUM: "0" * 8, **metadata}}
    arrays, offset = [], 0
    for name, tensor in tensors.items():
        padding = {_PADDING + name: np.zeros(-offset % _ALIGNMENT, np.uint8)} if offset % _ALIGNMENT else {}
        for key, array in {**padding, name: tensor}.items():
            span = [offset, offset := offset + array.nbytes]
            entries[key] = {"dtype": codes[array.dtype], "shape": array.shape, "data_offsets": span}
            arrays.append(array)
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    if len(text) > LONGEST_HEADER:
        raise OSError(f"its description takes {len(text):,} bytes, and the limit is {LONGEST_HEADER:,}")
    header = bytearray(len(text).to_bytes(8, "little") + text)
    header[_DIGITS] = _checksum(bytes(header), arrays)
    file.write(header)
    for array in arrays:
        file.write(_bytes_of(array).data)
    return {name: len(header) + entries[name]["data_offsets"][0] for name in tensors}


def read_metadata(data: Data) -> tuple[dict[str, str], dict[str, Any]]:
    """The metadata, and the tensors' unchecked entries."""
    length = int.from_bytes(data[:8], "little")
    if length > min(len(data) - 8, LONGEST_HEADER):
        raise Damaged(f"its header should have {length:,} bytes, but the whole file has {len(data):,}")
    try:
        entries = json.loads(data[8 : 8 + length])
    except (ValueError, RecursionError):
        raise Damaged("its header is not JSON") from None
    return entries.pop(_METADATA), entries


def read_tensors(data: Data, metadata: Mapping[str, str], entries: Mapping[str, Any]) -> TensorFile:
    """The tensors are views of `data`. Their values are neither read nor verified."""
    start = position = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for name, entry in entries.items():
        dtype, shape = _described(name, entry)
        size = math.prod(shape) * dtype.itemsize
        if entry.get("data_offsets") != [position - start, position - start + size]:
            raise Damaged(f"the offsets of the tensor {name!r} do not fit its place and its shape")
        if position % _ALIGNMENT and not name.startswith(_PADDING):
            raise Damaged(f"the tensor {name!r} is not aligned")
        if position + size > len(data):
            raise Damaged(f"it is cut off after {len(data):,} bytes, inside the tensor {name!r}")
        tensors[name] = np.frombuffer(data, dtype, math.prod(shape), position).reshape(shape)
        position += size
    if position != len(data):
        raise Damaged(f"{len(data) - position:,} bytes follow its last tensor")
    return TensorFile(data, metadata, tensors)


def _described(name: str, entry: Any) -> tuple[np.dtype, list[int]]:
    match entry:
        case {"dtype": str(code), "shape": list(shape)} if code in _DTYPES and len(shape) <= 64:
            if all(type(length) is int and 0 <= length < 2**48 for length in shape):
                return _DTYPES[code], shape
    raise Damaged(f"the tensor {name!r} has no valid type and shape")


def tensor_checksum(array: np.ndarray, before: int = 0) -> int:
    """The CRC-32 of the sums of each block's 64-bit words, and then of the bytes that are left.

    Adding is several times as fast as a CRC of every byte, which would take as long as the rest of loading.
    """
    data = _bytes_of(array)
    whole = data.size // _BLOCK * _BLOCK
    sums = data[:whole].view(np.uint64).reshape(-1, _BLOCK // 8).sum(axis=1)
    return zlib.crc32(data[whole:].data, zlib.crc32(sums.data, before))


def _checksum(header: bytes, arrays: Iterable[np.ndarray]) -> bytes:
    total = zlib.crc32(header[_DIGITS.stop :], zlib.crc32(header[: _DIGITS.start]))
    for array in arrays:
        total = tensor_checksum(array, total)
    return b"%08x" % total


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.ravel().view(np.uint8)
