"""The executor: a computation, compiled once for each set of input shapes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyopencl as cl

from axfuse.graph.computation import Computation, Shape
from axfuse.graph.dtypes import convert
from axfuse.graph.errors import DeviceError, Error
from axfuse.graph.primitives.leaves import Variable
from axfuse.graph.tensor import Tensor
from axfuse.passes.context import Context
from axfuse.passes.pipeline import check_disabled
from axfuse.runtime import tuning
from axfuse.runtime.device import devices
from axfuse.runtime.device.devices import Device, check_process
from axfuse.runtime.diagnostics import debugging, profiling
from axfuse.runtime.launch import device_arrays
from axfuse.runtime.launch.replay import Replay, out_of_memory
from axfuse.runtime.launch.transfer import Transfer
from axfuse.runtime.plan import Plan
from axfuse.runtime.tensor_cores import proven_target

PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
CONVOLUTIONS = ("auto", "direct", "winograd")
_MOST_PLANS = 32
_OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


class _Compiled:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.transfer: Transfer | None = None  # made at the first call


class Executor:
    """Made by `executor`. Threads may share one; their calls take turns."""

    shard: str | None = None

    def __init__(
        self,
        computation: Computation,
        device: Device,
        context: Context,
        disabled: frozenset[str],
        debug: str | None,
        tune: float,
    ) -> None:
        self._replay_type, self._tune = debugging.replay_type(debug), tune
        self.device = device
        self._computation, self._disabled = computation, disabled
        self._context = replace(context, tiles=tuning.stored_tiles(device, context))
        self._compiled: dict[tuple[Shape, ...], _Compiled] = {}  # the one used last comes last
        self._unchecked: set[Replay] = set()  # whose enqueued calls may have met a bad index
        if all(None not in node.shape for node in computation.inputs):
            self.plan_for(*(node.shape for node in computation.inputs))

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """NumPy arrays in, by position or by name, and new NumPy arrays out."""
        computation, given = self._computation, self._converted(arrays, named)
        check_process()
        with self.device.lock:
            self._check_enqueued()
            transfer = self._ready(tuple([array.shape for array in given]))
            try:
                results = transfer.call(given)
            except (cl.Error, MemoryError) as error:
                raise self._failure(error, transfer.replay.plan) from None
        return results[0] if computation.single else results

    def enqueue(self, /, *arrays: Any, out: Any = None, **named: Any) -> Any:
        """`pyopencl.array.Array`s in and out, on the device's queue, with no wait and no copy to the host.

        `out` gives the array, or the list of arrays, to write to, and may name an input. An index out of range reads
        as zero, and is reported by the next `finish` or ordinary call.
        """
        computation, count = self._computation, len(self._computation.outputs)
        given = computation.arrange(arrays, named)
        for array, node, label in zip(given, computation.inputs, computation.labels):
            device_arrays.check_array(array, node, label, self.device)
        targets = [None] * count if out is None else list(out) if isinstance(out, list | tuple) else [out]
        if len(targets) != count:
            raise Error(f"there are {count} outputs, but out= has {len(targets)} arrays.")
        check_process()
        with self.device.lock:
            replay = self._ready(tuple([array.shape for array in given])).replay
            try:
                results = device_arrays.enqueue(replay, given, targets)
            except (cl.Error, MemoryError) as error:
                raise self._failure(error, replay.plan) from None
            self._unchecked.add(replay)
        return results[0] if computation.single else results

    def finish(self) -> None:
        """Wait for what `enqueue` started, and raise if it met an index out of range."""
        check_process()
        with self.device.lock:
            self.device.queue.finish()
            self._check_enqueued()

    def profile(self, /, *arrays: Any, repeats: int = 10, **named: Any) -> profiling.Profile:
        """Time each kernel of a call on these NumPy arrays. No variable changes."""
        given = self._converted(arrays, named)
        return profiling.profile(self.plan_for(*given), list(self._computation.updates), given, self.device, repeats)

    @property
    def plan(self) -> Plan:
        """The plan, if no input has an unknown length."""
        inputs = self._computation.inputs
        if any(None in node.shape for node in inputs):
            raise Error("some input lengths are bound at each call, so ask for plan_for(*shapes).")
        return self.plan_for(*(node.shape for node in inputs))

    def plan_for(self, *shapes: Any) -> Plan:
        """The plan for inputs of these shapes."""
        with self.device.lock:
            return self._compile(tuple(tuple(getattr(shape, "shape", shape)) for shape in shapes)).plan

    def close(self) -> None:
        """Free the plans' device memory. Variables keep theirs, and a later call compiles again."""
        with self.device.lock:
            self._compiled.clear()
            self._unchecked.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _converted(self, arrays: Sequence[Any], named: Mapping[str, Any]) -> list[np.ndarray]:
        computation = self._computation
        given = zip(computation.arrange(arrays, named), computation.inputs, computation.labels)
        return [convert(data, node.dtype, label) for data, node, label in given]

    def _plan(self, shapes: tuple[Shape, ...], tiles: Mapping[str, Any]) -> Plan:
        context = replace(self._context, tiles={**self._context.tiles, **tiles})
        return Plan(*self._computation.bind(shapes), context, self._disabled)

    def _search(self, shapes: tuple[Shape, ...], seconds: float) -> dict[str, list[tuning.Trial]]:
        with self.device.lock:
            plan, updated = self._plan(shapes, {}), list(self._computation.updates)
            trials = tuning.search(plan, lambda tiles: self._plan(shapes, tiles), updated, self.device, seconds)
            tiles = {name: best.tile for name, best in tuning.winners(trials).items()}
            tuning.store_tiles(tiles, self.device, self._context)
            self._context = replace(self._context, tiles={**self._context.tiles, **tiles})
            self._compiled.pop(shapes, None)
        return trials

    def _compile(self, shapes: tuple[Shape, ...]) -> _Compiled:
        compiled = self._compiled.pop(shapes, None)
        if compiled is None:
            if self._tune:
                self._search(shapes, self._tune)
            compiled = _Compiled(self._plan(shapes, {}))
            if len(self._compiled) >= _MOST_PLANS:
                del self._compiled[next(iter(self._compiled))]
        self._compiled[shapes] = compiled
        return compiled

    def _ready(self, shapes: tuple[Shape, ...]) -> Transfer:
        compiled = self._compile(shapes)
        if compiled.transfer is None:
            try:
                replay = self._replay_type(compiled.plan, list(self._computation.updates), self.device)
            except (cl.Error, MemoryError) as error:
                raise self._failure(error, compiled.plan) from None
            compiled.transfer = Transfer(replay, len(self._computation.outputs))
        return compiled.transfer

    def _check_enqueued(self) -> None:
        while self._unchecked:
            self._unchecked.pop().check_indices()

    def _failure(self, error: Exception, plan: Plan) -> DeviceError:
        if isinstance(error, MemoryError) or getattr(error, "code", None) in _OUT_OF_MEMORY:
            return out_of_memory(plan, self.device)
        return DeviceError(f"{self.device.name} failed: {error}")


