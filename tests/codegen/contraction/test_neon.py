"""The kernels for Arm's CPUs, through clang."""

import re
import shutil
import subprocess
from dataclasses import replace

import pytest
from compiling import CPU, WINDOW, Leaves, check, planned

import axfuse as af
from axfuse.runtime.build.entry_points import as_functions

NEON = {"gpu": False, "units": 4, "vector_width": 4, "vector_registers": 32}
# As in Debian's PoCL, fma is compiled for more features than the kernels are, so a plain call of it is not inlined.
LIBRARY = """
float4 intrinsic(float4, float4, float4) __asm("llvm.fma.v4f32");
__attribute__((target("outline-atomics"))) float4 far_fma(float4 a, float4 b, float4 c) { return intrinsic(a, b, c); }
#define fma far_fma
#define min(a, b) ((a) < (b) ? (a) : (b))
"""


def products():
    make = Leaves()
    shapes = (96, 384, 96), (102, 384, 64), (196, 128, 384)
    outputs = [af.dot(make.data(M=m, K=k), make.weight(K=k, N=n), "K") for m, k, n in shapes]
    return [*outputs, af.conv(make.data(N=1, H=28, W=28, C=32), make.weight(K=64, C=32, R=3, S=3), "C", WINDOW, 2, 1)]


@pytest.mark.slow
def test_products_are_right_with_its_tiles(device):
    check(products(), device, limits=NEON)


@pytest.mark.slow
def test_inner_loops_neither_call_nor_spill():
    if not (clang := shutil.which("clang-15") or shutil.which("clang")):
        pytest.skip("there is no clang")
    target = replace(CPU, **NEON, quirks=("slow_vector_loads",))
    kernels = [kernel for kernel in planned(products(), target=target).kernels if "contract" in kernel.name]
    command = [clang, "-x", "cl", "-target", "aarch64-linux-gnu", "-O3", "-w", "-S", "-o", "-", "-"]
    for kernel in kernels:
        code = subprocess.check_output(command, input=LIBRARY + as_functions([kernel.code]), text=True)
        loop = max(re.split(r"\n\.LBB|\n// %bb", code), key=lambda block: block.count("fmla"))
        assert loop.count("fmla") >= 16 and "\tbl\t" not in loop and not re.search(r"\bq\d+, \[(sp|x29)", loop)
    assert len(kernels) == 4
