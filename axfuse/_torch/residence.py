"""Tensors on the device "axfuse". Each storage holds an OpenCL buffer, and PyTorch keeps the shapes and strides."""

from __future__ import annotations

import functools
import itertools
import math
import operator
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
from axfuse.runtime.launch.leases import Lease
from axfuse.runtime.launch.quantities import Shapes
from axfuse.runtime.launch.result_pool import Layout

Numbers = Sequence[int]

_MOST_LAYOUTS = 1024
_MOST_NUMBERS = 64

# PyTorch's CPU code for views and for `set_` touches no data, so it serves any device.
METADATA_ONLY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET_STORAGE = torch.ops.aten.set_.source_Storage_storage_offset

_Tensor = torch._C.TensorBase
_MEMORY, _LEASE, _IS_SHARED = map(operator.attrgetter, ("memory", "lease", "shared"))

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

    __slots__ = ("lease", "shared", "size")
    lease: Lease

    def __init__(self, lease: Lease | None, size: int) -> None:
        self.size, self.shared = size, False
        if lease:
            self.lease = lease

    def __getattr__(self, name: str) -> Lease:
        """Most empty tensors are written as a whole, and so never need a buffer of their own."""
        if name != "lease":
            raise AttributeError(name)
        self.lease = _allocated(self.size)
        return self.lease

    def copy(self, size: int | None = None) -> Lease:
        return _copied(self.lease, 0, self.size, _allocated(size or self.size))

    def unshare(self) -> None:
        self.lease, self.shared = self.copy(), False

    def as_storage(self, size: int | None = None) -> torch.UntypedStorage:
        """A copy, which may be longer."""
        return _new_storage(_Memory(self.copy(size), size or self.size))


def _allocated(size: int) -> Lease:
    return Lease(cl.Buffer(device().context, cl.mem_flags.READ_WRITE, max(size, 1)))


def _copied(source: Lease, start: int, size: int, target: Lease, place: int = 0) -> Lease:
    if size:
        offsets = {"src_offset": start, "dst_offset": place}
        cl.enqueue_copy(device().queue, target.buffer, source.buffer, byte_count=size, **offsets)
    return target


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
    tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int, shape: Numbers, strides: Numbers
) -> torch.Tensor:
    _SET_STORAGE.redispatch(METADATA_ONLY, tensor, storage, offset, shape, strides)
    return tensor


def span(shape: Numbers, strides: Numbers) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides)) if math.prod(shape) else 0


def row_major(shape: Numbers) -> list[int]:
    return [math.prod(max(length, 1) for length in shape[dim + 1 :]) for dim in range(len(shape))]


def empty(shape: Numbers, strides: Numbers, dtype: torch.dtype) -> torch.Tensor:
    if dtype not in DTYPES:
        raise af.Error(f'the device "{DEVICE_TYPE}" has no type for {dtype}. Keep this tensor on the CPU.')
    size = span(shape, strides) * dtype.itemsize
    return tensor_on(None, size, shape, strides, dtype)


def tensor_on(lease: Lease | None, size: int, shape: Numbers, strides: Numbers, dtype: torch.dtype) -> torch.Tensor:
    """With a new storage of `size` bytes."""
    storage = _new_storage(_Memory(lease, size))
    return point_at(torch._C._acc.create_empty_tensor((0,), dtype), storage, 0, shape, strides)


def own_memories(tensors: Sequence[torch.Tensor]) -> list[_Memory] | None:
    """If each tensor lies on the device in row-major order, from its memory's start. This runs no Python for each."""
    if not all(map(_Tensor.is_contiguous, tensors)) or any(map(_Tensor.storage_offset, tensors)):
        return None
    try:
        return list(map(_MEMORY, map(_Tensor.untyped_storage, tensors)))
    except AttributeError:
        return None


def leases_of(tensors: Sequence[torch.Tensor]) -> list[Lease]:
    memories = own_memories(tensors)
    return list(map(lease_of, tensors) if memories is None else map(_LEASE, memories))


def lease_of(tensor: torch.Tensor) -> Lease:
    """The elements in row-major order on the device: the tensor's own memory, if that is how they lie."""
    if tensor.is_cpu:
        return uploaded(shared_array(packed(tensor)))
    if tensor.is_contiguous():
        return _spanned(tensor)
    shape, strides = tuple(tensor.shape), tensor.stride()
    return enqueue(_reader(shape, strides, DTYPES[tensor.dtype]), ((span(shape, strides),),), [_spanned(tensor)])[0][0]


