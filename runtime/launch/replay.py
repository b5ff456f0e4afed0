"""A plan made ready on a device: kernels built, arguments bound once, and replayed on the queue."""

from __future__ import annotations

import heapq
import os
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyopencl as cl

from axfuse.graph.errors import DeviceError, Error
from axfuse.graph.primitives.indexing import Gather, Scatter
from axfuse.graph.primitives.leaves import Constant, Variable
from axfuse.graph.tensor import Tensor, sizes
from axfuse.runtime.build.binaries import programs_for
from axfuse.runtime.build.entry_points import kernel_in
from axfuse.runtime.device import memory, pocl
from axfuse.runtime.device.devices import Device
from axfuse.runtime.device.memory import DeviceVariable, byte_size
from axfuse.runtime.launch.prepared import Prepared
from axfuse.runtime.plan import Plan

Launch = tuple[cl.Kernel, tuple[int], tuple[int]]

_POLLING_SECONDS = 1e-4


class Replay:
    """Callers hold the device's lock."""

    def __init__(self, plan: Plan, updated: Sequence[Variable], device: Device) -> None:
        self.plan, self.device, self.updated = plan, device, list(updated)
        largest = max(map(byte_size, [*plan.held, *plan.lifetimes]), default=0)
        if plan.peak_bytes > device.memory or largest > device.largest_buffer:
            raise out_of_memory(plan, device)
        programs = programs_for(plan.launches, device)
        self.launches: list[Launch] = []
        self._uses: dict[Tensor, list[tuple[cl.Kernel, int]]] = defaultdict(list)
        self._starts: dict[Tensor, list[tuple[cl.Kernel, int]]] = defaultdict(list)
        self._bound: dict[Tensor, cl.Buffer] = {}
        self._lookups = [node for kernel in plan.launches for node in kernel.lookups]
        self._fault_flags = np.zeros((len(self._lookups), 2), np.int64)
        self._faults = memory.upload(device, memory.allocate(device, self._fault_flags.nbytes), self._fault_flags)
        self._offsets = {tensor: offset for slot in plan.slots for tensor, offset in slot.offsets.items()}
        first_fault = 0
        for kernel in plan.launches:
            built = kernel_in(programs[kernel.name], kernel.name, kernel.source, device)
            for position, tensor in enumerate(kernel.arguments):
                self._uses[tensor].append((built, position))
            for position, tensor in enumerate(kernel.placed, len(kernel.arguments)):
                self._starts[tensor].append((built, position))
            further: list[Any] = [np.int64(self.offset(tensor) // tensor.dtype.itemsize) for tensor in kernel.placed]
            further += [self._faults, np.int32(first_fault)] if kernel.lookups else []
            first_fault += len(kernel.lookups)
            for position, value in enumerate(further, len(kernel.arguments)):
                built.set_arg(position, value)
            self.launches.append((built, (kernel.work_items,), (kernel.group_size,)))
        first, last = len(plan.setup_kernels), len(self.launches) - len(plan.in_place)
        self._each_call, self._last = self.launches[first:last], self.launches[last:]
        self._allocate()
        in_setup = {tensor for kernel in plan.setup_kernels for tensor in kernel.arguments}
        self._sources = [variable.op.contents for variable in plan.variables if variable in in_setup]
        each_call = {tensor for kernel in plan.kernels for tensor in kernel.arguments}
        self._read_each_call = [variable for variable in plan.variables if variable in each_call]
        self._prepared_from: list[int] | None = None
        self._new_values = plan.roots[len(plan.roots) - len(self.updated) :]
        self._homes: list[DeviceVariable] = []
        self._latest: cl.Event | None = None
        self._brief = hasattr(os, "sched_yield") and all(kernel.work_items == 1 for kernel in plan.kernels)

    def _allocate(self) -> None:
        plan, device = self.plan, self.device
        self._scratch = memory.scratch(device, [slot.size for slot in plan.slots])
        for slot, allocation in zip(plan.slots, self._scratch):
            for tensor, offset in slot.offsets.items():
                self.bind(tensor, allocation.buffer, offset)
        self._prepared = Prepared(plan, device)
        for tensor, shared in self._prepared.shared.items():
            self.bind(tensor, shared.buffer)
        for tensor in plan.constants:
            assert isinstance(tensor.op, Constant)
            self.bind(tensor, memory.constant_buffer(tensor.op, device))

    def uses(self, tensor: Tensor) -> bool:
        return tensor in self._uses

    def buffer(self, tensor: Tensor) -> cl.Buffer:
        return self._bound[tensor]

    def offset(self, tensor: Tensor) -> int:
        """Where the tensor starts in its buffer, in bytes."""
        return self._offsets.get(tensor, 0)

    def bind(self, tensor: Tensor, buffer: cl.Buffer, offset: int = 0) -> None:
        if self._offsets.get(tensor, 0) != offset:
            for kernel, position in self._starts[tensor]:
                kernel.set_arg(position, np.int64(offset // tensor.dtype.itemsize))
            self._offsets[tensor] = offset
        if self._bound.get(tensor) is not buffer:
            for kernel, position in self._uses.get(tensor, ()):
                kernel.set_arg(position, buffer)
            self._bound[tensor] = buffer

    def release(self, tensor: Tensor) -> None:
        """Stop holding the buffer of an input or output. The next call binds another."""
        self._bound.pop(tensor, None)

    def bind_variables(self, variables: Iterable[Variable] | None = None) -> None:
        device = self.device
        for variable in self.plan.variables if variables is None else variables:
            self.bind(variable, memory.home(variable, device).buffer)
        self._homes = [memory.home(variable, device) for variable in self.updated]
        for home, new in zip(self._homes, self._new_values):
            if new not in self.plan.in_place:
                home.spare = home.spare or memory.allocate(device, byte_size(new))
                self.bind(new, home.spare)

    def enqueue(self) -> None:
        """Launch everything. The inputs and outputs are bound already."""
        if self.device.is_pocl:
            pocl.WORKERS.keep_apart(not self._brief)
        versions = [contents.version for contents in self._sources]
        self.bind_variables(self._read_each_call if versions == self._prepared_from else None)
        if versions != self._prepared_from:
            self._prepared.refresh(lambda number: cl.enqueue_nd_range_kernel(self.device.queue, *self.launches[number]))
            self._prepared_from = versions
        self.launch_each_call()

    def launch_each_call(self) -> None:
        queue, launch = self.device.queue, cl.enqueue_nd_range_kernel
        for kernel, work_items, group_size in self._each_call:
            self._latest = launch(queue, kernel, work_items, group_size)

    def wait(self) -> None:
        """Waking a thread that slept takes as long as a brief plan does, so that is polled for at first."""
        latest, self._latest = self._latest, None
        if self._brief and latest is not None:
            self.device.queue.flush()
            deadline = time.perf_counter() + _POLLING_SECONDS
            while latest.command_execution_status > 0 and time.perf_counter() < deadline:
                os.sched_yield()
            latest.wait()
        else:
            self.device.queue.finish()

    def check_indices(self) -> None:
        """Raise if a kernel met an index out of range. Waits for the queue, if any kernel looks indices up."""
        if not self._lookups:
            return
        cl.enqueue_copy(self.device.queue, self._fault_flags, self._faults)
        if self._fault_flags.any():
            slot = int(self._fault_flags[:, 0].argmax())
            node, position = self._lookups[slot], self._fault_flags[slot, 1]
            self.forget_faults()
            assert isinstance(node.op, Gather | Scatter)
            raise Error(
                f'index {position} is out of range on "{node.op.rows}", which has length '
                f"{sizes(node.inputs[0])[node.op.batch]}. The op was made at {node.origin}."
            )

    def forget_faults(self) -> None:
        memory.upload(self.device, self._faults, np.zeros_like(self._fault_flags))
        self._prepared_from = None
        self._prepared.forget()

    def commit(self) -> None:
        """Let the updates take effect: all of them, even if Ctrl-C arrives meanwhile."""
        if not self.updated:
            return
        with _uninterrupted():
            for variable, home, new in zip(self.updated, self._homes, self._new_values):
                if new in self.plan.in_place:
                    self.bind(new, home.buffer)
                else:
                    home.buffer, home.spare = home.spare, home.buffer
                variable.op.contents.version += 1
            for launch in self._last:
                cl.enqueue_nd_range_kernel(self.device.queue, *launch)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the end. Only the main thread gets it."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arrival: held.append(arrival))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if held:
        handler(*held[0])


def out_of_memory(plan: Plan, device: Device) -> DeviceError:
    largest = heapq.nlargest(3, [*plan.held, *plan.lifetimes], key=byte_size)
    listing = "; ".join(f"{byte_size(x):,} bytes for {x!r} from {x.origin}" for x in largest)
    return DeviceError(
        f"out of memory on {device.name}: this call needs {plan.peak_bytes:,} bytes, and the device has "
        f"{device.memory:,}, at most {device.largest_buffer:,} in one buffer. The largest tensors: {listing}."
    )
