"""A CPU streams weights faster from huge pages, which Linux gives only to large mappings that ask for them."""

from __future__ import annotations

import itertools
import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyopencl as cl

from axfuse.graph.errors import DeviceError
from axfuse.runtime.device import memory
from axfuse.runtime.device.devices import Device, check_process

_HUGE = 2**21


def allocate_together(device: Device, sizes: Sequence[int]) -> list[cl.Buffer]:
    """Buffers that are made and dropped at about the same time. Their memory goes with the last of them."""
    if not device.is_cpu or not hasattr(mmap, "MADV_HUGEPAGE") or sum(sizes) < _HUGE:
        return [memory.allocate(device, size) for size in sizes]
    starts = [0, *itertools.accumulate((size // mmap.PAGESIZE + 1) * mmap.PAGESIZE for size in sizes)]
    try:
        mapping = mmap.mmap(-1, starts[-1] + 2 * _HUGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError from error
    with suppress(OSError):  # a kernel that was built without them
        mapping.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(mapping, np.uint8)
    weakref.finalize(whole, _unmap_when_idle, mapping, device.queue).atexit = False
    aligned = whole[-whole.ctypes.data % _HUGE :]
    return [
        cl.Buffer(device.context, cl.mem_flags.USE_HOST_PTR, hostbuf=aligned[start : start + max(size, 1)])
        for start, size in zip(starts, sizes)
    ]


def _unmap_when_idle(mapping: mmap.mmap, queue: cl.CommandQueue) -> None:
    """Kernels that were only enqueued may still read it. A forked process has none, and must not touch the queue."""
    with suppress(DeviceError, cl.Error):
        check_process()
        queue.finish()
