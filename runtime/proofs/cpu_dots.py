"""A CPU's narrow dot products are tried in a child process, since a driver that lacks one ends the process.

Run as a module, this is that process. The verdict is cached.
"""

from __future__ import annotations

import sys
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from axfuse.graph.binding import BoundGraph
from axfuse.graph.ops.quantized import packed_codes
from axfuse.graph.primitives.contraction import dot
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.leaves import constant, placeholder
from axfuse.passes.context import Context
from axfuse.runtime.compiler import Compiler
from axfuse.runtime.device.devices import Device, devices
from axfuse.runtime.launch.quantities import Values
from axfuse.runtime.proofs.child import verdict_of

# For each field of a target, what takes the place of a kind that fails. Beside AMX, pairs are no faster than floats.
_FALLBACK = {"integer_dots": {"quads": "pairs", "pairs": ""}, "bfloat16_dots": {"tiles": "", "pairs": ""}}
_WORKS = "works"


def prove_dots(device: Device, field: str) -> None:
    """Leaves that field of the device's description with only a kind that works."""
    with device.lock:
        while (kind := getattr(device.target, field)) and field not in device.proven and not _works(device, field):
            warnings.warn(f"{field.replace('_', ' ')} in {kind} failed their trial on {device.name}.", stacklevel=5)
            changed: dict[str, Any] = {field: _FALLBACK[field][kind]}
            device.target = replace(device.target, **changed)
        device.proven.add(field)


def _works(device: Device, field: str) -> bool:
    trial = [device.identity, field, getattr(device.target, field), str(device.target.vector_width)]
    return verdict_of(__name__, trial, [_WORKS]) == _WORKS


def multiplies_integers(device: Device) -> bool:
    """Whole bytes and halves of them, which take different instructions, with the extremes that would saturate."""
    left = (np.arange(64) ** 2 % 251 - 128).astype(np.int8)
    right = (255 - np.arange(16 * 64).reshape(16, 64) ** 2 % 241).astype(np.uint8)
    left[:32], right[0] = -128, 255
    x, codes = placeholder({"K": 64}, "int8"), constant(right, ("N", "K"), "uint8")
    products = [dot(cast(x, "int32"), w, "K") for w in (cast(codes, "int32"), packed_codes(codes, 4, 64))]
    halves = np.stack([right & 15, right >> 4], -1).reshape(16, -1)[:, :64]
    program = Compiler(BoundGraph(products, [x]), Context(device.target)).runnable(device)
    wanted = [w.astype(np.int32) @ left for w in (right, halves)]
    return all(map(np.array_equal, program.call([left], Values()), wanted))


def multiplies_bfloat16(device: Device) -> bool:
    """Small integers are exact. There are several tiles of rows, panels and groups, and a part of each."""
    left, right = (np.arange(n * 104, dtype=np.float32).reshape(n, 104) ** 2 % 13 - 6 for n in (117, 40))
    x = placeholder({"M": 117, "K": 104})
    graph = BoundGraph([dot(x, constant(right, ("N", "K")), "K")], [x])
    (found,) = Compiler(graph, Context(device.target, "bf16")).runnable(device).call([left], Values())
    return np.array_equal(found, left @ right.T)


if __name__ == "__main__":
    identity, tried, kind, width = sys.argv[1:]
    found = next(each for each in devices() if each.identity == identity)
    multiplies = multiplies_integers if tried == "integer_dots" else multiplies_bfloat16
    if multiplies(found.imitating(**{tried: kind}, vector_width=int(width))):
        print(f"\n{_WORKS}")
