"""Devices that few machines have, as their drivers describe them."""

import itertools
from types import SimpleNamespace

import pyopencl as cl
import pytest

import axfuse as af
from axfuse.runtime.device import ranking
from axfuse.runtime.device.devices import Device

_handles = itertools.count()


def platform(title, name, kind, units=8, integrated=False, version="OpenCL 3.0"):
    made = SimpleNamespace(name=title, version=version, get_devices=lambda: [device])
    device = SimpleNamespace(
        platform=made,
        name=name,
        type=getattr(cl.device_type, kind),
        version=version,
        int_ptr=next(_handles),
        extensions="",
        available=True,
        compiler_available=True,
        host_unified_memory=integrated,
        max_compute_units=units,
        max_clock_frequency=1000,
        max_mem_alloc_size=2**30,
        global_mem_size=2**32,
    )
    return made


def test_the_best_comes_first_however_the_drivers_are_ordered():
    platforms = [
        platform("Intel(R) OpenCL Graphics", "Arc A770", "GPU"),
        platform("Intel(R) OpenCL Graphics", "Iris Xe", "GPU", units=96, integrated=True),
        platform("Intel(R) OpenCL", "Core i7", "CPU"),
        platform("Portable Computing Language", "cpu-haswell", "CPU", units=16),
        platform("Xilinx", "u250", "ACCELERATOR", units=99),
        platform("Intel(R) FPGA Emulation Platform", "Intel(R) FPGA Emulation Device", "ACCELERATOR", units=999),
        platform("OpenCLOn12", "Microsoft Basic Render Driver", "GPU", units=500),
        platform("rusticl", "llvmpipe (LLVM 15.0.6, 256 bits)", "CPU", units=64),
        platform("Clover", "Radeon RX 580", "GPU", units=36, version="OpenCL 1.1 Mesa 22.3.6"),
    ]
    for given in (platforms, platforms[::-1]):
        assert [device.platform for device in ranking.best_first(given)] == platforms


def test_equal_gpus_are_both_listed_but_one_device_only_once():
    first, second = (platform("Intel(R) OpenCL Graphics", "Arc A770", "GPU") for _ in range(2))
    cpu, its_copy = (platform("Intel(R) OpenCL", "Core i7", "CPU") for _ in range(2))
    found = ranking.best_first([first, cpu, second, first, its_copy])
    assert [device.platform for device in found] == [first, second, cpu]


def test_a_device_older_than_the_kernels_language_is_refused():
    (old,) = platform("Clover", "Radeon RX 580", "GPU", version="OpenCL 1.1 Mesa 22.3.6").get_devices()
    with pytest.raises(af.DeviceError, match=r"offers OpenCL 1\.1 Mesa 22\.3\.6, and axfuse needs OpenCL 1\.2"):
        _ = Device(old).context
