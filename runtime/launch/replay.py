"""A program made ready on a device, and the one loop that runs its steps."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from axfuse.codegen.program import (
    CONSTANT,
    FAULTS,
    VARIABLE,
    ZEROS,
    Launch,
    Loop,
    Measure,
    Program,
    Receive,
    Send,
    Step,
)
from axfuse.graph.dtypes import BOOL
from axfuse.graph.errors import DeviceError, Error
from axfuse.runtime.device import group_limit, memory, pocl
from axfuse.runtime.device.devices import Device
from axfuse.runtime.launch.arguments import Arguments, BoundLaunch
from axfuse.runtime.launch.direct import direct_launches
from axfuse.runtime.launch.eventless import EventlessLauncher
from axfuse.runtime.launch.footprint import Footprint
from axfuse.runtime.launch.interrupts import uninterrupted
from axfuse.runtime.launch.leases import Lease, Leases
from axfuse.runtime.launch.loops import BoundLoop
from axfuse.runtime.launch.prepared import Prepared
from axfuse.runtime.launch.quantities import Values, split_scalars
from axfuse.runtime.launch.readback import Readback
from axfuse.runtime.launch.result_pool import Layout, ResultPool
from axfuse.runtime.launch.slots import Slots
from axfuse.runtime.launch.watchdog import Pacer

_POLLING_SECONDS = 1e-4


class Exchanges:
    """Carries a program's messages between the ranks. This one stands for a rank that is timed alone."""

    def send(self, step: Send) -> None:
        pass

    def receive(self, step: Receive) -> None:
        pass


