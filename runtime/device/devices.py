"""OpenCL devices: finding them, choosing one, and describing it to the compiler."""

from __future__ import annotations

import os
import platform
import threading
import weakref
from collections import deque
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyopencl as cl

from axfuse.graph.errors import DeviceError
from axfuse.passes.target import Target
from axfuse.runtime.device import pocl
from axfuse.runtime.device.drivers import all_drivers_visible
from axfuse.runtime.device.quirks import INTEL_CPU, NVIDIA, driver_of, quirks_of

_NO_DEVICE = (
    "no OpenCL device was found. Install your GPU vendor's OpenCL driver, or a CPU runtime: "
    "`pip install intel-opencl-rt intel-cmplr-lib-rt` on x86-64 Linux, or PoCL (`apt install pocl-opencl-icd`)."
)


class Device:
    """An OpenCL device with one in-order queue. `name` and `queue` are public."""

    def __init__(self, device: cl.Device) -> None:
        self.cl_device = device
        self.platform: str = device.platform.name.strip()
        self.name: str = device.name.strip()
        self.is_cpu = bool(device.type & cl.device_type.CPU)
        self.target = _describe(device)
        self.largest_buffer: int = device.max_mem_alloc_size
        self.memory: int = device.global_mem_size
        # Programs share scratch buffers and variables, so only one call at a time may enqueue work.
        self.lock = threading.RLock()
        self.scratch: weakref.WeakSet[Any] = weakref.WeakSet()
        self.constants: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.prepared: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self.proven = False  # whether the target's tensor cores have shown that they work
        # A binary goes with the last program that uses it, except that the latest few stay for the next executor.
        self.binaries: weakref.WeakValueDictionary[str, cl.Program] = weakref.WeakValueDictionary()
        self.latest_binaries: deque[cl.Program] = deque(maxlen=8)

    @cached_property
    def queue(self) -> cl.CommandQueue:
        with self.lock:
            return self.__dict__.get("queue") or cl.CommandQueue(self.context)

    @cached_property
    def context(self) -> cl.Context:
        check_process()
        if "builds_twice" in self.target.quirks:
            pocl.build_kernels_once()
        return cl.Context([self.cl_device])

    @cached_property
    def identity(self) -> str:
        """Everything that a built program or a tuned tile depends on."""
        device = self.cl_device
        host = _host_processor() if self.is_cpu else ""
        return " | ".join([device.platform.version, self.name, device.version, device.driver_version, host])

    @cached_property
    def shares_memory(self) -> bool:
        """Whether this is a CPU that sees the host's writes to shared memory at a launch, and the reverse at a wait."""
        if not self.is_cpu or self.cl_device.version.startswith("OpenCL 1.") or cl.get_cl_header_version() < (2, 0):
            return False
        return bool(self.cl_device.svm_capabilities & cl.device_svm_capabilities.FINE_GRAIN_BUFFER)

    def imitating(self, **limits: Any) -> Device:
        """This device, described to the compiler with other `Target` fields: another skeleton, or weaker limits."""
        other = Device(self.cl_device)
        other.target = replace(self.target, **limits)
        other.queue, other.context, other.lock = self.queue, self.context, self.lock
        other.binaries, other.latest_binaries = self.binaries, self.latest_binaries
        return other

    def __repr__(self) -> str:
        return f"<device {self.name} ({self.platform})>"


_found: list[Device] = []
_finding = threading.Lock()
_started_in: list[int] = []


def check_process() -> None:
    if _started_in and _started_in[0] != os.getpid():
        raise DeviceError(
            "OpenCL was started before this process was forked, and would hang in it. "
            'Start processes with multiprocessing\'s "spawn" method, or fork before the first use of a device.'
        )


def devices() -> list[Device]:
    """Every OpenCL device on every platform, the best first."""
    check_process()
    with _finding:
        if not _started_in:
            with pocl.WORKERS.starting():
                _found.extend(sorted(map(Device, _query()), key=_rank))
            _started_in.append(os.getpid())
    return list(_found)


def device(which: Device | str | int | None = None) -> Device:
    """A device by its index in `devices()`, or by any part of its name or its platform's.

    The default is the one that the environment variable AXFUSE_DEVICE names in that way, or else the best.
    """
    if isinstance(which, Device):
        return which
    found = devices()
    if not found:
        raise DeviceError(_NO_DEVICE)
    wanted = str(os.environ.get("AXFUSE_DEVICE", "") if which is None else which).strip()
    if wanted.isdecimal() and (int(wanted) < len(found) or isinstance(which, int)):
        matches = found[int(wanted) :]
    else:
        matches = [each for each in found if wanted.lower() in each.name.lower()]
        matches += [each for each in found if wanted.lower() in _other_names(each).lower()]
    if not matches:
        listing = "; ".join(f"{number}: {each.name} ({each.platform})" for number, each in enumerate(found))
        raise DeviceError(
            f'no device matches "{wanted}"{" (from AXFUSE_DEVICE)" * (which is None)}. There are: {listing}.'
        )
    return matches[0]


def _other_names(device: Device) -> str:
    return f"{device.platform} {'pocl' * ('Portable' in device.platform)} {'cpu' if device.is_cpu else 'gpu'}"


def _query() -> list[cl.Device]:
    with all_drivers_visible():
        try:
            platforms = cl.get_platforms()
        except cl.Error:
            return []
    found: dict[tuple[str, str], list[cl.Device]] = {}  # one platform can be listed twice
    for each in platforms:
        try:
            found.setdefault((each.name, each.version), each.get_devices())
        except cl.Error:
            continue
    return [device for listed in found.values() for device in listed if device.available and device.compiler_available]


def _rank(device: Device) -> tuple[bool, bool, bool, int]:
    """GPUs with memory of their own, then other GPUs, then CPUs, where Intel's runtime builds fastest."""
    raw = device.cl_device
    try:
        integrated = bool(raw.host_unified_memory)
    except cl.Error:
        integrated = False
    slow_builds = device.is_cpu and driver_of(raw) != INTEL_CPU
    return device.is_cpu, integrated, slow_builds, -raw.max_compute_units * raw.max_clock_frequency


def _describe(device: cl.Device) -> Target:
    is_cpu = bool(device.type & cl.device_type.CPU) and not device.type & cl.device_type.GPU
    width = max(device.native_vector_width_float, device.preferred_vector_width_float)
    width = 16 if width >= 16 else 8 if width >= 8 else 4
    nvidia = driver_of(device) == NVIDIA
    capability = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv if nvidia else 0
    return Target(
        gpu=not is_cpu,
        units=device.max_compute_units,
        vector_width=width,
        vector_registers=32 if width == 16 or platform.machine().lower() in ("aarch64", "arm64") else 16,
        max_group=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=device.local_mem_size,
        max_arguments=device.max_parameter_size // 8,
        fp64="cl_khr_fp64" in device.extensions,
        cuda_capability=capability,
        tensor_cores="wgmma" if capability == 90 else "mma" if capability >= 80 else "",
        quirks=quirks_of(device),
    )


def _host_processor() -> str:
    """Virtual machines give different processors one name, so the features count too."""
    try:
        with open("/proc/cpuinfo") as info:
            return next((line for line in info if line.startswith(("flags", "Features"))), "")
    except OSError:
        return platform.processor()
