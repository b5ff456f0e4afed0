"""Raw bytes in the host's memory."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np

_ANY_LENGTH = ctypes.c_char * sys.maxsize  # ctypes would make a new class for each length


def aligned_bytes(size: int, alignment: int) -> np.ndarray:
    """They start a block of `alignment` bytes, and nothing else lies in their last one."""
    raw = np.empty(size + 2 * alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + size]


def bytes_at(address: int, size: int, owner: object = None) -> memoryview:
    """They keep their `owner` alive."""
    block: Any = _ANY_LENGTH.from_address(address)
    block.owner = owner
    return memoryview(block)[:size]
