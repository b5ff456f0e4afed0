"""List the OpenCL devices, and explain the drivers that give none."""

from __future__ import annotations

import argparse
import ctypes
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyopencl as cl

import axfuse as af
from axfuse.runtime.device.drivers import embedded_runtime, system_drivers
from axfuse.runtime.device.ranking import is_too_old
from axfuse.runtime.diagnostics.report_text import byte_text, table

# PCI vendor: its name, and where its OpenCL driver comes from
_GPU_VENDORS = {
    0x10DE: ("NVIDIA", "Install NVIDIA's driver; in a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility."),
    0x1002: ("AMD", "Install ROCm's OpenCL runtime, or Mesa's Rusticl."),
    0x8086: ("Intel", "Install intel-opencl-icd."),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the list as JSON")


def run(args: argparse.Namespace) -> int:
    found, default, failure = af.devices(), None, None
    try:
        default = af.device()
    except af.DeviceError as error:
        failure = error
    listed = [{"index": n, "default": device is default, **describe(device)} for n, device in enumerate(found)]
    problems = driver_problems(found)
    if args.json:
        print(json.dumps({"devices": listed, "problems": problems}, indent=2))
    else:
        for each in listed:
            print(f"{each['index']}: {each['name']}{' (default)' * each['default']}", *fact_lines(each), "", sep="\n")
        for problem in problems:
            print(f"problem: {problem}")
    if failure:
        raise failure
    return 0


def describe(device: af.Device) -> dict[str, Any]:
    target, raw = device.target, device.cl_device
    fast_paths = [
        "GPU kernels, tiled in local memory"
        if target.has.work_groups
        else f"CPU kernels with {target.vector_width}-wide vectors",
        *[f"tiles for the family {target.family}"] * bool(target.family),
        *[f"matrix instructions ({target.matrix_instruction})"] * bool(target.matrix_instruction),
        *["subgroup reductions"] * target.subgroups,
        *["arithmetic in half"] * target.half_arithmetic,
        *[f"tensor cores ({target.tensor_cores})"] * bool(target.tensor_cores),
        *["large arrays are used in place"] * target.has.host_arrays,
    ]
    return {
        "name": device.name,
        "kind": device.kind,
        "platform": device.platform,
        "opencl": raw.version.strip(),
        "driver": raw.driver_version.strip(),
        "compute_units": target.units,
        "memory_bytes": device.memory,
        "largest_buffer_bytes": device.largest_buffer,
        "local_bytes": target.local_bytes,
        "max_group_size": target.max_group,
        "float64": target.fp64,
        "fast_paths": fast_paths,
        "emulated_fma": target.emulated_fma,
        "watchdog": target.watchdog,
        "quirks": list(target.quirks),
        "target": asdict(target),  # for `axfuse compile --target`
    }


def fact_lines(facts: dict[str, Any]) -> list[str]:
    memory, largest, local = (byte_text(facts[f"{name}_bytes"]) for name in ("memory", "largest_buffer", "local"))
    rows = {
        "platform": f"{facts['platform']}, driver {facts['driver']}",
        "version": facts["opencl"],
        "compute": f"{facts['kind']}, {facts['compute_units']} units, work-groups up to {facts['max_group_size']}",
        "memory": f"{memory}, at most {largest} in one buffer; {local} local",
        "float64": "yes" if facts["float64"] else "no",
        "fast paths": "; ".join(facts["fast_paths"]),
        "fma": "emulated, so kernels multiply and add" if facts["emulated_fma"] else "one instruction",
    }
    return table([["", *row] for row in rows.items()])


def driver_problems(found: Sequence[af.Device]) -> list[str]:
    """Why a driver, or a GPU, of this machine is not among the devices."""
    problems = list(_silent_platforms())
    if sys.platform == "linux":
        problems += [*_broken_libraries(), *_gpus_without_drivers(found)]
    return list(dict.fromkeys(problems))


def _broken_libraries() -> Iterator[str]:
    embedded = embedded_runtime()
    libraries = [name for name in system_drivers() if not (embedded and "libintelocl" in name)]
    for library in libraries + [str(embedded)] * bool(embedded):
        try:
            is_driver = hasattr(ctypes.CDLL(library), "clGetExtensionFunctionAddress")
        except (OSError, ValueError) as error:
            yield f"the driver {library} cannot be loaded ({error}). Reinstall it, or remove its .icd file."
        else:
            if not is_driver:
                yield f'an .icd file names "{library}", which is not an OpenCL driver.'


def _silent_platforms() -> Iterator[str]:
    platforms = []
    with suppress(cl.Error):
        platforms = cl.get_platforms()
    for platform in platforms:
        devices = []
        with suppress(cl.Error):
            devices = platform.get_devices()
        if not devices:
            yield f"{platform.name} is installed but finds no device. Is its hardware there, and may this user open it?"
        for device in devices:
            if not (device.available and device.compiler_available):
                fault = "has no compiler" if device.available else "is not available"
                yield f"{device.name} ({platform.name}) {fault}."
            elif is_too_old(device):
                yield f"{device.name} ({platform.name}) offers {device.version.strip()}, and axfuse needs OpenCL 1.2."


def _gpus_without_drivers(found: Sequence[af.Device]) -> Iterator[str]:
    present = {0x10DE} if Path("/dev/nvidiactl").exists() else set()
    for file in Path("/sys/class/drm").glob("card*/device/vendor"):
        with suppress(OSError, ValueError):
            present.add(int(file.read_text(), 16))
    served = {device.cl_device.vendor_id for device in found if not device.is_cpu}
    for vendor, (name, remedy) in _GPU_VENDORS.items():
        if vendor in present - served:
            yield f"this machine has an {name} GPU, but no OpenCL driver offers it. {remedy}"
