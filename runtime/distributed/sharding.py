"""The executor behind `shard=`. Each call begins with the ranks agreeing on it, so that an error reaches them all."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pyopencl as cl
import pyopencl.array

from axfuse.graph.axes import suggestion
from axfuse.graph.computation import Computation, Shape
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.primitives.leaves import Variable
from axfuse.graph.tensor import Tensor, count
from axfuse.graph.walk import in_order
from axfuse.passes.context import Context
from axfuse.passes.sharding.collectives import Tangled
from axfuse.passes.sharding.shard import shard
from axfuse.passes.sharding.splits import Partition, Split
from axfuse.runtime.device import devices
from axfuse.runtime.device.devices import Device, check_process
from axfuse.runtime.diagnostics import profiling
from axfuse.runtime.distributed.checks import Fingerprint, check_alike, checksum, whole_shapes
from axfuse.runtime.distributed.exchanges import ShardedPlan, ShardedReplay
from axfuse.runtime.distributed.ranks import world
from axfuse.runtime.distributed.variables import SharedVariables, blank_piece
from axfuse.runtime.executor import Executor
from axfuse.runtime.launch import device_arrays
from axfuse.runtime.launch.transfer import Transfer
from axfuse.runtime.plan import Plan


def own_device(which: Device | str | int | None) -> Device:
    """The ranks of a host take turns among the devices that are like the chosen one, unless it is given by index."""
    turn, chosen = world().rank_on_host, devices.device(which)
    if isinstance(which, Device) or str(os.environ.get("AXFUSE_DEVICE") if which is None else which).isdecimal():
        return chosen
    alike = [each for each in devices.devices() if (each.name, each.platform) == (chosen.name, chosen.platform)]
    return alike[turn % len(alike)]


class ShardedExecutor(Executor):
    """`rank` and `ranks` are public. Plans are kept under the whole shapes, followed by any cuts that a call chose."""

    shard: str

    def __init__(
        self,
        axis: str,
        local_slices: bool,
        computation: Computation,
        device: Device,
        context: Context,
        disabled: frozenset[str],
        debug: str | None,
        tune: float,
    ) -> None:
        self.shard, self._local_slices, self._world = axis, bool(local_slices), world()
        self.rank, self.ranks = self._world.rank, self._world.size
        self._partition = Partition(axis, self.rank, self.ranks)
        self._calling = f"is calling an executor of ({', '.join(computation.labels)})"
        nodes = in_order([*computation.inputs, *computation.roots, *computation.updates])
        self._stored = [node for node in nodes if isinstance(node, Variable)]

        def make() -> list[Any]:
            _check_axis(axis, computation)
            if debug is not None or tune:
                raise Error("debug= and tune= work on one process, so leave out shard= while you use them.")
            self._variables = SharedVariables(self._stored, self._partition, self._world)
            Executor.__init__(self, computation, device, context, disabled, None, 0)
            return [axis, self._local_slices]

        options = self._world.meet("is making an executor", make)
        check_alike(options, "shard= or local_slices=", "Give every rank the same.")
        self._replay_type = cast(Any, lambda plan, _, device: ShardedReplay(plan, device, world()))
        if all(None not in node.shape for node in computation.inputs):
            self._agree(lambda: self.plan)
            self._variables.equalise(self._world.meet("is making an executor", self._variables.changed))

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        check_process()
        with self.device.lock:
            transfer, given = self._begin(lambda: self._converted(arrays, named))
            self._check_enqueued()
            try:
                results = transfer.call(self._own_slices(given, _host_slice))
            except (cl.Error, MemoryError) as error:
                with self._world.in_step():
                    raise self._failure(error, transfer.replay.plan) from None
            self._variables.note_updates(list(self._computation.updates))
        return results[0] if self._computation.single else results

    def enqueue(self, /, *arrays: Any, out: Any = None, **named: Any) -> Any:
        """As without `shard`, except that it waits for the exchanges."""
        computation, outputs = self._computation, len(self._computation.outputs)
        targets = [None] * outputs if out is None else list(out) if isinstance(out, list | tuple) else [out]

        def checked() -> Sequence[Any]:
            if len(targets) != outputs:
                raise Error(f"there are {outputs} outputs, but out= has {len(targets)} arrays.")
            given = computation.arrange(arrays, named)
            for array, node, label in zip(given, computation.inputs, computation.labels):
                device_arrays.check_array(array, node, label, self.device)
            return given

        check_process()
        with self.device.lock:
            transfer, given = self._begin(checked)
            with self._world.in_step():
                results = device_arrays.enqueue(transfer.replay, self._own_slices(given, self._device_slice), targets)
            self._unchecked.add(transfer.replay)
            self._variables.note_updates(list(computation.updates))
        return results[0] if computation.single else results

    def profile(self, /, *arrays: Any, repeats: int = 10, **named: Any) -> profiling.Profile:
        """Time this rank's kernels, without the exchanges. No variable changes."""
        with self.device.lock:
            transfer, given = self._begin(lambda: self._converted(arrays, named))
            replay, own = transfer.replay, self._own_slices(given, _host_slice)
            return profiling.profile(replay.plan, replay.updated, own, self.device, repeats)

    def _begin(self, arrange: Callable[[], Sequence[Any]]) -> tuple[Transfer, Sequence[Any]]:
        computation, given = self._computation, list[Any]()

        def describe() -> list[Any]:
            given.extend(arrange())
            sums = [
                checksum(array) if self.ranks > 1 and isinstance(array, np.ndarray) and self.shard not in x.axes else 0
                for array, x in zip(given, computation.inputs)
            ]
            return [[array.shape for array in given], sums, self._variables.changed()]

        shapes, sums, changed = zip(*self._world.meet(self._calling, describe))
        whole, cuts = whole_shapes(computation, self.shard if self._local_slices else None, shapes)
        for label, values in zip(computation.labels, zip(*sums)):
            check_alike(values, label, f'It has no axis "{self.shard}", so every rank must pass the same values.')
        key = (*whole, *(each for length, each in cuts.items() if each != self._partition.cuts(length)))
        self._agree(lambda: self._ready(key).replay.plan)
        self._variables.equalise(changed)
        return self._ready(key), given

    def _agree(self, compile: Callable[[], Plan]) -> None:
        plans: list[_ComparablePlan] = []

        def describe() -> list[int]:
            plans.append(cast(_ComparablePlan, compile()))
            return [plans[0].fingerprint.total, plans[0].build]

        totals, builds = zip(*self._world.meet("is compiling", describe))
        (plan,) = plans
        if others := [rank for rank, total in enumerate(totals) if total != totals[0]]:
            raise plan.fingerprint.difference(self._world, others[0])
        plan.replicated = plan.whole_results if len(set(builds)) > 1 else []

    def _plan(self, shapes: tuple[Shape, ...], tiles: Mapping[str, Any]) -> Plan:
        inputs = len(self._computation.inputs)
        partition = replace(self._partition, given={cuts[-1]: cuts for cuts in shapes[inputs:]})
        for variable in self._stored:
            if (split := self._partition.held(variable.axes)) and split != partition.held(variable.axes):
                raise AxisError(
                    f"{variable.op.label} {variable.axes} is cut into {np.diff(split.cuts).tolist()} on "
                    f'"{self.shard}", as numpy.array_split cuts. The slices of the inputs have to match.'
                )
        return _compiled(self, partition, shapes[:inputs], self._variables.local, self._local_slices)

    def _own_slices(self, given: Sequence[Any], cut: Callable[[Any, Split, int], Any]) -> list[Any]:
        if self._local_slices:
            return list(given)
        own = list(given)
        for number, node in enumerate(self._computation.inputs):
            if self.shard in node.axes:
                axis = node.axes.position(self.shard)
                own[number] = cut(own[number], Split(axis, self._partition.cuts(own[number].shape[axis])), self.rank)
        return own

    def _device_slice(self, array: Any, split: Split, rank: int) -> Any:
        before, after, span = array.shape[: split.axis], array.shape[split.axis + 1 :], split.span(rank)
        piece = cl.array.empty(self.device.queue, (*before, len(span), *after), array.dtype)
        if piece.size:
            step = math.prod(after) * array.dtype.itemsize
            cl.enqueue_copy(
                self.device.queue,
                piece.base_data,
                array.base_data,
                src_origin=(array.offset + span.start * step, 0),
                dst_origin=(0, 0),
                region=(len(span) * step, math.prod(before)),
                src_pitches=(split.cuts[-1] * step,),
                dst_pitches=(len(span) * step,),
                wait_for=array.events,
            )
        return piece


