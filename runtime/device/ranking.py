"""Which of the drivers' devices are listed, and in what order."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable

import pyopencl as cl

from axfuse.runtime.device.quirks import INTEL_CPU, driver_of

GPU, CPU, ACCELERATOR, SOFTWARE = KINDS = "GPU", "CPU", "accelerator", "software"  # the best first
_IMITATIONS = re.compile("llvmpipe|softpipe|lavapipe|swiftshader|basic render|oclgrind|emulation", re.IGNORECASE)


def kind_of(device: cl.Device) -> str:
    """A GPU or an FPGA that is imitated in software may call itself anything, so it is told by its name."""
    if _IMITATIONS.search(device.name):
        return SOFTWARE
    return GPU if device.type & cl.device_type.GPU else CPU if device.type & cl.device_type.CPU else ACCELERATOR


def is_too_old(device: cl.Device) -> bool:
    """Kernels are written in OpenCL C 1.2."""
    return bool(re.match(r"OpenCL 1\.[01]\b", device.version))


def is_integrated(device: cl.Device) -> bool:
    """Whether it is a GPU that shares the host's memory."""
    try:
        return kind_of(device) == GPU and bool(device.host_unified_memory)
    except cl.Error:
        return False


def best_first(platforms: Iterable[cl.Platform]) -> list[cl.Device]:
    found: dict[Hashable, cl.Device] = {}
    for platform in platforms:
        try:
            offered = platform.get_devices()
        except cl.Error:
            continue
        for place, device in enumerate(offered):
            # Two copies of a CPU runtime offer the same processor. Equal GPUs may each have a platform of their own.
            key = (platform.name, platform.version, place) if kind_of(device) == CPU else device.int_ptr
            if device.available and device.compiler_available:
                found.setdefault(key, device)
    return sorted(found.values(), key=_rank)


def _rank(device: cl.Device) -> tuple[int, ...]:
    """Among GPUs, those with memory of their own come first. Among CPU runtimes, Intel's builds fastest."""
    kind, integrated = kind_of(device), is_integrated(device)
    speed = device.max_compute_units * device.max_clock_frequency
    return is_too_old(device), KINDS.index(kind), integrated, driver_of(device) != INTEL_CPU, -speed
