"""Processes that build for this one. A CPU's stay for a while, and may start before they are needed."""

from __future__ import annotations

import atexit
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, cast

from axfuse.runtime.device.devices import Device

_IDLE_SECONDS = 10
_MODULE = "axfuse.runtime.build.builder"

_idle: dict[Worker, threading.Timer] = {}
_lock = threading.Lock()


class Worker:
    """It answers each source with a binary. One that fails in any way answers None, and is not asked again."""

    def __init__(self, device: Device) -> None:
        self.identity, self._stays = device.identity, device.is_cpu  # a GPU's would hold on to some of its memory
        self._process: subprocess.Popen[bytes] | None = None
        self._answer: bytes | None = None
        if not getattr(sys, "frozen", False):
            command, pipe = [sys.executable, "-P", "-m", _MODULE, device.identity], subprocess.PIPE
            with suppress(OSError):
                self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)

    def ask(self, source: str) -> None:
        """This does not wait, even for a process that is still starting."""
        self._answer = None
        self._asking = threading.Thread(target=self._exchange, args=[source], daemon=True)
        self._asking.start()

    def _exchange(self, source: str) -> None:
        if process := self._process:
            with suppress(OSError, ValueError, EOFError, pickle.UnpicklingError):
                send(source, cast(IO[bytes], process.stdin))
                self._answer = pickle.load(cast(IO[bytes], process.stdout))

    def answer(self) -> bytes | None:
        self._asking.join()
        return self._answer

    def release(self) -> None:
        if self._stays and self._answer:
            self._answer = None
            self.stand_by()
        else:
            self.end()

    def stand_by(self) -> None:
        timer = threading.Timer(_IDLE_SECONDS, self._retire)
        timer.daemon = True
        with _lock:
            _idle[self] = timer
            timer.start()

    def _retire(self) -> None:
        with _lock:
            if not _idle.pop(self, None):
                return
        self.end()

    def end(self) -> None:
        if process := self._process:
            with suppress(OSError), process:
                process.kill()


def send(message: str | bytes, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def take_idle(device: Device, most: int) -> list[Worker]:
    with _lock:
        taken = [worker for worker in _idle if worker.identity == device.identity][:most]
        for worker in taken:
            _idle.pop(worker).cancel()
    return taken


@atexit.register
def _end_idle() -> None:
    for worker in list(_idle):
        worker._retire()
