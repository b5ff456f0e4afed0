"""A launch that makes no event, for drivers with the quirk "costly_events". pyopencl always asks for one."""

from __future__ import annotations

from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_void_p, cast

import pyopencl as cl

from axfuse.runtime.launch.arguments import BoundLaunch

_ENQUEUE_ND_RANGE_KERNEL = 59  # its place in the table of functions with which cl_khr_icd begins each object


class EventlessLauncher:
    def __init__(self, queue: cl.CommandQueue) -> None:
        functions = cast(queue.int_ptr, POINTER(POINTER(c_void_p)))[0]
        self._enqueue = CFUNCTYPE(c_int)(functions[_ENQUEUE_ND_RANGE_KERNEL])
        self._queue, self._handle, self._kernel = queue, c_void_p(queue.int_ptr), c_void_p()
        self._items, self._group = (c_size_t * 1)(), (c_size_t * 1)()

    def launch(self, step: BoundLaunch) -> None:
        """Callers hold the device's lock."""
        kernel, items, group = self._kernel, self._items, self._group
        kernel.value, (items[0],), (group[0],) = step.kernel.int_ptr, step.work_items, step.group_size
        if self._enqueue(self._handle, kernel, 1, None, items, group, 0, None, None):
            cl.enqueue_nd_range_kernel(self._queue, step.kernel, step.work_items, step.group_size)  # for its error
