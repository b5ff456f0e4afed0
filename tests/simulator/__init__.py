"""An H100 that is simulated on PoCL, so that the kernels with NVIDIA's instructions run without one.

It checks their arithmetic, addresses and waits, as the PTX manual describes the instructions. It says nothing of speed,
of the driver's compiler, or of work-groups that run at the same time.
"""

import ctypes
import platform
import shutil
import subprocess
import tempfile
from dataclasses import replace
from functools import cache

import axfuse as af
from axfuse.graph.digest import digest
from axfuse.runtime.build import builder
from axfuse.runtime.device.devices import Device
from axfuse.runtime.device.quirks import POCL_CPU, driver_of
from simulator.instructions import FUNCTIONS, MACHINE
from simulator.kernels import BASE, simulated

H100 = {
    "gpu": True,
    "units": 132,
    "max_group": 1024,
    "local_bytes": 49152,
    "max_arguments": 544,
    "cuda_capability": 90,
    "tensor_cores": "bulk",
    "byte_dots": "mma",
    "integer_dots": "",
    "bfloat16_dots": "",
    "quirks": ("no_command_buffers", "understates_group_limit"),
}


class _Simulated(Device):
    def __init__(self, host):
        super().__init__(host)
        self.target = replace(self.target, **H100)
        self.identity += digest(*(file.read_text() for file in sorted(MACHINE.parent.glob("*.*"))))

    def imitating(self, **limits):
        other = super().imitating(**limits)
        other.__class__, other.identity = _Simulated, self.identity
        return other


@cache
def simulated_device():
    """None where it cannot run."""
    hosts = [each for each in af.devices() if driver_of(each.cl_device) == POCL_CPU]
    if not hosts or (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("gcc"):
        return None
    _machine()
    plain = builder.program_text

    def program_text(kernels, device):
        text = plain(kernels, device)
        return simulated(text) if isinstance(device, _Simulated) and device.target.cuda_capability else text

    builder.program_text = program_text
    return _Simulated(hosts[0].cl_device)


def take_fault():
    """What stopped a kernel since the last call, if anything did."""
    if not _machine.cache_info().currsize:
        return ""
    fault = (ctypes.c_char * 200).in_dll(_machine(), "fault")
    text, fault.value = fault.value.decode(), b""
    return text


@cache
def _machine():
    with tempfile.TemporaryDirectory() as folder:
        options = ["-O3", "-march=native", "-fno-strict-aliasing", "-fcf-protection=none", "-shared", "-fPIC"]
        subprocess.run(["gcc", *options, f"-DBASE={BASE}UL", MACHINE, "-o", f"{folder}/machine.so", "-lm"], check=True)
        machine = ctypes.CDLL(f"{folder}/machine.so")
    assert machine.start(), "the simulator's address is taken"
    table = (ctypes.c_void_p * len(FUNCTIONS)).from_address(BASE + 16)
    table[:] = [ctypes.cast(getattr(machine, name), ctypes.c_void_p).value for name in FUNCTIONS]
    return machine
