"""The host's memory for one output's NumPy results. New pages are slow, so those of earlier results are used again."""

from __future__ import annotations

import sys

import numpy as np

from axfuse.runtime.device.host_bytes import aligned_bytes

_MOST_EXCESS = 8  # times its own size, that a result may hold on to


def _references(block: np.ndarray) -> int:
    """Every view of a result refers to the same base."""
    return sys.getrefcount(block.base)


_UNSHARED = _references(aligned_bytes(1, 1))


class ResultMemory:
    """It keeps two blocks, since the last result is often an input of the next call."""

    def __init__(self, alignment: int) -> None:
        self._alignment = alignment
        self._blocks: list[np.ndarray] = []  # the one that was taken last comes last

    def take(self, size: int) -> np.ndarray:
        """Bytes to which nothing else refers. A result that grows, as a decoder's cache does, gets room for that."""
        blocks, room = self._blocks, 0
        for block in blocks:
            if _references(block) != _UNSHARED:
                continue
            if block.size < size:
                room = size // 4
            elif block.size <= _MOST_EXCESS * size:
                if block is blocks[0]:
                    blocks.reverse()
                return block[:size]
        blocks[:] = [*blocks[-1:], aligned_bytes(size + room, self._alignment)]
        return blocks[-1][:size]
