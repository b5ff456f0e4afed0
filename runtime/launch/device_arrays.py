"""A call on `pyopencl.array.Array`s, with no wait and no copy to the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyopencl as cl
import pyopencl.array

from axfuse.graph.errors import AxisError, Error
from axfuse.graph.tensor import Tensor, sizes
from axfuse.runtime.device import memory
from axfuse.runtime.device.devices import Device
from axfuse.runtime.launch.replay import Replay


def check_array(array: Any, like: Tensor, label: str, device: Device) -> None:
    if not isinstance(array, cl.array.Array):
        raise Error(f"enqueue needs a pyopencl.array.Array for {label}, but got {type(array).__name__}.")
    if array.context != device.context:
        raise Error(f"{label} is not on {device.name}. Make it with that device's .queue.")
    if array.dtype != like.dtype:
        raise Error(f"{label} holds {like.dtype}, but got an array of {array.dtype}.")
    if not array.flags.c_contiguous:
        raise Error(f"enqueue needs a C-contiguous array for {label}.")


def enqueue(replay: Replay, arrays: Sequence[Any], out: Sequence[Any]) -> list[Any]:
    """`out` has an array, or None, for each output."""
    device, queue, plan = replay.device, replay.device.queue, replay.plan
    outputs = plan.roots[: len(out)]
    for number, (tensor, array) in enumerate(zip(outputs, out)):
        if array is not None:
            check_array(array, tensor, f"output {number}", device)
            if array.shape != sizes(tensor):
                raise AxisError(f"output {number} has the shape {sizes(tensor)}, but out= has {array.shape}.")
    given = [*arrays, *(array for array in out if array is not None)]
    if others := [event for array in given if array.queue != queue for event in array.events]:
        cl.enqueue_barrier(queue, wait_for=others)

    for tensor, array in zip(plan.inputs, arrays):
        if replay.uses(tensor):
            buffer = memory.allocate(device, array.nbytes) if array.offset else array.base_data
            if array.offset:
                cl.enqueue_copy(queue, buffer, array.base_data, byte_count=array.nbytes, src_offset=array.offset)
            replay.bind(tensor, buffer)
    results, copies = [], []
    for tensor, array in zip(outputs, out):
        results.append(cl.array.empty(queue, sizes(tensor), tensor.dtype) if array is None else array)
        if not results[-1].size:
            continue
        # Kernels assume that nothing which they write is read through another name.
        if array is not None and (array.offset or sum(other.base_data == array.base_data for other in given) > 1):
            copies.append((array, memory.allocate(device, array.nbytes)))
            replay.bind(tensor, copies[-1][1])
        else:
            replay.bind(tensor, results[-1].base_data)
    replay.enqueue()
    for array, buffer in copies:
        cl.enqueue_copy(queue, array.base_data, buffer, byte_count=array.nbytes, dst_offset=array.offset)
    replay.commit()
    return results
