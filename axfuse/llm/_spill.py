"""Arrays that are made while loading go to a mapped file, so that they take no memory once the device has them."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from typing import IO

import numpy as np

_ALIGNMENT = 64


class Spill:
    """Room for so many `arrays`, of `size` bytes in all, in a temporary `file`. It lasts as long as they do."""

    def __init__(self, file: IO[bytes], arrays: int, size: int) -> None:
        file.truncate(size + arrays * _ALIGNMENT)
        self._file, self._mapped = file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def joined(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """The rows of these matrices of bytes, one after another."""
        start = self._file.seek(self._file.tell() + -self._file.tell() % _ALIGNMENT)
        self._file.writelines(part.data for part in parts)
        self._file.flush()
        return np.frombuffer(self._mapped, np.uint8, self._file.tell() - start, start).reshape(-1, parts[0].shape[1])
