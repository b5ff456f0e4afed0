"""What the GPUs of each maker are like. No figure here has been timed on such a GPU."""

from __future__ import annotations

from typing import NamedTuple


class GpuFamily(NamedTuple):
    """A *unit* is the part of a GPU that runs a work-group. The defaults are NVIDIA's, and serve unknown GPUs too."""

    unit_products: int = 128  # multiply-adds that a unit starts in a cycle
    unit_registers: int = 65536  # of 32 bits, for all the work-items that a unit holds
    unit_groups: int = 32  # work-groups that it can hold
    patch: int = 64  # the most sums of a contraction that a work-item can keep in registers, beside its operands
    least_group: int = 1  # a smaller work-group leaves lanes idle
    local_bytes: int = 2**30  # the most that a work-group should take, whatever the device allows
    local_memory: bool = True  # it is a memory of its own, and not a part of the ordinary one


GPU_FAMILIES = {
    "": GpuFamily(),
    "gcn": GpuFamily(unit_products=64, unit_groups=16, least_group=64),
    # A unit is a pair of compute units. The larger registers of some RDNA 3 chips are not counted on.
    "rdna2": GpuFamily(unit_registers=131072, least_group=32),
    # LLVM 15 gives a work-item of RDNA 3 only 128 registers, and larger tiles would spill there.
    "rdna3": GpuFamily(unit_products=256, unit_registers=131072, patch=32, least_group=32, local_bytes=24576),
    # A unit is 16 vector engines of 7 or 8 threads. A thread has 4 KiB of registers, for 8, 16 or 32 work-items.
    # Intel's compiler falls back to 8 of them for a larger patch, and spills for attention's larger tiles.
    "xe": GpuFamily(unit_registers=114688, unit_groups=16, patch=16, least_group=16, local_bytes=24576),
    "arc": GpuFamily(unit_registers=131072, patch=16, least_group=16, local_bytes=24576),
    # A work-item has at most 64 registers.
    "mali": GpuFamily(unit_products=32, unit_registers=32768, patch=16, least_group=16, local_memory=False),
    "adreno": GpuFamily(unit_groups=16, patch=32, least_group=64),
    "apple": GpuFamily(unit_registers=53248, unit_groups=24, patch=32, least_group=32),
}