class Replay:
    """`leaves` has the values of the program's variables and constants. Callers hold the device's lock."""

    exchanges = Exchanges()

    def __init__(
        self, program: Program, leaves: Sequence[Any], binaries: Mapping[str, cl.Program], device: Device
    ) -> None:
        self.program, self.leaves, self.device = program, leaves, device
        self.arguments = arguments = Arguments(program, binaries, device)
        self.values: Values | None = None
        self._sized_for: Values | None = None
        self.known = Values()  # those, and what this call has measured so far
        self._setup = [arguments.add(launch) for launch in program.setup]
        self._launches: list[BoundLaunch] = []
        self._steps = list(map(self._bound, program.steps))
        self._commit = list(map(self._bound, program.commit))
        self._prepared = Prepared(program, leaves, arguments, device)
        self._bind_fixed_buffers()
        self._footprint, self._readback = Footprint(program), Readback(program, arguments, device)
        _, self._launch_scalars = split_scalars(program)

        each_call = {number for launch in program.launches() for number in program.buffers_of(launch)}
        self._variables = [
            (number, leaves[program.buffers[number].place])
            for number in sorted(each_call)
            if program.buffers[number].role == VARIABLE
        ]
        self._updated: list[memory.DeviceVariable] = []
        self._slots = Slots(program, arguments, device)
        self._measured: dict[int, tuple[Values, list[int], Values]] = {}  # by step: what was known, found, and follows
        self.results = ResultPool(program, device)
        self._leases = Leases(program, arguments, self.results)
        self._latest: cl.Event | None = None
        self._brief = self._idle = False
        self.direct_launches, self.is_direct = direct_launches(program, self._launches, arguments, device), False
        self._pacer = Pacer(program, device) if device.target.watchdog else None
        self._eventless = EventlessLauncher(device.queue) if "costly_events" in device.target.quirks else None
        if "crowded_threads" in device.target.quirks:
            pocl.WORKERS.used_by(self)

    def _bound(self, step: Step) -> Any:
        if isinstance(step, Launch):
            self._launches.append(self.arguments.add(step))
            return self._launches[-1]
        if not isinstance(step, Loop):
            return step
        steps, changing = list(map(self._bound, step.steps)), {step.trip, *(scalar.name for scalar in step.scalars)}
        return BoundLoop(step, steps, self.arguments.setter_of(changing))

    def _bind_fixed_buffers(self) -> None:
        for number, buffer in enumerate(self.program.buffers):
            if buffer.role in (ZEROS, FAULTS):
                size = int(buffer.size)
                zeros = memory.upload(self.device, np.zeros(size, np.uint8), memory.allocate_watched(self.device, size))
                self.arguments.bind(number, zeros)
            elif buffer.role == CONSTANT and number not in self._prepared.passing:
                self.arguments.bind(number, memory.constant_buffer(self.leaves[buffer.place], self.device))

    @property
    def launches(self) -> list[BoundLaunch]:
        """Those of each call that have work at the present lengths."""
        self._size_launches()
        return [each for each in self._launches if each.work_items[0]]

    def resize(self, values: Values) -> None:
        """Take the memory for a call with these lengths."""
        self.values = self._sized_for = None
        self._measured.clear()
        self._slots.grow(values)
        self.values = self.known = values

    def _size_launches(self) -> None:
        """This waits until the call is enqueued, since a GPU then has the inputs to copy meanwhile."""
        if (values := self.values) is self._sized_for or values is None:
            return
        if not values.complete:
            values.compute(self._launch_scalars)
            values.complete = True
        self._set_scalars(values)
        self._brief = hasattr(os, "sched_yield") and all(each.work_items[0] <= 1 for each in self._launches)
        self._sized_for = values

    def _set_scalars(self, values: Values) -> None:
        self.arguments.set_scalars(values)
        if self._pacer:
            self._pacer.resize(values)

    def _measure(self, step: Measure) -> None:
        lengths = [int(self._readback.buffer(number, self.known, self.wait)) for number in step.lengths.values()]
        latest = self._measured.pop(id(step), None)
        if latest and latest[0] is self.known and latest[1] == lengths:  # so the later launches are still ready
            self._measured[id(step)], self.known = latest, latest[2]
            return
        known, values = self.known, Values(self.known)
        values.update(zip(step.lengths, lengths))
        values.compute(step.scalars)
        try:
            values.require(step.checks)
            self._footprint.check(values, self.device)
        except Error:
            self.check_indices()  # which may be the cause. Otherwise the end of the call asks, and that spares a wait.
            raise
        self._set_scalars(values)
        self._slots.grow(values)
        self._measured[id(step)], self.known = (known, lengths, values), values

    def enqueue(self) -> None:
        """Launch everything. The inputs and outputs are bound already."""
        self._idle = False
        self._size_launches()
        if "crowded_threads" in self.device.target.quirks:
            pocl.WORKERS.keep_apart(not self._brief)
        assert self.values is not None
        self.known = self.values
        try:
            self._prepared.refresh(self._launch_setup)
            self._bind_variables()
            self.run(self._steps)
        except cl.Error as error:
            largest = max((kernel.group_size for kernel in self.program.kernels), default=1)
            group_limit.check_refusal(error, largest, self.device)
            raise

    def enqueue_on(self, given: Sequence[Lease]) -> tuple[list[Lease], list[Layout]]:
        """A whole call, with no wait. It gives the outputs, whose layouts stay one object while the lengths do."""
        assert self.values is not None
        results = self._leases.bind(given, self.values)
        try:
            self.enqueue()
        except group_limit.GroupTooLarge as error:
            if self._leases.donations:  # so it cannot be tried again
                raise DeviceError(f"{error} Some of its inputs may have been overwritten.") from None
            raise
        self.commit()
        return results, self.results.layouts(self.values)

    def run(self, steps: Sequence[Any]) -> None:
        for step in steps:
            if type(step) is BoundLaunch:
                if step.work_items[0]:
                    self.launch(step)
            elif type(step) is BoundLoop:
                step.run(self.program, self.known, self.arguments, self.device, self.run, self._is_true)
            elif type(step) is Measure:
                self._measure(step)
            elif type(step) is Send:
                self.exchanges.send(step)
            else:
                self.exchanges.receive(step)

    def launch(self, step: BoundLaunch) -> None:
        if self.is_direct and (direct := self.direct_launches.get(step)):
            self.wait()
            direct.run()
            self._idle = True
            return
        self._idle = False
        if self._pacer:
            self._latest = self._pacer.launch(step)
        elif self._eventless:
            self._eventless.launch(step)
        else:
            self._latest = cl.enqueue_nd_range_kernel(self.device.queue, step.kernel, step.work_items, step.group_size)

    def _launch_setup(self, turn: int) -> None:
        self.launch(self._setup[turn])

    def _bind_variables(self) -> None:
        device, bind = self.device, self.arguments.bind
        for number, variable in self._variables:
            bind(number, memory.on_device(variable, device).buffer)
        if not self.program.updates:
            return
        self._updated = [memory.on_device(self.leaves[update.leaf], device) for update in self.program.updates]
        for variable, update in zip(self._updated, self.program.updates):
            if not update.in_place:
                variable.spare = variable.spare or memory.allocate(device, variable.buffer.size)
                bind(update.buffer, variable.spare)

    def wait(self) -> None:
        """Waking a thread that slept takes as long as a brief program does, so that is polled for at first."""
        if self._idle:
            return
        latest, self._latest = self._latest, None
        if self._brief and latest is not None:
            self.device.queue.flush()
            deadline = time.perf_counter() + _POLLING_SECONDS
            while latest.command_execution_status > 0 and time.perf_counter() < deadline:
                os.sched_yield()
            latest.wait()
        else:
            self.device.queue.finish()

    def read(self, number: int) -> np.ndarray:
        """A copy of one of the program's buffers."""
        array = self._readback.buffer(number, self.known, self.wait)
        return array if array.base is None else array.copy()

    def _is_true(self, source: cl.Buffer, offset: int) -> bool:
        return bool(self._readback.memory(source, offset, (), BOOL, self.wait))

    def check_indices(self) -> None:
        """Raise if a kernel met an index out of range. Waits for the queue, if any kernel looks indices up."""
        if self.device.loop_flag:
            self.device.loop_flag.check()
        if self.program.lookups and (fault := self._readback.fault(self.known, self.wait)):
            self.forget_faults()
            raise fault

    def forget_faults(self) -> None:
        if self.program.lookups:
            self._readback.forget_faults()
        self.forget_prepared()

    def forget_prepared(self) -> None:
        """The next call runs the whole setup again."""
        self._prepared.forget()

    def commit(self) -> None:
        """Let the updates take effect: all of them, even if Ctrl-C arrives meanwhile."""
        if not self._updated:
            return
        with uninterrupted():
            for variable, update in zip(self._updated, self.program.updates):
                if update.in_place:
                    self.arguments.bind(update.buffer, variable.buffer)
                else:
                    variable.buffer, variable.spare = variable.spare, variable.buffer
                self.leaves[update.leaf].version += 1
            self.run(self._commit)
