"""The processes of a job. This is the only module that starts MPI, and its waits have a time limit."""

from __future__ import annotations

import atexit
import faulthandler
import functools
import itertools
import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from axfuse.graph.errors import AxisError, DeviceError, Error
from axfuse.runtime.device.memory import as_bytes
from axfuse.runtime.distributed.mpi_job import end_job, end_job_on_uncaught_errors, launched_processes

_TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT = "AXFUSE_SHARD_TIMEOUT", 600.0  # seconds
_EAGER_SECONDS, _NAP_SECONDS = 0.25, 0.002  # a wait keeps its core at first, and then lets others have it
_LONGEST_ALARM, _STDERR = 1e6, 2
_MOST_BYTES = 2**30  # in one call: before MPI 4, counts and displacements are 32 bits wide
_ENDING = "has ended"
_ERRORS = {kind.__name__: kind for kind in (Error, AxisError, DeviceError)}


@dataclass
class _Request:
    """The calls that one message takes, and what is left to do when they have ended."""

    calls: list[Any]
    finish: Callable[[], None] | None = None


class World:
    """One process alone. Every method of a world is called by all of its ranks, in the same order."""

    rank, size, rank_on_host = 0, 1, 0

    def meet(self, doing: str, work: Callable[[], Any] = lambda: None) -> list[Any]:
        """Each rank's result of `work`, which JSON can hold. If it fails on any rank, all of them raise."""
        return [work()]

    def broadcast(self, array: np.ndarray) -> None:
        """Overwrite `array` with the first rank's."""

    def start_sum(self, array: np.ndarray, lane: int) -> Any:
        """Start an all-reduce in place. Each of the lanes 0 and 1 has an order of its own."""

    def start_gather(self, array: np.ndarray, cuts: tuple[int, ...], lane: int) -> Any:
        """Start an all-gather in place, along the first axis."""

    def start_scattered_sum(self, array: np.ndarray, cuts: tuple[int, ...], lane: int) -> Any:
        """Start a reduce-scatter along the first axis. Each rank's part of the sum takes the place of that part."""

    def is_done(self, request: Any) -> bool:
        return True

    def wait(self, request: Any) -> None:
        for _ in self.patience():
            if self.is_done(request):
                return

    def patience(self) -> Iterator[None]:
        """Paces a loop that waits for other ranks, and ends the job if they take too long."""
        return itertools.repeat(None)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """A stretch in which the other ranks count on this one, so that any exception has to end the job."""
        yield


