"""Arithmetic in `half` has to give the bits that float32 and a rounding give, before it is used."""

from __future__ import annotations

import numpy as np

from axfuse.graph.binding import BoundGraph
from axfuse.graph.primitives.elementwise import maximum, minimum
from axfuse.graph.primitives.leaves import placeholder
from axfuse.runtime.device.devices import Device
from axfuse.runtime.proofs.known_results import Trial, prove_by_results

_HARD = (0, 2**-24, 2**-14, 1, 1 + 2**-10, 2**-11, 3, 2048, 65504, np.inf, np.nan)  # ties, subnormals and overflows


def prove_half_arithmetic(device: Device) -> None:
    prove_by_results(device, "half_arithmetic", _trial, "arithmetic in half is not used")


def _trial() -> Trial:
    random = np.random.default_rng(0)
    hard = np.array([*_HARD, *np.negative(_HARD)], np.float16)
    a, b = arrays = [
        np.concatenate([pairs.ravel(), random.standard_normal(4096 - pairs.size).astype(np.float16)])
        for pairs in np.meshgrid(hard, hard)
    ]
    x, y = inputs = [placeholder({"N": a.size}, "float16") for _ in arrays]
    outputs = [x + y, x * y - x, maximum(x, y), minimum(abs(x), -y)]
    with np.errstate(all="ignore"):
        wanted = [a + b, a * b - a, np.maximum(a, b), np.minimum(abs(a), -b)]
    return BoundGraph(outputs, inputs), arrays, wanted
