"""How compile time and memory grow with the graph, and whether memory stays flat over many calls and executors."""

from __future__ import annotations

import argparse
import gc
import itertools
import mmap
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import axfuse as af
from axfuse.graph.walk import in_order
from axfuse.tools.bench.timing import in_new_process

_WIDTH = 32
_PAST_32_BITS = 2**31 + 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nodes", type=int, nargs="*", default=[1000, 10_000, 100_000], help="graph sizes to compile")
    parser.add_argument("--calls", type=int, default=100_000, help="calls of one executor")
    parser.add_argument("--executors", type=int, default=1000, help="executors to make and drop")
    parser.add_argument("--kinds", type=int, default=300, help="kinds of call that one executor compiles for")
    parser.add_argument("--huge", action="store_true", help="also check a tensor of more than 2**31 elements (2 GB)")


def run(args: argparse.Namespace) -> int:
    device = af.device(args.device)
    print(f"{device.name} ({device.platform})")
    for nodes in args.nodes:
        # In a process and with a cache of its own, so that neither peaks nor programs carry over.
        with tempfile.TemporaryDirectory(prefix="axfuse-bench-") as cache:
            print(in_new_process(_compile, nodes, af.devices().index(device), cache), flush=True)
    step, batch = _training_step(2, device)[0], np.ones((8, _WIDTH), "float32")
    if args.calls:
        print(_growth(lambda: step(batch), args.calls, "calls"), flush=True)
    if args.executors:
        print(_growth(lambda: _training_step(2, device)[0](batch), args.executors, "executors"), flush=True)
    if args.kinds:
        print(_many_shapes(args.kinds, device), flush=True)
    if args.huge:
        print(_huge(device))
    return 0


def _training_step(layers: int, device: af.Device) -> tuple[af.Executor, int]:
    """A residual network with its gradients and updates, and the number of nodes in that."""
    x = y = af.placeholder({"N": 8, "C": _WIDTH})
    variables = []
    for _ in range(layers):
        variables += [af.variable(np.eye(_WIDTH) / layers, ("C", "K")), af.variable(np.zeros(_WIDTH), "K")]
        y = y + af.tanh(af.dot(y, variables[-2], "C") + variables[-1]).rename(K="C")
    loss = af.mean(y * y, ("N", "C"))
    updates = {w: w - 1e-4 * gradient for w, gradient in zip(variables, af.grad(loss, variables))}
    return af.executor(loss, x, updates=updates, device=device), len(in_order([loss, *updates.values()]))


def _compile(wanted: int, device_number: int, cache: str) -> str:
    os.environ["AXFUSE_CACHE_DIR"] = cache
    device, batch = af.device(device_number), np.ones((8, _WIDTH), "float32")
    (_, fewer), (warm, more) = _training_step(4, device), _training_step(5, device)
    warm(batch)
    before, started = resident_bytes(), time.perf_counter()
    step, nodes = _training_step(max(wanted // (more - fewer), 1), device)
    planned = time.perf_counter()
    if not np.isfinite(step(batch)):
        raise af.Error(f"the graph of {nodes:,} nodes gave a loss that is not finite.")
    called, grown = time.perf_counter(), _peak_bytes() - before
    return (
        f"{nodes:>9,} nodes, {len(step.plan.kernels):>6,} kernels: built and planned in {planned - started:.2f} s "
        f"({(planned - started) / nodes * 1e6:.0f} µs a node), first call {called - planned:.2f} s, "
        f"{grown / 1e6:.0f} MB ({grown / nodes / 1e3:.1f} kB a node)"
    )


def _growth(action: Callable[[], object], times: int, what: str) -> str:
    readings = []
    for _ in range(5):
        for _ in range(times // 5):
            action()
        gc.collect()
        readings.append(f"{resident_bytes() / 1e6:.1f}")
    return f"{times:>9,} {what}: resident MB after each fifth: {', '.join(readings)}"


def _many_shapes(shapes: int, device: af.Device) -> str:
    x, rows = af.placeholder({"N": None, "C": _WIDTH}), itertools.count(1)
    y = af.softmax(af.dot(x, af.variable(np.eye(_WIDTH), ("C", "K")), "C"), "K")
    with af.executor(y, x, device=device, specialize=True) as each:
        before = resident_bytes()
        growth = _growth(lambda: each(np.ones((next(rows), _WIDTH), "float32")), shapes, "shapes")
    return f"{growth}; {before / 1e6:.1f} before, and {resident_bytes() / 1e6:.1f} after close()"


def _huge(device: af.Device) -> str:
    """Writes a tensor with one executor, and reads all of it with another."""
    axes = {"A": _PAST_32_BITS}
    stored = af.executor((af.iota(axes, "A", "int64") % 251).astype("uint8"), device=device).enqueue()
    x = af.placeholder(axes, "uint8")
    outputs = [af.sum(x.astype("int64"), "A"), af.flip(x, "A")[{"A": slice(0, None, 1009)}]]
    total, sample = (array.get() for array in af.executor(outputs, x, device=device).enqueue(stored))
    cycles, rest = divmod(_PAST_32_BITS, 251)
    expected = cycles * sum(range(251)) + sum(range(rest))
    if total != expected or not np.array_equal(sample, np.arange(_PAST_32_BITS - 1, -1, -1009) % 251):
        raise af.Error(f"a tensor of {_PAST_32_BITS:,} elements was written or read wrongly.")
    return f"{_PAST_32_BITS:,} elements: written, summed and sampled exactly"


def resident_bytes() -> int:
    status = Path("/proc/self/statm")
    return int(status.read_text().split()[1]) * mmap.PAGESIZE if status.exists() else _peak_bytes()


def _peak_bytes() -> int:
    if sys.platform == "win32":
        raise af.Error("this benchmark reads the process's memory in a way that only Linux and macOS offer.")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
