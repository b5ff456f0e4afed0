"""A saved file's programs on a device, and the choice among them for a call."""

from __future__ import annotations

import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyopencl as cl

from axfuse._saved.bundle import Variant
from axfuse._saved.manifest import Source, reading
from axfuse._saved.needs import device_for
from axfuse.codegen.program import Program
from axfuse.graph.errors import AxisError, Error
from axfuse.runtime.build import builder
from axfuse.runtime.device.devices import Device, check_process
from axfuse.runtime.launch.quantities import Shapes, Values, values_for
from axfuse.runtime.launch.runnable import Runnable

# Gives the value of an input, or of a program's output. Its second argument has the values that were asked for before.
Probe = Callable[[Runnable | int, tuple[bytes, ...]], np.ndarray]


class Programs:
    """Each is made ready at the first call that needs it."""

    def __init__(self, source: Source, device: Device | str | int | None) -> None:
        self.label = "the saved program" if isinstance(source, bytes) else str(source)
        with reading(source) as (self.bundle, file):
            self.device = device_for(self.bundle, device, self.label)
            self.device.queue  # noqa: B018  (the driver starts while the file is being checked)
        if len(self.bundle.variants) > 1 and isinstance(file.data, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            file.data.madvise(mmap.MADV_DONTNEED)  # few processes use the weights of every variant
        self.loaded = 0
        self._lock = threading.Lock()
        self._runnables: dict[int, Runnable] = {}
        self._binaries: list[cl.Program] = []  # the device holds them only weakly
        self._latest: tuple[Shapes, list[Variant]] | None = None

    def choose(self, shapes: Shapes, probe: Probe) -> tuple[Variant, Runnable]:
        latest = self._latest
        if latest is None or latest[0] != shapes:
            latest = self._latest = shapes, self._variants_for(shapes)
        for variant in latest[1]:
            if not variant.conditions or self._conditions_hold(variant, probe):
                return variant, self._runnable(variant.program)
        raise Error(
            f"{self.label} was compiled for other values of the inputs, on which the model's branches or shapes "
            "depend. Compile it again with these inputs as --input."
        )

    def close(self) -> None:
        with self._lock:
            self._runnables.clear()
            self._binaries.clear()

    def _variants_for(self, shapes: Shapes) -> list[Variant]:
        """Those that are right for these shapes, the fastest first."""
        self._check_declared(shapes)
        programs = self.bundle.programs
        fitting, complaint = [], None
        for variant in self.bundle.variants:
            try:
                fitting += [variant] * self._serves(programs[variant.program], shapes)
            except AxisError as error:
                complaint = error
        if not fitting:
            served = dict.fromkeys(_shapes_of(programs[variant.program]) for variant in self.bundle.variants)
            raise complaint or AxisError(
                f"{self.label} has no program for inputs of the shapes {', '.join(map(str, shapes))}. Its programs "
                f"take {' or '.join(served)}, some only for certain lengths. Save it again with this call's lengths, "
                "as lengths= or --shape."
            )
        return sorted(fitting, key=lambda variant: not variant.prefers(shapes))

    def _check_declared(self, shapes: Shapes) -> None:
        for port, label, shape in zip(self.bundle.inputs, self.bundle.labels, shapes):
            declared = port.shape or ()
            if len(shape) != len(declared) or any(type(x) is int and x != y for x, y in zip(declared, shape)):
                raise AxisError(f"{label} has the shape {list(declared)}, but got an array of shape {shape}.")

    def _serves(self, program: Program, shapes: Shapes) -> bool:
        """Raises if the program shows that the call is wrong."""
        if (values := values_if_served(program, shapes)) is None:
            return False
        values.require(program.checks)
        if any(values[own] != given for own, given in _lengths(program, shapes)):
            expected = ", ".join(str(values.shape(program.buffers[number])) for number in program.inputs)
            raise AxisError(f"the inputs' lengths do not agree: expected {expected}, but got {str(shapes)[1:-1]}.")
        return True

    def _conditions_hold(self, variant: Variant, probe: Probe) -> bool:
        earlier: tuple[bytes, ...] = ()
        for number, program, text in variant.conditions:
            value = bytes.fromhex(text)
            if probe(int(number or 0) if program is None else self._runnable(program), earlier).tobytes() != value:
                return False
            earlier += (value,)
        return True

    def _runnable(self, number: int) -> Runnable:
        if (runnable := self._runnables.get(number)) is not None:
            return runnable
        check_process()
        with self._lock:
            if number not in self._runnables:
                runnable = Runnable(self.bundle.programs[number], self.bundle.leaves, self.device)
                self._load_binaries(runnable.launched)
                self._runnables[number] = runnable
                self.loaded += 1
            return self._runnables[number]

    def _load_binaries(self, program: Program) -> None:
        """The device then finds them by the kernels' names. Kernels without one are built from their source."""
        if self.bundle.device["identity"] != self.device.identity:
            return
        for names, data in self.bundle.binaries_of(program):
            if not all(name in self.device.binaries for name in names):
                with suppress(cl.Error):
                    self._binaries.append(builder.from_binary(data.tobytes(), self.device))
                    self.device.binaries.update(dict.fromkeys(names, self._binaries[-1]))


def values_if_served(program: Program, shapes: Shapes) -> Values | None:
    """None if these shapes need another program."""
    if any(type(own) is int and own != given for own, given in _lengths(program, shapes)):
        return None
    values = values_for(program, shapes)
    return values if values is not None and values.fit_indices(program) else None


def _lengths(program: Program, shapes: Sequence[Sequence[int]]) -> Iterator[tuple[int | str, int]]:
    """Each length of each input, as the program has it and as the call does."""
    for number, shape in zip(program.inputs, shapes):
        yield from zip(program.buffers[number].shape, shape)


def _shapes_of(program: Program) -> str:
    shapes = (program.buffers[number].shape for number in program.inputs)
    return ", ".join(f"({', '.join(str(x) if type(x) is int else '?' for x in shape)})" for shape in shapes)
