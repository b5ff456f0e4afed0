"""A GPU's integer dot products prove themselves on a known product before they are used."""

from __future__ import annotations

import warnings
from dataclasses import replace

import numpy as np
import pyopencl as cl

from axfuse.graph.binding import BoundGraph
from axfuse.graph.errors import DeviceError
from axfuse.graph.ops.quantized import packed_codes
from axfuse.graph.primitives.contraction import dot
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.leaves import constant, placeholder
from axfuse.passes.context import Context
from axfuse.runtime.compiler import Compiler
from axfuse.runtime.device.devices import Device
from axfuse.runtime.launch.quantities import Values

_FALLBACK = {"mma": "dp4a"}


def prove_byte_dots(device: Device) -> None:
    """Leaves the device's description with only a kind that works."""
    with device.lock:
        while (kind := device.target.byte_dots) and "byte_dots" not in device.proven and (reason := _failure(device)):
            warnings.warn(f"integer dot products by {kind} are not used on {device.name}: {reason}", stacklevel=5)
            device.target = replace(device.target, byte_dots=_FALLBACK.get(kind, ""))
        device.proven.add("byte_dots")


def _failure(device: Device) -> str:
    """One row and many. Each group of them has a 127, so rounding changes nothing."""
    left = (np.arange(41 * 96).reshape(41, 96) ** 2 % 251 - 125).astype(np.float32)
    left[:, ::32] = 127
    right = (255 - np.arange(40 * 96).reshape(40, 96) ** 2 % 241).astype(np.uint8)
    weights = cast(packed_codes(constant(right, ("N", "K"), "uint8"), 8, 96), "float32")
    arrays = [left[:1], left]
    inputs = [placeholder({"M": len(array), "K": 96}) for array in arrays]
    compiler = Compiler(BoundGraph([dot(x, weights, "K") for x in inputs], inputs), Context(device.target, "int8"))
    try:
        results = compiler.cached_runnable(device).call(arrays, Values())
    except (DeviceError, cl.Error) as error:
        return str(error)
    is_right = all(np.allclose(found, x @ right.T, rtol=0, atol=0.25) for found, x in zip(results, arrays))
    return "" if is_right else "they computed a known product wrongly."
