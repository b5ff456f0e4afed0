"""Whether the calling thread runs a kernel's code as a CPU driver's own threads would. For Linux."""

from __future__ import annotations

import ctypes
import threading
from functools import cached_property

_LEAST_STACK = 2**22  # bytes. Products keep their panels there.
_SUBNORMAL = 5e-324


class _Thread(threading.local):
    @cached_property
    def stack_bytes(self) -> int:
        system, attributes, size = ctypes.CDLL(None), (ctypes.c_long * 32)(), ctypes.c_size_t()
        if system.pthread_getattr_np(ctypes.c_ulong(threading.get_ident()), attributes) == 0:
            system.pthread_attr_getstacksize(attributes, ctypes.byref(size))
            system.pthread_attr_destroy(attributes)
        return size.value


_THREAD = _Thread()


def can_run_kernels() -> bool:
    """A library may have told it to flush subnormal numbers to zero."""
    return _THREAD.stack_bytes >= _LEAST_STACK and _SUBNORMAL + _SUBNORMAL != 0
