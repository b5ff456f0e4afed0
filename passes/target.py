"""A device, as far as the compiler cares. Passes and templates ask for a trait, never for a kind of device."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from axfuse.passes.gpu_families import GPU_FAMILIES, GpuFamily

HOPPER_LOCAL_BYTES = 227 * 1024  # static arrays may be this large, though the driver reports 48 KB
HOST_ALIGNMENT = 16  # bytes, on which a GPU can count in an array of the caller's


class Traits(NamedTuple):
    """What a family of devices is like."""

    work_groups: bool  # many work-items share a tile through local memory, in place of one work-item for each core
    costly_launches: bool  # a launch costs more than a small kernel does, and leaves all the units idle
    caches: bool  # layouts have to suit each core's caches and wide registers, and not neighbouring work-items
    aligned_vectors: bool  # a vector moves at once only through a vector pointer, to aligned memory
    host_arrays: bool  # kernels read and write the caller's arrays where they lie
    predication: bool  # a short branch costs next to nothing, and independent loads wait together
    slow_builtins: bool  # the driver's exp, tanh and erf are calls, so kernels bring their own


FAMILIES = {
    "cpu": Traits(
        work_groups=False,
        costly_launches=False,
        caches=True,
        aligned_vectors=False,
        host_arrays=True,
        predication=False,
        slow_builtins=True,
    ),
    "gpu": Traits(
        work_groups=True,
        costly_launches=True,
        caches=False,
        aligned_vectors=True,
        host_arrays=False,
        predication=True,
        slow_builtins=False,
    ),
}


@dataclass(frozen=True)
class Target:
    gpu: bool = False  # which row of FAMILIES it belongs to
    units: int = 1  # compute units
    vector_width: int = 4  # floats in a CPU register
    vector_registers: int = 16
    max_group: int = 256
    local_bytes: int = 32768
    max_arguments: int = 128
    fp64: bool = False
    emulated_fma: bool = False  # so a product and a sum are far faster
    watchdog: bool = False  # the system resets the device if one launch takes seconds
    cuda_capability: int = 0  # 90 on Hopper; 0 without inline PTX
    tensor_cores: str = ""  # where the device has them: "mma", "wgmma", or "bulk" for that with bulk copies
    matrix_instruction: str = ""  # AMD's or Intel's: a row of passes/tiling/matrix_instructions.py
    integer_dots: str = ""  # where a CPU has them: "pairs" of bytes or shorts, or "quads" of bytes
    byte_dots: str = ""  # where a GPU has them: "khr" by the extension, NVIDIA's "dp4a", or "mma" as well as that
    bfloat16_dots: str = ""  # where a CPU has them: "pairs" in vectors, or AMX's "tiles"
    streams_unaided: bool = False  # a CPU reads from several places at once faster without prefetches
    quirks: tuple[str, ...] = ()  # of its driver, by their names in runtime/device/quirks.py
    subgroups: bool = False  # work-items that run in step can total their values without local memory
    half_arithmetic: bool = False  # a GPU adds and multiplies in float16, through cl_khr_fp16
    host_memory: bool = False  # a GPU works faster on the caller's arrays than on copies
    family: str = ""  # a GPU's row of GPU_FAMILIES

    @cached_property
    def has(self) -> Traits:
        traits = FAMILIES["gpu" if self.gpu else "cpu"]
        return traits._replace(host_arrays=traits.host_arrays or self.host_memory)

    @property
    def is_wide(self) -> bool:
        """The tiles for a few hundred rows would leave most of its units idle if there are fewer."""
        return self.gpu and self.units >= 64

    @property
    def has_gpu_relays(self) -> bool:
        """Brief launches are joined. Under a display's watchdog, launches have to be cut instead."""
        return "no_command_buffers" in self.quirks and self.cuda_capability >= 70 and not self.watchdog

    def finds_slight(self, operations: int, largest_bytes: int = 0) -> bool:
        """Whether a GPU runs a kernel of this size so quickly that its launch counts."""
        return operations <= 2**23 * self.units and largest_bytes <= 2**16 * self.units

    @property
    def multiplies_by_lane(self) -> bool:
        """As NEON does: a vector's factor is one lane of a register, so nothing is broadcast."""
        return not self.gpu and (self.vector_width, self.vector_registers) == (4, 32)

    @property
    def permutes_bytes(self) -> bool:
        """A table of 256 bytes fits four registers, and the driver is one whose compiler picks lanes from those."""
        return self.vector_width == 16 and not {"llvm_intrinsics", "inline_assembly"}.isdisjoint(self.quirks)

    @property
    def most_local_bytes(self) -> int:
        return HOPPER_LOCAL_BYTES if self.tensor_cores == "bulk" else self.local_bytes

    @property
    def hardware(self) -> GpuFamily:
        return GPU_FAMILIES[self.family]
