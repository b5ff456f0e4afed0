"""Device memory: buffers, the pool that temporaries share, and where variables and constants are kept."""

from __future__ import annotations

import bisect
import mmap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyopencl as cl

from axfuse.graph.dtypes import DType
from axfuse.runtime.device.devices import Device, check_process

ALIGNMENT = 128  # bytes; Intel's runtime copies host memory that is less aligned
_PAGE = mmap.PAGESIZE


class Fixed(Protocol):
    """The values of a constant."""

    @property
    def array(self) -> np.ndarray: ...


class Changing(Protocol):
    """The values of a variable: an array, or anything that can `read` one. `version` counts the changes."""

    values: Any
    version: int


@dataclass(eq=False)
class Mapped:
    """A constant that nothing will change, so that a CPU may read it where it lies, as in a mapped file."""

    array: np.ndarray


@dataclass(eq=False)
class Borrowed:
    """A variable's values in someone else's memory. They stay there if only a setup reads them."""

    read: Callable[[], np.ndarray]


@dataclass(eq=False)
class Allocation:
    """A buffer that can be referred to weakly."""

    buffer: cl.Buffer
    size: int


def allocate(device: Device, size: int) -> cl.Buffer:
    return cl.Buffer(device.context, cl.mem_flags.READ_WRITE, max(size, 1))  # OpenCL has no empty buffers


def with_headroom(size: int, device: Device) -> int:
    """For a buffer that has to grow, so that a length that creeps up seldom allocates."""
    return min(size + size // 4, device.largest_buffer)


class Visible(cl.Buffer):
    """On a device that shares memory. The host may use its bytes whenever the queue is idle."""

    host: np.ndarray


def allocate_visible(device: Device, size: int) -> Visible:
    """It takes whole aligned blocks, as the buffer over a host array does. Intel's runtime refuses an overlap."""
    flags = cl.svm_mem_flags.READ_WRITE | cl.svm_mem_flags.SVM_FINE_GRAIN_BUFFER
    blocks = (size // ALIGNMENT + 1) * ALIGNMENT
    # With the queue, it is freed only after the launches that may still use it.
    shared = cl.svm_empty(device.context, flags, blocks, np.uint8, alignment=ALIGNMENT, queue=device.queue)
    buffer = Visible(device.context, cl.mem_flags.USE_HOST_PTR, hostbuf=shared)
    buffer.host = np.asarray(shared)[:size]
    return buffer


def allocate_watched(device: Device, size: int) -> cl.Buffer:
    """For what the host reads in each call. A queued copy would cost as much as a launch."""
    return (allocate_visible if device.shares_memory else allocate)(device, size)


def upload(device: Device, array: np.ndarray, buffer: cl.Buffer | None = None) -> cl.Buffer:
    """`array` on the device, in a new buffer unless one is given."""
    buffer = buffer or allocate(device, array.nbytes)
    if array.size:
        cl.enqueue_copy(device.queue, buffer, as_bytes(array))
    return buffer


def download(device: Device, buffer: cl.Buffer, shape: tuple[int, ...], dtype: DType, offset: int = 0) -> np.ndarray:
    array = np.empty(shape, dtype)
    if array.size:
        cl.enqueue_copy(device.queue, as_bytes(array), buffer, src_offset=offset)
    return array


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The buffer protocol refuses bfloat16."""
    return array.ravel().view(np.uint8)


def scratch(device: Device, wanted: Iterable[int], held: Iterable[Allocation] = ()) -> list[Allocation]:
    """Distinct buffers of these sizes from the device's pool, other than those that are `held`.

    Nothing in them outlives a call, and calls take turns, so every program on the device may use the same ones.
    A buffer is freed with the last program that holds it.
    """
    pooled = sorted(set(device.scratch).difference(held), key=lambda allocation: allocation.size)
    taken = []
    for size in wanted:
        place = bisect.bisect_left(pooled, size, key=lambda allocation: allocation.size)
        fits = place < len(pooled) and pooled[place].size <= 2 * size
        taken.append(pooled.pop(place) if fits else Allocation(allocate(device, size), size))
    device.scratch.update(taken)
    return taken


@dataclass(eq=False)
class DeviceVariable:
    """A variable on a device. An update is written to `spare`, which takes over only once the call has succeeded."""

    device: Device
    shape: tuple[int, ...]
    dtype: DType
    buffer: cl.Buffer
    spare: cl.Buffer | None = None

    def read(self) -> np.ndarray:
        check_process()
        with self.device.lock:
            return download(self.device, self.buffer, self.shape, self.dtype)


def on_device(variable: Changing, device: Device) -> DeviceVariable:
    """The variable on `device`, to which it moves if it is elsewhere."""
    values = variable.values
    if not isinstance(values, DeviceVariable) or values.device is not device:
        array = values if isinstance(values, np.ndarray) else values.read()
        values = variable.values = DeviceVariable(device, array.shape, array.dtype, upload(device, array))
    return values


def constant_buffer(constant: Fixed, device: Device) -> cl.Buffer:
    if (buffer := device.constants.get(constant)) is None:
        buffer = device.constants[constant] = _in_place(constant, device) or upload_once(device, constant.array)
    return buffer


def _in_place(constant: Fixed, device: Device) -> cl.Buffer | None:
    array = constant.array
    usable = isinstance(constant, Mapped) and array.size and array.flags.c_contiguous
    if not (usable and device.is_cpu and array.ctypes.data % ALIGNMENT == 0):
        return None
    return cl.Buffer(device.context, cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR, hostbuf=as_bytes(array))


def upload_once(device: Device, array: np.ndarray, buffer: cl.Buffer | None = None) -> cl.Buffer:
    """`upload`, of values that the host will probably not read again."""
    buffer = upload(device, array, buffer)
    _let_pages_go(array)
    return buffer


def _let_pages_go(array: np.ndarray) -> None:
    """If `array` lies in a mapped file, the system takes its pages back, and would read them again if need be."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if isinstance(owner, mmap.mmap) and array.size and hasattr(mmap, "MADV_DONTNEED"):
        start = array.ctypes.data - np.frombuffer(owner, np.uint8).ctypes.data
        owner.madvise(mmap.MADV_DONTNEED, start // _PAGE * _PAGE, start % _PAGE + array.nbytes)
