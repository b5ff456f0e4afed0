"""Which row of passes/gpu_families.py a GPU belongs to, and what it offers, from what its driver reports."""

from __future__ import annotations

import re

import pyopencl as cl

from axfuse.runtime.device import ranking
from axfuse.runtime.device.quirks import NVIDIA, driver_of

# The first pattern that is found in the vendor and the name decides. AMD's driver names the instruction set, and Mesa
# the chip. A newer chip gets its maker's latest row, and an older one the earliest.
_PATTERNS = {
    "rdna3": r"\bgfx1[1-9]\d\w|\bnavi[3-9]\d|\bphoenix",
    "rdna2": r"\bgfx10\d\w|\bnavi[12]\d|sienna_cichlid|navy_flounder|dimgrey_cavefish|beige_goby|yellow_carp|vangogh"
    r"|rembrandt|raphael|mendocino",
    "gcn": r"\bamd\b|advanced micro devices|\bradeon\b",
    "arc": r"\bintel\b.*(\barc\b|data center gpu)",
    "xe": r"\bintel\b",
    "mali": r"\bmali\b|\bimmortalis\b",
    "adreno": r"\badreno\b|\bqualcomm\b|\bfreedreno\b",
    "apple": r"\bapple [am]\d",
}
_DPAS = "cl_intel_subgroup_matrix_multiply_accumulate"
_SPLIT_DPAS = "cl_intel_subgroup_split_matrix_multiply_accumulate"  # only where a subgroup of 8 can use dpas
_ENGINES_IN_A_UNIT = 16


def family_of(device: cl.Device) -> str:
    """Nothing for NVIDIA's GPUs, for unknown ones, and for other devices."""
    if ranking.kind_of(device) != ranking.GPU or driver_of(device) == NVIDIA:
        return ""
    found = (name for name, pattern in _PATTERNS.items() if re.search(pattern, f"{device.vendor} {device.name}", re.I))
    family = next(found, "")
    return "arc" if family == "xe" and _DPAS in device.extensions else family


def offers_subgroups(device: cl.Device) -> bool:
    """runtime/proofs tries them before they are used."""
    return not {"cl_khr_subgroups", "cl_intel_subgroups"}.isdisjoint(device.extensions.split())


def offers_half_arithmetic(device: cl.Device) -> bool:
    """With subnormal numbers and the usual rounding, both of which are optional. runtime/proofs tries it too."""
    needed = cl.device_fp_config.DENORM | cl.device_fp_config.ROUND_TO_NEAREST | cl.device_fp_config.INF_NAN
    return "cl_khr_fp16" in device.extensions.split() and device.half_fp_config & needed == needed


def matrix_instruction_of(device: cl.Device) -> str:
    """The one that it claims, which runtime/proofs tries. AMD's are reached only through AMD's own driver."""
    if _SPLIT_DPAS in device.extensions:
        return "dpas"
    return "wmma" if re.match("gfx11", device.name) else "mfma" if re.match("gfx9(08|0a|[45])", device.name) else ""


def units_of(device: cl.Device) -> int:
    """Those that run a work-group each. Intel's driver counts their vector engines, and Mesa counts RDNA's halves."""
    family, mesa = family_of(device), device.platform.name.strip().lower() == "rusticl"
    if family in ("xe", "arc") and not mesa:
        return int(-(-device.max_compute_units // _ENGINES_IN_A_UNIT))
    return int(-(-device.max_compute_units // 2) if family.startswith("rdna") and mesa else device.max_compute_units)
