"""Moving a call's NumPy arrays to the device and back."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from axfuse.graph.dtypes import DType
from axfuse.graph.tensor import Tensor, sizes
from axfuse.runtime.device import memory
from axfuse.runtime.device.memory import as_bytes, byte_size
from axfuse.runtime.launch.replay import Replay

_WORTH_SHARING = 2**16  # bytes, below which a copy is cheaper than a new buffer
_WORTH_PINNING = 2**18
_MOST_PINNED = 2**29
_PIECE = 2**21
_PAGE = 4096


class Transfer:
    """A CPU device works on large arrays where they lie. All others are copied through buffers that are kept.

    Where the device shares memory, the host makes those copies itself: a queued one costs as much as a launch.
    """

    def __init__(self, replay: Replay, outputs: int) -> None:
        self.replay, self.device = replay, replay.device
        self._inputs = [(position, x) for position, x in enumerate(replay.plan.inputs) if replay.uses(x)]
        self._outputs = [(x, sizes(x), byte_size(x)) for x in replay.plan.roots[:outputs]]
        self._shared_from = _WORTH_SHARING if self.device.is_cpu and not self.device.target.gpu else math.inf
        self._kept: dict[Tensor, cl.Buffer] = {}
        self._pinned: dict[Tensor, np.ndarray] = {}
        self._visible: dict[Tensor, np.ndarray] = {}  # kept buffers that the host can read and write
        if self.device.shares_memory and not self.device.target.gpu:
            for tensor in [*(x for _, x in self._inputs), *(x for x, _, _ in self._outputs)]:
                if 0 < byte_size(tensor) < _WORTH_SHARING:
                    allocated = memory.allocate_visible(self.device, sizes(tensor), tensor.dtype)
                    self._kept[tensor], self._visible[tensor] = allocated

    def call(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        replay, queue = self.replay, self.device.queue
        pending, shared, results, reads = [], [], [], []  # pyopencl waits for a copy when its event is dropped
        try:
            for position, tensor in self._inputs:
                array = arrays[position]
                if tensor in self._visible:
                    self._keep(tensor)
                    self._visible[tensor][...] = array
                elif array.nbytes >= self._shared_from and array.flags.aligned:
                    shared.append(self._share(tensor, array, cl.mem_flags.READ_ONLY))
                else:
                    pending += self._upload(tensor, array)
            for tensor, shape, size in self._outputs:
                if tensor in self._visible:
                    self._keep(tensor)
                    results.append(self._visible[tensor])
                    continue
                if size >= self._shared_from:
                    results.append(_page_aligned(shape, tensor.dtype, size))
                    shared.append(self._share(tensor, results[-1], cl.mem_flags.READ_WRITE))
                else:
                    results.append(np.empty(shape, tensor.dtype))
                    self._keep(tensor)
                # Reading a shared buffer into its own memory copies nothing, but makes that memory current.
                reads += [(as_bytes(results[-1]), replay.buffer(tensor))] if size else []
            replay.enqueue()
            for read in reads:
                pending.append(cl.enqueue_copy(queue, *read, is_blocking=read is reads[-1]))
            if not reads:
                replay.wait()
            replay.check_indices()
            results = [x.copy() if out[0] in self._visible else x for x, out in zip(results, self._outputs)]
        except BaseException:
            queue.finish()
            replay.forget_faults()
            raise
        finally:
            for tensor in shared:
                replay.release(tensor)
        replay.commit()
        return results

    def _share(self, tensor: Tensor, array: np.ndarray, access: int) -> Tensor:
        """The buffer starts where the array's page does, since Intel's runtime copies memory that is not aligned."""
        offset = array.ctypes.data % _PAGE
        pages = (ctypes.c_char * (offset + array.nbytes)).from_address(array.ctypes.data - offset)
        self.replay.bind(
            tensor, cl.Buffer(self.device.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=pages), offset
        )
        return tensor

    def _upload(self, tensor: Tensor, array: np.ndarray) -> list[cl.Event]:
        """A GPU reads pinned memory several times as fast, and takes one piece while the next is put there."""
        queue, buffer, data = self.device.queue, self._keep(tensor), as_bytes(array)
        if self.device.is_cpu or not _WORTH_PINNING <= data.size <= _MOST_PINNED:
            return [cl.enqueue_copy(queue, buffer, data, is_blocking=False)]
        pinned, events = self._pin(tensor), []
        for start in range(0, data.size, _PIECE):
            piece = slice(start, start + _PIECE)
            pinned[piece] = data[piece]
            events.append(cl.enqueue_copy(queue, buffer, pinned[piece], dst_offset=start, is_blocking=False))
        return events

    def _pin(self, tensor: Tensor) -> np.ndarray:
        if tensor not in self._pinned:
            size, flags = byte_size(tensor), cl.map_flags.READ | cl.map_flags.WRITE
            buffer = cl.Buffer(self.device.context, cl.mem_flags.ALLOC_HOST_PTR, size)
            self._pinned[tensor], _ = cl.enqueue_map_buffer(self.device.queue, buffer, flags, 0, (size,), np.uint8)
        return self._pinned[tensor]

    def _keep(self, tensor: Tensor) -> cl.Buffer:
        if tensor not in self._kept:
            self._kept[tensor] = memory.allocate(self.device, byte_size(tensor))
        self.replay.bind(tensor, self._kept[tensor])
        return self._kept[tensor]


def _page_aligned(shape: tuple[int, ...], dtype: DType, size: int) -> np.ndarray:
    """An empty array whose buffer will hold nothing else."""
    raw = np.empty(size + _PAGE, np.uint8)
    start = -raw.ctypes.data % _PAGE
    return raw[start : start + size].view(dtype).reshape(shape)
