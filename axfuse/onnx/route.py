"""A route: the programs that answer one kind of call, and the values on which they were specialised."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from axfuse.codegen.program import PREPARED, RESULT
from axfuse.graph.errors import AxisError
from axfuse.graph.size_classes import Given
from axfuse.onnx.resident import call_resident
from axfuse.runtime.launch.quantities import Shapes, Values
from axfuse.runtime.launch.runnable import Runnable


class Answered(NamedTuple):
    outputs: list[Any]
    sole: Runnable | None = None  # the program, if it gave them by itself
    lengths: Sequence[Given] = ()  # that it was made for, if other shapes may share it


@dataclass(eq=False)
class Draws:
    """The random state, as the one variable that a model's programs have."""

    values: Any = field(default_factory=lambda: np.zeros(2, np.uint32))
    version: int = 0


@dataclass(eq=False)
class Request:
    """One call."""

    arrays: Sequence[np.ndarray]
    shapes: Shapes
    draws: Draws
    seed: int
    number: int  # of the calls before it
    resident: bool = False  # whether the arrays may lie on the device, and the results stay there
    probed: dict[tuple[bytes, ...], np.ndarray] = field(default_factory=dict)  # by the values of the earlier probes

    def build(self, runnable: Runnable) -> None:
        runnable.build(self._values(runnable))

    def run(self, runnable: Runnable) -> list[Any]:
        values = self._values(runnable)
        call = call_resident if self.resident else Runnable.call
        if self.draws not in runnable.leaves:
            return call(runnable, self.arrays, values)
        runnable.build(values)
        with runnable.device.lock:  # every program of one call sees the same draws
            generator = np.random.Generator(np.random.PCG64(self.seed).advance(self.number))
            self.draws.values = generator.integers(2**32, size=2, dtype=np.uint32)
            self.draws.version += 1
            return call(runnable, self.arrays, values)

    def probe(self, source: Runnable | int, earlier: tuple[bytes, ...]) -> np.ndarray:
        """Routes that agree so far ask for the same value next, so it is computed once."""
        if earlier not in self.probed:
            self.probed[earlier] = np.asarray(self.arrays[source] if isinstance(source, int) else self.run(source)[0])
        return self.probed[earlier]

    def _values(self, runnable: Runnable) -> Values:
        values = runnable.values_for(self.shapes)
        assert values is not None
        if not values.fit_indices(runnable.program):
            raise AxisError("these lengths need a program of their own.")
        return values


class Probe(NamedTuple):
    """A value that decides a branch, a trip count or the like, and that the inputs decide in turn."""

    source: Runnable | int  # a program that computes it, or the number of the array that it is
    value: bytes


@dataclass(eq=False)
class Route:
    probes: Sequence[Probe] = ()
    last: Runnable | None = None  # without it or `stepped`, these calls need programs for their exact shapes
    layout: Sequence[int | bool | str] = ()  # for each output: a sequence's length, whether it is there, or a tiny type
    stepped: int | None = None  # the number of a node at which the host has to take over
    lengths: Sequence[Given] = ()  # of its class, if it is general

    @property
    def runnables(self) -> list[Runnable]:
        return [each for each in (*(probe.source for probe in self.probes), self.last) if isinstance(each, Runnable)]

    @property
    def own_bytes(self) -> int:
        buffers = (buffer for each in self.runnables for buffer in each.program.buffers)
        return sum(each.size for each in buffers if each.role in (PREPARED, RESULT) and isinstance(each.size, int))

    @cached_property
    def sole(self) -> Runnable | None:
        """Its program, if a call needs no more than that: no probe, no random state, and only plain outputs."""
        plain = not self.probes and all(kind is True for kind in self.layout)
        return self.last if plain and self.last and not any(type(x) is Draws for x in self.last.leaves) else None

    def serving(self, request: Request) -> Route | None:
        """Itself, if it serves the call."""
        if self.last is not None and self.last.values_for(request.shapes) is None:
            return None
        earlier: tuple[bytes, ...] = ()
        for source, value in self.probes:
            if request.probe(source, earlier).tobytes() != value:
                return None
            earlier += (value,)
        return self

    def outputs(self, request: Request) -> list[Any]:
        assert self.last is not None
        results = iter(request.run(self.last))

        def output(kind: int | bool | str) -> Any:
            if isinstance(kind, str):
                return next(results).view(np.dtype(kind))
            return (next(results) if kind else None) if isinstance(kind, bool) else [next(results) for _ in range(kind)]

        return [next(results) if kind is True else output(kind) for kind in self.layout]