class _MpiWorld(World):
    def __init__(self, mpi: Any) -> None:
        self._mpi, self._process = mpi, os.getpid()
        self.rank, self.size = mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size
        end_job_on_uncaught_errors()
        self._timeout = _timeout()
        # Not Idup: mpi4py sets the new communicator's error handler at once, which the standard forbids until it ends.
        self.wait(_Request([mpi.COMM_WORLD.Ibarrier()]))
        self._lanes = [mpi.COMM_WORLD.Dup() for _ in range(2)]
        hosts = self.meet("is starting", mpi.Get_processor_name)
        self.rank_on_host = hosts[: self.rank].count(hosts[self.rank])
        atexit.register(self._leave)

    def meet(self, doing: str, work: Callable[[], Any] = lambda: None) -> list[Any]:
        result, failure = None, None
        try:
            result = work()
        except Exception as error:
            failure = error
        reason = failure and (type(failure).__name__, str(failure))
        activities, results, reasons = zip(*self._share([doing, result, reason]))
        if failure:
            raise failure
        for rank, (activity, reason) in enumerate(zip(activities, reasons)):
            if activity != doing:
                raise Error(
                    f"rank {rank} {activity}, while rank {self.rank} {doing}. Every rank must make and call sharded "
                    "executors, and read sharded variables, in the same order."
                )
            if reason:
                raise _ERRORS.get(reason[0], Error)(f"on rank {rank}: {reason[1]}")
        return list(results)

    def _share(self, value: Any) -> list[Any]:
        text, lengths = np.frombuffer(json.dumps(value).encode(), np.uint8), np.empty(self.size, np.int64)
        own = np.array([text.size], np.int64)
        with self.in_step():
            self.wait(_Request([self._lanes[0].Iallgather(own, lengths)]))
            texts = np.empty(lengths.sum(), np.uint8)
            self.wait(_Request([self._lanes[0].Iallgatherv(text, [texts, lengths.tolist()])]))
        return [json.loads(each.tobytes()) for each in np.split(texts, lengths.cumsum()[:-1])]

    def broadcast(self, array: np.ndarray) -> None:
        self.wait(_Request([self._lanes[0].Ibcast(piece) for piece in _pieces(as_bytes(array))]))

    def start_sum(self, array: np.ndarray, lane: int) -> Any:
        return _Request([self._lanes[lane].Iallreduce(self._mpi.IN_PLACE, piece) for piece in _pieces(array)])

    def start_gather(self, array: np.ndarray, cuts: tuple[int, ...], lane: int) -> Any:
        whole, ranks = as_bytes(array), self._lanes[lane]
        parts = _parts(whole, cuts)
        if whole.nbytes <= _MOST_BYTES:
            return _Request([ranks.Iallgatherv(self._mpi.IN_PLACE, [whole, list(map(len, parts))])])
        return _Request([ranks.Ibcast(piece, root) for root, part in enumerate(parts) for piece in _pieces(part)])

    def start_scattered_sum(self, array: np.ndarray, cuts: tuple[int, ...], lane: int) -> Any:
        if array.nbytes > _MOST_BYTES:
            return self.start_sum(array, lane)
        parts = _parts(array, cuts)
        received = np.empty_like(parts[self.rank])
        call = self._lanes[lane].Ireduce_scatter(array, received, list(map(len, parts)))
        return _Request([call], functools.partial(np.copyto, parts[self.rank], received))

    def is_done(self, request: Any) -> bool:
        done = bool(self._mpi.Request.Testall(request.calls))
        if done and request.finish:
            request.finish()
        return done

    def patience(self) -> Iterator[None]:
        start = time.monotonic()
        while (waited := time.monotonic() - start) < self._timeout:
            yield
            if waited < _EAGER_SECONDS and hasattr(os, "sched_yield"):
                os.sched_yield()
            else:
                time.sleep(_NAP_SECONDS * (waited >= _EAGER_SECONDS))
        end_job(f"it waited {self._timeout:g} s for the other ranks. {_TIMEOUT_VARIABLE} sets that limit.")

    @contextmanager
    def in_step(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            traceback.print_exc()
            end_job(f"{type(error).__name__}: {error}")

    def _leave(self) -> None:
        """MPI's own farewell would wait for ever for a rank that is itself waiting for this one."""
        if os.getpid() != self._process or self._mpi.Is_finalized():
            return
        self._timeout = float("inf")  # another rank may have work of its own left
        try:
            self.meet(_ENDING)
        except Error as error:
            end_job(str(error))


def _pieces(array: np.ndarray) -> list[np.ndarray]:
    """Views of a flat array, each short enough for one call."""
    step = _MOST_BYTES // array.itemsize
    return [array[start : start + step] for start in range(0, len(array), step)]


def _parts(array: np.ndarray, cuts: tuple[int, ...]) -> list[np.ndarray]:
    """Each rank's view of a flat array."""
    return np.split(array, [cut * (len(array) // cuts[-1]) for cut in cuts[1:-1]])


@functools.cache
def world() -> World:
    launched = launched_processes()
    if launched == 1 and "PMIX_RANK" not in os.environ and "mpi4py.MPI" not in sys.modules:
        return World()
    # Starting MPI waits for every rank, and no Python thread runs meanwhile.
    faulthandler.dump_traceback_later(min(_timeout(), _LONGEST_ALARM), file=_STDERR, exit=True)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise Error(f"sharding among several processes needs MPI ({error}): pip install 'axfuse[mpi]'") from None
    finally:
        faulthandler.cancel_dump_traceback_later()
    if MPI.COMM_WORLD.size == 1 and launched > 1:
        raise Error(
            f"{launched} processes were started, but MPI sees only this one. Start them with the launcher that "
            f"belongs to the library that mpi4py loaded, {MPI.get_vendor()[0]}."
        )
    return _MpiWorld(MPI) if MPI.COMM_WORLD.size > 1 else World()


def _timeout() -> float:
    text = os.environ.get(_TIMEOUT_VARIABLE, str(_DEFAULT_TIMEOUT))
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise Error(f"{_TIMEOUT_VARIABLE} is a number of seconds above 0, but got {text!r}.")
