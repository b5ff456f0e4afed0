"""Tensors on the device "axfuse". Each storage holds an OpenCL buffer, and PyTorch keeps the shapes and strides."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
import pyopencl as cl
import pyopencl.array
import torch

import axfuse as af
from axfuse._torch.tensors import DEVICE_TYPE, DTYPES, packed, shared_array

# PyTorch's CPU code for views and for `set_` touches no data, so it serves any device.
METADATA_ONLY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


@functools.cache
def device() -> af.Device:
    return af.device()


def is_resident(tensor: torch.Tensor) -> bool:
    return bool(tensor.device.type == DEVICE_TYPE)


def new_storage(size: int, buffer: cl.Buffer | None = None) -> torch.UntypedStorage:
    """The address is a handle, by which PyTorch tells storages apart. Nothing may read through it."""
    buffer = buffer or cl.Buffer(device().context, cl.mem_flags.READ_WRITE, max(size, 1))
    storage = torch._C._construct_storage_from_data_pointer(buffer.int_ptr, torch.device(DEVICE_TYPE, 0), size)
    storage.buffer = buffer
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
    """The memory of a contiguous tensor on the device, or a copy of one on the CPU."""
    queue = device().queue
    if not is_resident(tensor):
        return uploaded(shared_array(tensor))
    buffer, offset = tensor.untyped_storage().buffer, tensor.storage_offset() * tensor.itemsize
    return cl.array.Array(queue, tuple(tensor.shape), DTYPES[tensor.dtype], data=buffer, offset=offset)


def uploaded(array: np.ndarray) -> cl.array.Array:
    """Making a buffer from host memory does not wait for the queue, as a copy would."""
    flags, data = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, array.reshape(-1).view(np.uint8)
    buffer = cl.Buffer(device().context, flags, hostbuf=data if array.size else b"\0")
    return cl.array.Array(device().queue, array.shape, array.dtype, data=buffer)


def resident_tensor(array: cl.array.Array, dtype: torch.dtype) -> torch.Tensor:
    return empty(array.shape, row_major(array.shape), dtype, array.base_data)


_unchecked: set[af.Executor] = set()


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
        cl.enqueue_copy(device().queue, target, tensor.untyped_storage().buffer, src_offset=offset)
    return flat.as_strided(tensor.shape, tensor.stride())


def copy_bytes(target: torch.Tensor, source: torch.Tensor) -> None:
    """Both are contiguous and have one type and size. `target` is on the device, and they do not overlap."""
    if not target.numel():
        return
    queue, buffer, offset = device().queue, target.untyped_storage().buffer, target.storage_offset() * target.itemsize
    if is_resident(source):
        origin, start = source.untyped_storage().buffer, source.storage_offset() * source.itemsize
        cl.enqueue_copy(queue, buffer, origin, byte_count=target.nbytes, src_offset=start, dst_offset=offset)
    else:
        cl.enqueue_copy(queue, buffer, shared_array(packed(source)).reshape(-1).view(np.uint8), dst_offset=offset)
