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
from axfuse.passes.gpu_families import GPU_FAMILIES
from axfuse.passes.target import Target
from axfuse.runtime.device import drivers, families, fma, host_memory, pocl, processor, ranking
from axfuse.runtime.device.loop_limit import LoopFlag
from axfuse.runtime.device.quirks import INTEL_CPU, LLVMPIPE, NVIDIA, POCL_CPU, driver_of, quirks_of


class Device:
    """An OpenCL device with one in-order queue. `name` and `queue` are public."""

    def __init__(self, device: cl.Device) -> None:
        self.cl_device = device
        self.platform: str = device.platform.name.strip()
        self.name: str = device.name.strip()
        self.is_cpu = bool(device.type & cl.device_type.CPU)
        self.kind = ranking.kind_of(device)
        self.largest_buffer: int = device.max_mem_alloc_size
        self.memory: int = device.global_mem_size
        # Programs share scratch buffers and variables, so only one call at a time may enqueue work.
        self.lock = threading.RLock()
        self.scratch: weakref.WeakSet[Any] = weakref.WeakSet()
        self.constants: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.prepared: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self.proven: set[str] = set()  # the fields of the target that runtime/proofs has tried
        # A binary goes with the last program that uses it, except that the latest few stay for the next executor.
        self.binaries: weakref.WeakValueDictionary[str, cl.Program] = weakref.WeakValueDictionary()
        self.latest_binaries: deque[cl.Program] = deque(maxlen=8)
        self.spare_uploads: deque[cl.Buffer] = deque(maxlen=1)

    @cached_property
    def target(self) -> Target:
        described = _describe(self.cl_device)
        if ranking.is_too_old(self.cl_device) or _surely_has_fma(self.cl_device):
            return described
        shares = ranking.is_integrated(self.cl_device) and host_memory.is_worth_sharing(self.context, self.identity)
        return replace(described, emulated_fma=fma.is_emulated(self.context, self.identity), host_memory=shares)

    @cached_property
    def queue(self) -> cl.CommandQueue:
        with self.lock:
            return self.__dict__.get("queue") or cl.CommandQueue(self.context)

    @cached_property
    def context(self) -> cl.Context:
        check_process()
        if ranking.is_too_old(self.cl_device):
            raise DeviceError(
                f"{self.name} ({self.platform}) offers {self.cl_device.version.strip()}, and axfuse needs OpenCL 1.2. "
                "Choose another device, or install a newer driver: in Mesa, that is Rusticl in place of Clover."
            )
        if "builds_twice" in quirks_of(self.cl_device):
            pocl.build_kernels_once()
        return cl.Context([self.cl_device])

    @cached_property
    def loop_flag(self) -> LoopFlag | None:
        return LoopFlag(self.queue) if "limited_loops" in self.target.quirks else None

    @cached_property
    def identity(self) -> str:
        """Everything that a built program or a tuned tile depends on."""
        device = self.cl_device
        host = " ".join([processor.host_features(), *processor.retargeting()]) if self.is_cpu else ""
        return " | ".join([device.platform.version, self.name, device.version, device.driver_version, host])

    @cached_property
    def shares_memory(self) -> bool:
        """Whether this is a CPU that sees the host's writes to shared memory at a launch, and the reverse at a wait."""
        if not self.is_cpu or self.cl_device.version.startswith("OpenCL 1.") or cl.get_cl_header_version() < (2, 0):
            return False
        return bool(self.cl_device.svm_capabilities & cl.device_svm_capabilities.FINE_GRAIN_BUFFER)

    @cached_property
    def takes_addresses(self) -> bool:
        """Whether its kernels can even be given any of the host's arrays, with no buffer around it."""
        device = self.cl_device
        return self.shares_memory and bool(device.svm_capabilities & cl.device_svm_capabilities.FINE_GRAIN_SYSTEM)

    def imitating(self, **limits: Any) -> Device:
        """This device, described to the compiler with other `Target` fields: another skeleton, or weaker limits."""
        other = Device(self.cl_device)
        other.target = replace(self.target, **limits)
        if other.target.vector_width != self.target.vector_width:  # the processor claimed its dots for one width
            other.target = replace(other.target, **{"integer_dots": "", "bfloat16_dots": "", **limits})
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
                _found.extend(map(Device, ranking.best_first(_platforms())))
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
        raise DeviceError(f"no OpenCL device was found. {drivers.advice()}")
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
    return f"{device.platform} {'pocl' * ('Portable' in device.platform)} {device.kind}"


def _platforms() -> list[cl.Platform]:
    with drivers.all_drivers_visible():
        try:
            return list(cl.get_platforms())
        except cl.Error:
            return []


def _describe(device: cl.Device) -> Target:
    # llvmpipe runs a group's work-items in the lanes of a vector, as a GPU does.
    is_cpu = device.type & (cl.device_type.CPU | cl.device_type.GPU) == cl.device_type.CPU
    is_cpu &= driver_of(device) != LLVMPIPE
    width = max(device.native_vector_width_float, device.preferred_vector_width_float)
    width = min(16 if width >= 16 else 8 if width >= 8 else 4, processor.most_lanes(driver_of(device)))
    nvidia, family = driver_of(device) == NVIDIA, families.family_of(device)
    capability = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv if nvidia else 0
    portable_gpu = ranking.kind_of(device) == ranking.GPU and not nvidia
    return Target(
        gpu=not is_cpu,
        units=families.units_of(device),
        vector_width=width,
        vector_registers=32 if width == 16 or platform.machine().lower() in ("aarch64", "arm64") else 16,
        max_group=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=min(device.local_mem_size, GPU_FAMILIES[family].local_bytes),
        max_arguments=device.max_parameter_size // 8,
        fp64="cl_khr_fp64" in device.extensions,
        cuda_capability=capability,
        tensor_cores="bulk" if capability == 90 else "mma" if capability >= 80 else "",
        matrix_instruction=families.matrix_instruction_of(device) if family else "",
        integer_dots=processor.claimed(processor.DOT_FEATURES.get(width, {}), driver_of(device)),
        byte_dots="" if is_cpu else _byte_dots(device, capability),
        bfloat16_dots=processor.claimed(processor.BFLOAT16_FEATURES, driver_of(device)) if width == 16 else "",
        streams_unaided=is_cpu and processor.is_amd(),
        # Only NVIDIA's driver tells. The others reset a GPU that is busy for long, with or without a display.
        watchdog=bool(device.kernel_exec_timeout_nv) if nvidia else ranking.kind_of(device) == ranking.GPU,
        quirks=quirks_of(device),
        subgroups=portable_gpu and families.offers_subgroups(device),
        half_arithmetic=portable_gpu and families.offers_half_arithmetic(device),
        family=family,
    )


def _byte_dots(device: cl.Device, capability: int) -> str:
    if capability >= 61:
        return "mma" if capability >= 80 else "dp4a"
    return "khr" if "cl_khr_integer_dot_product" in device.extensions else ""


def _surely_has_fma(device: cl.Device) -> bool:
    """The common cases, in which a first start need not wait for a probe."""
    return processor.surely_has_fma() if driver_of(device) in (INTEL_CPU, POCL_CPU) else driver_of(device) == NVIDIA
