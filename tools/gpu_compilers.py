"""AMD's and Intel's compilers, which make machine code for a GPU that is not there and say what it needs."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from axfuse.codegen.program import Kernel
from axfuse.graph.errors import Error

_PATIENCE = 900  # seconds
_AMD_LIBRARIES = ("/usr/lib/x86_64-linux-gnu/amdgcn/bitcode", "/opt/rocm/amdgcn/bitcode")
_AMD_PARTS = (
    *("opencl", "ocml", "ockl", "oclc_abi_version_400", "oclc_correctly_rounded_sqrt_on"),
    *("oclc_daz_opt_off", "oclc_finite_only_off", "oclc_unsafe_math_off"),
)
# LLVM 15 leaves half of RDNA 3's registers unused, which AMD's drivers for that chip do not.
_CLANGS = ("clang-16", "clang-15", "clang")
_EXACT = "-cl-fp32-correctly-rounded-divide-sqrt"


class Usage(NamedTuple):
    registers: int  # of 32 bits, for a work-item. Intel's compiler tells only how many it may use.
    lanes: int  # work-items that run in step
    spilled_bytes: int  # that lie in memory and not in registers, as spills or as private arrays


class MissingCompiler(Error):
    pass


def amd_usage(kernels: Sequence[Kernel], chip: str) -> dict[str, Usage]:
    clang = next(filter(None, map(shutil.which, _CLANGS)), None)
    folders = filter(None, [os.environ.get("DEVICE_LIB_PATH"), *_AMD_LIBRARIES])
    folder = next((Path(each) for each in folders if Path(each, "opencl.bc").exists()), None)
    if not clang or not folder:
        raise MissingCompiler("compiling for AMD's GPUs needs Debian's clang-16 and rocm-device-libs.")
    # The libraries ask the version only which instructions exist, so an earlier one serves a chip that they lack.
    version = next(x for x in (chip.removeprefix("gfx"), "1030") if (folder / f"oclc_isa_version_{x}.bc").exists())
    waves = "off" if chip.startswith("gfx1") else "on"
    command = [clang, "-cl-std=CL1.2", "-target", "amdgcn-amd-amdhsa", f"-mcpu={chip}", "-nogpulib", "-O3", _EXACT]
    for part in (*_AMD_PARTS, f"oclc_isa_version_{version}", f"oclc_wavefrontsize64_{waves}"):
        command += ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(folder / f"{part}.bc")]
    report = _compiled([*command, "-w", "-S", "-o", "kernels.s", "kernels.cl"], kernels, "kernels.s")
    # Nothing is linked, so a function that the libraries lack would show only as a call.
    if undefined := sorted(
        set(re.findall(r"(\w+)@(?:gotpc)?rel32@lo", report)) - set(re.findall(r"(?m)^(\w+):", report))
    ):
        raise Error(f"AMD's libraries lack {', '.join(undefined)}.")
    return {
        name: Usage(*(_number(entry, key) for key in ("vgpr_count", "wavefront_size", "private_segment_fixed_size")))
        for entry in re.split(r"\n  - ", report.partition("amdhsa.kernels:")[2])
        for name in re.findall(r"(?m)^    \.name: +(\w+)", entry)
    }


def intel_usage(kernels: Sequence[Kernel], chip: str) -> dict[str, Usage]:
    if not shutil.which("ocloc"):
        raise MissingCompiler("compiling for Intel's GPUs needs ocloc, which is in Debian's intel-opencl-icd.")
    command = ["ocloc", "compile", "-file", "kernels.cl", "-device", chip, "--format", "zebin", "-options", "-w"]
    report = _compiled([*command, "-output", "kernels", "-output_no_suffix"], kernels, "kernels*")
    found = {}
    for name, entry in re.findall(r"(?s)\n  - name: +(\w+)(.*?)(?=\n  - name:|\0)", report):
        if lanes := _number(entry, "simd_size"):
            buffers = re.findall(r"usage: +(?:spill_fill_space|private_space|single_space)\s+size: +(\d+)", entry)
            found[name] = Usage(_number(entry, "grf_count") * 8 // lanes, lanes, sum(map(int, buffers)))
    return found


def _number(entry: str, key: str) -> int:
    match = re.search(rf"\b{key}: +(\d+)", entry)
    return int(match[1]) if match else 0


def _compiled(command: list[str], kernels: Sequence[Kernel], results: str) -> str:
    """The files that match `results` afterwards, as text."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernels.cl")
        source.write_text("\n".join(kernel.source for kernel in kernels))
        try:
            ended = subprocess.run(command, cwd=folder, capture_output=True, errors="replace", timeout=_PATIENCE)
        except subprocess.TimeoutExpired:
            raise Error(f"{command[0]} did not end in {_PATIENCE} s.") from None
        if ended.returncode:
            raise Error(f"{command[0]} could not build the kernels: {(ended.stderr + ended.stdout).strip()[:2000]}")
        source.unlink()
        return "".join(path.read_text("latin-1") for path in Path(folder).glob(results))
