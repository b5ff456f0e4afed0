"""The executor: a computation, and the programs that have been compiled for its calls."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from axfuse.graph.binding import bind_graph
from axfuse.graph.computation import Computation
from axfuse.graph.dtypes import convert
from axfuse.graph.errors import DeviceError, Error
from axfuse.graph.lengths import Unknown
from axfuse.graph.size_classes import Given, class_key, classed
from axfuse.graph.tensor import METHODS
from axfuse.passes.context import Context
from axfuse.runtime import fallbacks, tuning
from axfuse.runtime.compiler import Compiler
from axfuse.runtime.device.devices import Device, check_process
from axfuse.runtime.device.heap import return_freed_memory
from axfuse.runtime.diagnostics import debugging, profiling
from axfuse.runtime.launch import device_arrays
from axfuse.runtime.launch.early_upload import with_early_upload
from axfuse.runtime.launch.quantities import Shapes
from axfuse.runtime.launch.replay import Replay
from axfuse.runtime.launch.runnable import Runnable
from axfuse.runtime.plan import Plan
from axfuse.runtime.recent import Recent

_MOST_PROGRAMS = 32

T = TypeVar("T")
Lengths = Mapping[Unknown, Given]


class Settings(NamedTuple):
    context: Context
    disabled: frozenset[str]
    debug: str | None = None
    tune: float = 0
    specialize: bool = False


class Compiled:
    """A program, and its plan for the latest shapes that it served."""

    def __init__(self, compiler: Compiler, runnable: Runnable) -> None:
        self.compiler, self.runnable = compiler, runnable
        self._plan: Plan | None = None

    def plan_for(self, shapes: Shapes) -> Plan | None:
        if (values := self.runnable.values_for(shapes)) is None:
            return None
        if (plan := self._plan) is None or plan.values is not values:
            values.require(self.runnable.program.checks)
            plan = self._plan = Plan(self.compiler, self.runnable, values)
        return plan


class Executor:
    """Made by `executor`. Threads may share one; their calls take turns."""

    shard: str | None = None

    def __init__(self, computation: Computation, device: Device, settings: Settings) -> None:
        self.device, self.compilations = device, 0
        self._computation, self._stepping = computation, debugging.replay_type(settings.debug)
        context = replace(settings.context, tiles=tuning.stored_tiles(device, settings.context))
        self._settings = settings._replace(context=context)
        self._compiled: Recent[Compiled] = Recent(lambda entries: len(entries) > _MOST_PROGRAMS)
        self._latest: tuple[Shapes, Plan] | None = None
        self._unchecked: set[Replay] = set()  # whose enqueued calls may have met a bad index
        if all(None not in node.shape for node in computation.inputs):
            self.plan_for(*(node.shape for node in computation.inputs))

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """NumPy arrays in, by position or by name, and new NumPy arrays out."""
        given = with_early_upload(self._converted(arrays, named), self.device)
        plan = self._plan_for(tuple([array.shape for array in given]))
        if self._unchecked:
            self._check_enqueued()
        try:
            return self._computation.packed(plan.runnable.call(given, plan.values))
        except fallbacks.RECOVERABLE as error:
            self._ask_for_less(error, plan)
        return self(*arrays, **named)

    def enqueue(self, /, *arrays: Any, out: Any = None, **named: Any) -> Any:
        """`pyopencl.array.Array`s in and out, on the device's queue, with no wait and no copy to the host.

        `out` gives the array, or the list of arrays, to write to, and may name an input. An index out of range reads
        as zero, and is reported by the next `finish` or ordinary call.
        """
        given, targets = self._on_device(arrays, named, out)
        start = partial(device_arrays.enqueue, arrays=given, out=targets)
        return self._computation.packed(self._enqueue(tuple([array.shape for array in given]), start))

    def _enqueue(self, shapes: Shapes, start: Callable[[Replay], T]) -> T:
        plan = self._plan_for(shapes)
        try:
            return plan.runnable.enqueue(start, plan.values, self._unchecked)
        except fallbacks.RECOVERABLE as error:
            self._ask_for_less(error, plan)
        return self._enqueue(shapes, start)

    def finish(self) -> None:
        """Wait for what `enqueue` started, and raise if it met an index out of range."""
        check_process()
        with self.device.lock:
            self.device.queue.finish()
            self._check_enqueued()

    def profile(self, /, *arrays: Any, repeats: int = 10, **named: Any) -> profiling.Profile:
        """Time each kernel of a call on these NumPy arrays. No variable changes."""
        given = self._converted(arrays, named)
        return profiling.profile(self.plan_for(*given).compiler, given, self.device, repeats)

    @property
    def plan(self) -> Plan:
        """The plan, if no input has an unknown length."""
        inputs = self._computation.inputs
        if any(None in node.shape for node in inputs):
            raise Error("some input lengths are bound at each call, so ask for plan_for(*shapes).")
        return self.plan_for(*(node.shape for node in inputs))

    def plan_for(self, *shapes: Any) -> Plan:
        """The plan for inputs of these shapes."""
        return self._plan_for(tuple(tuple(map(int, getattr(shape, "shape", shape))) for shape in shapes))

    def save(
        self,
        path: str | os.PathLike[str],
        lengths: Mapping[str, int | Sequence[int]] | None = None,
        binaries: bool = True,
    ) -> None:
        """Write a file for `load`, with a program for each size class and the variables' present values.

        `lengths` gives values for open lengths by their axes' names, so that only the classes of those are compiled.
        `binaries` adds what the driver built, which spares the same device and driver from building it again.
        """
        METHODS["save"](self, path, lengths, binaries)

    def close(self) -> None:
        """Free the programs' device memory. Variables keep theirs, and a later call compiles again."""
        with self.device.lock:
            self._latest = None
            self._compiled.clear()
            self._unchecked.clear()
        return_freed_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _build_ahead(self) -> None:
        """Let the driver build the latest plan while the caller goes on. The first call meets any error again."""
        if self._latest is not None:
            self._latest[1].runnable.build_ahead(self._latest[1].values)

    def _converted(self, arrays: Sequence[Any], named: Mapping[str, Any]) -> list[np.ndarray]:
        computation = self._computation
        given = zip(computation.arrange(arrays, named), computation.inputs, computation.labels)
        return [convert(data, node.dtype, label) for data, node, label in given]

    def _on_device(self, arrays: Sequence[Any], named: Mapping[str, Any], out: Any) -> tuple[Sequence[Any], list[Any]]:
        """The checked arguments of `enqueue`: an array for each input, and one or None for each output."""
        computation, count = self._computation, len(self._computation.outputs)
        given = computation.arrange(arrays, named)
        for array, node, label in zip(given, computation.inputs, computation.labels):
            device_arrays.check_array(array, node.dtype, label, self.device)
        targets = [None] * count if out is None else computation.unpacked(out)
        if len(targets) != count:
            raise Error(f"there are {count} outputs, but out= has {len(targets)} arrays.")
        return given, targets

    def _plan_for(self, shapes: Shapes) -> Plan:
        latest = self._latest
        if latest is None or latest[0] != shapes:
            plan = self._found(self._class_of(shapes), shapes)
            if not plan.values.fit_indices(plan.program):
                plan = self._found(self._computation.lengths(shapes), shapes)
            latest = self._latest = shapes, plan
        return latest[1]

    def _found(self, lengths: Lengths, shapes: Shapes) -> Plan:
        key, make = class_key(lengths.values()), partial(self._counted, lengths, shapes)
        return self._compiled.find(key, lambda each: each.plan_for(shapes), make)

    def _class_of(self, shapes: Shapes) -> Lengths:
        """The call's lengths, with typical values for those that stay open."""
        lengths = self._computation.lengths(shapes)
        return lengths if self._settings.specialize else self._classed(lengths)

    def _classed(self, lengths: Lengths) -> Lengths:
        wide = self.device.target.is_wide and self.shard is None  # ranks compile together, whatever their devices
        return dict(zip(lengths, classed(list(lengths.values()), wide)))

    def _counted(self, lengths: Lengths, shapes: Shapes) -> Compiled:
        compiled = self._compile(lengths, shapes)
        self.compilations += 1
        return compiled

    def _compile(self, lengths: Lengths, shapes: Shapes) -> Compiled:
        if self._settings.tune:
            self._search(shapes, self._settings.tune)
        compiler = self._compiler(lengths, {})
        if self._stepping is None:
            return Compiled(compiler, compiler.cached_runnable(self.device))
        return Compiled(compiler, compiler.runnable(self.device, partial(self._stepping, compiler.assembly)))

    def _compiler(self, lengths: Lengths, tiles: Mapping[str, Any]) -> Compiler:
        computation, settings = self._computation, self._settings
        context = replace(settings.context, tiles={**settings.context.tiles, **tiles})
        graph = bind_graph(computation.roots, computation.inputs, lengths)
        return Compiler(graph, context, settings.disabled)

    def _search(self, shapes: Shapes, seconds: float) -> dict[str, list[tuning.Trial]]:
        with self.device.lock:
            lengths = self._class_of(shapes)
            trials = tuning.search(partial(self._compiler, lengths), shapes, self.device, seconds)
            tiles = {name: best.tile for name, best in tuning.winners(trials).items()}
            context = self._settings.context
            tuning.store_tiles(tiles, self.device, context)
            self._settings = self._settings._replace(context=replace(context, tiles={**context.tiles, **tiles}))
            self._latest = None
            self._compiled.drop(class_key(lengths.values()))
        return trials

    def _ask_for_less(self, error: DeviceError, plan: Plan) -> None:
        context, tried = plan.compiler.context, frozenset(plan.compiler.disabled)
        max_group, disabled = fallbacks.Concessions(context.target.max_group, tried).after(error)
        if max_group < context.target.max_group:
            context = replace(context, target=replace(context.target, max_group=max_group), tiles={})
        with self.device.lock:
            self._settings = self._settings._replace(context=context, disabled=disabled)
            self._latest = None
            self._compiled.clear()

    def _check_enqueued(self) -> None:
        check_process()
        with self.device.lock:
            while self._unchecked:
                self._unchecked.pop().check_indices()
