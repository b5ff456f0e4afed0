"""Reading a GGUF file. `gguf.GGUFReader` makes two arrays for each word of a vocabulary, which takes many seconds."""

from __future__ import annotations

import mmap
import struct
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from axfuse import Error
from axfuse.llm import _source
from axfuse.llm._source import Design, Source, Stored, count
from axfuse.llm._text import Text
from axfuse.llm._vocabulary import stop_tokens, text_of

_Kind = gguf.GGUFValueType
_NUMBERS = {
    _Kind.UINT8: "B",
    _Kind.INT8: "b",
    _Kind.UINT16: "H",
    _Kind.INT16: "h",
    _Kind.UINT32: "I",
    _Kind.INT32: "i",
    _Kind.UINT64: "Q",
    _Kind.INT64: "q",
    _Kind.FLOAT32: "f",
    _Kind.FLOAT64: "d",
    _Kind.BOOL: "?",
}
_MOST_ENTRIES, _MOST_ITEMS, _MOST_AXES = 2**16, 2**22, 4


class _Header:
    """A file's settings and tensors."""

    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0
        self._file: mmap.mmap = _source.mapped(path)
        if self._file[:4] != b"GGUF":
            raise Error(f"{path} is not a GGUF file. Give a GGUF file, or the folder of a Hugging Face model.")
        self._take(4)
        if (version := self._number("I")) not in (2, 3):
            raise Error(f"{path} has version {version} of GGUF, but axfuse reads little-endian files of 2 and 3.")
        tensors, settings = self._length("Q", _MOST_ENTRIES), self._length("Q", _MOST_ENTRIES)
        self.settings = {self._text(): self._value(_Kind(self._number("I"))) for _ in range(settings)}
        self._entries = [self._entry() for _ in range(tensors)]

    def tensors(self) -> dict[str, Stored]:
        start = self._position + -self._position % count(self.settings, "general.alignment", 32)
        return {
            name: _source.stored_at(self._path, self._file, start + offset, name, shape, format)
            for name, shape, format, offset in self._entries
        }

    def _take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > len(self._file):
            raise _source.cut_off(self._path)
        return self._file[start : self._position]

    def _number(self, code: str) -> Any:
        return struct.unpack("<" + code, self._take(struct.calcsize(code)))[0]

    def _length(self, code: str, most: int) -> int:
        if (length := self._number(code)) > most:
            raise Error(f"{self._path} is damaged: it counts {length:,} items where at most {most:,} can be.")
        return length

    def _text(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _value(self, kind: _Kind) -> Any:
        if kind != _Kind.ARRAY:
            return self._text() if kind == _Kind.STRING else self._number(_NUMBERS[kind])
        kind, length = _Kind(self._number("I")), self._length("Q", _MOST_ITEMS)
        if kind == _Kind.STRING:
            return [self._text() for _ in range(length)]
        if kind == _Kind.ARRAY:
            raise Error(f"{self._path} has a setting that is a list of lists, which axfuse cannot read.")
        dtype = np.dtype("<" + _NUMBERS[kind])
        return np.frombuffer(self._take(length * dtype.itemsize), dtype)

    def _entry(self) -> tuple[str, tuple[int, ...], str, int]:
        name, shape = self._text(), [self._number("Q") for _ in range(self._length("I", _MOST_AXES))]
        return (
            name,
            tuple(reversed(shape)),
            gguf.GGMLQuantizationType(self._number("I")).name.lower(),
            self._number("Q"),
        )


def read_gguf(path: Path) -> Source:
    header = _Header(path)
    family = header.settings.get("general.architecture")
    _source.check_family(path, family)
    if header.settings.get("split.count", 1) > 1:
        raise Error(f"{path} is one part of a split model. Join the parts with: llama-gguf-split --merge")
    tensors = header.tensors()
    design = _design({key.removeprefix(f"{family}."): value for key, value in header.settings.items()}, tensors)
    interleaved = family in ("llama", "mistral")
    return Source(design, tensors, stop_tokens(header.settings), partial(_read_text, path), interleaved)


def _read_text(path: Path) -> Text:
    """The header is read again, so that a model does not keep its vocabulary twice."""
    return text_of(_Header(path).settings)


def _design(settings: dict[str, Any], tensors: dict[str, Stored]) -> Design:
    if settings.get("expert_count"):
        raise Error("the model is a mixture of experts, which axfuse cannot run.")
    width, heads = count(settings, "embedding_length"), count(settings, "attention.head_count")
    head_width = count(settings, "attention.key_length", width // heads, _source.MOST_HEAD_WIDTH)
    if count(settings, "rope.dimension_count", head_width) != head_width:
        raise Error("the model rotates only a part of each head, which axfuse cannot do.")
    factor = settings.get("rope.scaling.factor") or settings.get("rope.scale_linear") or 1
    kind, base = settings.get("rope.scaling.type", "linear"), settings.get("rope.freq_base", 10000)
    rates = _source.rotation_rates(head_width, base, kind, {"factor": factor})
    if "rope_freqs.weight" in tensors:  # Llama 3's scaling
        rates = rates / tensors.pop("rope_freqs.weight").values()
    window = count(settings, "attention.sliding_window") if settings.get("attention.sliding_window") else None
    return Design(
        width=width,
        heads=heads,
        key_heads=count(settings, "attention.head_count_kv", heads),
        head_width=head_width,
        context=count(settings, "context_length"),
        eps=float(settings["attention.layer_norm_rms_epsilon"]),
        rates=rates,
        windows=(window,) * count(settings, "block_count", most=_source.MOST_LAYERS),
    )
