"""Checks that every number, size and offset in a bundle is in range, before anything uses one.

What the kernels do with their buffers cannot be checked. They are code.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence, Sized
from typing import Any

import numpy as np

from axfuse._saved.bundle import Bundle, SavedVariable, Variant
from axfuse._saved.needs import processor_feature
from axfuse._saved.tensor_file import Damaged
from axfuse.codegen import program as kinds
from axfuse.codegen.program import Buffer, Check, Kernel, Launch, Loop, Measure, Program, Scalar, Step
from axfuse.graph.dtypes import BY_NAME
from axfuse.graph.length_operations import OPERATIONS

_BUFFER_KINDS = kinds.READ + kinds.WRITTEN + kinds.START
_RANGES = {kinds.INT: range(-(2**31), 2**31), kinds.UNSIGNED: range(2**32), kinds.LONG: range(-(2**63), 2**63)}
_OTHER_ROLES = (kinds.INPUT, kinds.RESULT, kinds.ZEROS, kinds.PREPARED, kinds.ALIAS, kinds.FAULTS, kinds.UNUSED)


def validate(bundle: Bundle) -> None:
    for program in bundle.programs:
        _Validator(program, bundle).run()
    for variant in bundle.variants:
        _validate_variant(variant, bundle)
    needs = bundle.needs
    _require(bool(bundle.variants), "it has no program")
    _require(len(bundle.structure.paths()) == len(bundle.outputs), "its outputs do not fit their structure")
    _require(all(port.dtype in BY_NAME for port in bundle.inputs), "an input has no valid type")
    _require(all(map(_is_count, (needs.group_size, needs.local_bytes, needs.arguments))), "its needs are not numbers")
    _require(type(processor_feature(needs)) is str and all(type(x) is str for x in needs.quirks), "its needs are wrong")
    _require(all(type(bundle.device[key]) is str for key in ("name", "platform", "identity")), "it names no device")
    _require(bundle.draws is None or isinstance(_item(bundle.leaves, bundle.draws), SavedVariable), "it has no draws")


def _validate_variant(variant: Variant, bundle: Bundle) -> None:
    program = _item(bundle.programs, variant.program)
    _require(len(variant.layout) == len(bundle.outputs), "a variant has the wrong number of outputs")
    counts = [(1 if np.dtype(kind).itemsize == 1 else -1) if isinstance(kind, str) else kind for kind in variant.layout]
    _require(min(counts, default=0) >= 0, "an output is of no known kind")
    _require(sum(counts) == len(program.outputs), "a program has the wrong number of outputs")
    for number, axes, below in variant.limits:
        shape = _item(bundle.inputs, number).shape
        _require(_is_count(below) and all(_is_index(axis, shape) for axis in axes), "a limit is out of range")
    for condition in variant.conditions:
        bytes.fromhex(condition.value)
        if condition.program is None:
            _item(bundle.inputs, condition.input)
        else:
            _item(_item(bundle.programs, condition.program).outputs, 0)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise Damaged(fault)


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_index(value: object, items: Sized) -> bool:
    return type(value) is int and 0 <= value < len(items)


def _item(items: Sequence[Any], number: Any) -> Any:
    if not _is_index(number, items):
        raise Damaged(f"it refers to number {number!r} in a list of {len(items)}")
    return items[number]


class _Validator:
    def __init__(self, program: Program, bundle: Bundle) -> None:
        self._program, self._bundle = program, bundle
        self._known = set(program.lengths)  # the scalars that have values so far

    def run(self) -> None:
        program = self._program
        _require(type(program) is Program and not program.messages, "it holds something other than a plain program")
        self._inputs()
        self._scalars(program.scalars)
        self._checks([*program.assumptions, *program.checks])
        self._quantities([program.reach])
        self._steps([*program.setup, *program.steps, *program.commit])
        self._sizes([*program.slots, *(lookup.length for lookup in program.lookups)])
        for buffer in program.buffers:
            self._buffer(buffer)
        for number in program.outputs:
            _require(self._role(number) in (kinds.RESULT, kinds.TEMPORARY), "an output is not a result")
        for leaf, number, _ in program.updates:
            variable, size = _item(self._bundle.leaves, leaf), _item(program.buffers, number).size
            _require(isinstance(variable, SavedVariable), "a constant is updated")
            _require(size == variable.values.nbytes, "an update does not have its variable's size")
        for lookup in program.lookups:
            _item(program.origins, lookup.origin)
        if program.lookups:
            fits = self._role(0) == kinds.FAULTS and program.buffers[0].size == 16 * len(program.lookups)
            _require(fits, "it has no room to report bad indices")

    def _inputs(self) -> None:
        program, ports = self._program, self._bundle.inputs
        _require(len(program.inputs) == len(ports), "a program has the wrong number of inputs")
        for number, port in zip(program.inputs, ports):
            buffer = _item(program.buffers, number)
            same = (
                buffer.role == kinds.INPUT and buffer.dtype == port.dtype and len(buffer.shape) == len(port.shape or ())
            )
            _require(same, "a program's input is not as it was declared")
        for number, axis in program.lengths.values():
            _item(_item(ports, number).shape, axis)

    def _role(self, number: int) -> str:
        return _item(self._program.buffers, number).role

    def _quantities(self, quantities: Iterable[Any]) -> None:
        for each in quantities:
            valid = each in self._known if type(each) is str else type(each) is int and abs(each) < 2**63
            _require(valid, "a number is out of range, or is used before it is known")

    def _sizes(self, sizes: Sequence[Any]) -> None:
        self._quantities(sizes)
        _require(all(type(size) is str or size >= 0 for size in sizes), "a size is negative")

    def _scalars(self, scalars: Iterable[Scalar]) -> None:
        for name, operation, left, right in scalars:
            _require(operation in OPERATIONS and type(name) is str, "a scalar has an unknown operation")
            self._quantities([left, right])
            self._known.add(name)

    def _checks(self, checks: Iterable[Check]) -> None:
        for check in checks:
            self._quantities([check.left, check.right])
            _require(type(check.message) is str, "a check has no message")

    def _buffer(self, buffer: Buffer) -> None:
        self._sizes([*buffer.shape, buffer.size, buffer.offset])
        _item(self._program.origins, buffer.origin)
        lengths = [length for length in buffer.shape if isinstance(length, int)]
        if len(lengths) == len(buffer.shape):
            size = math.prod(lengths) * BY_NAME[buffer.dtype].itemsize
            _require(buffer.size == size, "a buffer's size does not fit its shape")
        if buffer.role == kinds.TEMPORARY:
            room = _item(self._program.slots, buffer.place)
            if isinstance(buffer.size, int) and isinstance(room, int):
                _require(buffer.offset + buffer.size <= room, "a temporary reaches past the end of its slot")
            else:
                _require(buffer.offset == 0, "a temporary of open size does not start its slot")
        elif buffer.role in (kinds.CONSTANT, kinds.VARIABLE):
            leaf = _item(self._bundle.leaves, buffer.place)
            array = leaf.values if buffer.role == kinds.VARIABLE else leaf.array
            _require(buffer.size == array.nbytes, "a weight does not have its buffer's size")
        else:
            _require(buffer.role in _OTHER_ROLES, "a buffer has an unknown role")

    def _steps(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if type(step) is Launch:
                self._launch(step, _item(self._program.kernels, step.kernel))
            elif type(step) is Loop:
                self._loop(step)
            elif type(step) is Measure:
                for number in step.lengths.values():
                    _require(not _item(self._program.buffers, number).shape, "a measured length has axes")
                self._known.update(step.lengths)
                self._scalars(step.scalars)
                self._checks(step.checks)
            else:
                raise Damaged("it has an unknown kind of step")

    def _launch(self, launch: Launch, kernel: Kernel) -> None:
        _require(type(kernel.source) is str and kernel.name.isidentifier(), "a kernel has no name or no source")
        _require(_is_count(kernel.group_size) and kernel.group_size > 0, "a kernel has no valid group size")
        _require(len(launch.arguments) == len(kernel.parameters), "a launch has the wrong number of arguments")
        self._sizes([launch.work_items])
        for kind, argument in zip(kernel.parameters, launch.arguments):
            if kind in _BUFFER_KINDS:
                _require(self._role(argument) != kinds.CONSTANT or kind != kinds.WRITTEN, "a constant is written")
            else:
                self._quantities([argument])
                _require(kind in _RANGES, "a kernel has an unknown kind of parameter")
                _require(type(argument) is str or argument in _RANGES[kind], "an argument does not fit its type")

    def _loop(self, loop: Loop) -> None:
        self._quantities([] if loop.limit is None else [loop.limit])
        _require(bool(loop.carries) if loop.guarded else loop.limit is not None, "a loop has no end")
        for first, halves, current, following in loop.carries:
            size, room = (_item(self._program.buffers, number).size for number in (first, halves))
            stays = room == 0 and self._program.buffers[first].place == self._program.buffers[halves].place
            _require(stays or isinstance(size, str) or isinstance(room, str) or 2 * size <= room, "a carry has no room")
            _require(all(self._role(x) == kinds.ALIAS for x in (*current, following)), "a carry is not an alias")
        for whole, row in loop.stacks:
            room, size = (_item(self._program.buffers, number).size for number in (whole, row))
            if isinstance(loop.limit, int) and isinstance(size, int) and isinstance(room, int):
                _require(loop.limit * size <= room, "a loop's results have no room")
        self._known.add(loop.trip)
        self._scalars(loop.scalars)
        self._steps(loop.steps)
