"""A CPU streams weights faster from huge pages, which Linux gives only to large mappings that ask for them."""

from __future__ import annotations

import itertools
import mmap
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyopencl as cl

from axfuse.graph.errors import DeviceError
from axfuse.runtime.device import memory
from axfuse.runtime.device.devices import Device, check_process

_HUGE = 2**21
_AS_SMALL_PAGES = 1e-3  # about the seconds that so many bytes take in those
_PATIENCE = 5e-3


def allocate_together(device: Device, sizes: Sequence[int]) -> list[cl.Buffer]:
    """Buffers that are made and dropped at about the same time. Their memory goes with the last of them."""
    if not device.is_cpu or not hasattr(mmap, "MADV_HUGEPAGE") or sum(sizes) < _HUGE:
        return [memory.allocate(device, size) for size in sizes]
    starts = [0, *itertools.accumulate((size // mmap.PAGESIZE + 1) * mmap.PAGESIZE for size in sizes)]
    try:
        mapping = mmap.mmap(-1, starts[-1] + 2 * _HUGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError from error
    whole = np.frombuffer(mapping, np.uint8)
    weakref.finalize(whole, _unmap_when_idle, mapping, device.queue).atexit = False
    aligned = whole[(first := -whole.ctypes.data % _HUGE) :]
    with suppress(OSError):  # a kernel that was built without them
        _take_huge_pages(mapping, range(first, first + starts[-1], _HUGE))
    return [
        cl.Buffer(device.context, cl.mem_flags.USE_HOST_PTR, hostbuf=aligned[start : start + max(size, 1)])
        for start, size in zip(starts, sizes)
    ]


def _take_huge_pages(mapping: mmap.mmap, starts: range) -> None:
    """For as long as they come quickly. A virtual machine's host may make each from small ones, which gains nothing."""
    deadline = time.thread_time() + _PATIENCE
    for start in starts:
        mapping.madvise(mmap.MADV_HUGEPAGE, start, _HUGE)
        mapping[start] = 0
        if time.thread_time() > (deadline := deadline + _AS_SMALL_PAGES):
            return


def _unmap_when_idle(mapping: mmap.mmap, queue: cl.CommandQueue) -> None:
    """Kernels that were only enqueued may still read it. A forked process has none, and must not touch the queue."""
    with suppress(DeviceError, cl.Error):
        check_process()
        queue.finish()
