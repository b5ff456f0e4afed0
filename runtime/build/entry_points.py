"""How kernels become a program, and are found in it again.

PoCL optimises and links each kernel as a library of its own, which takes several times as long as for a function.
So there, a CPU's kernels are built as functions, behind one entry point for each list of parameters.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from axfuse.runtime.device.devices import Device

_HEADER = re.compile(r"^kernel void (\w+_([0-9a-f]{12}))\((.*?)^\) \{", re.MULTILINE | re.DOTALL)
_LONE_ITEMS = "__attribute__((reqd_work_group_size(1, 1, 1)))"
_TYPES = {"p": "global void *", "l": "long ", "i": "int "}
_AS_FUNCTIONS = {
    "kernel": "__attribute__((noinline))",
    "reqd_work_group_size(x, y, z)": "",
    "vec_type_hint(type)": "",
    "get_global_id(dimension)": "global_id",  # PoCL would inline a function that asked for it
}


class _Function(NamedTuple):
    name: str
    number: int  # the digest in its name, by which the entry point picks it
    parameters: str  # a key of _TYPES for each

    @property
    def entry_point(self) -> str:
        return f"enter_{self.parameters}"


def _as_function(source: str, device: Device) -> _Function | None:
    lone_items = _LONE_ITEMS in source and "get_group_id" not in source and "get_local_id" not in source
    if not (device.is_pocl and lone_items and (header := _HEADER.search(source))):
        return None
    parameters = header[3].strip().splitlines()
    kinds = ("p" if "global" in each else "l" if "long" in each else "i" for each in parameters)
    return _Function(header[1], int(header[2], 16), "".join(kinds))


def shared_entry_point(source: str, device: Device) -> str:
    """Its name, or nothing for a kernel that is its own."""
    function = _as_function(source, device)
    return function.entry_point if function else ""


def program_text(sources: Sequence[str], device: Device) -> str:
    kernels, functions, entered = [], [], defaultdict(list)
    for source in sources:
        if (function := _as_function(source, device)) is None:
            kernels.append(source)
            continue
        name = function.name
        functions += [f"#define {name}(...) {name}(size_t global_id, __VA_ARGS__)", source, f"#undef {name}"]
        entered[function.entry_point].append(function)
    if not functions:
        return "\n".join(kernels)
    defined = [f"#define {macro} {text}" for macro, text in _AS_FUNCTIONS.items()]
    undefined = [f"#undef {macro.partition('(')[0]}" for macro in _AS_FUNCTIONS]
    return "\n".join([*kernels, *defined, *functions, *undefined, *map(_entry_point, entered.values())])


def _entry_point(functions: Sequence[_Function]) -> str:
    kinds = functions[0].parameters
    parameters = "".join(f"{_TYPES[kind]}a{place}, " for place, kind in enumerate(kinds))
    arguments = "".join(f", a{place}" for place in range(len(kinds)))
    return "\n".join(
        [
            _LONE_ITEMS,
            f"kernel void {functions[0].entry_point}({parameters}long number) {{",
            *(f"    if (number == {each.number}L) {each.name}(get_global_id(0){arguments});" for each in functions),
            "}",
        ]
    )


def kernel_in(program: cl.Program, name: str, source: str, device: Device) -> cl.Kernel:
    """It takes the parameters that `source` declares."""
    if (function := _as_function(source, device)) is None:
        return cl.Kernel(program, name)
    kernel = cl.Kernel(program, function.entry_point)
    kernel.set_arg(len(function.parameters), np.int64(function.number))
    return kernel
