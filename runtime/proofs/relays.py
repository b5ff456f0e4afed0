"""A GPU's relay proves itself before it is used, on stages that each read what all work-groups of the last wrote."""

from __future__ import annotations

import warnings
from dataclasses import replace

import numpy as np

from axfuse.graph.binding import BoundGraph
from axfuse.graph.errors import DeviceError
from axfuse.graph.primitives.leaves import placeholder
from axfuse.graph.primitives.reductions import sum as total
from axfuse.passes.context import Context
from axfuse.passes.target import Target
from axfuse.runtime.compiler import Compiler
from axfuse.runtime.device.devices import Device
from axfuse.runtime.launch.quantities import Values

_QUIRK, _SIDE, _ROUNDS = "no_command_buffers", 512, 4


def prove_relays(device: Device) -> None:
    with device.lock:
        if _QUIRK in device.target.quirks and "relays" not in device.proven and (reason := _failure(device)):
            warnings.warn(f"launches are not joined on {device.name}: {reason}", stacklevel=5)
            device.target = replace(device.target, quirks=tuple(x for x in device.target.quirks if x != _QUIRK))
        device.proven.add("relays")


def _failure(device: Device) -> str:
    compiler, arrays, wanted = known_chain(device.target)
    try:
        runnable = compiler.cached_runnable(device)
        right = all(np.array_equal(runnable.call([x], Values())[0], y) for x, y in zip(arrays, wanted))
    except DeviceError as error:
        return str(error)
    return "" if right else "it computed known sums wrongly."


def known_chain(target: Target) -> tuple[Compiler, list[np.ndarray], list[np.ndarray]]:
    """A program, and the inputs and results of two calls. The second must see nothing that is left of the first."""
    x = y = placeholder({"R": _SIDE, "C": _SIDE}, "int32")
    arrays = [np.arange(_SIDE**2, dtype=np.int32).reshape(_SIDE, _SIDE) ** 2 % prime for prime in (251, 241)]
    wanted = arrays
    for axis in [0, 1] * _ROUNDS:
        y = (y + total(y, "RC"[axis])) % 253
        wanted = [(each + each.sum(axis, keepdims=True)) % 253 for each in wanted]
    return Compiler(BoundGraph([y], [x]), Context(target)), arrays, wanted
