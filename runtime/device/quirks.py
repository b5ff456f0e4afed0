"""What drivers make necessary. Each row is asked for by name, as in `"slow_linking" in target.quirks`."""

from __future__ import annotations

from typing import NamedTuple

import pyopencl as cl

INTEL_CPU, POCL_CPU, NVIDIA = "Intel's CPU runtime", "PoCL on a CPU", "NVIDIA's driver"
LLVMPIPE = "Mesa's llvmpipe"


class Quirk(NamedTuple):
    drivers: tuple[str, ...]
    reason: str


QUIRKS = {
    "vectorises_work_items": Quirk(
        (INTEL_CPU,),
        "Its implicit vectoriser can take minutes, or crash, on code that has vectors already. "
        "So kernels carry vec_type_hint.",
    ),
    "unsafe_loop_vectoriser": Quirk(
        (INTEL_CPU, POCL_CPU),
        "Intel's has summed a masked scalar loop wrongly, and left a search loop at the wrong step, and PoCL has the "
        "same one from LLVM. So it is turned off for those loops.",
    ),
    "hangs_on_integer_lanes": Quirk(
        (INTEL_CPU,),
        "With AVX-512 its compiler has hung on a sum of integer lanes that were filled one by one. "
        "So those loops are not unrolled.",
    ),
    "slow_vector_loads": Quirk(
        (POCL_CPU,),
        "Its vload and vstore go lane by lane, and a third of a build goes to joining them again. So float vectors go "
        "through pointer casts. With those, one register tile ran at half speed on Intel's runtime.",
    ),
    "slow_linking": Quirk(
        (POCL_CPU,),
        "It optimises and links each kernel as a library of its own. So kernels are built as functions, behind one "
        "entry point for each list of parameters.",
    ),
    "builds_twice": Quirk(
        (POCL_CPU,),
        "It builds each kernel for any launch size, and again for the one that it gets. So the first use of the device "
        "sets POCL_WORK_GROUP_SPECIALIZATION=0, unless that is set.",
    ),
    "crowded_threads": Quirk(
        (POCL_CPU,),
        "Linux often wakes two of its threads on one core. So each is pinned to a core while a program has work to "
        "share, unless POCL_AFFINITY is set or they cannot be told from other threads.",
    ),
    "builtin_prefetch": Quirk(
        (INTEL_CPU, POCL_CPU),
        "It may ignore OpenCL's own prefetch, but builds clang's __builtin_prefetch. So that is used here, and nowhere "
        "else: Mesa's compiler is clang too, and ends the process when it meets it.",
    ),
    "slow_launches": Quirk(
        (INTEL_CPU, POCL_CPU),
        "A launch takes 5 to 20 µs, even from a command buffer. But its work-items are threads, and its compiler is "
        "clang, with atomic builtins. So brief launches that follow each other become one: see launch/relays.py.",
    ),
    "no_command_buffers": Quirk(
        (NVIDIA,),
        "The host takes 5 µs for each launch, and nothing can record them. But kernels may hold PTX, with its "
        "barriers and ordered atomics. So here too, brief launches that follow each other become one.",
    ),
    "costly_events": Quirk(
        (NVIDIA,),
        "An event leaves the GPU idle for 2 µs, as long as the launch itself does. So launches go past pyopencl.",
    ),
    "llvm_intrinsics": Quirk(
        (INTEL_CPU,),
        "It has no builtin for integer dot products, but calls any function that is declared under an LLVM intrinsic's "
        "name. A wrong declaration ends the process, so a child process tries them first.",
    ),
    "parses_bitcode": Quirk(
        (INTEL_CPU,),
        "It spends most of a binary's loading on the bitcode in there, which it needs only to build again. "
        "So that is taken out: see build/machine_code.py.",
    ),
    "inline_assembly": Quirk(
        (POCL_CPU,),
        "It has no builtin for integer dot products, but builds inline assembly, which a child process tries first.",
    ),
    "limited_loops": Quirk(
        (LLVMPIPE,),
        "It silently ends a work-item's loops after 65,535 turns in all. So each kernel checks that its loops still "
        "ran at its end, and a call in which they did not is refused.",
    ),
    "understates_group_limit": Quirk(
        (NVIDIA, LLVMPIPE),
        "It runs any work-group that the source requires, but may report one small limit whatever the kernel. "
        "So a built kernel is not asked for its limit.",
    ),
    "binary_is_ptx": Quirk(
        (NVIDIA,),
        "Its binaries are PTX, which it compiles when they are loaded. So a process that builds one also loads it, "
        "which leaves the machine code in the driver's own cache.",
    ),
}


def driver_of(device: cl.Device) -> str:
    """One of this module's drivers, or else the platform's name."""
    platform: str = device.platform.name.strip()
    if "cl_nv_device_attribute_query" in device.extensions:
        return NVIDIA
    if device.name.startswith("llvmpipe"):
        return LLVMPIPE
    if device.type & cl.device_type.CPU:
        return POCL_CPU if "Portable" in platform else INTEL_CPU if "Intel" in platform else platform
    return platform


def quirks_of(device: cl.Device) -> tuple[str, ...]:
    driver = driver_of(device)
    return tuple(name for name, quirk in QUIRKS.items() if driver in quirk.drivers)
