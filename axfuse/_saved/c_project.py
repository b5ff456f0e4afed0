"""A bundle as a C project: the files of the folder c, the tables in model.c, and a file of weights and kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from axfuse._files import replacing
from axfuse._saved.bundle import Bundle, SavedVariable, Variant, unique_names
from axfuse._saved.c_tables import Entry, ProgramTable, counted, listed, port_record, record, rows, text
from axfuse._saved.needs import driver_differences, processor_feature
from axfuse._saved.tensor_file import tensor_checksum, write_tensors
from axfuse.codegen.program import Kernel, Program
from axfuse.graph.errors import Error
from axfuse.runtime.build.entry_points import program_text, selector, shared_entry_point
from axfuse.runtime.build.hidden_ptx import HIDDEN
from axfuse.runtime.device.devices import Device
from axfuse.runtime.device.drivers import embedded_runtime
from axfuse.runtime.device.quirks import INTEL_CPU, LLVMPIPE, NVIDIA, POCL_CPU, QUIRKS
from axfuse.runtime.launch.runnable import as_launched

_SOURCES = Path(__file__).with_name("c")
_TABLES, _WEIGHTS = "model.c", "model.weights"
_DRIVERS = (INTEL_CPU, POCL_CPU, NVIDIA, LLVMPIPE, "any other")  # as in tables.h


def check_folder(folder: Path) -> None:
    """An earlier project may be written over, but no other file."""
    if folder.exists() and not folder.is_dir():
        raise Error(f"{folder} is a file, and a C project needs a folder.")
    names = [_TABLES, _WEIGHTS, *(source.name for source in _SOURCES.iterdir())]
    if not (folder / "axfuse.h").exists() and (taken := [name for name in names if (folder / name).exists()]):
        raise Error(f"{folder} has a {taken[0]} of its own, which is left alone. Choose another folder.")


def write_project(bundle: Bundle, device: Device, folder: Path) -> None:
    """`device` is the one that the bundle was compiled for."""
    check_folder(folder)
    if "limited_loops" in bundle.needs.quirks:
        raise Error(f"a C project cannot run on {device.name}, which cuts long loops short. Choose another device.")
    if any(kind is False or type(kind) is int for variant in bundle.variants for kind in variant.layout):
        raise Error("a C project gives only tensors, but an output of this model is a sequence or has no value.")
    data = _Data()
    leaves = [data.add(x.numpy() if isinstance(x, SavedVariable) else x.array) for x in bundle.leaves]
    programs = [_program(as_launched(program, device.target), bundle, device, data) for program in bundle.programs]
    variants = [_variant(variant, data) for variant in bundle.variants]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for source in sorted(_SOURCES.iterdir(), key=lambda each: each.name != "axfuse.h"):
            (folder / source.name).write_bytes(source.read_bytes())
        with replacing(folder / _WEIGHTS) as file:
            starts = write_tensors(file, {}, data.tensors)
        written = np.memmap(folder / _WEIGHTS, np.uint8, "r")
        tables = record(
            rows("Program", programs),
            rows("Variant", variants),
            rows("Span", leaves),
            max(len(program.slots) for program in bundle.programs),
            max((len(x.buffers[number].shape) for x in bundle.programs for number in x.outputs), default=0),
            "\n    " + _needs(bundle),
            "\n    " + _draws(bundle),
            written.size,
            f"{tensor_checksum(written)}u",
        )
        spans = [f"#define {name} {record(starts[name], array.nbytes)}" for name, array in data.tensors.items()]
        (folder / _TABLES).write_text(_model_file(bundle, spans, tables), "ascii", newline="\n")
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror or error}.") from None


class _Data:
    """What goes into the file of weights. The tables name each part by a macro for its span."""

    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}

    def add(self, part: np.ndarray | bytes) -> str:
        name = f"PART_{len(self.tensors)}"
        self.tensors[name] = np.frombuffer(part, np.uint8) if isinstance(part, bytes) else part
        return name


def _program(program: Program, bundle: Bundle, device: Device, data: _Data) -> str:
    builds: list[str] = []
    entries: dict[str, Entry] = {}
    for kernels, binary in _builds(program, bundle):
        source = program_text(kernels, device)
        if HIDDEN in source and not len(binary):
            raise Error("a C project for this GPU needs the driver's binaries, so compile it on that machine.")
        for kernel in kernels:
            shared = shared_entry_point(kernel, device)
            entries[kernel.name] = Entry(shared or kernel.name, len(builds), selector(kernel) if shared else -1)
        builds.append(record(data.add(b"" if HIDDEN in source else source.encode()), data.add(binary)))
    return ProgramTable(program).written(builds, entries)


def _builds(program: Program, bundle: Bundle) -> Iterator[tuple[list[Kernel], np.ndarray | bytes]]:
    """Kernels that are built together, with their binary if there is one."""
    left = {kernel.name: kernel for kernel in program.kernels}
    for names, binary in bundle.binaries_of(program):
        yield [left.pop(name) for name in names if name in left], binary
    if left:
        yield list(left.values()), b""


def _variant(variant: Variant, data: _Data) -> str:
    limits = [record(number, listed("int", axes), below) for number, axes, below in variant.limits]
    conditions = [
        record(*(-1 if number is None else number for number in sources), data.add(bytes.fromhex(value)))
        for *sources, value in variant.conditions
    ]
    return record(variant.program, listed("Limit", limits), listed("Condition", conditions))


def _needs(bundle: Bundle) -> str:
    needs, device = bundle.needs, bundle.device
    quirks = [[name for name, quirk in QUIRKS.items() if driver in quirk.drivers] for driver in _DRIVERS]
    on_intel = "Intel" in device["platform"] and "vectorises_work_items" in needs.quirks
    return record(
        *(text(device[key]) for key in ("name", "platform", "identity")),
        text(str(embedded_runtime() or "") if on_intel else ""),
        sum(1 << number for number, own in enumerate(quirks) if not driver_differences(needs, own)),
        needs.gpu_kernels,
        needs.float64,
        needs.watchdog,
        needs.group_size,
        needs.local_bytes,
        needs.arguments,
        needs.instructions.get("cuda_capability", 0),
        text(processor_feature(needs)),
    )


def _draws(bundle: Bundle) -> str:
    state = np.random.PCG64(0).state["state"]
    numbers = [record(*(f"{word}u" for word in divmod(number, 2**64))) for number in (state["state"], state["inc"])]
    return ", ".join([str(-1 if bundle.draws is None else bundle.draws), *numbers])


def _model_file(bundle: Bundle, spans: Sequence[str], tables: str) -> str:
    first, between = bundle.programs[bundle.variants[0].program], ",\n        "

    def ports(role: str, buffers: Sequence[int]) -> str:
        own = getattr(bundle, f"{role}s")
        dtypes = [first.buffers[number].dtype for number in buffers]
        return "\n    " + counted("axfuse_port", map(port_record, unique_names(own, role), dtypes, own), between)

    description = record(ports("input", first.inputs), ports("output", first.outputs), "&tables")
    lines = [
        f"/* Written by `axfuse compile`. It belongs to the {_WEIGHTS} that was written with it. */",
        '#include "tables.h"\n',
        *spans,
        f"\nstatic const struct axfuse_tables tables = {tables};\n",
        f"const axfuse_description AXFUSE_MODEL = {description};\n",
    ]
    return "\n".join(lines).replace(", \n", ",\n")
