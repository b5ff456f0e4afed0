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
from axfuse.runtime.device.devices import Device, check_process
from axfuse.runtime.launch.quantities import Values
from axfuse.runtime.launch.quick_arrays import array_over
from axfuse.runtime.launch.replay import Replay
from axfuse.runtime.launch.runnable import FAILURES, Runnable


def check_array(array: Any, dtype: DType, label: str, device: Device) -> None:
    if not isinstance(array, Array):
        raise Error(f"enqueue needs a pyopencl.array.Array for {label}, but got {type(array).__name__}.")
    if array.queue is not device.queue and array.context != device.context:
        raise Error(f"{label} is not on {device.name}. Make it with that device's .queue.")
    if array.dtype != dtype:
        raise Error(f"{label} holds {dtype}, but got an array of {array.dtype}.")
    if not array.flags.c_contiguous:
        raise Error(f"enqueue needs a C-contiguous array for {label}.")


def enqueue_call(
    runnable: Runnable, values: Values, arrays: Sequence[Any], out: Sequence[Any], unchecked: set[Replay]
) -> list[Any]:
    """Adds to `unchecked` the replay that has to be asked later whether it met an index out of range."""
    check_process()
    try:
        runnable.build(values)
        with runnable.device.lock:
            replay = runnable.ready(values).replay
            results = enqueue(replay, arrays, out)
            unchecked.add(replay)
    except FAILURES as error:
        raise runnable.failure(error, values) from None
    return results


def enqueue(replay: Replay, arrays: Sequence[Any], out: Sequence[Any]) -> list[Any]:
    """`out` has an array, or None, for each output."""
    device, queue, program, bind = replay.device, replay.device.queue, replay.program, replay.arguments.bind
    assert replay.values is not None
    layouts, given = replay.results.layouts(replay.values), list(arrays)
    for number, array in enumerate(out):
        if array is not None:
            shape, dtype = layouts[number]
            check_array(array, dtype, f"output {number}", device)
            if array.shape != shape:
                raise AxisError(f"output {number} has the shape {shape}, but out= has {array.shape}.")
            given.append(array)
    for array in given:
        if array.events and array.queue != queue:
            cl.enqueue_barrier(queue, wait_for=array.events)

    for number, array in zip(program.inputs, arrays):
        if replay.arguments.uses(number):
            buffer = memory.allocate(device, array.nbytes) if array.offset or not array.size else array.base_data
            if array.offset and array.size:
                cl.enqueue_copy(queue, buffer, array.base_data, byte_count=array.nbytes, src_offset=array.offset)
            bind(number, buffer)
    # Kernels assume that nothing which they write is read through another name.
    results, copies, shared = [], [], _shared_buffers(given) if len(given) > len(arrays) else ()
    for number, layout, array in zip(program.outputs, layouts, out):
        result = (
            array_over(replay.device.queue, replay.results.buffer(number, *layout), *layout) if array is None else array
        )
        results.append(result)
        if not result.size:
            bind(number, memory.allocate(device, 0))
        elif result.offset or (shared and result.base_data.int_ptr in shared):
            copies.append((result, memory.allocate(device, result.nbytes)))
            bind(number, copies[-1][1])
        else:
            bind(number, result.base_data)
    replay.enqueue()
    for array, buffer in copies:
        cl.enqueue_copy(queue, array.base_data, buffer, byte_count=array.nbytes, dst_offset=array.offset)
    replay.commit()
    return results


def _shared_buffers(arrays: Sequence[Any]) -> Collection[int]:
    """The handles of those that several of the arrays lie in."""
    handles = [array.base_data.int_ptr for array in arrays if array.size]
    return () if len(set(handles)) == len(handles) else {each for each, count in Counter(handles).items() if count > 1}
