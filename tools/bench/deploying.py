"""Saved programs and C projects: from starting a process to the first answer, the time of a call, and peak memory."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import numpy as np

import axfuse as af
from axfuse.runtime.diagnostics.report_text import byte_text
from axfuse.tools.bench import peers
from axfuse.tools.bench.networks import NETWORKS, seeded
from axfuse.tools.bench.timing import Outcome, relative_error
from axfuse.tools.bench.workloads import Setting

_ROUNDS = 7
_SECONDS_OF_CALLS = 0.5

_ANSWERING = """import io, os, sys, numpy
x = numpy.load("x.npy")
{}
numpy.save(answer := io.BytesIO(), y)
os.write(1, answer.getvalue())"""
_SAVED = "import axfuse\n(y,) = axfuse.load('net.axf')(x)"
_ONNX_RUNTIME = """import onnxruntime as o
s = o.SessionOptions()
s.intra_op_num_threads = int(sys.argv[1])
{}
(y,) = o.InferenceSession({!r}, s, providers=["CPUExecutionProvider"]).run(None, {{"x": x}})"""
_OPTIMISING = _ONNX_RUNTIME.format("s.optimized_model_filepath = 'optimised.onnx'", "model.onnx")
# It too may be given a model that was prepared for this machine.
_PEERS = {
    "ONNX Runtime": _ONNX_RUNTIME.format("", "model.onnx"),
    "with its optimised file": _ONNX_RUNTIME.format(
        "s.graph_optimization_level = o.GraphOptimizationLevel.ORT_DISABLE_ALL", "optimised.onnx"
    ),
}


class _Deployed:
    """A folder with a model, its input, its saved program and its built C project. None names a single kernel."""

    def __init__(self, folder: Path, network: str | None, device: af.Device) -> None:
        import torch

        self.folder, self._device = folder, device
        self._environment = os.environ | {"AXFUSE_DEVICE": str(af.devices().index(device))}
        self._environment.pop("PYTHONDONTWRITEBYTECODE", None)
        self.x = seeded("x", (1, *NETWORKS[network][1].values()) if network else (16,))
        model = peers.TorchModel(NETWORKS[network][0], self.x) if network else torch.nn.ReLU()
        (folder / "model.onnx").write_bytes(peers.export(model.eval(), self.x))
        np.save(folder / "x.npy", self.x)
        self.timed([sys.executable, "-m", "axfuse", "compile", "model.onnx", "-o", "net.axf", "--c", "c"])
        self.timed(["make", "-C", "c"])

    def python(self, script: str) -> list[str]:
        return [sys.executable, "-c", _ANSWERING.format(script), str(self._device.target.units)]

    def timed(self, command: Sequence[str]) -> tuple[float, bytes]:
        """The seconds until it starts to print, and all that it prints."""
        with tempfile.TemporaryFile() as errors:
            start = time.perf_counter()
            with subprocess.Popen(
                command, cwd=self.folder, env=self._environment, stdout=subprocess.PIPE, stderr=errors
            ) as process:
                assert process.stdout is not None
                first, seconds = process.stdout.read(1), time.perf_counter() - start
                printed = first + process.stdout.read()
            if process.returncode:
                errors.seek(0)
                raise af.Error(f"{command[0]} failed: {errors.read().decode().strip().rpartition(chr(10))[2]}")
        return seconds, printed

    def calls_from_c(self, count: int) -> tuple[float, int]:
        """The seconds of one, and the peak of the process's memory in bytes."""
        lines = self.timed(["c/run", "--repeat", str(count), "x.npy", "y.npy"])[1].splitlines()
        return float(lines[0].split()[0]) / 1000, 1024 * int(lines[1].split()[0]) if lines[1:] else 0


@contextmanager
def _deployed(network: str | None, device: af.Device) -> Iterator[_Deployed]:
    with tempfile.TemporaryDirectory(prefix="axfuse-bench-") as folder:
        yield _Deployed(Path(folder), network, device)


def first_answer(setting: Setting, network: str, from_c: bool) -> Outcome:
    """The clock starts before the process does. Its files have been read before, so they are in memory."""
    with _deployed(network, setting.device) as model:
        model.timed(model.python(_OPTIMISING))
        ours = ["c/run", "x.npy", "/dev/stdout"] if from_c else model.python(_SAVED)
        commands = [ours, *map(model.python, _PEERS.values())]
        answers = [np.load(BytesIO(model.timed(command)[1])) for command in commands]
        rounds = [[model.timed(command)[0] for command in commands] for _ in range(_ROUNDS)]
    if not (error := relative_error(answers[0], answers[1])) <= setting.tolerance:
        raise af.Error(f"the results differ from the peer's by {error:.2g}.")
    seconds, *theirs = map(statistics.median, zip(*rounds))
    return Outcome(seconds, dict(zip(_PEERS, theirs)), error, {})


def call_from_c(setting: Setting, network: str | None) -> Outcome:
    """Beside the same program in Python. The driver's own memory is the peak of a project with a single kernel."""
    with _deployed(network, setting.device) as model, af.load(model.folder / "net.axf", setting.device) as loaded:

        def from_python(count: int) -> float:
            start = time.perf_counter()
            for _ in range(count):
                loaded(model.x)
            return (time.perf_counter() - start) / count

        (wanted,) = loaded(model.x)
        count = max(int(_SECONDS_OF_CALLS / from_python(5)), 5)
        rounds = [(*model.calls_from_c(count), from_python(count)) for _ in range(_ROUNDS)]
        if np.load(model.folder / "y.npy").tobytes() != wanted.tobytes():
            raise af.Error("the results from C and from Python differ.")
        weights = (model.folder / "c/model.weights").stat().st_size
        temporaries = sum(map(int, loaded._bundle.programs[0].slots))
    seconds, peak, theirs = map(statistics.median, zip(*rounds))
    sizes = {"at the peak": peak}
    if network:
        with _deployed(None, setting.device) as least:
            sizes |= {"of weights": weights, "of temporaries": temporaries, "of the driver": least.calls_from_c(1)[1]}
    return Outcome(seconds, {"Python": theirs}, 0.0, {what: byte_text(int(size)) for what, size in sizes.items()})
