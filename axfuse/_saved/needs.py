"""What saved kernels ask of a device, and finding one that has it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

from axfuse._saved.bundle import Bundle, Needs
from axfuse.codegen.program import Kernel
from axfuse.graph.errors import DeviceError
from axfuse.passes.target import Target
from axfuse.runtime.device.devices import Device, device, devices
from axfuse.runtime.device.processor import BFLOAT16_FEATURES, DOT_FEATURES

# A driver that has one of the first needs kernels that were written for it. The second work with no other driver.
_MUST_BE_HEEDED = ("vectorises_work_items", "unsafe_loop_vectoriser", "hangs_on_integer_lanes", "limited_loops")
_MUST_BE_PRESENT = ("builtin_prefetch", "limited_loops")
_PROVEN_FOR_EACH_GPU = ("subgroups", "half_arithmetic", "matrix_instruction")
_WAYS_TO_INTEGER_DOTS = ("llvm_intrinsics", "inline_assembly")


def needs_of(kernels: Sequence[Kernel], target: Target) -> Needs:
    def any_has(text: str) -> bool:
        return any(text in kernel.source for kernel in kernels)

    special = {"cuda_capability": target.cuda_capability} if target.cuda_capability else {}
    dots: dict[str, Any] = {"integer_dots": target.integer_dots} if target.integer_dots else {}
    if any_has("bf16ps"):
        dots["bfloat16_dots"] = target.bfloat16_dots
    dots |= {"vector_width": target.vector_width} if dots else {}
    tried = {field: value for field in _PROVEN_FOR_EACH_GPU if (value := getattr(target, field))}
    tried |= {"byte_dots": "khr"} if target.byte_dots == "khr" and any_has("dot_4x8") else {}
    return Needs(
        gpu_kernels=target.gpu,
        float64=any_has("cl_khr_fp64"),
        group_size=max((kernel.group_size for kernel in kernels), default=1),
        local_bytes=target.local_bytes if target.has.work_groups and any_has("local ") else 0,
        arguments=max((len(kernel.parameters) for kernel in kernels), default=0),
        watchdog=target.watchdog,
        quirks=target.quirks,
        instructions=(special | dots if any_has("asm") else {}) | tried,
    )


def device_for(bundle: Bundle, which: Device | str | int | None, label: str) -> Device:
    """The one that is asked for, or else the best that can run the program. That which built its binaries is best."""
    candidates = [device(which)]
    if which is None and not os.environ.get("AXFUSE_DEVICE"):
        candidates = sorted(devices(), key=lambda each: each.identity != bundle.device["identity"])
    for candidate in candidates:
        if not any(_shortcomings(bundle, candidate)):
            return candidate
    first, reason = candidates[0], next(_shortcomings(bundle, candidates[0]))
    raise DeviceError(
        f"{label} was compiled for {bundle.device['name']} ({bundle.device['platform']}), and cannot run on "
        f"{first.name} ({first.platform}): {reason}. Compile it for this device, with --target if that is elsewhere."
    )


def _shortcomings(bundle: Bundle, device: Device) -> Iterator[str]:
    needs, target, tried = bundle.needs, device.target, (*_PROVEN_FOR_EACH_GPU, "byte_dots")
    if device.identity != bundle.device["identity"] and not needs.instructions.keys().isdisjoint(tried):
        yield "it has instructions that were tried only on that GPU and driver"
    if needs.gpu_kernels != target.gpu:
        yield f"its kernels are written for a {'GPU' if needs.gpu_kernels else 'CPU'}"
    if needs.float64 and not target.fp64:
        yield "it needs float64"
    for what, needed, found in (
        ("work-items in a group", needs.group_size, target.max_group),
        ("bytes of local memory", needs.local_bytes, target.local_bytes),
        ("arguments for a kernel", needs.arguments, target.max_arguments),
    ):
        if needed > found:
            yield f"it needs {needed:,} {what}, and the device allows {found:,}"
    if (capability := needs.instructions.get("cuda_capability", 0)) not in (0, target.cuda_capability):
        yield f"it needs an NVIDIA GPU of compute capability {capability / 10}"
    if (feature := processor_feature(needs)) and feature not in _dot_features(target):
        yield f"it needs the dot products of {feature}"
    if target.watchdog and not needs.watchdog:
        yield "the system limits how long a launch may take, and these cannot be cut into parts"
    for name in driver_differences(needs, target.quirks):
        yield f'its kernels are written for another driver, which differs in "{name}"'


def driver_differences(needs: Needs, quirks: Sequence[str]) -> list[str]:
    """The quirks by which a driver that has these cannot run the kernels."""
    relied_on = _MUST_BE_PRESENT + _WAYS_TO_INTEGER_DOTS * ("vector_width" in needs.instructions)
    unheeded = [name for name in _MUST_BE_HEEDED if name in quirks and name not in needs.quirks]
    return unheeded + [name for name in relied_on if name in needs.quirks and name not in quirks]


def processor_feature(needs: Needs) -> str:
    """The one that a CPU must have, as /proc/cpuinfo spells it, or nothing. Those for bfloat16 imply the others."""
    if kind := needs.instructions.get("bfloat16_dots"):
        return BFLOAT16_FEATURES[kind]
    kind = needs.instructions.get("integer_dots")
    return DOT_FEATURES[needs.instructions["vector_width"]][kind] if kind else ""


def _dot_features(target: Target) -> set[str]:
    """A processor that has quads has pairs too, also in narrower vectors."""
    if not target.integer_dots:
        return set()
    pairs = {kinds["pairs"] for width, kinds in DOT_FEATURES.items() if width <= target.vector_width}
    halves = {BFLOAT16_FEATURES["pairs"], BFLOAT16_FEATURES[target.bfloat16_dots]} if target.bfloat16_dots else set()
    return pairs | {DOT_FEATURES.get(target.vector_width, {}).get(target.integer_dots, "")} | halves
