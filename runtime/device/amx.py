"""Linux ends a process that uses AMX's tiles without having asked for them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable

from axfuse.codegen.program import Kernel
from axfuse.graph.errors import DeviceError

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def uses_tiles(kernels: Iterable[Kernel]) -> bool:
    return any("ldtilecfg" in kernel.source for kernel in kernels)


def ask_for_tiles() -> None:
    if ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA):
        raise DeviceError('the system does not let this process use AMX. Use precision="fp32".')
