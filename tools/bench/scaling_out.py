"""Training ResNet-18 on one rank and on several, each with one core, beside PyTorch's DistributedDataParallel."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import axfuse as af
from axfuse.runtime.diagnostics.report_text import byte_text, time_text
from axfuse.runtime.distributed.ranks import World, world
from axfuse.tools.bench.networks import NETWORKS, seeded
from axfuse.tools.bench.our_layers import OurLayers

Step = Callable[[], float]  # trains on one batch, and gives the loss

_NETWORK, _RATE, _MOMENTUM = NETWORKS["resnet18"][0], 0.002, 0.9
_CHECKED_STEPS, _TOLERANCE = 2, 2e-3
_ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POCL_CPU_MAX_CU_COUNT", "POCL_MAX_PTHREAD_COUNT"], "1"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=int, default=2, help="how many ranks share the batch (default: 2)")
    parser.add_argument("--batch", type=int, default=32, help="images in the whole batch (default: 32)")
    parser.add_argument("--side", type=int, default=224, help="the images' height and width (default: 224)")
    parser.add_argument("--steps", type=int, default=7, help="timed steps, of which the median counts (default: 7)")


def run(args: argparse.Namespace) -> int:
    figures = _launch(args)
    if getattr(args, "json", False):
        print(json.dumps(figures))
        return 0
    print(f"ResNet-18, {args.batch} images of {args.side} x {args.side} a step, on {figures['device']}")
    for name, times in figures["seconds"].items():
        one, shared = times["one"], times["shared"]
        print(
            f"{name:12} 1 rank {time_text(one):>9}   {args.ranks} ranks {time_text(shared):>9}   "
            f"{one / shared:.2f} times as fast"
        )
    print(f"axfuse exchanges {byte_text(figures['bytes'])} a step, in {figures['messages']} messages.")
    print("Its batch norm spans the ranks. PyTorch's does not on a CPU, which spares it all but the gradients.")
    return 0


def _launch(args: argparse.Namespace) -> Any:
    launcher = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    if not (launcher and find_spec("mpi4py") and find_spec("torch")):
        raise af.Error("this benchmark needs MPI and its peer: pip install 'axfuse[mpi]' torch")
    if not hasattr(os, "sched_getaffinity"):
        raise af.Error("this benchmark gives each rank one core, which it can only do on Linux.")
    if not 2 <= args.ranks <= min(cores := len(os.sched_getaffinity(0)), args.batch // 2):
        raise af.Error(f"--ranks is from 2 up, with a core ({cores} here) and two images each, but got {args.ranks}.")
    if min(args.side, args.steps) < 1:
        raise af.Error("--side and --steps are from 1 up.")
    with tempfile.TemporaryDirectory(prefix="axfuse-bench-") as folder:
        options = (folder, getattr(args, "device", None) or "cpu", args.batch, args.side, args.steps)
        program = f"from {__name__} import _on_each_rank; _on_each_rank{options!r}"
        command = [launcher, "-n", str(args.ranks), sys.executable, "-c", program]
        environment = {**os.environ, **_ONE_THREAD, "GLOO_SOCKET_IFNAME": "lo"}
        if subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL).returncode:
            raise af.Error("the ranks of the benchmark failed.")
        return json.loads(Path(folder, "figures.json").read_text())


def _on_each_rank(folder: str, device: str, batch: int, side: int, steps: int) -> None:
    """The four contestants take turns. While the first rank works alone, the others sleep."""
    ranks = world()
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[ranks.rank]])  # the device's threads inherit it
    images, classes = seeded("x", (batch, 3, side, side)), np.arange(batch, dtype="int32") * 7 % 1000
    sharded = _our_executor(images, device, shard="N")
    contestants: dict[tuple[str, str], Step] = {
        ("axfuse", "shared"): lambda: float(sharded(images, classes)),
        ("PyTorch DDP", "shared"): _torch_step(images, classes, ranks, Path(folder, "store")),
    }
    if ranks.rank == 0:
        alone = _our_executor(images, device, shard=None)
        contestants["axfuse", "one"] = lambda: float(alone(images, classes))
        contestants["PyTorch DDP", "one"] = _torch_step(images, classes, World(), Path(folder, "store"))

    turns = [(name, count) for name in ("axfuse", "PyTorch DDP") for count in ("one", "shared")]
    losses: dict[tuple[str, str], list[float]] = {turn: [] for turn in turns}
    times: dict[tuple[str, str], list[float]] = {turn: [] for turn in turns}
    for turn in turns * (_CHECKED_STEPS + steps):
        ranks.meet("is waiting for its turn")
        if turn in contestants:
            start = time.perf_counter()
            losses[turn].append(contestants[turn]())
            times[turn].append(time.perf_counter() - start)
    if ranks.rank:
        return

    expected = losses["PyTorch DDP", "one"][:_CHECKED_STEPS]
    for count in ("one", "shared"):
        if not np.allclose(found := losses["axfuse", count][:_CHECKED_STEPS], expected, rtol=_TOLERANCE):
            raise af.Error(f"the losses {found} differ from PyTorch's, {expected}.")
    seconds: dict[str, dict[str, float]] = {}
    for (name, count), measured in times.items():
        seconds.setdefault(name, {})[count] = statistics.median(measured[_CHECKED_STEPS:])
    program = sharded.plan.program
    exchanged = [program.buffers[number] for message in program.messages for number in message.buffers]
    traffic = {"bytes": sum(int(buffer.size) for buffer in exchanged), "messages": len(program.messages)}
    Path(folder, "figures.json").write_text(json.dumps({"device": sharded.device.name, "seconds": seconds, **traffic}))


def _our_executor(images: np.ndarray, device: str, shard: str | None) -> af.Executor:
    x, labels = af.placeholder(dict(zip("NCHW", images.shape))), af.placeholder({"N": len(images)}, "int32")
    net = OurLayers(training=True)
    loss = af.mean(af.cross_entropy(_NETWORK(net, x), labels, "C"), "N")
    updates = {}
    for w, gradient in zip(net.parameters, af.grad(loss, net.parameters)):
        velocity = af.variable(np.zeros_like(w.numpy()), w.axes.names)
        updates[velocity] = _MOMENTUM * velocity + gradient
        updates[w] = w - _RATE * updates[velocity]
    return af.executor(loss, x, labels, updates=updates, device=device, shard=shard)


def _torch_step(images: np.ndarray, classes: np.ndarray, ranks: World, store: Path) -> Step:
    import torch

    from axfuse.tools.bench import peers

    torch.set_num_threads(1)
    model = peers.TorchModel(_NETWORK, images).train().to(memory_format=torch.channels_last)
    if ranks.size > 1:
        torch.distributed.init_process_group("gloo", store.as_uri(), rank=ranks.rank, world_size=ranks.size)
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimiser = torch.optim.SGD(model.parameters(), _RATE, _MOMENTUM)
    given, wanted = (
        peers.to_torch(np.array_split(array, ranks.size)[ranks.rank], "cpu", torch.channels_last)
        for array in (images, classes.astype("int64"))
    )

    def step() -> float:
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(given), wanted)
        loss.backward()
        optimiser.step()
        return float(loss.detach())

    return step
