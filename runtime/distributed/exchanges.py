"""One rank's plan, and its replay with the exchanges between the kernels. Messages pass through host memory."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyopencl as cl

from axfuse.graph.primitives.leaves import Variable
from axfuse.graph.tensor import Tensor, count, sizes
from axfuse.passes.context import Context
from axfuse.passes.fusion.groups import Group
from axfuse.passes.sharding.collectives import AllGather, Collective, between_rounds, collectives
from axfuse.passes.sharding.shard import Share
from axfuse.runtime.device import memory
from axfuse.runtime.device.devices import Device
from axfuse.runtime.device.memory import as_bytes, byte_size
from axfuse.runtime.distributed.ranks import World
from axfuse.runtime.launch.replay import Replay
from axfuse.runtime.plan import Plan

_BUCKET_BYTES = 2**21  # a bucket is closed once it has this many, and a tensor that has travels alone
_POLL_SECONDS = 0.0005  # MPI moves data only when it is asked, but a CPU device needs the core too


@dataclass(eq=False)
class Message:
    """Tensors that travel together."""

    op: Collective  # the first one's
    lane: int  # 1 for the last round, which runs beside the others
    tensors: list[Tensor] = field(default_factory=list)
    nbytes: int = 0


class ShardedPlan(Plan):
    """Every exchange is a root, between the outputs and the updates: a rank whose slice is empty reads few of them,
    but has to take part in all.
    """

    def __init__(self, share: Share, updated: Sequence[Variable], context: Context, disabled: Collection[str]) -> None:
        self.outputs, self.updated = len(share.roots) - len(updated), list(updated)
        taken = set(share.roots)
        exchanged = [node for node, _ in collectives(share.roots) if node not in taken]
        roots = [*share.roots[: self.outputs], *exchanged, *share.roots[self.outputs :]]
        super().__init__(roots, share.inputs, replace(context, updated=tuple(updated)), disabled)
        self.exchanged = self.roots[self.outputs : self.outputs + len(exchanged)]
        self.results = [*self.roots[: self.outputs], *self.roots[self.outputs + len(exchanged) :]]
        self.messages = _buckets(collectives(self.roots))
        self.replicated: list[Tensor] = []  # the results that have to be copied from the first rank

    def _bundles(self, groups: Sequence[Group], share: bool) -> list[list[Group]]:
        bundles = super()._bundles
        return [launch for run in between_rounds(groups, self.roots) for launch in bundles(run, share)]


def _buckets(exchanges: Sequence[tuple[Tensor, Collective]]) -> list[Message]:
    messages: list[Message] = []
    filling: dict[Any, Message] = {}
    for tensor, op in exchanges:
        kind = op if isinstance(op, AllGather) else (op.round, tensor.dtype)
        if kind not in filling or max(filling[kind].nbytes, byte_size(tensor)) >= _BUCKET_BYTES:
            filling[kind] = Message(op, lane=int(op.round == exchanges[-1][1].round))
            messages.append(filling[kind])
        filling[kind].tensors.append(tensor)
        filling[kind].nbytes += byte_size(tensor)
    return messages


class _Transit:
    """A message's place in host memory, and how far it has come in this call.

    Where the device shares memory, a tensor that travels alone is written and read right there.
    """

    def __init__(self, message: Message, own: Collection[Tensor], device: Device) -> None:
        self.message = message
        counts, dtype = [count(tensor) for tensor in message.tensors], message.tensors[0].dtype
        self.in_place = device.shares_memory and len(counts) == 1 and counts[0] > 0 and message.tensors[0] in own
        if self.in_place:
            buffer, self.array = memory.allocate_visible(device, (counts[0],), dtype)
            self.buffers = {message.tensors[0]: buffer}
        else:
            self.array = np.zeros(sum(counts), dtype)
            self.buffers = {x: memory.allocate(device, byte_size(x)) for x in message.tensors if x in own}
        self.parts = dict(zip(message.tensors, map(as_bytes, np.split(self.array, np.cumsum(counts[:-1], dtype=int)))))
        self.downloads: list[cl.Event] = []
        self.uploads: list[cl.Event] = []  # pyopencl waits for a copy when its event is dropped
        self.written_by = 0  # the last kernel that writes into it
        self.request: Any = None
        self.arrived = False


class ShardedReplay(Replay):
    plan: ShardedPlan

    def __init__(self, plan: ShardedPlan, device: Device, world: World) -> None:
        super().__init__(plan, plan.updated, device)
        self._world = world
        own = set(plan.exchanged)  # the others are outputs or new values, which each call binds
        self._transits = [_Transit(message, own, device) for message in plan.messages]
        for transit in self._transits:
            for tensor, buffer in transit.buffers.items():
                self.bind(tensor, buffer)
        self._transit_of = {tensor: transit for transit in self._transits for tensor in transit.parts}
        self._sends: dict[int, list[Tensor]] = defaultdict(list)  # by kernel: what leaves after it
        self._awaits: dict[int, list[_Transit]] = defaultdict(list)  # and what has to arrive before it
        unread = dict.fromkeys(self._transits)
        for number, kernel in enumerate(plan.kernels[: len(self._each_call)]):
            for tensor in filter(self._transit_of.__contains__, kernel.arguments):
                transit = self._transit_of[tensor]
                if tensor in kernel.outputs:
                    self._sends[number].append(tensor)
                    transit.written_by = number
                elif transit in unread:
                    self._awaits[number].append(transit)
                    del unread[transit]
        self._unread = list(unread)
        self._urgent = {each.written_by: each for each in self._transits if each.message.lane == 0}
        self._unstarted: list[deque[_Transit]] = []
        self._travelling: list[_Transit] = []

    def enqueue(self) -> None:
        with self._world.in_step():
            super().enqueue()
            self._copy_replicated()

    def launch_each_call(self) -> None:
        queue = self.device.queue
        for transit in self._transits:
            transit.downloads, transit.arrived = [], False
        self._unstarted = [deque(each for each in self._transits if each.message.lane == lane) for lane in (0, 1)]
        for number, launch in enumerate(self._each_call):
            for transit in self._awaits.get(number, ()):
                self._receive(transit)
            cl.enqueue_nd_range_kernel(queue, *launch)
            for tensor in self._sends.get(number, ()):
                self._transit_of[tensor].downloads.append(self._download(tensor))
            if number in self._urgent:
                self._send(self._urgent[number])
        for transit in self._unread:
            self._receive(transit)

    def check_indices(self) -> None:
        """One rank's bad index fails the call on all of them, so that no variable changes anywhere."""
        self._world.meet("is finishing a call", super().check_indices)

    def _download(self, tensor: Tensor) -> cl.Event:
        queue, transit = self.device.queue, self._transit_of[tensor]
        if transit.in_place:
            return cl.enqueue_marker(queue)
        source, offset = self.buffer(tensor), self.offset(tensor)
        return cl.enqueue_copy(queue, transit.parts[tensor], source, src_offset=offset, is_blocking=False)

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
                min(ready, key=lambda transit: transit.written_by).downloads[-1].wait()

    def _send(self, urgent: _Transit) -> None:
        """It leaves before more is enqueued, since a CPU runtime that is waited on may first run all that it has."""
        self._keep_moving(until=lambda: _has_ended(urgent.downloads[-1]))
        self._advance()

    def _receive(self, wanted: _Transit) -> None:
        """Wait for `wanted`, and put it back on the device."""
        queue = self.device.queue
        self._keep_moving(until=lambda: wanted.arrived)
        wanted.uploads = [
            cl.enqueue_copy(queue, self.buffer(tensor), part, dst_offset=self.offset(tensor), is_blocking=False)
            for tensor, part in wanted.parts.items()
            if not wanted.in_place
        ]

    def _advance(self) -> list[_Transit]:
        """Start and finish what can be. Returns the messages that wait for nothing but this rank's device."""
        world, computing = self._world, []
        for lane, waiting in enumerate(self._unstarted):
            while waiting and len(waiting[0].downloads) == len(waiting[0].parts):
                transit, op = waiting[0], waiting[0].message.op
                if not _has_ended(transit.downloads[-1]):
                    computing.append(transit)
                    break
                transit.downloads[-1].wait()  # raises if a kernel failed
                if isinstance(op, AllGather):
                    transit.request = world.start_gather(transit.array, op.cuts, lane)
                else:
                    transit.request = world.start_sum(transit.array, lane)
                self._travelling.append(waiting.popleft())
        for transit in self._travelling:
            transit.arrived = world.is_done(transit.request)
        self._travelling = [transit for transit in self._travelling if not transit.arrived]
        return computing

    def _copy_replicated(self) -> None:
        """Ranks that run different kernels may round differently, even on equal values."""
        queue = self.device.queue
        for tensor in self.plan.replicated:
            array = as_bytes(np.empty(sizes(tensor), tensor.dtype))
            if not self._world.rank:
                cl.enqueue_copy(queue, array, self.buffer(tensor))
            self._world.broadcast(array)
            if self._world.rank:
                cl.enqueue_copy(queue, self.buffer(tensor), array)


def _has_ended(event: cl.Event) -> bool:
    return bool(event.command_execution_status <= cl.command_execution_status.COMPLETE)  # a failure is below it
