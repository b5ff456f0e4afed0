"""A bundle's programs as initialisers of the types in c/tables.h."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from axfuse._saved.bundle import Port
from axfuse.codegen.program import (
    INT_REACH,
    READ,
    START,
    VARIABLE,
    WRITTEN,
    Buffer,
    Check,
    Launch,
    Loop,
    Measure,
    Program,
    Quantity,
    Scalar,
    Step,
)

_GREATEST = 2**63 - 1
_LONGEST_TEXT = 4000  # bytes; C99 promises no longer string


class Entry(NamedTuple):
    """Where a kernel is found."""

    name: str
    build: int
    selector: int  # -1 unless the entry point is shared


def text(value: str) -> str:
    """A string literal in which nothing but plain letters, digits and punctuation stands for itself."""
    data = value.encode(errors="replace").replace(b"\0", b" ")[:_LONGEST_TEXT]
    return '"' + "".join(chr(x) if 32 <= x < 127 and chr(x) not in '"\\?' else f"\\{x:03o}" for x in data) + '"'


def record(*fields: object) -> str:
    return "{" + ", ".join(str(int(x) if isinstance(x, bool) else x) for x in fields) + "}"


def counted(kind: str, items: Iterable[object], between: str = ", ") -> str:
    """A count and a pointer."""
    texts = list(map(str, items))
    return f"{len(texts)}, (const {kind}[]){{{between.join(texts)}}}" if texts else "0, NULL"


def listed(kind: str, items: Iterable[object], between: str = ", ") -> str:
    return record(counted(kind, items, between))


def rows(kind: str, items: Iterable[object]) -> str:
    return "\n    " + listed(kind, items, ",\n        ")


def type_name(dtype: str) -> str:
    return f"AXFUSE_{dtype.upper()}"


def port_record(name: str, dtype: str, port: Port) -> str:
    lengths = [length if isinstance(length, int) else -1 for length in port.shape or ()]
    return record(text(name), type_name(dtype), "-1, NULL" if port.shape is None else counted("int64_t", lengths))


class ProgramTable:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._positions: dict[Quantity, int] = {}
        self._launches = itertools.count()

    def written(self, builds: Sequence[str], entries: Mapping[str, Entry]) -> str:
        program, at = self._program, self._at
        reach = Check(INT_REACH - 1, program.reach, "", at_least=True)
        kernels = [(entries[kernel.name], kernel) for kernel in program.kernels]
        read = {program.buffers[number].role for launch in program.setup for number in program.buffers_of(launch)}
        lookups = [record(text(x.axis), at(x.length), text(program.origins[x.origin])) for x in program.lookups]
        return record(
            rows("Buffer", map(self._buffer, program.buffers)),
            listed("int", map(at, program.slots)),
            listed("int", program.inputs),
            listed("int", program.outputs),
            rows("Update", itertools.starmap(record, program.updates)),
            rows("Length", [record(at(name), *source) for name, source in program.lengths.items()]),
            self._scalars(program.scalars),
            self._checks([*(check._replace(message="") for check in program.assumptions), reach]),
            self._checks(program.checks),
            rows("Build", builds),
            rows("Kernel", [record(text(x.name), *x[1:], text(own.parameters), own.group_size) for x, own in kernels]),
            *map(self._steps, (program.setup, program.steps, program.commit)),
            VARIABLE in read,
            rows("Lookup", lookups),
            next(self._launches),
            rows("int64_t", map(_first_value, self._positions)),
        )

    def _at(self, quantity: Quantity) -> int:
        return self._positions.setdefault(quantity, len(self._positions))

    def _buffer(self, buffer: Buffer) -> str:
        shape, size = listed("int", map(self._at, buffer.shape)), self._at(buffer.size)
        return record(buffer.role.upper(), type_name(buffer.dtype), shape, size, buffer.place, buffer.offset)

    def _scalars(self, scalars: Iterable[Scalar]) -> str:
        at = self._at
        return rows("Scalar", [record(at(x.name), x.operation.upper(), at(x.left), at(x.right)) for x in scalars])

    def _checks(self, checks: Iterable[Check]) -> str:
        at = self._at
        return rows("Check", [record(at(x.left), at(x.right), text(x.message), x.at_least) for x in checks])

    def _steps(self, steps: Iterable[Step]) -> str:
        kinds = [(type(step).__name__, self._details(step)) for step in steps]
        return rows("Step", [record(kind.upper(), f"&(const {kind}){details}") for kind, details in kinds])

    def _details(self, step: Step) -> str:
        at = self._at
        if isinstance(step, Launch):
            given = zip(self._program.kernels[step.kernel].parameters, step.arguments)
            arguments = [argument if kind in (READ, WRITTEN, START) else at(argument) for kind, argument in given]
            return record(next(self._launches), step.kernel, at(step.work_items), listed("int", arguments))
        if isinstance(step, Measure):
            lengths = listed("Measured", [record(at(name), buffer) for name, buffer in step.lengths.items()])
            return record(lengths, self._scalars(step.scalars), self._checks(step.checks))
        assert isinstance(step, Loop)
        return record(
            at(step.trip),
            at(_GREATEST if step.limit is None else step.limit),
            step.reverse,
            step.guarded,
            self._scalars(step.scalars),
            rows("Carry", [record(x.first, x.halves, listed("int", x.current), x.next) for x in step.carries]),
            rows("Stack", itertools.starmap(record, step.stacks)),
            self._steps(step.steps),
        )


def _first_value(quantity: Quantity) -> object:
    return "UNKNOWN" if isinstance(quantity, str) else max(min(quantity, _GREATEST), -_GREATEST)
