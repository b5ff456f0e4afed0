"""Whether `fma` is one instruction. Where a driver emulates it, a product takes tens of times as long.

Drivers report CL_FP_FMA wrongly in both directions, so a small kernel is timed, once for each device and driver.
"""

from __future__ import annotations

import math
import time

import numpy as np
import pyopencl as cl

from axfuse.graph.digest import digest
from axfuse.runtime.build import cache
from axfuse.runtime.device.building import built

_SLOWER_IF_EMULATED = 3  # an instruction takes at most as long as a product and a sum, and an emulation ten times
_LONG_ENOUGH = 2e-3  # seconds, beside which the cost of a launch no longer counts
_MOST_ITEMS = 2**22
_TRIES = 5

_KERNEL = """
__attribute__((vec_type_hint(float4)))  // as in the real kernels: see "vectorises_work_items" among the quirks
kernel void {name}(global float *out) {{
    const float a = out[0], b = out[1];
    float4 x = (float4)(1.1f, 1.2f, 1.3f, 1.4f) + (float)get_global_id(0), y = x + 0.7f;
    for (int turn = 0; turn < 512; turn++) {{
        x = {name}_step(x, (float4)a, (float4)b);
        y = {name}_step(y, (float4)a, (float4)b);
    }}
    if (dot(x, y) < 0) out[2] = a;
}}
"""
_SOURCE = f"""
#pragma OPENCL FP_CONTRACT OFF
#define fused_step(a, b, c) fma(a, b, c)
#define apart_step(a, b, c) ((a) * (b) + (c))
{_KERNEL.format(name="fused")}
{_KERNEL.format(name="apart")}
"""


def is_emulated(context: cl.Context, identity: str) -> bool:
    """The verdict for the context's one device, from the cache if it is there."""
    entry = digest(identity, _SOURCE) + ".fma"
    if (verdict := cache.load(entry)) is None:
        try:
            verdict = b"emulated" if _slowness(context) > _SLOWER_IF_EMULATED else b"native"
        except cl.Error:  # the first real kernel reports what is wrong with the device
            return False
        cache.save(entry, verdict)
    return verdict == b"emulated"


def _slowness(context: cl.Context) -> float:
    """The time that `fma` takes, over that of a product and a sum."""
    program = built(context, _SOURCE)
    queue = cl.CommandQueue(context)
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    numbers = cl.Buffer(context, flags, hostbuf=np.array([0.999, 0.37, 0], np.float32))
    fused, apart = cl.Kernel(program, "fused"), cl.Kernel(program, "apart")

    def seconds(kernel: cl.Kernel, items: int) -> float:
        kernel.set_arg(0, numbers)
        least = math.inf
        for _ in range(_TRIES):
            start = time.perf_counter()
            cl.enqueue_nd_range_kernel(queue, kernel, (items,), None).wait()
            least = min(least, time.perf_counter() - start)
        return least

    items = 64
    while items < _MOST_ITEMS and seconds(fused, items) < _LONG_ENOUGH:
        items *= 4
    return seconds(fused, items) / seconds(apart, items)
