"""What PoCL's CPU device needs in order to start and run quickly."""

from __future__ import annotations

import os
from contextlib import suppress

import pyopencl as cl


def is_pocl_cpu(device: cl.Device) -> bool:
    return "Portable" in device.platform.name and bool(device.type & cl.device_type.CPU)


def build_kernels_once() -> None:
    """PoCL would build each kernel again for its launch size, which is no gain where work-groups have one item."""
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")


def running_threads() -> set[int]:
    """Those of this process; none except on Linux."""
    try:
        return set(map(int, os.listdir("/proc/self/task")))
    except OSError:
        return set()


class Workers:
    """PoCL's threads, which sleep between kernels. Linux often wakes two on one core, and leaves another idle."""

    def __init__(self, threads: set[int]) -> None:
        """`threads` began with the drivers. Unless there is one for each core, some are not PoCL's, or share a core."""
        self._cores = sorted(os.sched_getaffinity(0)) if threads else []
        ours_to_place = len(threads) == len(self._cores) and "POCL_AFFINITY" not in os.environ
        self._threads = sorted(threads) if ours_to_place else []
        self._apart = False

    def keep_apart(self, apart: bool) -> None:
        """Give each a core of its own, or else leave them to the system, which wakes a lone one sooner."""
        if apart == self._apart:
            return
        self._apart = apart
        for thread, core in zip(self._threads, self._cores):
            with suppress(OSError):
                os.sched_setaffinity(thread, [core] if apart else self._cores)
