"""Reductions through subgroups prove themselves on known totals before they are used."""

from __future__ import annotations

import warnings
from dataclasses import replace

import numpy as np
import pyopencl as cl

from axfuse.graph.binding import BoundGraph
from axfuse.graph.errors import DeviceError
from axfuse.graph.primitives import reductions
from axfuse.graph.primitives.leaves import placeholder
from axfuse.passes.context import Context
from axfuse.runtime.compiler import Compiler
from axfuse.runtime.device.devices import Device
from axfuse.runtime.launch.quantities import Values


def prove_subgroups(device: Device) -> None:
    """Leaves them in the device's description only if they work."""
    with device.lock:
        if "subgroups" not in device.proven and (reason := _failure(device)):
            warnings.warn(f"subgroups are not used on {device.name}: {reason}", stacklevel=5)
            device.target = replace(device.target, subgroups=False)
        device.proven.add("subgroups")


def _failure(device: Device) -> str:
    """Small integers add up exactly in any order. Some rows have the values that a maximum may get wrong."""
    integers = (np.arange(6 * 2048).reshape(6, 2048) ** 2 % 4093 - 2000).astype(np.int32)
    floats = integers.astype(np.float32)
    floats[0, 777], floats[1, 1500], floats[2], floats[3, 5] = np.nan, np.inf, -np.inf, -np.inf
    arrays = [integers, floats]
    inputs = [placeholder({"row": 6, "term": 2048}, array.dtype) for array in arrays]
    totals = [total(x, "term") for x in inputs for total in (reductions.sum, reductions.max, reductions.min)]
    wanted = [total for array in arrays for total in (array.sum(1), array.max(1), array.min(1))]
    compiler = Compiler(BoundGraph(totals, inputs), Context(device.target))
    try:
        results = compiler.cached_runnable(device).call(arrays, Values())
    except (DeviceError, cl.Error) as error:
        return str(error)
    right = all(np.array_equal(*pair, equal_nan=True) for pair in zip(results, wanted))
    return "" if right else "they computed known totals wrongly."