def executor(
    outputs: Tensor | Sequence[Tensor],
    *inputs: Tensor,
    updates: Mapping[Variable, Tensor] | None = None,
    device: Device | str | int | None = None,
    precision: str = "fp32",
    disable: Collection[str] = (),
    shard: str | None = None,
    local_slices: bool = False,
    convolution: str = "auto",
    tune: float = 0,
    debug: str | None = None,
) -> Executor:
    """Compile `outputs` as a function of the placeholders `inputs`.

    Each call also gives the variables in `updates` their new values; every output and update reads the old ones.
    `precision` other than "fp32" lets contractions round their operands to "tf32", "fp16" or "bf16". `disable` names
    optional passes to turn off. `convolution` forces "direct" or "winograd" wherever it applies. `tune` searches that
    many seconds for faster tiles, for each new set of shapes; later executors on this device use the winners too.
    `debug="nan"` raises at the first op that makes a NaN, and `debug="compare"` at the first kernel or pass that
    differs from the reference. `shard` splits that axis among the ranks that mpiexec started. Each passes and gets
    whole arrays, or with `local_slices` only its own slice.
    """
    make: Callable[..., Executor] = Executor
    if shard is not None:  # first, so that an error on one rank ends them all
        from axfuse.runtime.distributed import sharding  # it builds on this module

        make, device = partial(sharding.ShardedExecutor, shard, local_slices), sharding.own_device(device)
    elif local_slices:
        raise Error("local_slices=True needs shard=, the axis that is sliced.")
    if precision not in PRECISIONS:
        raise Error(f"precision must be one of {', '.join(PRECISIONS)}, but got {precision!r}.")
    if convolution not in CONVOLUTIONS:
        raise Error(f"convolution must be one of {', '.join(CONVOLUTIONS)}, but got {convolution!r}.")
    computation, chosen = Computation(outputs, inputs, updates), devices.device(device)
    disabled = check_disabled(disable) | ({"winograd"} if convolution == "direct" else set())
    if not isinstance(tune, int | float) or isinstance(tune, bool) or not tune >= 0:
        raise Error(f"tune is a number of seconds from 0 up, but got {tune!r}.")
    disabled |= {"sparse_updates"} if debug else set()
    target = proven_target(chosen, computation.roots, precision)
    context = Context(target, precision, computation.updates.keys(), convolution)
    return make(computation, chosen, context, disabled, debug, tune)
