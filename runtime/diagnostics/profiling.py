"""Where a call's time goes, by the device's own clock."""

from __future__ import annotations

import json
import os
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pyopencl as cl
from tqdm import tqdm

from axfuse.codegen.emit.kernel import GroupKernel
from axfuse.codegen.program import TEMPORARY
from axfuse.graph.errors import DeviceError, Error
from axfuse.passes.lowered.attention import AttentionTile
from axfuse.passes.tiling.gpu_tiles import TensorTile
from axfuse.runtime.compiler import Compiler
from axfuse.runtime.device import memory
from axfuse.runtime.device.devices import Device, check_process
from axfuse.runtime.diagnostics.kernel_summary import KernelSummary
from axfuse.runtime.diagnostics.report_text import counted, printable, shortened, table, tallied, time_text, write_text
from axfuse.runtime.diagnostics.roofline import Limits, limits, timing_queue
from axfuse.runtime.diagnostics.roofline_plot import Point, plot
from axfuse.runtime.launch.arguments import BoundLaunch
from axfuse.runtime.launch.quantities import Values
from axfuse.runtime.launch.replay import Replay


@dataclass(frozen=True)
class KernelTime:
    """One launch. Times are medians over the repeats."""

    number: int  # as in a dump
    name: str
    start: float  # in seconds, from the start of the call's first kernel
    seconds: float
    flops: int
    bytes_moved: int
    gflops: float  # for each second
    gbytes: float
    bound: str  # the limit that it comes closer to: "compute" or "memory"
    share_of_limit: float
    ops: list[str]
    lines: list[str]


@dataclass(frozen=True, repr=False)
class Profile:
    """Made by `Executor.profile`. Print it for a table of the slowest kernels."""

    device: str
    peak_gflops: float
    peak_gbytes: float
    cached_gbytes: float  # the limit for data that fits in cache
    repeats: int
    seconds: float  # from the start of the first kernel to the end of the last
    kernels: list[KernelTime]  # in the order in which they run
    tensor_gflops: dict[str, float] = field(default_factory=dict)  # the limits of tensor cores, by the operands' type

    def table(self, top: int | None = 20) -> str:
        """The `top` slowest kernels, or all of them for None."""
        total = sum(kernel.seconds for kernel in self.kernels)
        slowest = sorted(self.kernels, key=lambda kernel: -kernel.seconds)
        rows = [["kernel", "time", "share", "GFLOP/s", "GB/s", "of limit", "", "ops", "from"]]
        rows += [_row(kernel, total) for kernel in slowest[:top]]
        lines = [
            f"{self.device}: measured limits {self.peak_gflops:,.0f} GFLOP/s and {self.peak_gbytes:,.1f} GB/s "
            f"({self.cached_gbytes:,.1f} in cache)"
            + "".join(f"; {limit:,.0f} GFLOP/s in {kind}" for kind, limit in self.tensor_gflops.items()),
            f"{counted(len(self.kernels), 'kernel')} took {time_text(total)}, and the gaps between them "
            f"{time_text(max(self.seconds - total, 0))} (medians of {counted(self.repeats, 'call')})",
            "",
            *table(rows, right=range(6)),
        ]
        if rest := slowest[len(rows) - 1 :]:
            lines.append(f"and {len(rest)} more: {time_text(sum(kernel.seconds for kernel in rest))}")
        return "\n".join(lines)

    def as_dict(self) -> dict[str, Any]:
        """Every figure, in types that JSON can hold."""
        return asdict(self)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a timeline in the Trace Event format, which Perfetto opens."""
        events: list[dict[str, Any]] = [{"ph": "M", "pid": 0, "name": "process_name", "args": {"name": self.device}}]
        free = 0.0  # medians of starts and of lengths can overlap a little, which a timeline does not allow
        for kernel in self.kernels:
            start = max(kernel.start, free)
            free = start + kernel.seconds + 1e-9
            when = {"ts": round(start * 1e6, 3), "dur": round(kernel.seconds * 1e6, 3)}
            events.append({"ph": "X", "pid": 0, "tid": 0, "name": kernel.name, **when, "args": asdict(kernel)})
        write_text(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))

    def save_roofline(self, path: str | os.PathLike[str]) -> None:
        """Write an SVG plot of each kernel's speed against its arithmetic for each byte, under the device's limits."""
        points = [
            Point(each.flops / each.bytes_moved, each.gflops, each.seconds, each.number, tallied(each.ops))
            for each in self.kernels
            if each.flops and each.bytes_moved
        ]
        write_text(
            path, plot(self.device, self.peak_gflops, self.peak_gbytes, self.cached_gbytes, points, self.tensor_gflops)
        )

    def __repr__(self) -> str:
        return self.table()


def _row(kernel: KernelTime, total: float) -> list[str]:
    return [
        str(kernel.number),
        time_text(kernel.seconds),
        f"{kernel.seconds / total:.1%}",
        f"{kernel.gflops:,.1f}",
        f"{kernel.gbytes:,.1f}",
        f"{kernel.share_of_limit:.0%}",
        kernel.bound,
        shortened(tallied(kernel.ops), 44),
        shortened(printable(", ".join(kernel.lines)), 48),
    ]


def profile(compiler: Compiler, arrays: Sequence[np.ndarray], device: Device, repeats: int) -> Profile:
    """Time the kernels of each call. The updates are computed but not applied."""
    if not isinstance(repeats, int) or repeats < 1:
        raise Error(f"repeats is a whole number from 1 up, but got {repeats!r}.")
    check_process()
    try:
        with device.lock:
            replay = warmed_up(compiler, arrays, device)
            runs = time_launches(replay, repeats)
        peak = limits(device)
    except cl.Error as error:
        raise DeviceError(f"{device.name} failed while profiling: {error}") from None
    launched = launched_kernels(compiler, replay)
    kernels = [_kernel_time(n, kernel, spans, peak, replay.known) for (n, kernel), spans in zip(launched, zip(*runs))]
    seconds = statistics.median(run[-1][1] for run in runs) if kernels else 0.0
    gflops, gbytes, cached = (
        peak.flops_per_second / 1e9,
        peak.bytes_per_second / 1e9,
        peak.bytes_per_second_for(0) / 1e9,
    )
    tensor_gflops = {"half" if size == 2 else "TF32": limit / 1e9 for size, limit in peak.tensor_flops.items()}
    return Profile(device.name, gflops, gbytes, cached, repeats, seconds, kernels, tensor_gflops)


class _Noting(Replay):
    """Its `launches` are only those that ran. A branch that was not taken has no memory to work on."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._skipped: set[BoundLaunch] = set()

    @property
    def launches(self) -> list[BoundLaunch]:
        return [each for each in super().launches if each not in self._skipped]

    def enqueue(self) -> None:
        self._skipped = set(self._launches) - set(self._commit)
        super().enqueue()

    def launch(self, step: BoundLaunch) -> None:
        self._skipped.discard(step)
        super().launch(step)


