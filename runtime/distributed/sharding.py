"""The executor behind `shard=`. Each call begins with the ranks agreeing on it, so that an error reaches them all."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import pyopencl as cl
import pyopencl.array

from axfuse.graph.axes import suggestion
from axfuse.graph.binding import bind_graph, refuse_measures
from axfuse.graph.computation import Computation, Shape
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.primitives.leaves import Variable
from axfuse.graph.size_classes import class_key
from axfuse.graph.walk import in_order
from axfuse.passes.sharding.collectives import Tangled
from axfuse.passes.sharding.shard import shard
from axfuse.passes.sharding.splits import Partition, Split
from axfuse.passes.sharding.state import split_state
from axfuse.runtime.compiler import Compiler
from axfuse.runtime.device import devices
from axfuse.runtime.device.devices import Device, check_process
from axfuse.runtime.diagnostics import profiling
from axfuse.runtime.distributed.checks import Fingerprint, check_alike, checksum, whole_shapes
from axfuse.runtime.distributed.exchanges import ShardedReplay
from axfuse.runtime.distributed.ranks import world
from axfuse.runtime.distributed.variables import SharedVariables, blank_piece
from axfuse.runtime.executor import Compiled, Executor, Lengths, Settings
from axfuse.runtime.launch import device_arrays
from axfuse.runtime.launch.quantities import Shapes, Values
from axfuse.runtime.launch.runnable import FAILURES
from axfuse.runtime.plan import Plan


def own_device(which: Device | str | int | None) -> Device:
    """The ranks of a host take turns among the devices that are like the chosen one, unless it is given by index."""
    turn, chosen = world().rank_on_host, devices.device(which)
    if isinstance(which, Device) or str(os.environ.get("AXFUSE_DEVICE") if which is None else which).isdecimal():
        return chosen
    alike = [each for each in devices.devices() if (each.name, each.platform) == (chosen.name, chosen.platform)]
    return alike[turn % len(alike)]


class ShardedExecutor(Executor):
    """`rank` and `ranks` are public. A call is known by its whole shapes, then any cuts that it chose."""

    shard: str

    def __init__(
        self,
        axis: str,
        local_slices: bool,
        shard_state: bool,
        computation: Computation,
        device: Device,
        settings: Settings,
    ) -> None:
        self.shard, self._local_slices, self._world = axis, bool(local_slices), world()
        self._shard_state = bool(shard_state)
        self.rank, self.ranks = self._world.rank, self._world.size
        self._partition = _partition(computation, axis, self.rank, self.ranks, shard_state)
        self._calling = f"is calling an executor of ({', '.join(computation.labels)})"
        nodes = in_order([*computation.inputs, *computation.roots, *computation.updates])
        self._only_exact: set[Hashable] = set()  # the classes of calls that cannot be cut with open lengths
        self._stored = [node for node in nodes if isinstance(node, Variable)]

        def make() -> list[Any]:
            _check_axis(axis, computation)
            if settings.debug is not None or settings.tune:
                raise Error("debug= and tune= work on one process, so leave out shard= while you use them.")
            self._variables = SharedVariables(self._stored, self._partition, self._world)
            Executor.__init__(self, computation, device, settings)
            return [axis, self._local_slices, self._shard_state]

        options = self._world.meet("is making an executor", make)
        check_alike(options, "shard=, local_slices= or shard_state=", "Give every rank the same.")
        if all(None not in node.shape for node in computation.inputs):
            self._agree(lambda: self.plan)
            self._variables.equalise(self._world.meet("is making an executor", self._variables.changed))

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        check_process()
        with self.device.lock:
            plan, given = self._begin(lambda: self._converted(arrays, named))
            self._check_enqueued()
            try:
                results = plan.runnable.ready(plan.values).call(self._own_slices(given, _host_slice))
            except FAILURES as error:
                with self._world.in_step():
                    raise plan.runnable.failure(error, plan.values) from None
            self._variables.note_updates(list(self._computation.updates))
        return self._computation.packed(results)

    def enqueue(self, /, *arrays: Any, out: Any = None, **named: Any) -> Any:
        """As without `shard`, except that it waits for the exchanges."""
        targets: list[Any] = []

        def checked() -> Sequence[Any]:
            given, targets[:] = self._on_device(arrays, named, out)
            return given

        check_process()
        with self.device.lock:
            plan, given = self._begin(checked)
            replay = plan.runnable.ready(plan.values).replay
            with self._world.in_step():
                results = device_arrays.enqueue(replay, self._own_slices(given, self._device_slice), targets)
            self._unchecked.add(replay)
            self._variables.note_updates(list(self._computation.updates))
        return self._computation.packed(results)

    def profile(self, /, *arrays: Any, repeats: int = 10, **named: Any) -> profiling.Profile:
        """Time this rank's kernels, without the exchanges. No variable changes."""
        with self.device.lock:
            plan, given = self._begin(lambda: self._converted(arrays, named))
            return profiling.profile(plan.compiler, self._own_slices(given, _host_slice), self.device, repeats)

    def _begin(self, arrange: Callable[[], Sequence[Any]]) -> tuple[Plan, Sequence[Any]]:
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
        alike = self._agree(lambda: self._ready(key))
        self._variables.equalise(changed)
        plan = self._plan_for(key)
        replay = cast(ShardedReplay, plan.runnable.ready(plan.values).replay)
        replay.replicated = () if alike else cast(_RankCompiler, plan.compiler).whole_results
        return plan, given

    def _ready(self, shapes: Shapes) -> Plan:
        plan = self._plan_for(shapes)
        try:
            plan.runnable.build(plan.values)
            plan.runnable.ready(plan.values)
        except FAILURES as error:
            raise plan.runnable.failure(error, plan.values) from None
        return plan

    def _agree(self, compile: Callable[[], Plan]) -> bool:
        """Raises if the ranks' graphs differ. Returns whether their kernels round alike."""
        compilers: list[_RankCompiler] = []

        def describe() -> list[int]:
            compilers.append(cast(_RankCompiler, compile().compiler))
            return [compilers[0].fingerprint.total, compilers[0].build]

        totals, builds = zip(*self._world.meet("is compiling", describe))
        if others := [rank for rank, total in enumerate(totals) if total != totals[0]]:
            raise compilers[0].fingerprint.difference(self._world, others[0])
        return len(set(builds)) == 1

    def _plan_for(self, shapes: Shapes) -> Plan:
        """The cuts follow from the length of the sharded axis, so that is fixed. The others stay open if they can."""
        inputs = self._computation.inputs
        whole, cuts = shapes[: len(inputs)], shapes[len(inputs) :]
        lengths = dict(self._class_of(whole))
        for unknown, given in lengths.items():
            if not given.value or inputs[given.input].axes[given.axis].name == self.shard:
                lengths[unknown] = given._replace(typical=None)
        key = class_key(lengths.values()), cuts
        if key not in self._only_exact and any(given.typical for given in lengths.values()):
            try:
                plan = self._found_under(key, lengths, shapes)
                if plan.values.fit_indices(plan.program):
                    return plan
            except _NeedsExactLengths:
                self._only_exact.add(key)
        return self._found_under(shapes, self._computation.lengths(whole), shapes)

    def _found_under(self, key: Hashable, lengths: Lengths, shapes: Shapes) -> Plan:
        return self._compiled.find(key, lambda each: each.plan_for(shapes), partial(self._counted, lengths, shapes))

    def _compile(self, lengths: Lengths, shapes: Shapes) -> Compiled:
        inputs = len(self._computation.inputs)
        partition = replace(self._partition, given={cuts[-1]: cuts for cuts in shapes[inputs:]})
        for variable in self._stored:
            if (split := self._partition.held(variable.axes)) and split != partition.held(variable.axes):
                raise AxisError(
                    f"{variable.op.label} {variable.axes} is cut into {np.diff(split.cuts).tolist()} on "
                    f'"{self.shard}", as numpy.array_split cuts. The slices of the inputs have to match.'
                )
        compiler = _RankCompiler(self, partition, lengths, self._variables.local, self._local_slices)
        return Compiled(compiler, compiler.runnable(self.device, ShardedReplay))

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


