"""A device, as far as the compiler cares."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    gpu: bool = False  # work-groups that share local memory, rather than one work-item for each core
    units: int = 1  # compute units
    vector_width: int = 4  # floats in a CPU register
    vector_registers: int = 16
    max_group: int = 256
    local_bytes: int = 32768
    max_arguments: int = 128
    fp64: bool = False
    cuda_capability: int = 0  # 90 on Hopper; 0 without inline PTX
    tensor_cores: str = ""  # "mma" or "wgmma", where the device has them
