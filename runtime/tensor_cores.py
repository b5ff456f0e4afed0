"""A tensor-core path proves itself on a known product before it is used. If it fails, the next one is tried."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pyopencl as cl

from axfuse.graph.binding import BoundGraph
from axfuse.graph.dtypes import HALVES
from axfuse.graph.errors import DeviceError
from axfuse.graph.primitives.contraction import Contract, dot
from axfuse.graph.primitives.leaves import placeholder
from axfuse.graph.tensor import Tensor
from axfuse.graph.walk import in_order
from axfuse.passes.context import Context
from axfuse.passes.target import Target
from axfuse.runtime.compiler import Compiler
from axfuse.runtime.device.devices import Device
from axfuse.runtime.launch.quantities import Values

_FALLBACK = {"wgmma": "mma", "mma": ""}


def proven_target(device: Device, roots: Iterable[Tensor], precision: str) -> Target:
    """The device's description, with only tensor cores that work. A graph that cannot use them needs no proof."""
    if not device.target.tensor_cores:
        return device.target
    if precision == "fp32" and not any(isinstance(x.op, Contract) and x.dtype in HALVES for x in in_order(roots)):
        return device.target
    with device.lock:
        while device.target.tensor_cores and not device.proven and (reason := _failure(device)):
            warnings.warn(f"{device.target.tensor_cores} is not used on {device.name}: {reason}", stacklevel=4)
            device.target = replace(device.target, tensor_cores=_FALLBACK[device.target.tensor_cores])
        device.proven = True
    return device.target


def _failure(device: Device) -> str:
    """Small integers multiply exactly in every type. The operands lie one way in half, and the other in TF32."""
    lengths = {"M": 136, "N": 128, "K": 392}
    a, b = (np.arange(n * 392).reshape(n, 392) ** 2 % prime - 2 for n, prime in ((136, 5), (128, 3)))
    orders = [("MK", "float16"), ("KN", "float16"), ("MK", "float32"), ("NK", "float32")]
    inputs = [placeholder({name: lengths[name] for name in order}, dtype) for order, dtype in orders]
    arrays = [np.ascontiguousarray(array, x.dtype) for array, x in zip((a, b.T, a, b), inputs)]
    try:
        graph = BoundGraph([dot(inputs[n], inputs[n + 1], "K") for n in (0, 2)], inputs)
        results = Compiler(graph, Context(device.target, "tf32")).cached_runnable(device).call(arrays, Values())
    except (DeviceError, cl.Error) as error:
        return str(error)
    return "" if all(np.array_equal(result, a @ b.T) for result in results) else "it computed a known product wrongly."