class _NeedsExactLengths(Exception):
    """As where the sharded axis is merged with an open one, or a loop has to be written out. All ranks find that."""


class _RankCompiler(Compiler):
    """Of one rank's share, with what the ranks compare before they run it."""

    def __init__(
        self,
        executor: Executor,
        partition: Partition,
        lengths: Lengths,
        local: Callable[[Variable], Variable],
        local_slices: bool,
    ) -> None:
        computation, (context, disabled, *_) = executor._computation, executor._settings
        graph = bind_graph(computation.roots, computation.inputs, lengths)
        refuse_measures(graph)
        try:
            roots, inputs = graph.roots, graph.inputs
            outputs = roots[: len(computation.outputs)]
            wanted = [partition.by_name(output.axes) if local_slices else None for output in outputs]
            wanted += map(partition.of_variable, computation.updates)
            share = shard(roots, wanted, inputs, partition, local, computation.updates)
            splits = list(filter(None, (partition.by_name(node.axes) for node in in_order(roots))))
        except Error as error:
            if graph.lengths:
                raise _NeedsExactLengths from error
            raise
        updated = tuple(map(local, computation.updates))
        own = replace(graph, roots=share.roots, inputs=share.inputs)
        super().__init__(own, replace(context, updated=updated), disabled)
        try:
            program = self.assembly.program
        except Tangled:  # this pass can make a sum wait for an operand that it did not need
            self.disabled = {*disabled, "detect_dbias"}
            program = self.assembly.program

        self.fingerprint = Fingerprint(roots, inputs, list(computation.updates))  # of the whole graph
        results = zip([*program.outputs, *(update.buffer for update in program.updates)], wanted)
        self.whole_results = [number for number, split in results if split is None and program.buffers[number].size]
        spans = sorted({len(split.span(partition.rank)) for split in splits})
        launches = [(len(launch.arguments), launch.work_items) for launch in (*program.setup, *program.launches())]
        options = [context.target, context.precision, context.convolution, sorted(context.tiles.items())]
        # Equal on ranks whose kernels round alike.
        self.build = checksum([executor.device.identity, options, sorted(disabled), spans, launches])


