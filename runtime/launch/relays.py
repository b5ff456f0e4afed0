"""On a CPU, brief launches that follow each other become one launch of a relay: see build/relay_kernel.py."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from axfuse.codegen.program import (
    LONG,
    PREPARED,
    READ,
    START,
    TEMPORARY,
    WRITTEN,
    ZEROS,
    Buffer,
    Kernel,
    Launch,
    Loop,
    Program,
    Step,
)
from axfuse.passes.target import Target
from axfuse.runtime.build.relay_kernel import counter_bytes, relay_kernel

_MOST_SOURCE = 120_000  # characters in one relay, so that a large program is still built by several processes
_MOST = {WRITTEN: 76, START: 16, LONG: 32}  # with four more, they fit the 128 parameters that every device takes


def with_relays(program: Program, target: Target) -> Program:
    return _Relayer(program, target.units).relayed() if "slow_launches" in target.quirks else program


@dataclass(eq=False)
class _Relay:
    kernels: list[int] = field(default_factory=list)
    runs: list[_Run] = field(default_factory=list)


@dataclass(eq=False)
class _Run:
    """Launches that become one, with the arguments of each kind that it needs, by what they stand for."""

    relay: _Relay
    launches: list[Launch] = field(default_factory=list)
    given: dict[str, dict[Hashable, Any]] = field(default_factory=lambda: {kind: {} for kind in _MOST})


class _Relayer:
    def __init__(self, program: Program, units: int) -> None:
        self._program, self._units = program, units
        self._relays: list[_Relay] = []
        self._kernels: dict[Kernel, int] = {}
        self._launches: dict[_Run, Launch] = {}

    def relayed(self) -> Program:
        program = self._program
        steps, commit = self._in_runs(program.steps), self._in_runs(program.commit)
        for relay in self._relays:
            if any(len(run.launches) > 1 for run in relay.runs):
                self._write(relay)
        if not self._launches:
            return program
        size = counter_bytes(self._units)
        buffers = [*program.buffers, Buffer(ZEROS, "uint8", [size], size, "counters", ["byte"], 0)]
        setup, steps, commit = map(self._final, (program.setup, steps, commit))
        return program._replace(buffers=buffers, kernels=list(self._kernels), setup=setup, steps=steps, commit=commit)

    def _in_runs(self, steps: Sequence[Step]) -> list[Any]:
        found: list[Any] = []
        for step in steps:
            if isinstance(step, Loop):
                found.append(step._replace(steps=self._in_runs(step.steps)))
            elif not isinstance(step, Launch) or not step.brief or not self._program.kernels[step.kernel].lone_items:
                found.append(step)
            else:
                run, latest = _Run(self._relay_for(step.kernel)), found[-1] if found else None
                if not (isinstance(latest, _Run) and latest.relay is run.relay and self._joins(latest, step)):
                    found.append(run if self._joins(run, step) else step)
                    run.relay.runs += [run] * bool(run.launches)
        return found

    def _relay_for(self, kernel: int) -> _Relay:
        for relay in self._relays:
            if kernel in relay.kernels:
                return relay
        held = [*self._relays[-1].kernels, kernel] if self._relays else []
        if not held or sum(len(self._program.kernels[each].source) for each in held) > _MOST_SOURCE:
            self._relays.append(_Relay())
        self._relays[-1].kernels.append(kernel)
        return self._relays[-1]

    def _joins(self, run: _Run, launch: Launch) -> bool:
        """Adds it to the run, if there are parameters enough."""
        given = {kind: dict(own) for kind, own in run.given.items()}
        for kind, meaning, argument in self._operands(launch):
            if kind:
                given[kind].setdefault(meaning, argument)
        if fits := all(len(given[kind]) <= most for kind, most in _MOST.items()):
            run.given = given
            run.launches.append(launch)
        return fits

    def _operands(self, launch: Launch) -> Iterator[tuple[str, Hashable, Any]]:
        """Of the work-items and each argument: the kind of parameter that brings it, or none for a fixed number."""
        kinds = LONG + self._program.kernels[launch.kernel].parameters
        arguments: list[Any] = [launch.work_items, *launch.arguments]
        for kind, argument in zip(kinds, arguments):
            if kind not in (READ, WRITTEN, START):
                yield LONG * isinstance(argument, str), argument, argument
                continue
            buffer = self._program.buffers[argument]
            if kind != START:  # the temporaries of one slot share a pointer
                yield WRITTEN, (TEMPORARY, buffer.place) if buffer.role == TEMPORARY else argument, argument
            elif buffer.role in (TEMPORARY, PREPARED):
                yield "", None, buffer.offset // np.dtype(buffer.dtype).itemsize
            else:
                yield START, argument, argument

    def _write(self, relay: _Relay) -> None:
        counts = {kind: max(len(run.given[kind]) for run in relay.runs) for kind in _MOST}
        script: list[int] = []
        ranges = []
        for run in relay.runs:
            start = len(script)
            script += self._script(run, first_long=counts[START])
            ranges.append((start, len(script)))
        kernel = relay_kernel([self._program.kernels[number] for number in relay.kernels], script, *counts.values())
        counters = len(self._program.buffers)
        for run, (start, end) in zip(relay.runs, ranges):
            arguments: list[Any] = []
            for kind, own in run.given.items():
                arguments += [*own.values(), *[0 if kind == LONG else counters] * (counts[kind] - len(own))]
            items = [self._units if isinstance(each.work_items, str) else each.work_items for each in run.launches]
            threads = min(max(items), self._units)
            self._launches[run] = Launch(self._number(kernel), threads, [*arguments, counters, start, end, threads])

    def _script(self, run: _Run, first_long: int) -> Iterator[int]:
        places = {kind: {meaning: place for place, meaning in enumerate(own)} for kind, own in run.given.items()}
        for launch in run.launches:
            yield from (len(launch.arguments) + 3, run.relay.kernels.index(launch.kernel))
            for kind, meaning, argument in self._operands(launch):
                if not kind:
                    yield 2 * argument
                elif kind == WRITTEN:
                    yield places[kind][meaning]
                else:
                    yield 2 * (places[kind][meaning] + first_long * (kind == LONG)) + 1

    def _number(self, kernel: Kernel) -> int:
        return self._kernels.setdefault(kernel, len(self._kernels))

    def _final(self, steps: Sequence[Any]) -> list[Any]:
        """With the kernels that are still launched numbered afresh."""
        found: list[Any] = []
        for step in steps:
            if isinstance(step, _Run):
                found += [self._launches[step]] if step in self._launches else self._final(step.launches)
            elif isinstance(step, Launch):
                found.append(step._replace(kernel=self._number(self._program.kernels[step.kernel])))
            else:
                found.append(step._replace(steps=self._final(step.steps)) if isinstance(step, Loop) else step)
        return found
