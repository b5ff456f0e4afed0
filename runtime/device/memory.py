"""Device memory: buffers, their reuse by lifetime, and the homes of variables and constants."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyopencl as cl

from axfuse.codegen.emit.kernel import Kernel
from axfuse.graph.dtypes import DType
from axfuse.graph.index import ceil_div
from axfuse.graph.primitives.leaves import Constant, Variable
from axfuse.graph.tensor import Tensor, count, sizes
from axfuse.runtime.device.devices import Device, check_process

_ALIGNMENT = 256
_MOST_TRIED = 128  # buffers for one tensor, which bounds the time to plan a huge graph


def byte_size(tensor: Tensor) -> int:
    return count(tensor) * tensor.dtype.itemsize


@dataclass(eq=False)
class Allocation:
    """A buffer that can be referred to weakly."""

    buffer: cl.Buffer
    size: int


def allocate(device: Device, size: int) -> cl.Buffer:
    return cl.Buffer(device.context, cl.mem_flags.READ_WRITE, max(size, 1))  # OpenCL has no empty buffers


def allocate_visible(device: Device, shape: tuple[int, ...], dtype: DType) -> tuple[cl.Buffer, np.ndarray]:
    """A buffer on a device that shares memory, and the same bytes as an array."""
    flags = cl.svm_mem_flags.READ_WRITE | cl.svm_mem_flags.SVM_FINE_GRAIN_BUFFER
    shared = cl.svm_empty(device.context, flags, math.prod(shape) * dtype.itemsize, np.uint8, alignment=128)
    buffer = cl.Buffer(device.context, cl.mem_flags.USE_HOST_PTR, hostbuf=shared)
    return buffer, np.asarray(shared).view(dtype).reshape(shape)


def upload(device: Device, buffer: cl.Buffer, array: np.ndarray) -> cl.Buffer:
    if array.size:
        cl.enqueue_copy(device.queue, buffer, as_bytes(array))
    return buffer


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The buffer protocol refuses bfloat16."""
    return array.ravel().view(np.uint8)


@dataclass(eq=False)
class Slot:
    """One buffer, and the tensors that take turns in it, or lie side by side.

    Kernels are told the offsets. With sub-buffers, NVIDIA's driver took 70 µs for each launch.
    """

    size: int
    offsets: dict[Tensor, int] = field(default_factory=dict)
    busy: dict[tuple[int, int], int] = field(default_factory=dict)  # for each byte range, a bit for each launch

    @property
    def tensors(self) -> list[Tensor]:
        return list(self.offsets)

    def room_for(self, size: int, turns: range) -> int | None:
        """The lowest offset at which `size` bytes are free during all of `turns`."""
        offset, wanted = 0, _bits(turns)
        for start, stop in sorted(taken for taken, launches in self.busy.items() if launches & wanted):
            if start - offset >= size:
                break
            offset = max(offset, ceil_div(stop, _ALIGNMENT) * _ALIGNMENT)
        return offset if offset + size <= self.size else None

    def take(self, tensor: Tensor, offset: int, turns: range) -> None:
        self.offsets[tensor], taken = offset, (offset, offset + byte_size(tensor))
        self.busy[taken] = self.busy.get(taken, 0) | _bits(turns)


def _bits(turns: range) -> int:
    return (1 << len(turns)) - 1 << turns.start


def lifetimes(kernels: Sequence[Kernel], temporary: set[Tensor]) -> dict[Tensor, tuple[int, int]]:
    spans: dict[Tensor, tuple[int, int]] = {}
    for turn, kernel in enumerate(kernels):
        for tensor in kernel.arguments:
            if tensor in temporary:
                spans[tensor] = (spans.get(tensor, (turn,))[0], turn)
    return spans


def share_slots(spans: Mapping[Tensor, tuple[int, int]]) -> list[Slot]:
    """Largest first, each tensor takes the first room that is free for its whole life.

    There are several buffers because one allocation is often capped at a quarter of the device.
    """
    slots: list[Slot] = []
    for tensor in sorted(spans, key=byte_size, reverse=True):
        size, turns = byte_size(tensor), range(spans[tensor][0], spans[tensor][1] + 1)
        rooms = ((slot, slot.room_for(size, turns)) for slot in slots[-_MOST_TRIED:])
        slot, offset = next(((slot, offset) for slot, offset in rooms if offset is not None), (Slot(size), 0))
        slots += [slot] * (not slot.offsets)
        slot.take(tensor, offset, turns)
    return slots


def scratch(device: Device, wanted: Iterable[int]) -> list[Allocation]:
    """Distinct buffers of these sizes from the device's pool.

    Nothing in them outlives a call, and calls take turns, so every plan on the device may use the same ones.
    A buffer is freed with the last plan that holds it.
    """
    pooled = sorted(device.scratch, key=lambda allocation: allocation.size)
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
        array = np.empty(self.shape, self.dtype)
        with self.device.lock:
            if array.size:
                cl.enqueue_copy(self.device.queue, as_bytes(array), self.buffer)
        return array


def home(variable: Variable, device: Device) -> DeviceVariable:
    """The variable's home on `device`, to which it moves if it is elsewhere."""
    contents = variable.op.contents
    values = contents.values
    if not isinstance(values, DeviceVariable) or values.device is not device:
        array = values if isinstance(values, np.ndarray) else values.read()
        buffer = upload(device, allocate(device, array.nbytes), array)
        values = contents.values = DeviceVariable(device, sizes(variable), variable.dtype, buffer)
    return values


def constant_buffer(op: Constant, device: Device) -> cl.Buffer:
    if op not in device.constants:
        device.constants[op] = upload(device, allocate(device, op.array.nbytes), op.array)
    return device.constants[op]
