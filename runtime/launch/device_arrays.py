"""A call on `pyopencl.array.Array`s, with no wait and no copy to the host."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import pyopencl as cl
from pyopencl.array import Array

from axfuse.graph.dtypes import DType
from axfuse.graph.errors import AxisError, Error
from axfuse.runtime.device import memory
from axfuse.runtime.device.devices import Device
from axfuse.runtime.launch.quick_arrays import array_over
from axfuse.runtime.launch.replay import Replay


def check_array(array: Any, dtype: DType, label: str, device: Device) -> None:
    if not isinstance(array, Array):
        raise Error(f"enqueue needs a pyopencl.array.Array for {label}, but got {type(array).__name__}.")
    if array.queue is not device.queue and array.context != device.context:
        raise Error(f"{label} is not on {device.name}. Make it with that device's .queue.")
    if array.dtype != dtype:
        raise Error(f"{label} holds {dtype}, but got an array of {array.dtype}.")
    if not array.flags.c_contiguous:
        raise Error(f"enqueue needs a C-contiguous array for {label}.")


def enqueue(replay: Replay, arrays: Sequence[Any], out: Sequence[Any]) -> list[Any]:
    """`out` has an array, or None, for each output."""
    device, queue, bind = replay.device, replay.device.queue, replay.arguments.bind
    assert replay.values is not None
    layouts, given = replay.results.layouts(replay.values), list(arrays)
    for number, array in enumerate(out):
        if array is not None:
            shape, dtype, _ = layouts[number]
            check_array(array, dtype, f"output {number}", device)
            if array.shape != shape:
                raise AxisError(f"output {number} has the shape {shape}, but out= has {array.shape}.")
            given.append(array)
    for array in given:
        if array.events and array.queue != queue:
            cl.enqueue_barrier(queue, wait_for=array.events)

    _bind_inputs(replay, arrays)
    # Kernels assume that nothing which they write is read through another name.
    results, copies, shared = [], [], _shared_buffers(given) if len(given) > len(arrays) else ()
    for number, layout, array in zip(replay.program.outputs, layouts, out):
        if array is None:
            bind(number, buffer := replay.results.buffer(number, layout.size))
            array = array_over(queue, buffer, layout)
        elif not array.size or array.offset or (shared and array.base_data.int_ptr in shared):
            bind(number, buffer := memory.allocate(device, array.nbytes))
            copies += [(array, buffer)] if array.size else []
        else:
            bind(number, array.base_data)
        results.append(array)
    replay.enqueue()
    for array, buffer in copies:
        cl.enqueue_copy(queue, array.base_data, buffer, byte_count=array.nbytes, dst_offset=array.offset)
    replay.commit()
    return results


def _bind_inputs(replay: Replay, arrays: Sequence[Any]) -> None:
    device, bind, uses = replay.device, replay.arguments.bind, replay.arguments.uses
    for number, array in zip(replay.program.inputs, arrays):
        if not uses(number):
            continue
        if array.nbytes and not array.offset:
            bind(number, array.base_data)
        else:
            bind(number, buffer := memory.allocate(device, array.nbytes))
            if array.nbytes:
                cl.enqueue_copy(device.queue, buffer, array.base_data, byte_count=array.nbytes, src_offset=array.offset)


def _shared_buffers(arrays: Sequence[Any]) -> Collection[int]:
    """The handles of those that several of the arrays lie in."""
    handles = [array.base_data.int_ptr for array in arrays if array.size]
    return () if len(set(handles)) == len(handles) else {each for each, count in Counter(handles).items() if count > 1}
