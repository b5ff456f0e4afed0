"""Finding a built program for each kernel: in memory, on disk, or by building.

Those that no cache has are built together, since a build's fixed cost exceeds a small kernel's.
"""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping
from contextlib import suppress

import pyopencl as cl

from axfuse.codegen.emit.kernel import Kernel
from axfuse.runtime.build import builder, cache
from axfuse.runtime.build.entry_points import shared_entry_point
from axfuse.runtime.device.devices import Device

_MOST_AT_ONCE = 256
_MOST_IN_MEMORY = 4096
_TRIM_ODDS = 0.05  # listing a large cache is slow, so only some builds do


def programs_for(kernels: Iterable[Kernel], device: Device) -> dict[str, cl.Program]:
    """A built program that holds each kernel, by the kernel's name, which is a digest of its source."""
    sources = {kernel.name: kernel.source for kernel in kernels}
    found = {name: device.programs[name] for name in sources if name in device.programs}
    found |= _from_disk({name: source for name, source in sources.items() if name not in found}, device)
    missing = [name for name in sources if name not in found]
    for start in range(0, len(missing), _MOST_AT_ONCE):
        names = missing[start : start + _MOST_AT_ONCE]
        for share, program in builder.build([sources[name] for name in names], device):
            found |= {names[position]: program for position in share}
            _save(program, [sources[names[position]] for position in share], device)
    if missing and random.SystemRandom().random() < _TRIM_ODDS:
        cache.trim()
    device.programs.update(found)
    for name in list(device.programs)[:-_MOST_IN_MEMORY]:
        del device.programs[name]
    return found


def _key(source: str, device: Device) -> str:
    # Where a kernel is behind a shared entry point, a binary that holds it under its own name is of no use.
    return cache.key(device.identity, *builder.options(device), shared_entry_point(source, device), source)


def _from_disk(sources: Mapping[str, str], device: Device) -> dict[str, cl.Program]:
    """Each kernel's entry names the binary that holds it."""
    loaded: dict[bytes, cl.Program | None] = {}
    found = {}
    for name, source in sources.items():
        if (entry := cache.load(_key(source, device))) is None:
            continue
        if entry not in loaded:
            loaded[entry] = None
            with suppress(cl.Error):
                if binary := cache.load(entry.decode()):
                    loaded[entry] = builder.from_binary(binary, device)
        if (program := loaded[entry]) is not None:
            found[name] = program
    return found


def _save(program: cl.Program, sources: list[str], device: Device) -> None:
    entry = _key("\n".join(sources), device) + ".bin"
    with suppress(cl.Error):
        cache.save(entry, bytes(program.binaries[0]))
        for source in sources:
            cache.save(_key(source, device), entry.encode())
