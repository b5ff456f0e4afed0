"""A few numbers, as an input for `enqueue`."""

from __future__ import annotations

import numpy as np
import pyopencl as cl
from numpy.typing import ArrayLike, DTypeLike
from pyopencl.array import Array

import axfuse as af


def uploaded(device: af.Device, dtype: DTypeLike, values: ArrayLike) -> Array:
    """The host does not wait for the queue here, as it would for a copy."""
    array, flags = np.array(values, dtype), cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
    return Array(device.queue, array.shape, array.dtype, data=cl.Buffer(device.context, flags, hostbuf=array))