def lease_in(order: tuple[int, ...], tensor: torch.Tensor) -> Lease:
    """`lease_of` the tensor with its dimensions in `order`. Taking that view would cost more than a launch."""
    if tensor.is_cpu or tensor.storage_offset() or tensor.stride() != strides_in(order, tensor.shape):
        return lease_of(tensor.permute(order))
    return memory_of(tensor).lease


@functools.lru_cache(_MOST_LAYOUTS)
def strides_in(order: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """Of a dense tensor whose dimensions lie in `order`."""
    strides = row_major([shape[dim] for dim in order])
    return tuple(strides[place] for place in inverse(order))


def overwrite(executor: af.Executor, shapes: Shapes, targets: Sequence[torch.Tensor], others: Sequence[Lease]) -> None:
    """A call whose first inputs are `targets`, which are donated to it and then hold its results."""
    own = own_memories(targets)
    memories = own or list(map(memory_of, targets))
    for memory in filter(_IS_SHARED, memories):
        memory.unshare()
    given = list(map(_LEASE, own) if own else map(lease_of, targets))
    if len(distinct := set(given)) < len(given) or not distinct.isdisjoint(others):
        given = [_copied(lease, 0, x.nbytes, _allocated(x.nbytes)) for lease, x in zip(given, targets)]
    results = enqueue(executor, shapes, [*given, *others])[0]
    moved = map(operator.is_not, results, map(_LEASE, memories))
    for x, result in itertools.compress(zip(targets, results, strict=True), moved):
        _store(x, result)


def _spanned(tensor: torch.Tensor) -> Lease:
    """All that lies from the tensor's first element to its last."""
    whole = memory_of(tensor).lease
    if not tensor.storage_offset():
        return whole
    size = span(tensor.shape, tensor.stride()) * tensor.itemsize
    return _copied(whole, _start(tensor), size, _allocated(size))


def _start(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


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


def uploaded(array: np.ndarray) -> Lease:
    """Making a buffer from host memory does not wait for the queue, as a copy would."""
    return _uploaded(array.reshape(-1).view(np.uint8).data)


def _uploaded(data: bytes | memoryview) -> Lease:
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    return Lease(cl.Buffer(device().context, flags, hostbuf=data or b"\0"))


_numbers = functools.lru_cache(_MOST_NUMBERS)(_uploaded)


def numbers(array: np.ndarray) -> Lease:
    """`uploaded`, for a few numbers that the next call may well bring again."""
    return _numbers(array.tobytes())


def enqueue(executor: af.Executor, shapes: Shapes, given: Sequence[Lease]) -> tuple[list[Lease], list[Layout]]:
    """The caller answers for the inputs' types."""
    _unchecked.add(executor)
    return executor._enqueue(shapes, lambda replay: replay.enqueue_on(given))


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
        target = shared_array(flat).view(np.uint8)
        cl.enqueue_copy(device().queue, target, memory_of(tensor).lease.buffer, src_offset=_start(tensor))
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
    if not target.is_contiguous():
        shape, strides = tuple(target.shape), target.stride()
        writer, shapes = _writer(shape, strides, DTYPES[target.dtype]), ((span(shape, strides),), shape)
        _put(target, enqueue(writer, shapes, [_spanned(target), lease_of(source)])[0][0])
    elif is_resident(source) and source.is_contiguous():
        _put(target, memory_of(source).lease, _start(source), memory_of(source))
    else:
        _put(target, lease_of(source))


def _store(target: torch.Tensor, values: Lease) -> None:
    """`write`, from a call's result in row-major order."""
    if target.is_contiguous():
        _put(target, values)
    else:
        write(target, tensor_on(values, target.nbytes, target.shape, row_major(target.shape), target.dtype))


def _put(target: torch.Tensor, values: Lease, start: int = 0, origin: _Memory | None = None) -> None:
    """From the byte `start`, `values` has all that lies from the target's first element to its last.

    It may be the lease of the memory `origin`.
    """
    memory, size = memory_of(target), span(target.shape, target.stride()) * target.itemsize
    if size and size == memory.size and (origin is None or origin.size == size):
        memory.lease, memory.shared = values, origin is not None
        if origin is not None:
            origin.shared = True
    elif size:
        if memory.shared or origin is memory:  # OpenCL also refuses a copy that overlaps
            memory.unshare()
        _copied(values, start, size, memory.lease, _start(target))
