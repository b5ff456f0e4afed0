"""A device's limits, of arithmetic and memory traffic, as small kernels measure them."""

from __future__ import annotations

import weakref
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from axfuse.codegen.emit.kernel import render
from axfuse.codegen.program import WRITTEN, Kernel
from axfuse.runtime.build.binaries import binaries_for
from axfuse.runtime.device.building import built
from axfuse.runtime.device.devices import Device

_CHAINS = 12  # independent, so that the latency of one multiply-add hides behind the others
_STEPS = 2048
_TRIES = 8
_TENSOR_TYPES = {2: "f16", 4: "tf32"}

_SOURCE = """
kernel void arithmetic(global {T} *out, float a, float b) {{
    {T} x[{chains}];
    #pragma unroll
    for (int c = 0; c < {chains}; c++) x[c] = ({T})(get_global_id(0) + c) + out[0];
    #pragma unroll 4
    for (int step = 0; step < {steps}; step++) {{
        #pragma unroll
        for (int c = 0; c < {chains}; c++) x[c] = fma(x[c], ({T})a, ({T})b);
    }}
    #pragma unroll
    for (int c = 1; c < {chains}; c++) x[0] += x[c];
    out[1 + get_global_id(0)] = x[0];
}}

kernel void traffic(global const {V} *restrict in, global {V} *restrict out) {{
    for (size_t i = get_global_id(0) * {run}; i < (get_global_id(0) + 1) * {run}; i++) out[i] = in[i] + 1.0f;
}}
"""


class Limits(NamedTuple):
    flops_per_second: float  # in float32, without tensor cores
    copies: dict[int, float]  # bytes read and written, to bytes for each second
    tensor_flops: dict[int, float]  # for each second on tensor cores, by the bytes of an operand's element

    def flops_per_second_for(self, tensor_core_itemsize: int | None) -> float:
        return self.tensor_flops.get(tensor_core_itemsize or 0, self.flops_per_second)

    @property
    def bytes_per_second(self) -> float:
        """On buffers larger than most caches."""
        return self.copies[max(self.copies)]

    def bytes_per_second_for(self, moved: int) -> float:
        """The best that was seen for this much traffic or more, so caches count where they can hold it."""
        return max([self.bytes_per_second, *(rate for size, rate in self.copies.items() if size >= moved)])


_measured: weakref.WeakKeyDictionary[Device, Limits] = weakref.WeakKeyDictionary()


def timing_queue(device: Device) -> cl.CommandQueue:
    return cl.CommandQueue(device.context, properties=cl.command_queue_properties.PROFILING_ENABLE)


def limits(device: Device) -> Limits:
    """Measured once in a process."""
    with device.lock:
        if device not in _measured:
            _measured[device] = _measure(device)
        return _measured[device]


def _measure(device: Device) -> Limits:
    cpu, units, queue = device.is_cpu, device.cl_device.max_compute_units, timing_queue(device)
    width, copy_width, run = (device.target.vector_width, 16, 256) if cpu else (1, 4, 1)
    types = {"T": f"float{width}" if cpu else "float", "V": f"float{copy_width}"}
    program = built(device.context, _SOURCE.format(chains=_CHAINS, steps=_STEPS, run=run, **types))
    group = (1,) if cpu else None

    def zeros(size: int) -> cl.Buffer:
        buffer = cl.Buffer(device.context, cl.mem_flags.READ_WRITE, size)
        cl.enqueue_fill_buffer(queue, buffer, np.float32(0), 0, size)
        return buffer

    def best_seconds(kernel: cl.Kernel, work_items: int, group: tuple[int] | None, *arguments: object) -> float:
        events = [kernel(queue, (work_items,), group, *arguments) for _ in range(_TRIES)]
        queue.finish()
        return float(max(min(event.profile.end - event.profile.start for event in events), 1) * 1e-9)

    items = units * (512 if cpu else 16384)
    arithmetic, traffic = cl.Kernel(program, "arithmetic"), cl.Kernel(program, "traffic")
    computing = best_seconds(arithmetic, items, group, zeros(4 * width * (items + 1)), np.float32(0.5), np.float32(1))
    size = 2 ** (min(2**28, device.largest_buffer, device.memory // 16).bit_length() - 1)
    buffers, copies = (zeros(size), zeros(size)), {}
    while size >= 2**16:
        copies[2 * size] = 2 * size / best_seconds(traffic, size // (4 * copy_width * run), group, *buffers)
        size //= 2
    tensor_flops, warps = {}, 48 * units
    for itemsize, kind in _TENSOR_TYPES.items() if device.target.tensor_cores else ():
        source = render("contraction/peak", type=kind, steps=_STEPS, hopper=device.target.tensor_cores != "mma")
        code = Kernel(f"multiply_{kind}", source, WRITTEN, 128, False)
        seconds = best_seconds(
            cl.Kernel(binaries_for([code], device)[code.name], code.name), 32 * warps, (128,), zeros(128 * warps + 4)
        )
        tensor_flops[itemsize] = 2 * warps * _STEPS * 16 * 128 * (32 // itemsize) / seconds
    return Limits(2 * items * width * _CHAINS * _STEPS / computing, copies, tensor_flops)
