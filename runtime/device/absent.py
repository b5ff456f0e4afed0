"""A device on another machine. Programs can be compiled for it, but not run."""

from __future__ import annotations

import json
import threading
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

from axfuse.graph.errors import DeviceError, Error
from axfuse.passes.gpu_families import GPU_FAMILIES
from axfuse.passes.target import Target
from axfuse.runtime.device.devices import Device

_LONGEST_DESCRIPTION = 2**20  # bytes
# No user's GPU gets these untried.
_UNPROVEN: dict[str, Any] = {"subgroups": False, "half_arithmetic": False, "matrix_instruction": ""}


class AbsentDevice(Device):
    def __init__(self, name: str, platform: str, target: Target, memory: int, largest_buffer: int) -> None:
        self.name, self.platform, self.target = name, platform, replace(target, **_UNPROVEN)
        self.target = self.target if target.cuda_capability else replace(self.target, byte_dots="")
        self.memory, self.largest_buffer = memory, largest_buffer
        self.identity, self.is_cpu = f"absent | {platform} | {name}", not target.gpu
        self.lock = threading.RLock()
        # They cannot be tried from here.
        self.proven = {"tensor_cores", "integer_dots", "byte_dots", "bfloat16_dots", "relays"}

    def __getattr__(self, name: str) -> NoReturn:
        """All that is not set above needs the device itself."""
        raise DeviceError(
            f"compiling this has to run a part of it, and {self.name} is not here. Compile it on that machine."
        )


def described_device(path: Path, which: str | None) -> AbsentDevice:
    """One of those that `axfuse devices --json` wrote to a file: by its index or a part of its name, or the default."""
    try:
        with open(path, "rb") as file:
            listed = json.loads(file.read(_LONGEST_DESCRIPTION))["devices"]
        found = list(map(_from_facts, listed))
        default = next((number for number, facts in enumerate(listed) if facts["default"]), 0)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}.") from None
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise Error(f"{path} is not what `axfuse devices --json` of this release of axfuse prints.") from None
    wanted = str(default if which is None else which).strip().lower()
    by_index = [each for number, each in enumerate(found) if str(number) == wanted]
    by_name = [
        each
        for each in found
        if wanted in f"{each.name} {each.platform} {'pocl' * ('Portable' in each.platform)}".lower()
    ]
    if not (matches := by_index or by_name):
        listing = "; ".join(f"{number}: {each.name} ({each.platform})" for number, each in enumerate(found))
        raise DeviceError(f'no device in {path} matches "{wanted}". There are: {listing or "none"}.')
    return matches[0]


def _from_facts(facts: dict[str, Any]) -> AbsentDevice:
    fields = facts["target"] | {"quirks": tuple(facts["target"]["quirks"])}
    usual = asdict(Target())
    name, platform, memory, largest = (
        facts[key] for key in ("name", "platform", "memory_bytes", "largest_buffer_bytes")
    )
    typed = all(type(value) is type(usual[field]) for field, value in fields.items())
    counts = [memory, largest, *(fields[field] for field, value in usual.items() if type(value) is int and value)]
    if not typed or min(counts) < 1 or fields["vector_width"] not in (4, 8, 16):
        raise ValueError
    if fields.get("family", "") not in GPU_FAMILIES:
        raise ValueError
    return AbsentDevice(str(name), str(platform), Target(**fields), memory, largest)
