"""A driver's programs and a CPU's buffers lie on the C heap, and glibc keeps what is freed in the middle of that."""

from __future__ import annotations

import ctypes
import sys


def return_freed_memory() -> None:
    """To the system."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
