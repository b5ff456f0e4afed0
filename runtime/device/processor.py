"""The processor for which a CPU's driver compiles: the host's, or an older one that a variable names."""

from __future__ import annotations

import os
import platform
from functools import cache

from axfuse.runtime.device.quirks import INTEL_CPU, POCL_CPU

DOT_FEATURES = {8: {"quads": "avx_vnni", "pairs": "avx2"}, 16: {"quads": "avx512_vnni", "pairs": "avx512bw"}}
BFLOAT16_FEATURES = {"tiles": "amx_bf16", "pairs": "avx512_bf16"}

_RETARGETING = {"CL_CONFIG_CPU_TARGET_ARCH": INTEL_CPU, "POCL_LLVM_CPU_NAME": POCL_CPU, "POCL_KERNELLIB_NAME": POCL_CPU}
_WITH_AVX2 = ("core-avx2", "haswell", "broadwell", "skylake", "znver1", "znver2", "znver3", "avx2")
# A driver goes on reporting the host's vectors, whose tiles would not fit these processors' registers.
_WIDTHS = dict.fromkeys(("corei7", "nehalem", "westmere", "sse2", "ssse3", "sse41"), 4)
_WIDTHS |= dict.fromkeys(("corei7-avx", "sandybridge", "ivybridge", "avx", *_WITH_AVX2), 8)


def retargeting(driver: str | None = None) -> list[str]:
    """The names that were given, to one driver or to any."""
    return [os.environ[name] for name, own in _RETARGETING.items() if os.environ.get(name) and driver in (None, own)]


def most_lanes(driver: str) -> int:
    return min((_WIDTHS.get(name, 16) for name in retargeting(driver)), default=16)


def claimed(kinds: dict[str, str], driver: str) -> str:
    """The first whose feature the processor claims. runtime/proofs tries it before it is used."""
    features = set(host_features().split()) if driver in (INTEL_CPU, POCL_CPU) else set()
    for name in retargeting(driver):
        features &= {"avx2"} if name in _WITH_AVX2 else set()
    return next((kind for kind, feature in kinds.items() if feature in features), "")


def is_amd() -> bool:
    """By an extension that no other maker's processors have."""
    return "sse4a" in host_features().split()


def surely_has_fma() -> bool:
    features = set(host_features().split())
    return not retargeting() and ({"fma", "avx2"} <= features or "asimd" in features)


@cache
def host_features() -> str:
    """Virtual machines give different processors one name, so these count too."""
    try:
        with open("/proc/cpuinfo") as info:
            return next((line for line in info if line.startswith(("flags", "Features"))), "")
    except OSError:
        return platform.processor()
