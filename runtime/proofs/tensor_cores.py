"""A tensor-core path proves itself on a known product before it is used. If it fails, the next one is tried."""

from __future__ import annotations

import warnings
from dataclasses import replace

import numpy as np
import pyopencl as cl

from axfuse.graph.binding import BoundGraph
from axfuse.graph.errors import DeviceError
from axfuse.graph.primitives.contraction import dot
from axfuse.graph.primitives.leaves import placeholder
from axfuse.graph.tensor import Tensor
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.context import Context
from axfuse.passes.target import Target
from axfuse.passes.tiling.gpu_tiles import tensor_tiles
from axfuse.runtime.compiler import Compiler
from axfuse.runtime.device.devices import Device
from axfuse.runtime.launch.quantities import Values

_FALLBACK = {"bulk": "wgmma", "wgmma": "mma", "mma": ""}
# The rows, the type, the order of the right operand, and a tile with bulk copies, one for each kind of epilogue
_PRODUCTS = [(136, "float16", "KN", ""), (136, "float32", "NK", "")]
_IN_BULK = [
    (264, "float16", "KN", "128x128/1x1+3"),
    (264, "float32", "NK", "128x128/1x2"),
    (200, "float32", "KN", "128x128/2x1"),
]


def prove_tensor_cores(device: Device) -> None:
    """Leaves the device's description with only tensor cores that work."""
    with device.lock:
        while device.target.tensor_cores and "tensor_cores" not in device.proven and (reason := _failure(device)):
            warnings.warn(f"{device.target.tensor_cores} is not used on {device.name}: {reason}", stacklevel=5)
            device.target = replace(device.target, tensor_cores=_FALLBACK[device.target.tensor_cores])
        device.proven.add("tensor_cores")


def _failure(device: Device) -> str:
    compiler, arrays, wanted = known_products(device.target)
    try:
        results = compiler.cached_runnable(device).call(arrays, Values())
    except (DeviceError, cl.Error) as error:
        return str(error)
    return "" if all(map(np.array_equal, results, wanted)) else "it computed a known product wrongly."


def known_products(target: Target) -> tuple[Compiler, list[np.ndarray], list[np.ndarray]]:
    """A program with each kernel that the target has, its inputs and its results.

    Small integers multiply exactly in every type.
    """
    inputs: list[Tensor] = []
    products, arrays, wanted, tiles = [], [], [], {}
    for rows, dtype, order, bulk_tile in _PRODUCTS + _IN_BULK * (target.tensor_cores == "bulk"):
        a, b = (np.arange(n * 392).reshape(n, 392) ** 2 % prime - 2 for n, prime in ((rows, 5), (128, 3)))
        operands = {"MK": a, order: b if order == "NK" else b.T}
        inputs += [placeholder(dict(zip(names, x.shape)), dtype) for names, x in operands.items()]
        arrays += [np.ascontiguousarray(x, dtype) for x in operands.values()]
        products.append(dot(inputs[-2], inputs[-1], "K"))
        wanted.append(a @ b.T)
        nest = LoopNest(products[-1])
        plain = tensor_tiles(nest.extents, np.dtype(dtype).itemsize, target)[0]
        tiles[nest.signature] = replace(plain, bulk=bulk_tile)
    return Compiler(BoundGraph(products, inputs), Context(target, "tf32", tiles=tiles)), arrays, wanted