def preview(executor: Executor, axis: str, ranks: int, shapes: Sequence[Shape]) -> Plan:
    """The first rank's plan in a job of `ranks`, for a dump. It needs no MPI."""
    if ranks < 1:
        raise Error(f"the number of ranks is 1 or more, but got {ranks}.")
    _check_axis(axis, executor._computation)
    partition = _partition(executor._computation, axis, 0, ranks, getattr(executor, "_shard_state", False))
    nodes = in_order([*executor._computation.roots, *executor._computation.updates])
    splits = {node: partition.of_variable(node) for node in nodes if isinstance(node, Variable)}
    local = {node: blank_piece(node, split, 0) if split else node for node, split in splits.items()}
    lengths = executor._computation.lengths(shapes)
    compiler = _RankCompiler(executor, partition, lengths, local.__getitem__, getattr(executor, "_local_slices", False))
    return Plan(compiler, compiler.runnable(executor.device), Values())


def _partition(computation: Computation, axis: str, rank: int, ranks: int, shard_state: bool) -> Partition:
    partition = Partition(axis, rank, ranks)
    if not shard_state:
        return partition
    return replace(partition, state=split_state(computation.roots, computation.updates, partition))


def _check_axis(axis: object, computation: Computation) -> None:
    if not isinstance(axis, str):
        raise AxisError(f'shard takes the name of one axis, as in shard="N", but got {axis!r}.')
    names = sorted({name for node in in_order([*computation.inputs, *computation.roots]) for name in node.axes.names})
    if axis not in names:
        raise AxisError(f'cannot shard "{axis}": no tensor in the graph has that axis.{suggestion([axis], names)}')


def _host_slice(array: np.ndarray, split: Split, rank: int) -> np.ndarray:
    return np.ascontiguousarray(array[split.key(rank)])
