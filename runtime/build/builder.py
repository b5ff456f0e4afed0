"""Turning source into programs. Drivers build one at a time, so a large build is shared among processes.

Run as a module, this is such a process: it reads sources, and writes their binaries for the device that is named.
"""

from __future__ import annotations

import os
import pickle
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

import pyopencl as cl

from axfuse.codegen.program import Kernel
from axfuse.graph.errors import DeviceError
from axfuse.runtime.build.entry_points import program_text, shared_entry_point
from axfuse.runtime.build.hidden_ptx import HIDDEN, uncovered
from axfuse.runtime.build.machine_code import without_bitcode
from axfuse.runtime.build.relay_kernel import CONSTANT_BYTES, constant_bytes
from axfuse.runtime.build.workers import Worker, send, take_idle
from axfuse.runtime.device.absent import AbsentDevice
from axfuse.runtime.device.building import built
from axfuse.runtime.device.devices import Device, devices

_WORTH_A_PROCESS = 60_000  # characters of source, which take about as long to build as a process does to start
_MOST_PROCESSES = 12


def options(device: Device) -> list[str]:
    exact = device.cl_device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    system = ["-DON_LINUX"] * (sys.platform == "linux")  # see cpu_relay.py
    return ["-w", *system, *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)]


def from_binary(binary: bytes, device: Device) -> cl.Program:
    return built(device.context, binary, options(device))


def expect_large_build(device: Device) -> None:
    """Starts a CPU's first worker on an idle core. It keeps the driver's compiler, of 150 MB, out of this process."""
    if device.is_cpu and _most_processes() > 1 and not isinstance(device, AbsentDevice):
        (worker,) = take_idle(device, 1) or [Worker(device)]
        worker.stand_by()


def build(kernels: Sequence[Kernel], device: Device) -> Iterator[tuple[list[int], cl.Program]]:
    """Programs that together hold `kernels`, each with the positions of those that it holds."""
    weight = sum(len(kernel.source) for kernel in kernels) * (1 if device.is_cpu else 4)
    count = max(min(_most_processes(), len(kernels), weight // _WORTH_A_PROCESS), 1)
    workers = take_idle(device, count)
    own_shares = 0 if workers else 1
    try:
        workers += [Worker(device) for _ in range(count - own_shares - len(workers))]
        shared = _shared_out(kernels, count, device)
        shares = [part for share in shared for part in _within_constant_memory(share, kernels)]
        texts = [program_text([kernels[position] for position in share], device) for share in shares]
        helpers = dict(zip(range(own_shares, len(shares)), workers))
        for at, worker in helpers.items():
            worker.ask(texts[at])
        for at, (share, text) in enumerate(zip(shares, texts)):
            yield share, _result_of(helpers.get(at), device) or _from_source(text, device)
    finally:
        for worker in workers:
            worker.release()


def _most_processes() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_PROCESSES)


def _shared_out(kernels: Sequence[Kernel], count: int, device: Device) -> list[list[int]]:
    """Positions for each of `count` processes. Kernels with one entry point stay together while there is room."""
    alike: dict[str | int, list[int]] = defaultdict(list)
    for position, kernel in enumerate(kernels):
        alike[shared_entry_point(kernel, device) or position].append(position)

    def length(positions: list[int]) -> int:
        return sum(len(kernels[position].source) for position in positions)

    shares: list[list[int]] = [[] for _ in range(count)]
    fair = sum(map(length, alike.values())) / count
    for positions in sorted(alike.values(), key=length, reverse=True):
        share = min(shares, key=length)
        for position in positions:
            share = min(shares, key=length) if length(share) >= fair else share
            share.append(position)
    return [share for share in shares if share]


def _within_constant_memory(share: list[int], kernels: Sequence[Kernel]) -> Iterator[list[int]]:
    start = used = 0
    for at, position in enumerate(share):
        if (used := used + (own := constant_bytes(kernels[position]))) > CONSTANT_BYTES and at:
            yield share[start:at]
            start, used = at, own
    yield share[start:]


def _from_source(text: str, device: Device) -> cl.Program:
    try:
        program = built(device.context, text, options(device))
        if "parses_bitcode" in device.target.quirks:
            return _as_machine_code(program, device)
        return from_binary(uncovered(bytes(program.binaries[0])), device) if HIDDEN in text else program
    except cl.Error as error:
        log = "\n".join([str(error), *getattr(error, "__notes__", ())])
        raise DeviceError(f"{device.name} could not build a kernel. {_kept(text)}\n{log}") from None


def _as_machine_code(program: cl.Program, device: Device) -> cl.Program:
    with suppress(cl.Error):
        lean = from_binary(without_bitcode(bytes(program.binaries[0])), device)
        if lean.kernel_names == program.kernel_names:
            return lean
    return program


def _kept(source: str) -> str:
    try:
        with tempfile.NamedTemporaryFile("w", prefix="axfuse-", suffix=".cl", delete=False) as file:
            file.write(source)
    except OSError as error:
        return f"Its source could not be saved: {error}."
    return f"The source is in {file.name}."


def _result_of(worker: Worker | None, device: Device) -> cl.Program | None:
    if worker and (binary := worker.answer()):
        with suppress(cl.Error):
            return from_binary(binary, device)
    return None


def _work() -> None:
    reply = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # drivers print
    device = next(each for each in devices() if each.identity == sys.argv[1])
    if device.is_cpu:
        built(device.context, "kernel void first(void) {}")  # a compiler's first build takes longer
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        binary = bytes(_from_source(pickle.load(sys.stdin.buffer), device).binaries[0])
        if "binary_is_ptx" in device.target.quirks:
            from_binary(binary, device)
        send(binary, reply)
    os._exit(0)


if __name__ == "__main__":
    _work()
