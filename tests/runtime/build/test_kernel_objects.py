"""pyopencl writes the Python that calls a kernel of ours only if somebody calls it so."""

import numpy as np
import pyopencl as cl

from axfuse.runtime.build import kernel_objects


def test_only_our_kernels_wait_and_they_can_still_be_called(device, monkeypatch):
    written, generate = [], kernel_objects._generate
    monkeypatch.setattr(kernel_objects, "_generate", lambda *a, **k: written.append(1) or generate(*a, **k))
    binary = cl.Program(device.context, "kernel void fill(global int *x, int n) { x[0] = n; }").build(
        ["-w"], cache_dir=False
    )
    ours = kernel_objects.new_kernel(binary, "fill")
    assert not written
    cl.Kernel(binary, "fill")
    assert len(written) == 1

    buffer, found = cl.Buffer(device.context, cl.mem_flags.READ_WRITE, 4), np.zeros(1, np.int32)
    ours(device.queue, (1,), None, buffer, np.int32(7))
    cl.enqueue_copy(device.queue, found, buffer)
    assert found == 7
