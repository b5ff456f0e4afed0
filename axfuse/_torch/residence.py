"""Tensors on the device "axfuse". Each storage holds an OpenCL buffer, and PyTorch keeps the shapes and strides."""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Sequence

import numpy as np
import pyopencl as cl
import torch

import axfuse as af
from axfuse._torch.tensors import DEVICE_TYPE, DTYPES, inverse, memory_order, packed, shared_array
from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import INT64, DType
from axfuse.graph.index import Index, counters, weighted_sum
from axfuse.graph.primitives.leaves import formula
from axfuse.graph.primitives.views import view
from axfuse.runtime.launch.quick_arrays import Span

_MOST_LAYOUTS = 1024
_MOST_NUMBERS = 64

# PyTorch's CPU code for views and for `set_` touches no data, so it serves any device.
METADATA_ONLY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET_STORAGE = torch.ops.aten.set_.source_Storage_storage_offset

_storages: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
_handles = itertools.count(512, 512)
_unchecked: set[af.Executor] = set()  # whose calls may have met a bad index


@functools.cache
def device() -> af.Device:
    return af.device()


def is_resident(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and tensor.device.type == DEVICE_TYPE


class _Memory:
    """What a storage holds. A write to all of it takes over the source's buffer, which both then call `shared`."""

    __slots__ = ("buffer", "shared", "size")

    def __init__(self, buffer: cl.Buffer, size: int) -> None:
        self.buffer, self.size, self.shared = buffer, size, False

    def copy(self, size: int | None = None) -> cl.Buffer:
        buffer = _allocated(size or self.size)
        if self.size:
            cl.enqueue_copy(device().queue, buffer, self.buffer, byte_count=self.size)
        return buffer

    def as_storage(self, size: int | None = None) -> torch.UntypedStorage:
        """A copy, which may be longer."""
        return _new_storage(_Memory(self.copy(size), size or self.size))


def _allocated(size: int) -> cl.Buffer:
    return cl.Buffer(device().context, cl.mem_flags.READ_WRITE, max(size, 1))


def _new_storage(memory: _Memory) -> torch.UntypedStorage:
    """The address is a handle, by which PyTorch tells storages apart. Nothing may read through it."""
    handle = next(_handles)
    storage = torch._C._construct_storage_from_data_pointer(handle, _torch_device(), memory.size)
    storage.memory, _storages[handle] = memory, storage
    storage.clone = memory.as_storage  # for deepcopy: PyTorch cannot allocate here
    return storage


@functools.cache
def _torch_device() -> torch.device:
    return torch.device(DEVICE_TYPE, 0)


def memory_of(tensor: torch.Tensor) -> _Memory:
    """By its handle, if PyTorch has wrapped that in a storage of its own."""
    storage = tensor.untyped_storage()
    memory = getattr(storage, "memory", None) or getattr(_storages.get(storage.data_ptr()), "memory", None)
    if memory is None:
        raise af.Error(f'this tensor has no memory on the device "{DEVICE_TYPE}". Make it with .to() or torch.empty.')
    return memory  # type: ignore[no-any-return]


def point_at(
    tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    _SET_STORAGE.redispatch(METADATA_ONLY, tensor, storage, offset, shape, strides)
    return tensor


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides)) if math.prod(shape) else 0


def row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(max(length, 1) for length in shape[dim + 1 :]) for dim in range(len(shape))]


def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if dtype not in DTYPES:
        raise af.Error(f'the device "{DEVICE_TYPE}" has no type for {dtype}. Keep this tensor on the CPU.')
    size = span(shape, strides) * dtype.itemsize
    return _tensor(_Memory(_allocated(size), size), shape, strides, dtype)