def warmed_up(compiler: Compiler, arrays: Sequence[np.ndarray], device: Device) -> Replay:
    """A replay with its data on the device, after one call that exchanged nothing with other ranks."""
    runnable = compiler.runnable(device, _Noting)
    program, values = runnable.program, runnable.values_for(tuple(array.shape for array in arrays))
    assert values is not None
    replay = runnable.ready(values).replay
    for number, array in zip(program.inputs, arrays):
        if replay.arguments.uses(number):
            replay.arguments.bind(number, memory.upload(device, array))
    in_place = [update.buffer for update in program.updates if update.in_place]
    for number in [*program.outputs, *(number for message in program.messages for number in message.buffers)]:
        if program.buffers[number].role != TEMPORARY:
            replay.arguments.bind(number, memory.allocate(device, values[program.buffers[number].size]))
    for number in in_place:  # a stand-in for the variable
        replay.arguments.bind(number, memory.upload(device, np.zeros(values[program.buffers[number].size], np.uint8)))
    replay.enqueue()
    replay.check_indices()
    device.queue.finish()
    return replay


def launched_kernels(compiler: Compiler, replay: Replay) -> list[tuple[int, GroupKernel]]:
    """The kernel behind each of `replay.launches`, with its number in a dump."""
    compilation = compiler.compilation
    kernels = dict(zip(map(id, replay.program.launches()), compilation.kernels))
    return list(enumerate([kernels[id(each.launch)] for each in replay.launches], len(compilation.setup_kernels)))


def time_launches(replay: Replay, repeats: int) -> list[list[tuple[float, float]]]:
    """For each repeat, when each kernel started and ended."""
    queue, launches = timing_queue(replay.device), replay.launches
    runs = []
    for _ in tqdm(range(repeats), desc="Profiling", unit="call", disable=None, delay=1, leave=False):
        all_queued = cl.UserEvent(queue.context)
        try:
            if replay.device.is_cpu:  # the thread that launches would take a core from the first kernels
                cl.enqueue_barrier(queue, wait_for=[all_queued])
            events = [cl.enqueue_nd_range_kernel(queue, x.kernel, x.work_items, x.group_size) for x in launches]
        finally:
            all_queued.set_status(cl.command_execution_status.COMPLETE)
            queue.finish()
        ticks = [(event.profile.start, event.profile.end) for event in events]
        runs.append([((start - ticks[0][0]) * 1e-9, (end - ticks[0][0]) * 1e-9) for start, end in ticks])
    return runs


def _kernel_time(
    number: int, kernel: GroupKernel, spans: Sequence[tuple[float, float]], peak: Limits, lengths: Values
) -> KernelTime:
    parts = KernelSummary(kernel, lengths)
    seconds = max(statistics.median(end - start for start, end in spans), 1e-9)
    flops, moved = parts.flops, parts.bytes_moved
    computing, moving = (
        flops / peak.flops_per_second_for(_tensor_core_itemsize(kernel)),
        moved / peak.bytes_per_second_for(moved),
    )
    return KernelTime(
        number=number,
        name=kernel.name,
        start=statistics.median(start for start, _ in spans),
        seconds=seconds,
        flops=flops,
        bytes_moved=moved,
        gflops=flops / seconds / 1e9,
        gbytes=moved / seconds / 1e9,
        bound="compute" if computing > moving else "memory",
        share_of_limit=max(computing, moving) / seconds,
        ops=parts.labels,
        lines=parts.lines,
    )


def _tensor_core_itemsize(kernel: GroupKernel) -> int | None:
    """The bytes of an element of the operands, if the kernel multiplies on tensor cores."""
    anchor = kernel.groups[0].anchor
    tile = None if anchor is None else getattr(anchor.op, "tile", None)
    if anchor is not None and (isinstance(tile, TensorTile) or (isinstance(tile, AttentionTile) and tile.tensor_cores)):
        return anchor.inputs[0].dtype.itemsize
    return None
