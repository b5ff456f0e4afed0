"""Reductions through subgroups prove themselves on known totals before they are used."""

from __future__ import annotations

import numpy as np

from axfuse.graph.binding import BoundGraph
from axfuse.graph.primitives import reductions
from axfuse.graph.primitives.leaves import placeholder
from axfuse.runtime.device.devices import Device
from axfuse.runtime.proofs.known_results import Trial, prove_by_results


def prove_subgroups(device: Device) -> None:
    prove_by_results(device, "subgroups", _trial, "subgroups are not used")


def _trial() -> Trial:
    """Small integers add up exactly in any order. Some rows have the values that a maximum may get wrong."""
    integers = (np.arange(6 * 2048).reshape(6, 2048) ** 2 % 4093 - 2000).astype(np.int32)
    floats = integers.astype(np.float32)
    floats[0, 777], floats[1, 1500], floats[2], floats[3, 5] = np.nan, np.inf, -np.inf, -np.inf
    arrays = [integers, floats]
    inputs = [placeholder({"row": 6, "term": 2048}, array.dtype) for array in arrays]
    totals = [total(x, "term") for x in inputs for total in (reductions.sum, reductions.max, reductions.min)]
    wanted = [total for array in arrays for total in (array.sum(1), array.max(1), array.min(1))]
    return BoundGraph(totals, inputs), arrays, wanted
