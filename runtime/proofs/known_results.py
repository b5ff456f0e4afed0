"""The trial of a feature that is part of OpenCL: a small graph has to give known results exactly."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyopencl as cl

from axfuse.graph.binding import BoundGraph
from axfuse.graph.errors import DeviceError
from axfuse.passes.context import Context
from axfuse.runtime.compiler import Compiler
from axfuse.runtime.device.devices import Device
from axfuse.runtime.launch.quantities import Values

Trial = tuple[BoundGraph, Sequence[np.ndarray], Sequence[np.ndarray]]  # with its inputs, and the right results


def prove_by_results(device: Device, feature: str, trial: Callable[[], Trial], loss: str) -> None:
    """Leaves the target's field `feature` set only if the trial passes. Otherwise it warns of the `loss`."""
    with device.lock:
        if feature not in device.proven and (reason := _failure(device, *trial())):
            warnings.warn(f"{loss} on {device.name}: {reason}", stacklevel=6)
            without: dict[str, Any] = {feature: False}
            device.target = replace(device.target, **without)
        device.proven.add(feature)


def _failure(device: Device, graph: BoundGraph, arrays: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> str:
    try:
        results = Compiler(graph, Context(device.target)).cached_runnable(device).call(arrays, Values())
    except (DeviceError, cl.Error) as error:
        return str(error)
    right = all(np.array_equal(*pair, equal_nan=True) for pair in zip(results, wanted))
    return "" if right else "known results came out wrong."
