"""A model as its files describe it, whichever kind they are. Nothing has been read from its weights yet."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import ml_dtypes
import numpy as np

from axfuse import Error
from axfuse.llm._text import Text

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
FLOATS: dict[str, Any] = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
QUANTIZED = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q4_k", "q5_k", "q6_k")
MOST_LAYERS, MOST_HEAD_WIDTH = 1024, 4096


class Stored(NamedTuple):
    """A tensor that lies in a mapped file. If it is quantised, the last axis of `data` counts bytes."""

    data: np.ndarray
    shape: tuple[int, ...]
    format: str
    file: mmap.mmap

    def let_go(self) -> None:
        """The system takes back the file's pages that were read, and would read them again if need be."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self.file.madvise(mmap.MADV_DONTNEED)

    def values(self) -> np.ndarray:
        if self.format in FLOATS:
            return self.data.astype(np.float32)
        return gguf.dequantize(self.data, gguf.GGMLQuantizationType[self.format.upper()])


@dataclass(frozen=True)
class Design:
    """The numbers that shape a network."""

    width: int
    heads: int
    key_heads: int
    head_width: int
    context: int
    eps: float
    rates: np.ndarray  # the angle by which each pair of a head's features turns from one position to the next
    windows: tuple[int | None, ...]  # for each layer, how many positions a token sees, if not all

    def __post_init__(self) -> None:
        if self.heads % self.key_heads or self.head_width % 2:
            raise Error(f"{self.heads} heads of width {self.head_width} cannot share {self.key_heads} key heads.")
        if not 0 <= self.eps < math.inf:
            raise Error(f"the epsilon of the model's norms must be finite and not negative, but is {self.eps}.")
        if not (np.isfinite(self.rates) & (self.rates > 0)).all():
            raise Error("the base and the scaling factors of the model's rotary embedding must be finite and above 0.")


@dataclass(frozen=True)
class Source:
    design: Design
    tensors: Mapping[str, Stored]  # by their names in GGUF
    stops: frozenset[int]  # the tokens that end an answer
    text: Callable[[], Text]
    interleaved: bool = False  # a feature of a query or key turns with its neighbour, not with one half a head away


def mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        if not path.stat().st_size:
            raise Error(f"{path} is empty. Download it again.")
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def cut_off(path: Path) -> Error:
    return Error(f"{path} is cut off after {path.stat().st_size:,} bytes. Download it again.")


def block_of(format: str) -> tuple[int, int]:
    """How many values a block holds, and in how many bytes."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format.upper()]]


def stored_at(path: Path, file: mmap.mmap, start: int, name: str, shape: tuple[int, ...], format: str) -> Stored:
    if format not in (*FLOATS, *QUANTIZED):
        known = ", ".join([*FLOATS, *QUANTIZED])
        raise Error(f"{path} stores {name} as {format}, which axfuse cannot read. It reads {known}.")
    length, size = block_of(format)
    if not shape or min(shape) < 1 or shape[-1] % length:
        raise Error(f"{path} is damaged: {name} cannot have the shape {shape} in {format}.")
    end = start + math.prod(shape) // length * size
    if end > len(file):
        raise cut_off(path)
    data = np.frombuffer(file, np.uint8, end - start, start).reshape(*shape[:-1], -1)
    return Stored(data.view(FLOATS.get(format, np.uint8)), shape, format, file)


def check_family(path: Path, family: object) -> None:
    if family not in FAMILIES:
        raise Error(f"{path} has the architecture {family!r}, which axfuse cannot run. It runs {', '.join(FAMILIES)}.")


def count(settings: Mapping[str, Any], key: str, default: int | None = None, most: int = 2**31 - 1) -> int:
    value = default if settings.get(key) is None else settings[key]
    if type(value) is not int or not 0 < value <= most:
        raise Error(f'the model\'s setting "{key}" must be a whole number from 1 to {most:,}, but is {value!r:.40}.')
    return value


@np.errstate(all="ignore")  # Design refuses what is not finite
def rotation_rates(head_width: int, base: float, kind: str, scaling: Mapping[str, Any]) -> np.ndarray:
    rates = float(base) ** (np.arange(0, head_width, 2) / -head_width)
    if kind in ("default", "none"):
        return rates
    if kind == "linear":
        return rates / scaling["factor"]
    if kind == "llama3":  # slow pairs are slowed further, fast ones are kept, and those between are blended
        turns = scaling["original_max_position_embeddings"] * rates / math.tau
        kept = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
        return rates * (kept + (1 - kept) / scaling["factor"])
    raise Error(f'the model scales its rotary embedding by "{kind}", but axfuse knows only "linear" and "llama3".')
