"""A program with its leaves, on one device. Its kernels are built, and its memory taken, at the first call."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar

import numpy as np
import pyopencl as cl

from axfuse.codegen.program import Program
from axfuse.graph.errors import DeviceError
from axfuse.passes.target import Target
from axfuse.runtime.background import in_background
from axfuse.runtime.build.binaries import binaries_for
from axfuse.runtime.device.devices import Device, check_process
from axfuse.runtime.launch.footprint import Footprint
from axfuse.runtime.launch.quantities import Shapes, Values, split_scalars, values_for
from axfuse.runtime.launch.relays import with_relays
from axfuse.runtime.launch.replay import Replay
from axfuse.runtime.launch.short_loops import with_short_loops_written_out
from axfuse.runtime.launch.transfer import Transfer

T = TypeVar("T")
MakeReplay = Callable[[Program, Sequence[Any], Mapping[str, cl.Program], Device], Replay]

KEPT_SHAPES = 32
FAILURES = (cl.Error, MemoryError)
_OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


def as_launched(program: Program, target: Target) -> Program:
    """With fewer and cheaper launches. Its kernels are those that have to be built."""
    return with_relays(with_short_loops_written_out(program), target)


class Runnable:
    """A `replay` of the caller's own gets the program's launches as they are."""

    def __init__(
        self, program: Program, leaves: Sequence[Any], device: Device, replay: MakeReplay | None = None
    ) -> None:
        self.program, self.leaves, self.device, self._make_replay = program, leaves, device, replay
        self.footprint = Footprint(program)
        self._values_for = lru_cache(KEPT_SHAPES)(partial(values_for, program, scalars=split_scalars(program)[0]))
        self._binaries: Mapping[str, cl.Program] | None = None
        self._building = threading.Lock()
        self._transfer: Transfer | None = None

    @cached_property
    def launched(self) -> Program:
        return self.program if self._make_replay else as_launched(self.program, self.device.target)

    def values_for(self, shapes: Shapes) -> Values | None:
        """None if these shapes need another program. They lack the scalars that only launches take."""
        return self._values_for(shapes)

    def build(self, values: Values) -> Mapping[str, cl.Program]:
        """Check a call's lengths, and build the kernels. That needs no turn on the device, so other calls go on."""
        if not values.checked:
            values.require(self.program.checks)
            self.footprint.check(values, self.device)
            values.checked = True
        if self._binaries is None:
            check_process()
            with self._building:
                self._binaries = self._binaries or self._built()
        return self._binaries

    def build_ahead(self, values: Values) -> None:
        in_background(partial(self.build, values))

    def _built(self) -> Mapping[str, cl.Program]:
        try:
            return binaries_for(self.launched.kernels, self.device)
        except DeviceError as error:
            if set(self.launched.kernels) <= set(self.program.kernels):
                raise
            refusal = error
        binaries, self.launched = binaries_for(self.program.kernels, self.device), self.program
        warnings.warn(f"this program's launches are not joined, since {refusal}", stacklevel=2)
        return binaries

    def ready(self, values: Values) -> Transfer:
        """Callers hold the device's lock."""
        if self._transfer is None:
            make, binaries = self._make_replay or Replay, self.build(values)
            self._transfer = Transfer(make(self.launched, self.leaves, binaries, self.device))
        if self._transfer.replay.values is not values:
            self._transfer.replay.resize(values)
        return self._transfer

    def call(self, arrays: Sequence[np.ndarray], values: Values) -> list[np.ndarray]:
        check_process()
        try:
            self.build(values)
            with self.device.lock:
                return self.ready(values).call(arrays)
        except FAILURES as error:
            raise self.failure(error, values) from None

    def enqueue(self, start: Callable[[Replay], T], values: Values, unchecked: set[Replay]) -> T:
        """`start` enqueues a call. Its replay joins `unchecked`, to be asked later whether it met a bad index."""
        check_process()
        try:
            self.build(values)
            with self.device.lock:
                results = start(replay := self.ready(values).replay)
                unchecked.add(replay)
                return results
        except FAILURES as error:
            raise self.failure(error, values) from None

    def failure(self, error: Exception, values: Values) -> DeviceError:
        if isinstance(error, MemoryError) or getattr(error, "code", None) in _OUT_OF_MEMORY:
            return self.footprint.failed_allocation(values, self.device)
        return DeviceError(f"{self.device.name} failed: {error}")
