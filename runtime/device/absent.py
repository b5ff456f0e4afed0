"""A device on another machine. Programs can be compiled for it, but not run."""

from __future__ import annotations

import threading
from typing import NoReturn

from axfuse.graph.errors import DeviceError
from axfuse.passes.target import Target
from axfuse.runtime.device.devices import Device


class AbsentDevice(Device):
    def __init__(self, name: str, platform: str, target: Target, memory: int, largest_buffer: int) -> None:
        self.name, self.platform, self.target = name, platform, target
        self.memory, self.largest_buffer = memory, largest_buffer
        self.identity, self.is_cpu = f"absent | {platform} | {name}", not target.gpu
        self.lock = threading.RLock()
        self.proven = True  # its tensor cores cannot be tried from here

    def __getattr__(self, name: str) -> NoReturn:
        """All that is not set above needs the device itself."""
        raise DeviceError(
            f"compiling this has to run a part of it, and {self.name} is not here. Compile it on that machine."
        )
