"""llvmpipe ends every loop early once a work-item has made 65,535 turns in all, and reports nothing.

So there each kernel ends in a short loop, and raises a flag if that was cut short: see emit/kernel.cl.j2.
"""

from __future__ import annotations

import numpy as np
import pyopencl as cl

from axfuse.graph.errors import DeviceError

# The flag, and where a kernel writes if all is well. Then a number and its digits in base 3, which the last loop
# counts: a compiler can work out a plainer loop without running it.
_CLEAR = np.array([0, 0, 3**3, 4], np.int32)


class LoopsCutShort(DeviceError):
    pass


class LoopFlag:
    """One for each device that has the limit. It is the last argument of every kernel."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self.buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=_CLEAR)

    def check(self) -> None:
        """Wait for the queue, and raise if a kernel's loops were cut short since the last check."""
        found = np.empty_like(_CLEAR)
        cl.enqueue_copy(self._queue, found, self.buffer)
        if found[0]:
            cl.enqueue_copy(self._queue, self.buffer, _CLEAR)
            raise LoopsCutShort(
                f"{self._queue.device.name} stops a kernel's loops after 65,535 turns, and this call needs more, so "
                "its results would be wrong. Choose a CPU runtime or a GPU: `axfuse devices` lists them."
            )
