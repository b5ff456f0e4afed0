"""How kernels reach the caller's own arrays: by their addresses, or else through buffers over them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from axfuse.runtime.device import memory
from axfuse.runtime.device.devices import Device
from axfuse.runtime.device.host_bytes import bytes_at
from axfuse.runtime.device.host_memory import PAGE
from axfuse.runtime.device.memory import ALIGNMENT


@dataclass(slots=True)
class _Stretch:
    """Addresses that arrays cover without a gap. It starts a little before the first, where the address is aligned."""

    start: int
    stop: int
    addresses: dict[int, int]  # of the arrays, by their keys


def by_address(array: np.ndarray) -> cl.SVM[Any]:
    """pyopencl takes only memory that may be written."""
    return cl.SVM(array if array.flags.writeable else bytes_at(array.ctypes.data, array.nbytes))


def buffers_over(arrays: Mapping[int, np.ndarray], access: int, device: Device) -> Iterator[tuple[int, cl.Buffer, int]]:
    """For each key, a buffer and the array's offset in it. Two buffers must not overlap, so arrays that do get one."""
    for stretch in _stretches(arrays, PAGE if device.target.gpu else ALIGNMENT):
        if device.target.gpu:
            stretch.stop += -stretch.stop % PAGE
        if stretch.stop - stretch.start > device.largest_buffer:
            yield from ((key, memory.upload(device, arrays[key]), 0) for key in stretch.addresses)
            continue
        block = bytes_at(stretch.start, stretch.stop - stretch.start)
        buffer = cl.Buffer(device.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=block)
        buffer.address = stretch.start  # for direct calls
        for key, address in stretch.addresses.items():
            yield key, buffer, address - stretch.start


def _stretches(arrays: Mapping[int, np.ndarray], alignment: int) -> list[_Stretch]:
    found: list[_Stretch] = []
    for address, key in sorted((array.ctypes.data, key) for key, array in arrays.items()):
        start = address - address % alignment
        if not found or found[-1].stop <= start:
            found.append(_Stretch(start, start, {}))
        found[-1].stop = max(found[-1].stop, address + arrays[key].nbytes)
        found[-1].addresses[key] = address
    return found
