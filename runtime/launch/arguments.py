"""A program's kernels on a device, with their arguments set. Only what has changed is set again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from itertools import compress
from operator import is_not
from struct import Struct
from typing import Any, TypeAlias

import numpy as np
import pyopencl as cl

from axfuse.codegen import program as kinds
from axfuse.codegen.program import Launch, Program, Quantity
from axfuse.runtime.build.entry_points import kernel_in
from axfuse.runtime.device.devices import Device
from axfuse.runtime.launch.quantities import Values

_AS_BYTES = {kinds.INT: Struct("i").pack, kinds.UNSIGNED: Struct("I").pack, kinds.LONG: Struct("q").pack}
_set_bytes = cl.Kernel._set_arg_buf  # pyopencl's set_arg first tries other types, which takes 20 µs

Memory: TypeAlias = "cl.Buffer | cl.SVM[Any]"  # the latter is an array of the host's, by its address
_Uses = list[tuple[cl.Kernel, int]]  # kernels, each with the position of a parameter
_ScalarUse = tuple[cl.Kernel, int, Callable[[int], bytes]]


@cache
def _item_size(dtype: str) -> int:
    return np.dtype(dtype).itemsize


class BoundLaunch:
    """One step's own kernel object."""

    __slots__ = ("group_size", "kernel", "launch", "work_items")

    def __init__(self, launch: Launch, kernel: cl.Kernel, group_size: int) -> None:
        self.launch, self.kernel, self.group_size = launch, kernel, (group_size,)
        self.work_items = (launch.work_items,) if isinstance(launch.work_items, int) else (0,)


class Arguments:
    def __init__(self, program: Program, binaries: Mapping[str, cl.Program], device: Device) -> None:
        self._program, self._binaries, self._device = program, binaries, device
        self._pointers: dict[int, _Uses] = defaultdict(list)
        self._starts: dict[int, _Uses] = defaultdict(list)
        self._scalars: dict[Quantity, list[_ScalarUse]] = defaultdict(list)
        self._numbers: dict[Quantity, int | None] = {}  # that those are set to
        self._resized: list[BoundLaunch] = []  # those whose number of work-items is a scalar
        self._bound: dict[int, Any] = {}
        self._offsets: dict[int, int] = {}
        self.changes = 0  # goes up before any argument changes

    def add(self, launch: Launch) -> BoundLaunch:
        code = self._program.kernels[launch.kernel]
        kernel = kernel_in(self._binaries[code.name], code, self._device)
        for position, (kind, argument) in enumerate(zip(code.parameters, launch.arguments)):
            if kind == kinds.WRITTEN and self._program.buffers[argument].role == kinds.UNUSED:
                kernel._set_arg_null(position)  # pyopencl 2024 takes no None
            elif kind in (kinds.READ, kinds.WRITTEN):
                self._pointers[argument].append((kernel, position))
            elif kind == kinds.START:
                self._starts[argument].append((kernel, position))
            elif isinstance(argument, str):
                self._scalars[argument].append((kernel, position, _AS_BYTES[kind]))
            else:
                _set_bytes(kernel, position, _AS_BYTES[kind](argument))
        bound = BoundLaunch(launch, kernel, code.group_size)
        self._resized += [bound] * isinstance(launch.work_items, str)
        return bound

    def uses(self, buffer: int) -> bool:
        return buffer in self._pointers

    def takes_start(self, buffer: int) -> bool:
        return buffer in self._starts

    def memory(self, buffer: int) -> tuple[cl.Buffer, int]:
        """Where a buffer of the program is: in which of the device's, and from which byte."""
        return self._bound[buffer], self._offsets[buffer]

    def bind(self, buffer: int, memory: Memory, offset: int = 0) -> None:
        if self._offsets.get(buffer) != offset:
            self.changes += 1
            self._offsets.pop(buffer, None)  # in case Ctrl-C arrives halfway
            if buffer in self._starts:
                start = _AS_BYTES[kinds.LONG](offset // _item_size(self._program.buffers[buffer].dtype))
                for kernel, position in self._starts[buffer]:
                    _set_bytes(kernel, position, start)
            self._offsets[buffer] = offset
        if self._bound.get(buffer) is not memory:
            self.changes += 1
            self._bound.pop(buffer, None)
            for kernel, position in self._pointers.get(buffer, ()):
                kernel.set_arg(position, memory)
            self._bound[buffer] = memory

    def bind_each(self, buffers: Sequence[int], memories: Sequence[cl.Buffer]) -> None:
        """Each from its start. This is quick where few have changed."""
        changed = map(is_not, map(self._bound.get, buffers), memories)
        for buffer, memory in compress(zip(buffers, memories), changed):
            self.bind(buffer, memory)

    def release(self, buffer: int) -> None:
        """Stop holding its memory. It is bound again before its next use."""
        self._bound.pop(buffer, None)

    def set_scalars(self, values: Values) -> None:
        """Those that `values` has."""
        self._set(self._scalars, values)
        for bound in self._resized:
            bound.work_items = (values.get(bound.launch.work_items, 0),)

    def setter_of(self, names: Collection[Quantity]) -> Callable[[Values], None]:
        """For a few scalars that change often."""
        return partial(self._set, {name: uses for name, uses in self._scalars.items() if name in names})

    def _set(self, scalars: Mapping[Quantity, Sequence[_ScalarUse]], values: Values) -> None:
        self.changes += 1
        numbers = self._numbers
        for name, uses in scalars.items():
            if (number := values.get(name)) is not None and number != numbers.get(name):
                numbers[name] = None  # in case Ctrl-C arrives halfway
                for kernel, position, as_bytes in uses:
                    _set_bytes(kernel, position, as_bytes(number))
                numbers[name] = number

    def of(self, launch: Launch) -> list[Any]:
        """Its present arguments, each a buffer or a number. An address is a number, and a null pointer is 0."""
        found: list[Any] = []
        for kind, argument in zip(self._program.kernels[launch.kernel].parameters, launch.arguments):
            if kind == kinds.START:
                found.append(self._offsets[argument] // _item_size(self._program.buffers[argument].dtype))
            elif kind in (kinds.READ, kinds.WRITTEN):
                memory = self._bound.get(argument, 0)
                found.append(getattr(memory, "svm_ptr", memory))
            else:
                found.append(self._numbers.get(argument, argument))
        return found
