"""A program's messages on their way between the ranks. They pass through host memory."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from axfuse.codegen.program import Message, Program, Receive, Send
from axfuse.runtime.device import memory
from axfuse.runtime.device.devices import Device
from axfuse.runtime.distributed.ranks import World, world
from axfuse.runtime.launch.quantities import Values
from axfuse.runtime.launch.replay import Exchanges, Replay

_POLL_SECONDS = 0.0005  # MPI moves data only when it is asked, but a CPU device needs the core too


class ShardedReplay(Replay):
    def __init__(
        self, program: Program, leaves: Sequence[Any], binaries: Mapping[str, cl.Program], device: Device
    ) -> None:
        super().__init__(program, leaves, binaries, device)
        self._world = world()
        self.exchanges: _Post = _Post(self, self._world)
        self.replicated: Sequence[int] = ()  # the results that have to be copied from the first rank

    def resize(self, values: Values) -> None:
        self.exchanges.resize(self, values)
        super().resize(values)

    def enqueue(self) -> None:
        with self._world.in_step():
            self.exchanges.begin()
            super().enqueue()
            self._copy_from_first_rank(self.program.outputs)

    def commit(self) -> None:
        super().commit()
        if self.replicated:
            with self._world.in_step():
                self._copy_from_first_rank([update.buffer for update in self.program.updates])

    def wait(self) -> None:
        """A message's upload may come after the last launch."""
        self.device.queue.finish()

    def check_indices(self) -> None:
        """One rank's bad index fails the call on all of them, so that no variable changes anywhere."""
        self._world.meet("is finishing a call", super().check_indices)

    def _copy_from_first_rank(self, results: Sequence[int]) -> None:
        """Ranks that run different kernels may round differently, even on equal values."""
        for number in filter(set(self.replicated).__contains__, results):
            array = self.read(number)
            self._world.broadcast(array)
            if self._world.rank:
                memory.upload(self.device, array, self.arguments.memory(number)[0])


class _Transit:
    """A message's place in host memory, and how far it has come in this call.

    Where the device shares memory, a buffer that travels alone is written and read right there.
    """

    def __init__(self, message: Message, results: Collection[int], replay: Replay, sizes: Sequence[int]) -> None:
        self.message, device = message, replay.device
        buffers = [replay.program.buffers[number] for number in message.buffers]
        own = {number: size for number, size in zip(message.buffers, sizes) if number not in results}
        self.in_place = device.shares_memory and len(sizes) == len(own) == 1 and sizes[0] > 0
        if self.in_place:
            shared = memory.allocate_visible(device, sizes[0])
            whole = shared.host
            replay.arguments.bind(message.buffers[0], shared)
        else:
            whole = np.zeros(sum(sizes), np.uint8)
            for number, size in own.items():
                replay.arguments.bind(number, memory.allocate(device, size))
        self.sizes = sizes
        self.array = whole.view(buffers[0].dtype)
        self.parts = dict(zip(message.buffers, np.split(whole, np.cumsum(sizes[:-1], dtype=int))))
        self.downloads: list[cl.Event] = []
        self.uploads: list[cl.Event] = []  # pyopencl waits for a copy when its event is dropped
        self.sent_at = 0  # counts the sends of this call
        self.request: Any = None
        self.arrived = False


class _Post(Exchanges):
    def __init__(self, replay: Replay, world: World) -> None:
        self.device, self._arguments, self._world = replay.device, replay.arguments, world
        self._transits: dict[int, _Transit] = {}  # by the number of their messages
        self._transit_of: dict[int, _Transit] = {}
        self._unstarted: list[deque[_Transit]] = []
        self._travelling: list[_Transit] = []
        self._sends = 0

    def resize(self, replay: Replay, values: Values) -> None:
        program = replay.program
        results = {*program.outputs, *(update.buffer for update in program.updates)}  # each call binds these
        for place, message in enumerate(program.messages):
            sizes = [values[program.buffers[number].size] for number in message.buffers]
            if place not in self._transits or self._transits[place].sizes != sizes:
                self.device.queue.finish()  # an enqueued call may still use the memory that goes
                self._transits[place] = _Transit(message, results, replay, sizes)
                self._transit_of |= dict.fromkeys(message.buffers, self._transits[place])

    def begin(self) -> None:
        transits = self._transits.values()
        for transit in transits:
            transit.downloads, transit.arrived = [], False
        self._unstarted = [deque(each for each in transits if each.message.lane == lane) for lane in (0, 1)]

    def send(self, step: Send) -> None:
        """An urgent one leaves at once, since a CPU runtime that is waited on may first run all that it has."""
        queue, transit = self.device.queue, self._transit_of[step.buffer]
        transit.sent_at = self._sends = self._sends + 1
        if transit.in_place:
            event = cl.enqueue_marker(queue)
        else:
            source, offset = self._arguments.memory(step.buffer)
            event = cl.enqueue_copy(queue, transit.parts[step.buffer], source, src_offset=offset, is_blocking=False)
        transit.downloads.append(event)
        if step.urgent:
            self._keep_moving(until=lambda: _has_ended(event))
            self._advance()

    def receive(self, step: Receive) -> None:
        """Wait for the message, and put it back on the device."""
        queue, wanted = self.device.queue, self._transits[step.message]
        self._keep_moving(until=lambda: wanted.arrived)
        wanted.uploads = []
        for number, part in () if wanted.in_place else wanted.parts.items():
            buffer, offset = self._arguments.memory(number)
            wanted.uploads.append(cl.enqueue_copy(queue, buffer, part, dst_offset=offset, is_blocking=False))

    def _keep_moving(self, until: Callable[[], bool]) -> None:
        enqueued = cl.enqueue_marker(self.device.queue)
        self.device.queue.flush()
        patience = self._world.patience()
        while not until():
            ready = self._advance()
            if until():
                break
            if _has_ended(enqueued) and not ready:
                next(patience)
            elif self._travelling or not ready:
                time.sleep(_POLL_SECONDS)
            else:
                min(ready, key=lambda transit: transit.sent_at).downloads[-1].wait()

    def _advance(self) -> list[_Transit]:
        """Start and finish what can be. Returns the messages that wait for nothing but this rank's device."""
        world, computing = self._world, []
        for lane, waiting in enumerate(self._unstarted):
            while waiting and len(waiting[0].downloads) == len(waiting[0].parts):
                transit, cuts = waiting[0], waiting[0].message.cuts
                if not _has_ended(transit.downloads[-1]):
                    computing.append(transit)
                    break
                transit.downloads[-1].wait()  # raises if a kernel failed
                if cuts is None:
                    transit.request = world.start_sum(transit.array, lane)
                else:
                    start = world.start_scattered_sum if transit.message.scatters else world.start_gather
                    transit.request = start(transit.array, tuple(cuts), lane)
                self._travelling.append(waiting.popleft())
        for transit in self._travelling:
            transit.arrived = world.is_done(transit.request)
        self._travelling = [transit for transit in self._travelling if not transit.arrived]
        return computing


def _has_ended(event: cl.Event) -> bool:
    return bool(event.command_execution_status <= cl.command_execution_status.COMPLETE)  # a failure is below it
