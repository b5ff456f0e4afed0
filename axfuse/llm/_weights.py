"""A model's stored tensors, as the constants of a graph."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

import axfuse as af
from axfuse.llm._progress import Progress
from axfuse.llm._source import FLOATS, Source, Stored, block_of
from axfuse.llm._spill import Spill

# For rows that are no whole number of a format's blocks, the next that is at least as precise.
_SHORTER_BLOCKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}


class Linear(NamedTuple):
    """A product from "C" to "K". Matrices that read one input are joined, as far as their formats agree."""

    matrices: Sequence[af.Tensor]
    bias: af.Tensor | None = None

    def __call__(self, x: af.Tensor) -> af.Tensor:
        y = af.concat([af.dot(x, matrix.astype("float32"), "C") for matrix in self.matrices], "K")
        return y if self.bias is None else y + self.bias


class Layer(NamedTuple):
    attention_norm: af.Tensor
    qkv: Linear
    head_norms: af.Tensor | None  # a scale for each head of the queries and of the keys
    out: Linear
    feed_forward_norm: af.Tensor
    gate_up: Linear
    down: Linear
    hidden: int  # the width between those two


class Weights:
    """`format` is the one in which all matrices are kept. Without it, each stays as it is stored."""

    def __init__(self, source: Source, format: str | None) -> None:
        self.design, self.quantized = source.design, False
        self._unread, self._interleaved, self._format = dict(source.tensors), source.interleaved, format
        width, total = self.design.width, sum(stored.data.nbytes for stored in source.tensors.values())
        with (
            Progress(desc="Loading", total=total, unit="B", unit_scale=True) as self._progress,
            tempfile.TemporaryFile() as file,
        ):
            self._spill = Spill(file, len(source.tensors) + 1, total)
            self.vocabulary = self._rows("token_embd")
            self.head = self._linear({"token_embd": self.vocabulary}, width)
            (self.embedding,) = self.head.matrices
            self.layers = [self._layer(f"blk.{number}.") for number in range(len(self.design.windows))]
            self.norm = self._scale("output_norm")
            if "output.weight" in self._unread:
                self.head = self._linear({"output": self.vocabulary}, width)
        if self._unread:
            raise af.Error(f"the model has a tensor {min(self._unread)}, for which its architecture has no place.")

    def _layer(self, prefix: str) -> Layer:
        design, hidden = self.design, self._rows(prefix + "ffn_up")
        queries, keys = design.heads * design.head_width, design.key_heads * design.head_width
        head_norms = None
        if prefix + "attn_q_norm.weight" in self._unread:
            scales = [self._take(f"{prefix}attn_{name}_norm.weight", design.head_width).values() for name in "qk"]
            head_norms = af.constant(np.repeat(scales, [design.heads, 2 * design.key_heads], axis=0), ("H", "D"))
        return Layer(
            self._scale(prefix + "attn_norm"),
            self._linear({prefix + "attn_q": queries, prefix + "attn_k": keys, prefix + "attn_v": keys}, design.width),
            head_norms,
            self._linear({prefix + "attn_output": design.width}, queries),
            self._scale(prefix + "ffn_norm"),
            self._linear({prefix + "ffn_gate": hidden, prefix + "ffn_up": hidden}, design.width),
            self._linear({prefix + "ffn_down": design.width}, hidden),
            hidden,
        )

    def _scale(self, name: str) -> af.Tensor:
        return af.constant(self._take(name + ".weight", self.design.width).values(), "C")

    def _linear(self, rows: dict[str, int], columns: int) -> Linear:
        parts = [self._take(name + ".weight", count, columns) for name, count in rows.items()]
        matrices = [self._matrix(list(run)) for _, run in groupby(parts, lambda part: part.format)]
        for part in parts:
            part.let_go()
        if not any(name + ".bias" in self._unread for name in rows):
            return Linear(matrices)
        biases = [self._take(name + ".bias", count).values() for name, count in rows.items()]
        return Linear(matrices, af.constant(np.concatenate(biases), "K"))

    def _matrix(self, parts: Sequence[Stored]) -> af.Tensor:
        stored, format = parts[0], self._format_for(parts[0])
        self.quantized |= format not in FLOATS
        if format == stored.format and format not in FLOATS:
            is_in_file = len(parts) == 1 and not stored.data.flags.writeable
            blocks = stored.data if is_in_file else self._spill.joined([part.data for part in parts])
            return af.quantized(blocks, ("K", "C"), "C", format)
        floats = [part.data if part.format in FLOATS else part.values() for part in parts]
        values = np.concatenate(floats) if len(floats) > 1 else floats[0]
        if format in FLOATS:
            return af.constant(values.astype(FLOATS[format], copy=False), ("K", "C"))
        return af.quantize(values, ("K", "C"), "C", format)

    def _format_for(self, stored: Stored) -> str:
        wanted = [self._format, _SHORTER_BLOCKS.get(self._format, self._format)] if self._format else []
        return next((format for format in wanted if stored.shape[-1] % block_of(format)[0] == 0), stored.format)

    def _rows(self, name: str) -> int:
        return self._find(name + ".weight").shape[0]

    def _find(self, name: str) -> Stored:
        if name not in self._unread:
            raise af.Error(f"the model lacks the tensor {name}.")
        return self._unread[name]

    def _take(self, name: str, *shape: int) -> Stored:
        stored = self._find(name)
        if stored.shape != shape:
            raise af.Error(f"the model's tensor {name} has the shape {stored.shape}, but its settings ask for {shape}.")
        del self._unread[name]
        self._progress.update(stored.data.nbytes)
        if self._interleaved and name.split(".")[-2] in ("attn_q", "attn_k"):
            pairs = np.arange(shape[0]).reshape(-1, self.design.head_width // 2, 2)
            return stored._replace(data=stored.data[pairs.transpose(0, 2, 1).ravel()])
        return stored
