"""An input's copy to a GPU begins before the call has found its program.

The driver copies with a thread of its own, so Python's work on the call's lengths and launches costs no time.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from axfuse.runtime.device import memory
from axfuse.runtime.device.devices import Device, check_process
from axfuse.runtime.launch.staging import WORTH_THREADS

_WORTH_WAKING = 2**19  # bytes, which take longer to copy than that thread takes to wake


class Arriving(np.ndarray):
    """Its values are on their way to `buffer`. A view or a copy of it is as any other array."""

    buffer: cl.Buffer | None = None
    spare: deque[cl.Buffer]
    event: cl.Event

    def __del__(self) -> None:
        if self.buffer is not None:  # the queue is in order, so another copy to it comes after this call's launches
            self.spare.append(self.buffer)


def with_early_upload(arrays: Sequence[Any], device: Device) -> Sequence[Any]:
    """The same arrays, of which the first of a fitting size is `Arriving`. One is enough to keep the driver busy."""
    if not device.target.gpu or device.target.host_memory:
        return arrays
    for position, array in enumerate(arrays):
        if _WORTH_WAKING <= array.nbytes < WORTH_THREADS:
            return [*arrays[:position], _arriving(array, device), *arrays[position + 1 :]]
    return arrays


def _arriving(array: np.ndarray, device: Device) -> np.ndarray:
    check_process()
    arriving = array.view(Arriving)
    try:
        with device.lock:
            buffer = device.spare_uploads.pop() if device.spare_uploads else memory.allocate(device, WORTH_THREADS)
            arriving.event = cl.enqueue_copy(device.queue, buffer, memory.as_bytes(array), is_blocking=False)
    except cl.Error:
        return array  # the call says what is wrong, if it cannot do without this memory either
    arriving.spare, arriving.buffer = device.spare_uploads, buffer
    return arriving
