"""Finding a built binary for each kernel: in memory, on disk, or by building.

Those that no cache has are built together, since a build's fixed cost exceeds a small kernel's.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

import pyopencl as cl

from axfuse.codegen.program import Kernel
from axfuse.graph.digest import digest
from axfuse.runtime.build import builder, cache
from axfuse.runtime.build.entry_points import shared_entry_point
from axfuse.runtime.device import amx
from axfuse.runtime.device.devices import Device

_MOST_AT_ONCE = 256
_FEW_OTHERS = 8
_MOST_HOLDERS = 16


def binaries_for(kernels: Sequence[Kernel], device: Device) -> dict[str, cl.Program]:
    """A built binary that holds each kernel, by the kernel's name, which has a digest of its source."""
    if device.target.bfloat16_dots == "tiles" and amx.uses_tiles(kernels):
        amx.ask_for_tiles()
    found = {kernel.name: binary for kernel in kernels if (binary := device.binaries.get(kernel.name)) is not None}
    keys = {kernel.name: _key(kernel, device) for kernel in kernels if kernel.name not in found}
    found |= _from_disk(keys, device)
    missing = [kernel for kernel in kernels if kernel.name not in found]
    for start in range(0, len(missing), _MOST_AT_ONCE):
        batch = missing[start : start + _MOST_AT_ONCE]
        for share, binary in builder.build(batch, device):
            found |= {batch[position].name: binary for position in share}
            _save(binary, [keys[batch[position].name] for position in share])
    if missing and os.urandom(1)[0] < 16:  # listing a large cache is slow, so only one build in 16 does
        cache.trim()
    device.binaries.update(found)
    device.latest_binaries.extend({id(binary): binary for binary in found.values()}.values())
    return found


def _key(kernel: Kernel, device: Device) -> str:
    # Where a kernel is behind a shared entry point, a binary that holds it under its own name is of no use.
    return digest(device.identity, *builder.options(device), shared_entry_point(kernel, device), kernel.source) + ".in"


def _from_disk(keys: Mapping[str, str], device: Device) -> dict[str, cl.Program]:
    """Loading a binary takes time for every kernel in it. So one that mostly serves other programs is passed over."""
    wanted: dict[str, list[str]] = defaultdict(list)
    for name, key in keys.items():
        for holder in _holders(key):
            wanted[holder].append(name)

    def others(holder: str) -> int:
        return int(holder.partition("-")[0]) - len(wanted[holder])

    found: dict[str, cl.Program] = {}
    for holder in sorted(wanted, key=lambda holder: (others(holder), -len(wanted[holder]))):
        names = [name for name in wanted[holder] if name not in found]
        if names and others(holder) <= max(len(names), _FEW_OTHERS) and (stored := cache.load(holder)):
            with suppress(cl.Error):
                found |= dict.fromkeys(names, builder.from_binary(stored, device))
    return found


def _holders(key: str) -> list[str]:
    """The entries of the binaries that hold a kernel. Each name starts with the number of kernels in there."""
    return (cache.load(key) or b"").decode().split()


def _save(binary: cl.Program, keys: Sequence[str]) -> None:
    holder = f"{len(keys)}-{digest(*keys)}.bin"
    with suppress(cl.Error):
        cache.save(holder, bytes(binary.binaries[0]))
        for key in keys:
            cache.save(key, " ".join([*dict.fromkeys([holder, *_holders(key)])][:_MOST_HOLDERS]).encode())
