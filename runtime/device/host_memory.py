"""Whether a GPU that shares the host's memory should work on arrays where they lie.

Some drivers copy such an array anyway, and some take long to lock its pages. So both ways are tried, once for each
device and driver.
"""

from __future__ import annotations

import mmap
import timeit
from collections.abc import Callable

import numpy as np
import pyopencl as cl

from axfuse.graph.digest import digest
from axfuse.passes.target import HOST_ALIGNMENT
from axfuse.runtime.build import cache
from axfuse.runtime.device.building import built
from axfuse.runtime.device.host_bytes import aligned_bytes

PAGE = max(mmap.PAGESIZE, 4096)  # a GPU's driver shares only whole ones
LEAST_SHARED = 2**20  # bytes. The trial has this size, and says nothing of smaller arrays.
_TRIES = 7

_SOURCE = """
kernel void doubled(global const int4 *in, global int4 *out) { out[get_global_id(0)] = 2 * in[get_global_id(0) + 1]; }
"""


def is_worth_sharing(context: cl.Context, identity: str) -> bool:
    """The verdict for the context's one device, from the cache if it is there."""
    entry = digest(identity, _SOURCE) + ".sharing"
    if (verdict := cache.load(entry)) is None:
        try:
            right, share_of_time = trial(context)
        except cl.Error:
            return False
        cache.save(entry, verdict := b"share" if right and share_of_time < 1 else b"copy")
    return verdict == b"share"


def trial(context: cl.Context) -> tuple[bool, float]:
    """Whether a kernel in place sees each change of its input, and the time that it takes over that with copies."""
    kernel = cl.Kernel(built(context, _SOURCE), "doubled")
    queue, flags = cl.CommandQueue(context), cl.mem_flags
    pages, result = aligned_bytes(LEAST_SHARED + PAGE, PAGE), aligned_bytes(LEAST_SHARED, PAGE).view(np.int32)
    given = pages[HOST_ALIGNMENT : HOST_ALIGNMENT + LEAST_SHARED].view(np.int32)
    kept = [cl.Buffer(context, flags.READ_WRITE, array.nbytes) for array in (pages, result)]

    def launch(source: cl.Buffer, results: cl.Buffer) -> None:
        kernel(queue, (len(result) // 4,), None, source, results)
        cl.enqueue_copy(queue, result, results)

    def copying() -> None:
        cl.enqueue_copy(queue, kept[0], pages)
        launch(*kept)

    def in_place() -> None:
        source = cl.Buffer(context, flags.READ_ONLY | flags.USE_HOST_PTR, hostbuf=pages)
        launch(source, cl.Buffer(context, flags.READ_WRITE | flags.USE_HOST_PTR, hostbuf=result))

    def seconds(way: Callable[[], None]) -> float:
        return min(timeit.repeat(way, number=1, repeat=_TRIES))

    for turn in range(3):
        given[:] = np.arange(len(given)) + turn
        in_place()
        if not np.array_equal(result, 2 * given):
            return False, 1
    return True, seconds(in_place) / seconds(copying)
