"""Tensors on the device "axfuse". Each storage holds an OpenCL buffer, and PyTorch keeps the shapes and strides."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence

import numpy as np
import pyopencl as cl
import pyopencl.array
import torch

import axfuse as af
from axfuse._torch.tensors import DEVICE_TYPE, DTYPES, memory_order, packed, shared_array
from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import INT64, DType
from axfuse.graph.index import Index, counters, weighted_sum
from axfuse.graph.primitives.leaves import formula
from axfuse.graph.primitives.views import view

_MOST_LAYOUTS = 1024

# PyTorch's CPU code for views and for `set_` touches no data, so it serves any device.
METADATA_ONLY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_storages: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
_unchecked: set[af.Executor] = set()  # whose calls may have met a bad index


@functools.cache
def device() -> af.Device:
    return af.device()


def is_resident(tensor: torch.Tensor) -> bool:
    return bool(tensor.device.type == DEVICE_TYPE)


def new_storage(size: int, buffer: cl.Buffer | None = None) -> torch.UntypedStorage:
    """The address is a handle, by which PyTorch tells storages apart. Nothing may read through it."""
    buffer = buffer or cl.Buffer(device().context, cl.mem_flags.READ_WRITE, max(size, 1))
    storage = torch._C._construct_storage_from_data_pointer(buffer.int_ptr, torch.device(DEVICE_TYPE, 0), size)
    storage.buffer, _storages[buffer.int_ptr] = buffer, storage
    storage.clone = functools.partial(copied_storage, buffer, size, size)  # for deepcopy: PyTorch cannot allocate here
    return storage


def buffer_of(tensor: torch.Tensor) -> cl.Buffer:
    """By its handle, since PyTorch sometimes wraps that in a storage of its own."""
    storage = _storages.get(tensor.untyped_storage().data_ptr())
    if storage is None:
        raise af.Error(f'this tensor has no memory on the device "{DEVICE_TYPE}". Make it with .to() or torch.empty.')
    return storage.buffer


def copied_storage(buffer: cl.Buffer, used: int, size: int) -> torch.UntypedStorage:
    storage = new_storage(size)
    if used:
        cl.enqueue_copy(device().queue, storage.buffer, buffer, byte_count=used)
    return storage


def point_at(
    tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(METADATA_ONLY, tensor, storage, offset, shape, strides)
    return tensor


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides)) if math.prod(shape) else 0


def row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(max(length, 1) for length in shape[dim + 1 :]) for dim in range(len(shape))]


def empty(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, buffer: cl.Buffer | None = None
) -> torch.Tensor:
    if dtype not in DTYPES:
        raise af.Error(f'the device "{DEVICE_TYPE}" has no type for {dtype}. Keep this tensor on the CPU.')
    storage = new_storage(span(shape, strides) * dtype.itemsize, buffer)
    return point_at(torch._C._acc.create_empty_tensor((0,), dtype), storage, 0, shape, strides)


def device_array(tensor: torch.Tensor) -> cl.array.Array:
    """The elements in row-major order on the device: the tensor's own memory, if that is how they lie."""
    if not is_resident(tensor):
        return uploaded(shared_array(packed(tensor)))
    if tensor.is_contiguous():
        return _memory(tensor, tuple(tensor.shape))
    reader = _reader(tuple(tensor.shape), tensor.stride(), DTYPES[tensor.dtype])
    return enqueue(reader, [_memory(tensor)])[0]


def _memory(tensor: torch.Tensor, shape: tuple[int, ...] | None = None) -> cl.array.Array:
    """By default, a vector of all that lies from the tensor's first element to its last."""
    shape = (span(tensor.shape, tensor.stride()),) if shape is None else shape
    buffer, offset = buffer_of(tensor), tensor.storage_offset() * tensor.itemsize
    return cl.array.Array(device().queue, shape, DTYPES[tensor.dtype], data=buffer, offset=offset)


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


def uploaded(array: np.ndarray) -> cl.array.Array:
    """Making a buffer from host memory does not wait for the queue, as a copy would."""
    flags, data = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, array.reshape(-1).view(np.uint8)
    buffer = cl.Buffer(device().context, flags, hostbuf=data if array.size else b"\0")
    return cl.array.Array(device().queue, array.shape, array.dtype, data=buffer)


def resident_tensor(array: cl.array.Array, dtype: torch.dtype) -> torch.Tensor:
    return empty(array.shape, row_major(array.shape), dtype, array.base_data)


def enqueue(executor: af.Executor, arrays: Sequence[cl.array.Array]) -> list[cl.array.Array]:
    _unchecked.add(executor)
    results: list[cl.array.Array] = executor.enqueue(*arrays)
    return results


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
        cl.enqueue_copy(device().queue, target, buffer_of(tensor), src_offset=offset)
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
        (values,) = enqueue(_writer(tuple(target.shape), target.stride(), values.dtype), [_memory(target), values])
    buffer, offset = buffer_of(target), target.storage_offset() * target.itemsize
    origin, start = values.base_data, values.offset
    if origin == buffer:  # OpenCL refuses a copy that overlaps
        origin = copied_storage(origin, start + values.nbytes, start + values.nbytes).buffer
    cl.enqueue_copy(device().queue, buffer, origin, byte_count=values.nbytes, src_offset=start, dst_offset=offset)
