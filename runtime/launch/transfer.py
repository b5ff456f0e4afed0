"""Moving a call's NumPy arrays to the device and back."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyopencl as cl

from axfuse.codegen.program import TEMPORARY
from axfuse.graph.dtypes import DType
from axfuse.passes.target import HOST_ALIGNMENT
from axfuse.runtime.device import memory
from axfuse.runtime.device.host_memory import LEAST_SHARED, PAGE
from axfuse.runtime.device.memory import ALIGNMENT, as_bytes
from axfuse.runtime.launch.direct import Account
from axfuse.runtime.launch.early_upload import Arriving
from axfuse.runtime.launch.host_arrays import buffers_over, by_address
from axfuse.runtime.launch.quantities import Values
from axfuse.runtime.launch.replay import Replay
from axfuse.runtime.launch.result_memory import ResultMemory
from axfuse.runtime.launch.staging import MOST_BYTES, WORTH_THREADS, Staging

_WORTH_SHARING = 2**16  # bytes, below which a copy is cheaper than a new buffer
_IN_CACHE = 2**18  # the same for all arrays together, of a call so small that they are probably in a cache
_WORTH_AN_ADDRESS = 2**12  # bytes, below which a copy is cheaper than a new argument
_WORTH_PINNING = 2**18


@dataclass(eq=False)
class _Port:
    """An input or an output at the present lengths, and the memory that is kept for it."""

    number: int  # of its buffer
    like: int  # the number of the first port's buffer that has the same shape and size
    dtype: DType
    results: ResultMemory
    shape: tuple[int, ...] = ()
    size: int = 0
    kept: cl.Buffer | None = None
    capacity: int = -1
    host: np.ndarray | None = None  # the kept bytes themselves if the device shares them
    visible: np.ndarray | None = None  # those of them that this call reads or writes directly
    staging: Staging | None = None


class Transfer:
    """A device in the host's memory works on large arrays where they lie. Others are copied through kept buffers.

    Where the device shares memory, the host makes those copies itself: a queued one costs as much as a launch.
    """

    def __init__(self, replay: Replay) -> None:
        self.replay, self.device = replay, replay.device
        program, target = replay.program, replay.device.target
        in_place = replay.device.is_cpu and not target.gpu
        firsts: dict[Hashable, int] = {}

        def port(number: int) -> _Port:
            buffer = program.buffers[number]
            like = firsts.setdefault((buffer.size, *buffer.shape), number)
            return _Port(number, like, np.dtype(buffer.dtype), ResultMemory(ALIGNMENT if in_place else PAGE))

        self._inputs = [(turn, port(n)) for turn, n in enumerate(program.inputs) if replay.arguments.uses(n)]
        self._late = [(turn, n) for turn, n in enumerate(program.outputs) if program.buffers[n].role == TEMPORARY]
        self._outputs = [port(n) for n in program.outputs if program.buffers[n].role != TEMPORARY]
        self._ports = [*(port for _, port in self._inputs), *self._outputs]
        self._distinct = {number: program.buffers[number] for number in firsts.values()}
        self._takes_addresses = in_place and self.device.takes_addresses and not program.messages
        on_a_cpu = _WORTH_AN_ADDRESS if self._takes_addresses else _WORTH_SHARING
        self._shared_from = on_a_cpu if in_place else LEAST_SHARED if target.host_memory else math.inf
        self._sees_buffers = in_place and self.device.shares_memory
        self._values: Values | None = None
        self._accounts: dict[int, Account] = defaultdict(Account)  # by the bits of a call's size
        self._account = Account()

    def call(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        replay = self.replay
        if replay.values is not self._values:
            self._resize()
        if not replay.direct_launches:
            return self._call(arrays)
        direct, start = self._account.favours_direct(), time.perf_counter()
        try:
            replay.is_direct = direct
            return self._call(arrays)
        finally:
            replay.is_direct = False
            self._account.enter(time.perf_counter() - start, direct)

    def _call(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        replay, queue, bind = self.replay, self.device.queue, self.replay.arguments.bind
        pending, results, reads, staged = [], [], [], []  # pyopencl waits for a copy when its event is dropped
        shared: dict[int, np.ndarray] = {}
        looks_up = bool(replay.program.lookups)
        try:
            for position, port in self._inputs:
                array = arrays[position]
                if port.visible is not None:
                    bind(port.number, port.kept)
                    port.visible[...] = array
                elif port.size >= self._shared_from and self._can_share(port, array):
                    shared[port.number] = array
                else:
                    pending += self._upload(port, array)
            if shared:
                self._share(shared, cl.mem_flags.READ_ONLY)
            for port in self._outputs:
                if port.visible is not None:
                    bind(port.number, port.kept)
                    results.append(port.visible)
                    continue
                if port.size < min(self._shared_from, _WORTH_SHARING):
                    results.append(np.empty(port.shape, port.dtype))
                else:
                    results.append(np.ndarray(port.shape, port.dtype, port.results.take(port.size)))
                if port.size >= self._shared_from:
                    shared[port.number] = results[-1]
                    self._share({port.number: results[-1]}, cl.mem_flags.READ_WRITE)
                    if self._takes_addresses:
                        continue
                else:
                    buffer = self._keep(port)
                    if staging := self._staging(port, WORTH_THREADS):
                        staged.append((staging, as_bytes(results[-1]), buffer))
                        continue
                # Reading a shared buffer into its own memory copies nothing, but makes that memory current.
                if port.size and not replay.is_direct:
                    reads.append((as_bytes(results[-1]), replay.arguments.memory(port.number)[0]))
            replay.enqueue()
            for staging, data, buffer in staged:
                staging.download(data, buffer)
            for read in reads:  # looking for faults waits too
                pending.append(cl.enqueue_copy(queue, *read, is_blocking=read is reads[-1] and not looks_up))
            if not reads and not looks_up:
                replay.wait()
            replay.check_indices()
            results = [x if port.visible is None else x.copy() for x, port in zip(results, self._outputs)]
            for position, number in self._late:
                results.insert(position, replay.read(number))
        except BaseException:
            queue.finish()
            replay.forget_faults()
            raise
        finally:
            for number in shared:
                replay.arguments.release(number)
        replay.commit()
        return results

    def _resize(self) -> None:
        values, self._values = self.replay.values, None
        assert values is not None
        layouts = {number: (values.shape(buffer), values[buffer.size]) for number, buffer in self._distinct.items()}
        total = sum([layouts[port.like][1] for port in self._ports])
        for port in self._ports:
            (port.shape, port.size), port.visible = layouts[port.like], None
            if self._sees_buffers and (port.size < self._shared_from or total < _IN_CACHE):
                if port.host is None or port.capacity < port.size:
                    size = self._distinct[port.like].size
                    capacity = size if isinstance(size, int) else _IN_CACHE
                    kept = memory.allocate_visible(self.device, capacity)
                    port.kept, port.host, port.capacity = kept, kept.host, capacity
                port.visible = np.ndarray(port.shape, port.dtype, port.host)
        self._account, self._values = self._accounts[total.bit_length()], values

    def _can_share(self, port: _Port, array: np.ndarray) -> bool:
        if not self.device.target.gpu:
            return bool(array.flags.aligned)
        # A program that was saved for another GPU may take no offset.
        return array.ctypes.data % HOST_ALIGNMENT == 0 and self.replay.arguments.takes_start(port.number)

    def _share(self, arrays: Mapping[int, np.ndarray], access: int) -> None:
        if self._takes_addresses:
            for number, array in arrays.items():
                self.replay.arguments.bind(number, by_address(array))
            return
        for number, buffer, offset in buffers_over(arrays, access, self.device):
            self.replay.arguments.bind(number, buffer, offset)

    def _upload(self, port: _Port, array: np.ndarray) -> list[cl.Event]:
        if type(array) is Arriving and array.buffer is not None:
            self.replay.arguments.bind(port.number, array.buffer)
            return []
        buffer, data = self._keep(port), as_bytes(array)
        if staging := self._staging(port, _WORTH_PINNING):
            return staging.upload(data, buffer)
        return [cl.enqueue_copy(self.device.queue, buffer, data, is_blocking=False)] if data.size else []

    def _staging(self, port: _Port, least: int) -> Staging | None:
        if self.device.is_cpu or not least <= port.size <= MOST_BYTES:
            return None
        port.staging = port.staging or Staging(self.device, port.capacity)
        return port.staging

    def _keep(self, port: _Port) -> cl.Buffer:
        if port.capacity < port.size:
            capacity = port.size if port.kept is None else memory.with_headroom(port.size, self.device)
            port.kept, port.capacity = memory.allocate(self.device, capacity), capacity
            port.host = port.staging = None
        self.replay.arguments.bind(port.number, port.kept)
        return port.kept
