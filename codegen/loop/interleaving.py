"""Unrolled copies whose lanes take turns in memory store whole vectors together."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from axfuse.codegen.emit.block import Block
from axfuse.codegen.emit.c_types import memory_type
from axfuse.passes.lowered.values import Store


def are_interleaved(copies: Sequence[Block], store: Store) -> bool:
    first, offsets = copies[0], (copy.place(store.index[0]) for copy in copies)
    if store.guards or first.width == 1 or len(copies) == 1:
        return False
    start = first.at_lane(first.place(store.index[0]), 0) + first.lane * len(copies)
    return all(offset == start + turn for turn, offset in enumerate(offsets))


def store_interleaved(copies: Sequence[Block], store: Store) -> None:
    first, dtype, width = copies[0], store.tensor.dtype, copies[0].width
    kind, start = memory_type(dtype, width), first.at_lane(first.place(store.index[0]), 0)
    mask = memory_type(np.dtype(f"u{dtype.itemsize}"), width)
    vectors = [copy.let(kind, copy.to_memory(copy.widened(store.value, width), dtype, width)) for copy in copies]
    for done in range(0, len(copies) * width, width):
        sources = [divmod(done + place, len(copies)) for place in range(width)]
        text, lanes = vectors[0], [lane for lane, _ in sources]
        for turn, vector in enumerate(vectors[1:], 1):
            picks = (width + lane if own == turn else kept for (lane, own), kept in zip(sources, lanes))
            text, lanes = f"shuffle2({text}, {vector}, ({mask})({', '.join(map(str, picks))}))", list(range(width))
        first.write(store.tensor, start + done + first.lane, text, width)
