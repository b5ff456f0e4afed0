"""A built kernel that needs many registers may allow smaller work-groups than its device does."""

from __future__ import annotations

import pyopencl as cl

from axfuse.graph.errors import DeviceError
from axfuse.runtime.device.devices import Device

_TOO_FEW_RESOURCES = (cl.status_code.OUT_OF_RESOURCES, cl.status_code.INVALID_WORK_GROUP_SIZE)


class GroupTooLarge(DeviceError):
    """No variable has changed yet, so the call can be compiled again for work-groups of at most `limit`."""

    def __init__(self, size: int, limit: int, device: Device) -> None:
        super().__init__(f"{device.name} has too few resources to run a kernel in work-groups of {size}.")
        self.limit = limit


def check(kernel: cl.Kernel, size: int, device: Device) -> None:
    if _in_doubt(size, device):
        limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device.cl_device)
        if limit < size:
            raise GroupTooLarge(size, 1 << max(limit.bit_length() - 1, 0), device)


def check_refusal(error: cl.Error, size: int, device: Device) -> None:
    """Some drivers tell only by refusing a launch. `size` is that of the program's largest work-groups."""
    if error.routine == "clEnqueueNDRangeKernel" and error.code in _TOO_FEW_RESOURCES and _in_doubt(size, device):
        raise GroupTooLarge(size, size // 2, device) from None


def _in_doubt(size: int, device: Device) -> bool:
    return size > 1 and "understates_group_limit" not in device.target.quirks
