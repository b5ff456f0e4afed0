"""Finding a built binary for each kernel: in memory, on disk, or by building.

Those that no cache has are built together, since a build's fixed cost exceeds a small kernel's.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress

import pyopencl as cl

from axfuse.codegen.program import Kernel
from axfuse.graph.digest import digest
from axfuse.runtime.build import builder, cache
from axfuse.runtime.build.entry_points import shared_entry_point
from axfuse.runtime.device import amx
from axfuse.runtime.device.devices import Device

_MOST_AT_ONCE = 256


def binaries_for(kernels: Sequence[Kernel], device: Device) -> dict[str, cl.Program]:
    """A built binary that holds each kernel, by the kernel's name, which has a digest of its source."""
    if device.target.bfloat16_dots == "tiles" and amx.uses_tiles(kernels):
        amx.ask_for_tiles()
    found = {kernel.name: binary for kernel in kernels if (binary := device.binaries.get(kernel.name)) is not None}
    found |= _from_disk([kernel for kernel in kernels if kernel.name not in found], device)
    missing = [kernel for kernel in kernels if kernel.name not in found]
    for start in range(0, len(missing), _MOST_AT_ONCE):
        batch = missing[start : start + _MOST_AT_ONCE]
        for share, binary in builder.build(batch, device):
            found |= {batch[position].name: binary for position in share}
            _save(binary, [batch[position] for position in share], device)
    if missing and os.urandom(1)[0] < 16:  # listing a large cache is slow, so only one build in 16 does
        cache.trim()
    device.binaries.update(found)
    device.latest_binaries.extend({id(binary): binary for binary in found.values()}.values())
    return found


def _key(kernel: Kernel, device: Device) -> str:
    # Where a kernel is behind a shared entry point, a binary that holds it under its own name is of no use.
    return digest(device.identity, *builder.options(device), shared_entry_point(kernel, device), kernel.source)


def _from_disk(kernels: Sequence[Kernel], device: Device) -> dict[str, cl.Program]:
    """Each kernel's entry names the binary that holds it."""
    loaded: dict[bytes, cl.Program | None] = {}
    found = {}
    for kernel in kernels:
        if (entry := cache.load(_key(kernel, device))) is None:
            continue
        if entry not in loaded:
            loaded[entry] = None
            with suppress(cl.Error):
                if stored := cache.load(entry.decode()):
                    loaded[entry] = builder.from_binary(stored, device)
        if (binary := loaded[entry]) is not None:
            found[kernel.name] = binary
    return found


def _save(binary: cl.Program, kernels: Sequence[Kernel], device: Device) -> None:
    keys = [_key(kernel, device) for kernel in kernels]
    entry = digest(*keys) + ".bin"
    with suppress(cl.Error):
        cache.save(entry, bytes(binary.binaries[0]))
        for key in keys:
            cache.save(key, entry.encode())
