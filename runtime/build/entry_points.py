"""How kernels become a program, and are found in it again.

PoCL optimises and links each kernel as a library of its own, which takes several times as long as for a function.
So there, a CPU's kernels are built as functions, behind one entry point for each list of parameters.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from axfuse.codegen import program
from axfuse.codegen.program import Kernel
from axfuse.runtime.build.kernel_objects import new_kernel
from axfuse.runtime.device import group_limit
from axfuse.runtime.device.devices import Device

_TYPES = {program.READ: "global void *", program.LONG: "long ", program.INT: "int ", program.UNSIGNED: "uint "}
_AS_FUNCTIONS = {
    "kernel": "__attribute__((noinline))",
    "reqd_work_group_size(x, y, z)": "",
    "vec_type_hint(type)": "",
    "get_global_id(dimension)": "global_id",  # PoCL would inline a function that asked for it
}
# Debian's PoCL for Arm inlines its library into kernels but not into functions, where each fma would be a call.
_ON_ARM = "#ifdef __aarch64__\n#pragma clang attribute {}\n#endif"
_INLINE_ALL_CALLS = "push(__attribute__((flatten)), apply_to = function)"


def shared_entry_point(kernel: Kernel, device: Device) -> str:
    """Its name, or nothing for a kernel that is its own."""
    return f"enter_{_parameters(kernel)}" if "slow_linking" in device.target.quirks and kernel.lone_items else ""


def program_text(kernels: Sequence[Kernel], device: Device) -> str:
    entered = defaultdict(list)
    for kernel in kernels:
        entered[shared_entry_point(kernel, device)].append(kernel)
    own = [kernel.source for kernel in entered.pop("", [])]
    return "\n".join([*own, *map(as_functions, entered.values()), *(_entry_point(*each) for each in entered.items())])


def as_functions(kernels: Sequence[Kernel], suffix: str = "") -> str:
    """Each has its kernel's name and `suffix`, and takes the work-item's number before the kernel's parameters."""
    lines = [f"#define {macro} {text}" for macro, text in _AS_FUNCTIONS.items()]
    for name, source, *_ in kernels:
        lines += [f"#define {name}(...) {name}{suffix}(size_t global_id, __VA_ARGS__)", source, f"#undef {name}"]
    lines += [f"#undef {macro.partition('(')[0]}" for macro in _AS_FUNCTIONS]
    return "\n".join([_ON_ARM.format(_INLINE_ALL_CALLS), *lines, _ON_ARM.format("pop")])


def kernel_in(binary: cl.Program, kernel: Kernel, device: Device) -> cl.Kernel:
    """It takes the parameters that `kernel` declares."""
    entry_point = shared_entry_point(kernel, device)
    built = new_kernel(binary, entry_point or kernel.name)
    if entry_point:
        built.set_arg(len(kernel.parameters), np.int64(selector(kernel)))
    elif device.loop_flag:
        built.set_arg(len(kernel.parameters), device.loop_flag.buffer)
    group_limit.check(built, kernel.group_size, device)
    return built


def _parameters(kernel: Kernel) -> str:
    """With one letter for the kinds that have one type."""
    return kernel.parameters.replace(program.WRITTEN, program.READ).replace(program.START, program.LONG)


def selector(kernel: Kernel) -> int:
    """The digest in its name, by which the entry point picks it."""
    return int(kernel.name.rpartition("_")[2], 16)


def _entry_point(name: str, kernels: Sequence[Kernel]) -> str:
    kinds = _parameters(kernels[0])
    parameters = "".join(f"{_TYPES[kind]}a{place}, " for place, kind in enumerate(kinds))
    arguments = "".join(f", a{place}" for place in range(len(kinds)))
    return "\n".join(
        [
            "__attribute__((reqd_work_group_size(1, 1, 1)))",
            f"kernel void {name}({parameters}long number) {{",
            *(f"    if (number == {selector(each)}L) {each.name}(get_global_id(0){arguments});" for each in kernels),
            "}",
        ]
    )
