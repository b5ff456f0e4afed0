"""`af.load`, and what it gives. Nothing here imports the compiler."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from axfuse._saved.bundle import SavedVariable, Variant
from axfuse._saved.manifest import Source, write_bundle
from axfuse._saved.programs import Programs
from axfuse.graph.arguments import arranged
from axfuse.graph.dtypes import as_dtype, convert
from axfuse.graph.errors import Error
from axfuse.runtime.device.devices import Device, check_process
from axfuse.runtime.launch.early_upload import with_early_upload
from axfuse.runtime.launch.quantities import Shapes, Values
from axfuse.runtime.launch.replay import Replay
from axfuse.runtime.launch.runnable import Runnable


def load(path: Source, device: Device | str | int | None = None) -> LoadedProgram:
    """The program that `f.save` or `axfuse compile` wrote. It is called as `f` was.

    A saved program holds code, so load only files that you trust. By default it runs on the best device that can.
    """
    return LoadedProgram(Programs(path, device))


class LoadedProgram:
    """Made by `load`. `variables` has those that a call updates, by name. Threads may share one."""

    def __init__(self, programs: Programs) -> None:
        self._programs, self._bundle, self.device = programs, programs.bundle, programs.device
        bundle = self._bundle
        self._names, self._labels = [port.name for port in bundle.inputs], bundle.labels
        self._dtypes = [as_dtype(port.dtype) for port in bundle.inputs]
        self._draws: Any = None if bundle.draws is None else bundle.leaves[bundle.draws]
        self._calls = itertools.count()
        self._unchecked: set[Replay] = set()  # whose enqueued calls may have met a bad index
        self.variables = {x.name: x for x in bundle.leaves if isinstance(x, SavedVariable) and x is not self._draws}

    @property
    def compilations(self) -> int:
        """How many of the file's programs have been used so far."""
        return self._programs.loaded

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """NumPy arrays in, by position or by name, and new NumPy arrays out."""
        given = list(map(convert, arranged(self._names, self._labels, arrays, named), self._dtypes, self._labels))
        if self._unchecked:
            self.finish()
        if self._draws is None:
            return self._call(given)
        with self.device.lock:
            self._draw()
            return self._call(given)

    def enqueue(self, /, *arrays: Any, out: Any = None, **named: Any) -> Any:
        """`pyopencl.array.Array`s in and out, on the device's queue, as with an executor."""
        from axfuse.runtime.launch import device_arrays  # pyopencl's arrays are slow to import

        given = arranged(self._names, self._labels, arrays, named)
        for array, dtype, label in zip(given, self._dtypes, self._labels):
            device_arrays.check_array(array, dtype, label, self.device)
        check_process()
        with self.device.lock:
            if self._draws is not None:
                self._draw()
            variant, runnable, values = self._chosen(given, on_host=False)
            count = len(runnable.program.outputs)
            targets = [None] * count if out is None else self._bundle.structure.flat(out, "out=")
            if len(targets) != count:
                raise Error(f"there are {count} outputs, but out= has {len(targets)} arrays.")
            start = partial(device_arrays.enqueue, arrays=given, out=targets)
            return self._packed(variant, runnable.enqueue(start, values, self._unchecked))

    def finish(self) -> None:
        """Wait for what `enqueue` started, and raise if it met an index out of range."""
        check_process()
        with self.device.lock:
            self.device.queue.finish()
            while self._unchecked:
                self._unchecked.pop().check_indices()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the program again, with the present values of its variables."""
        with self.device.lock:
            write_bundle(self._bundle, path)

    def close(self) -> None:
        """Free the programs' device memory. Variables keep theirs, and a later call loads them again."""
        with self.device.lock:
            self._programs.close()
            self._unchecked.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<loaded program {self._programs.label} of ({', '.join(self._labels)})>"

    def _call(self, arrays: Sequence[np.ndarray]) -> Any:
        arrays = with_early_upload(arrays, self.device)
        variant, runnable, values = self._chosen(arrays, on_host=True)
        return self._packed(variant, runnable.call(arrays, values))

    def _chosen(self, arrays: Sequence[Any], on_host: bool) -> tuple[Variant, Runnable, Values]:
        shapes = tuple([array.shape for array in arrays])

        def probe(source: Runnable | int, earlier: object) -> np.ndarray:
            known = arrays if on_host else [array.get() for array in arrays]
            return known[source] if isinstance(source, int) else source.call(known, _values(source, shapes))[0]

        variant, runnable = self._programs.choose(shapes, probe)
        return variant, runnable, _values(runnable, shapes)

    def _packed(self, variant: Variant, results: Sequence[Any]) -> Any:
        return self._bundle.structure.rebuild(_laid_out(variant.layout, results))

    def _draw(self) -> None:
        """As a session with the seed 0 does."""
        generator = np.random.Generator(np.random.PCG64(0).advance(next(self._calls)))
        self._draws.assign(generator.integers(2**32, size=2, dtype=np.uint32))


def _laid_out(layout: Sequence[int | bool | str], results: Sequence[Any]) -> list[Any]:
    remaining = iter(results)

    def output(kind: int | bool | str) -> Any:
        if isinstance(kind, str):
            return next(remaining).view(np.dtype(kind))
        return None if kind is False else list(itertools.islice(remaining, kind))

    return [next(remaining) if kind is True else output(kind) for kind in layout]


def _values(runnable: Runnable, shapes: Shapes) -> Values:
    values = runnable.values_for(shapes)
    assert values is not None
    return values
