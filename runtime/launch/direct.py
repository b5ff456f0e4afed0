"""A CPU runs a very short call in the caller's thread, as plain functions. A launch would take longer than its work.

Either way gives the same bits, so the clock decides.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from axfuse.codegen.program import Program
from axfuse.runtime.build.relay_kernel import is_relay
from axfuse.runtime.device.calling_thread import can_run_kernels
from axfuse.runtime.device.devices import Device
from axfuse.runtime.device.pocl import keep_loaded
from axfuse.runtime.launch.arguments import Arguments, BoundLaunch

_LONGEST = 2e-4  # seconds of a launched call. One that takes longer has little to gain.
_SAMPLES, _STEP = 32, 1.1  # launched calls, each of which moves the estimate of their median by at most this factor
_FOR_TRIALS = 2e-6  # seconds that each launched call grants
_MOST_CREDIT = 0.05  # then launches are timed again, in case they have become quicker
_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)


@dataclass(slots=True)
class Account:
    """For calls of about one size. They are direct as long as that has saved more time than it has cost."""

    launched: float = _LONGEST  # the seconds that such a call takes
    samples: int = 0  # of that
    credit: float = 1e-3  # enough to learn the addresses

    def favours_direct(self) -> bool:
        return self.samples >= _SAMPLES and self.credit > 0 and can_run_kernels()

    def enter(self, seconds: float, direct: bool) -> None:
        if direct:
            self.credit += self.launched - seconds
            if self.credit > _MOST_CREDIT:
                self.samples, self.credit = 0, _MOST_CREDIT / 2
        elif seconds < _LONGEST:
            self.launched = min(max(seconds, self.launched / _STEP), self.launched * _STEP)
            self.samples, self.credit = self.samples + 1, min(self.credit + _FOR_TRIALS, _MOST_CREDIT / 2)


class DirectLaunch:
    """A launch of a relay, with the caller as its only member. A buffer has an `address` once that is known."""

    def __init__(self, step: BoundLaunch, arguments: Arguments, device: Device) -> None:
        self._step, self._arguments, self._device = step, arguments, device
        self._words = (ctypes.c_int64 * len(step.launch.arguments))()
        self._function: Callable[[Any, int], None] | None = None
        self._changes = -1

    def run(self) -> None:
        """The queue is idle before and after."""
        if self._changes != self._arguments.changes:
            *given, _ = self._arguments.of(self._step.launch)
            words: list[Any] = [getattr(x, "address", None) if isinstance(x, cl.Buffer) else x for x in given]
            if self._function is None or None in words:
                return self._launch_for_addresses(given)
            self._words[:], self._changes = [*words, 1], self._arguments.changes
        assert self._function is not None
        self._function(self._words, 0)

    def _launch_for_addresses(self, given: list[Any]) -> None:
        """Each launch reports them: see build/cpu_relay.py."""
        step, counters = self._step, given[-3]
        cl.enqueue_nd_range_kernel(self._device.queue, step.kernel, step.work_items, step.group_size).wait()
        function, *words = counters.host.view(np.int64).tolist()
        for argument, word in zip(given, words):
            if isinstance(argument, cl.Buffer):
                argument.address = word
        if self._function is None:
            keep_loaded(function, self)
            self._function = _FUNCTION(function)


def direct_launches(
    program: Program, steps: Iterable[BoundLaunch], arguments: Arguments, device: Device
) -> dict[BoundLaunch, DirectLaunch]:
    """Those of `steps` that can be direct."""
    if sys.platform != "linux" or not device.shares_memory or device.target.gpu or program.messages:
        return {}
    relays = list(map(is_relay, program.kernels))
    return {step: DirectLaunch(step, arguments, device) for step in steps if relays[step.launch.kernel]}