def _tensor(memory: _Memory, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return point_at(torch._C._acc.create_empty_tensor((0,), dtype), _new_storage(memory), 0, shape, strides)


def device_array(tensor: torch.Tensor) -> Span:
    """The elements in row-major order on the device: the tensor's own memory, if that is how they lie."""
    if tensor.is_cpu:
        return uploaded(shared_array(packed(tensor)))
    if tensor.is_contiguous():
        return _array(tensor, tensor.shape, tensor.nbytes)
    reader = _reader(tuple(tensor.shape), tensor.stride(), DTYPES[tensor.dtype])
    return enqueue(reader, [_spanned(tensor)])[0]


def _array(tensor: torch.Tensor, shape: tuple[int, ...], size: int) -> Span:
    dtype = DTYPES[tensor.dtype]
    return Span(memory_of(tensor).buffer, shape, dtype, size, tensor.storage_offset() * dtype.itemsize)


def _spanned(tensor: torch.Tensor) -> Span:
    """A vector of all that lies from the tensor's first element to its last."""
    length = span(tensor.shape, tensor.stride())
    return _array(tensor, (length,), length * tensor.itemsize)


def _strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> tuple[af.Tensor, af.Axes, Index]:
    """A placeholder for a tensor's memory, the tensor's axes, and where each of its elements lies."""
    memory = af.placeholder({"memory": span(shape, strides)}, dtype)
    return memory, numbered(shape), weighted_sum(zip(counters(shape), strides))


@functools.lru_cache(_MOST_LAYOUTS)
def _reader(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> af.Executor:
    memory, axes, place = _strided(shape, strides, dtype)
    return af.executor([view(memory, axes, [place])], memory, device=device())


@functools.lru_cache(_MOST_LAYOUTS)
def _writer(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> af.Executor:
    memory, axes, place = _strided(shape, strides, dtype)
    values = af.placeholder(axes, dtype)
    written = af.scatter(memory, formula(place, axes, INT64), values, "memory")
    return af.executor([written], memory, values, device=device())


def uploaded(array: np.ndarray) -> Span:
    """Making a buffer from host memory does not wait for the queue, as a copy would."""
    flags, data = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, array.reshape(-1).view(np.uint8)
    buffer = cl.Buffer(device().context, flags, hostbuf=data if array.size else b"\0")
    return Span(buffer, array.shape, array.dtype, array.nbytes)


def numbers(array: np.ndarray) -> Span:
    """`uploaded`, for a few numbers that the next call may well bring again."""
    return _numbers(array.tobytes(), array.shape, array.dtype)


@functools.lru_cache(_MOST_NUMBERS)
def _numbers(data: bytes, shape: tuple[int, ...], dtype: DType) -> Span:
    return uploaded(np.frombuffer(data, dtype).reshape(shape))


def resident_tensor(array: Span, dtype: torch.dtype, order: tuple[int, ...] | None = None) -> torch.Tensor:
    """Of a new array, whose axes are the tensor's dimensions in `order`."""
    return _tensor(_Memory(array.base_data, array.nbytes), *_layout(array.shape, order), dtype)


@functools.lru_cache(_MOST_LAYOUTS)
def _layout(shape: tuple[int, ...], order: tuple[int, ...] | None) -> tuple[list[int], list[int]]:
    strides, places = row_major(shape), inverse(order or range(len(shape)))
    return [shape[place] for place in places], [strides[place] for place in places]


def enqueue(executor: af.Executor, arrays: Sequence[Span]) -> list[Span]:
    _unchecked.add(executor)
    return executor._enqueue(arrays)


def synchronize() -> None:
    """Wait for the device, and raise if a kernel has met an index out of range since the last wait."""
    device().queue.finish()
    while _unchecked:
        _unchecked.pop().finish()


def download(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the CPU, with the same strides."""
    synchronize()
    flat = torch.empty(span(tensor.shape, tensor.stride()), dtype=tensor.dtype, device="cpu")
    if flat.numel():
        target, offset = shared_array(flat).view(np.uint8), tensor.storage_offset() * tensor.itemsize
        cl.enqueue_copy(device().queue, target, memory_of(tensor).buffer, src_offset=offset)
    return flat.as_strided(tensor.shape, tensor.stride())


def write(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy into a tensor on the device from one of the same type and shape, with any strides."""
    if not target.numel():
        return
    if any(stride == 0 and length > 1 for length, stride in zip(target.shape, target.stride())):
        raise RuntimeError("cannot write to a tensor in which several elements share one place. Clone it first.")
    if not target.is_contiguous():
        order = memory_order(target)
        target, source = target.permute(order), source.permute(order)
    values = device_array(source)
    if not target.is_contiguous():
        (values,) = enqueue(_writer(tuple(target.shape), target.stride(), values.dtype), [_spanned(target), values])
    origin = memory_of(source) if is_resident(source) else None
    _put(target, values, origin if origin and origin.buffer is values.base_data else None)


def store(target: torch.Tensor, values: Span) -> None:
    """`write`, from a new array."""
    if target.is_contiguous():
        _put(target, values, None)
    else:
        write(target, resident_tensor(values, target.dtype))


def _put(target: torch.Tensor, values: Span, origin: _Memory | None) -> None:
    """`values` are all that lies from the target's first element to its last. They may be in the memory `origin`."""
    memory = memory_of(target)
    if not values.nbytes:
        return
    if values.nbytes == memory.size and (origin is None or origin.size == memory.size):
        memory.buffer, memory.shared = values.base_data, origin is not None
        if origin is not None:
            origin.shared = True
        return
    if memory.shared or origin is memory:  # OpenCL also refuses a copy that overlaps
        memory.buffer, memory.shared = memory.copy(), False
    place = {"src_offset": values.offset, "dst_offset": target.storage_offset() * target.itemsize}
    cl.enqueue_copy(device().queue, memory.buffer, values.base_data, byte_count=values.nbytes, **place)