class _ComparablePlan(ShardedPlan):
    fingerprint: Fingerprint  # of the whole graph
    build: int  # equal on ranks whose kernels round alike
    whole_results: list[Tensor]  # the outputs and updates that every rank computes


def preview(executor: Executor, axis: str, ranks: int, shapes: Sequence[Shape]) -> Plan:
    """The first rank's plan in a job of `ranks`, for a dump. It needs no MPI."""
    if ranks < 1:
        raise Error(f"the number of ranks is 1 or more, but got {ranks}.")
    _check_axis(axis, executor._computation)
    partition = Partition(axis, 0, ranks)
    nodes = in_order([*executor._computation.roots, *executor._computation.updates])
    splits = {node: partition.held(node.axes) for node in nodes if isinstance(node, Variable)}
    local = {node: blank_piece(node, split, 0) if split else node for node, split in splits.items()}
    return _compiled(executor, partition, shapes, local.__getitem__, getattr(executor, "_local_slices", False))


def _compiled(
    executor: Executor,
    partition: Partition,
    shapes: Sequence[Shape],
    local: Callable[[Variable], Variable],
    local_slices: bool,
) -> _ComparablePlan:
    computation, context, disabled = executor._computation, executor._context, executor._disabled
    roots, inputs = computation.bind(shapes)
    outputs = roots[: len(computation.outputs)]
    wanted = [partition.by_name(output.axes) if local_slices else None for output in outputs]
    wanted += [partition.held(variable.axes) for variable in computation.updates]
    share, updated = shard(roots, wanted, inputs, partition, local), list(map(local, computation.updates))
    if any(split is None for split in wanted[len(outputs) :]):
        disabled |= {"sparse_updates"}  # an update in place comes too late to be copied from the first rank
    try:
        plan = _ComparablePlan(share, updated, context, disabled)
    except Tangled:  # this pass can make a sum wait for an operand that it did not need
        plan = _ComparablePlan(share, updated, context, {*disabled, "detect_dbias"})
    plan.fingerprint = Fingerprint(roots, inputs, list(computation.updates))
    plan.whole_results = [result for result, split in zip(plan.results, wanted) if split is None and count(result)]
    splits = filter(None, (partition.by_name(node.axes) for node in in_order(roots)))
    lengths = sorted({len(split.span(partition.rank)) for split in splits})
    launches = [(len(kernel.arguments), kernel.work_items) for kernel in plan.launches]
    options = [context.target, context.precision, context.convolution, sorted(context.tiles.items()), sorted(disabled)]
    plan.build = checksum([executor.device.identity, options, lengths, launches])
    return plan


def _check_axis(axis: object, computation: Computation) -> None:
    if not isinstance(axis, str):
        raise AxisError(f'shard takes the name of one axis, as in shard="N", but got {axis!r}.')
    names = sorted({name for node in in_order([*computation.inputs, *computation.roots]) for name in node.axes.names})
    if axis not in names:
        raise AxisError(f'cannot shard "{axis}": no tensor in the graph has that axis.{suggestion([axis], names)}')


def _host_slice(array: np.ndarray, split: Split, rank: int) -> np.ndarray:
    return np.ascontiguousarray(array[split.key(rank)])
