"""What a saved file holds: a few programs over one list of weights, and which of them answers which call."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from axfuse.codegen.program import Program
from axfuse.graph.dtypes import convert
from axfuse.graph.errors import AxisError
from axfuse.graph.size_classes import Limit
from axfuse.graph.trees import Structure
from axfuse.runtime.device.memory import Fixed
from axfuse.runtime.launch.quantities import Shapes


class Port(NamedTuple):
    """An input or an output, as it was declared."""

    name: str | None
    dtype: str | None
    shape: Sequence[int | str | None] | None  # an open length may have a name
    onnx_type: str | None = None


def unique_names(ports: Sequence[Port], stem: str) -> list[str]:
    """Those that have no name of their own are numbered."""
    names = [port.name for port in ports]
    return [name if name and names.count(name) == 1 else f"{stem}{number}" for number, name in enumerate(names)]


class Condition(NamedTuple):
    """A value on which a variant was specialised: that of an input, or the output of one of the programs."""

    input: int | None
    program: int | None
    value: str  # its bytes, in hexadecimal


class Variant(NamedTuple):
    """One way to answer a call."""

    program: int
    limits: Sequence[Limit]  # within which it is the fastest; it is right beyond them too
    conditions: Sequence[Condition] = ()
    layout: Sequence[int | bool | str] = ()  # for each output: a sequence's length, whether it is there, or a tiny type

    def prefers(self, shapes: Shapes) -> bool:
        return all(math.prod(shapes[number][axis] for axis in axes) < below for number, axes, below in self.limits)


class SavedVariable:
    """A variable that a loaded program updates."""

    def __init__(self, name: str, array: np.ndarray) -> None:
        self.name, self.shape, self.dtype = name, array.shape, array.dtype
        self.values: Any = array
        self.version = 0

    def numpy(self) -> np.ndarray:
        """A copy of the current values."""
        return self.values.copy() if isinstance(self.values, np.ndarray) else self.values.read()

    def assign(self, array: Any) -> None:
        """Replace the values with a copy of `array`, which has this variable's shape."""
        values = convert(array, self.dtype, f'variable "{self.name}"')
        if values.shape != self.shape:
            raise AxisError(f'cannot assign an array of shape {values.shape} to variable "{self.name}" {self.shape}.')
        self.values = values.copy()
        self.version += 1

    def __repr__(self) -> str:
        return f'<variable "{self.name}" {self.shape} {self.dtype}>'


class Needs(NamedTuple):
    """What the kernels ask of a device."""

    gpu_kernels: bool
    float64: bool
    group_size: int
    local_bytes: int
    arguments: int
    watchdog: bool  # whether a launch may be cut into parts
    quirks: Sequence[str]  # of the driver that they were written for
    instructions: Mapping[str, Any]  # the fields of the target on which inline assembly may rest


class Binary(NamedTuple):
    kernels: Sequence[str]
    data: np.ndarray


@dataclass
class Bundle:
    """A buffer's `place`, and an update's `leaf`, count in `leaves`."""

    inputs: Sequence[Port]
    outputs: Sequence[Port]
    structure: Structure  # of the outputs
    programs: Sequence[Program]
    variants: Sequence[Variant]  # the more special ones first
    leaves: Sequence[Fixed | SavedVariable]
    needs: Needs
    device: Mapping[str, str]  # the `name` and `platform` that it was compiled for, and the `identity` of the binaries
    binaries: Sequence[Binary] = ()
    draws: int | None = None  # the leaf that gets new random bits before each call of an ONNX model
    metadata: Mapping[str, Any] = field(default_factory=dict)  # what an ONNX model says about itself

    def binaries_of(self, program: Program) -> list[Binary]:
        """Those that hold only kernels of this program."""
        missing, found = {kernel.name for kernel in program.kernels}, []
        own = [binary for binary in self.binaries if missing.issuperset(binary.kernels)]
        for binary in sorted(own, key=lambda binary: -len(binary.kernels)):
            if not missing.isdisjoint(binary.kernels):
                found.append(binary)
                missing.difference_update(binary.kernels)
        return found

    @property
    def labels(self) -> list[str]:
        return [f'input "{port.name}"' if port.name else f"input {number}" for number, port in enumerate(self.inputs)]
