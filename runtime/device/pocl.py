"""What PoCL's CPU device needs in order to start and run quickly."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def build_kernels_once() -> None:
    """PoCL would build each kernel again for its launch size, which is no gain where work-groups have one item."""
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")


def keep_loaded(code: int, user: object) -> None:
    """While `user` lives. PoCL loads each kernel as a library, and unloads those that it launched longest ago."""
    system, found = ctypes.CDLL(None), (ctypes.c_char_p * 4)()  # the first is the library's path
    if system.dladdr(ctypes.c_void_p(code), found):
        library = ctypes.CDLL(os.fsdecode(found[0] or b""), os.RTLD_NOLOAD)
        weakref.finalize(user, system.dlclose, ctypes.c_void_p(library._handle)).atexit = False


def _running_threads() -> set[int]:
    """Those of this process; none except on Linux."""
    try:
        return set(map(int, os.listdir("/proc/self/task")))
    except OSError:
        return set()


class _Workers:
    """PoCL's threads, which sleep between kernels. Linux often wakes two on one core, and leaves another idle."""

    def __init__(self) -> None:
        self._threads: list[int] = []
        self._cores: list[int] = []
        self._apart = False
        self._programs: set[int] = set()

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Around the first search for devices, which starts them."""
        before = _running_threads()
        yield
        started = sorted(_running_threads() - before)
        cores = sorted(os.sched_getaffinity(0)) if started else []
        # PoCL 7 first starts one other. With any more, some are another driver's, or they have to share cores.
        if len(started) - len(cores) in (0, 1) and "POCL_AFFINITY" not in os.environ:
            self._threads, self._cores = started[-len(cores) :], cores

    def used_by(self, program: object) -> None:
        """The threads go back to the system once the last program is gone."""
        self._programs.add(id(program))
        weakref.finalize(program, self._forget, id(program))

    def _forget(self, program: int) -> None:
        self._programs.discard(program)
        if not self._programs:
            self.keep_apart(False)

    def keep_apart(self, apart: bool) -> None:
        """Give each a core of its own, or else leave them to the system, which wakes a lone one sooner."""
        if apart == self._apart:
            return
        self._apart = apart
        for thread, core in zip(self._threads, self._cores):
            with suppress(OSError):
                os.sched_setaffinity(thread, [core] if apart else self._cores)


WORKERS = _Workers()
