"""Searching for the fastest tiles, and keeping them for each device and driver."""

from __future__ import annotations

import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyopencl as cl
from tqdm import tqdm

from axfuse.codegen.compilation import Compilation
from axfuse.codegen.emit.kernel import GroupKernel
from axfuse.graph.digest import digest
from axfuse.graph.dtypes import HALVES, is_float
from axfuse.graph.errors import Error
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.tensor import Tensor
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.context import Context
from axfuse.passes.tiling.choice import CpuTile, GpuTile, TensorTile, Tile, candidates
from axfuse.runtime.build import cache
from axfuse.runtime.compiler import Compiler
from axfuse.runtime.device.devices import Device
from axfuse.runtime.diagnostics.profiling import launched_kernels, time_launches, warmed_up
from axfuse.runtime.launch.quantities import Shapes

_FORMAT = 1
_KINDS = {kind.__name__: kind for kind in (CpuTile, GpuTile, TensorTile)}
_MOST_CANDIDATES = 24
_LAUNCH_SECONDS = 3e-6
_MARGIN = 0.98  # a candidate must beat the present tile by more than noise


class Trial(NamedTuple):
    tile: Tile
    seconds: float  # of one contraction with this tile, epilogue and adding of parts included


def _file(device: Device, context: Context) -> Path:
    return cache.tuned_path(device.identity, repr(context.target), context.precision)


def stored_tiles(device: Device, context: Context) -> dict[str, Tile]:
    """The winners of earlier searches. A file that cannot be read counts as empty."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        stored = json.loads(_file(device, context).read_text())
        if stored["format"] == _FORMAT and stored["digest"] == digest(json.dumps(stored["tiles"])):
            return {signature: _KINDS[kind](**fields) for signature, (kind, fields) in stored["tiles"].items()}
    return {}


def store_tiles(tiles: Mapping[str, Tile], device: Device, context: Context) -> None:
    merged = {**stored_tiles(device, context), **tiles}
    entries = {signature: [type(tile).__name__, asdict(tile)] for signature, tile in merged.items()}
    stored = {"format": _FORMAT, "device": device.name, "digest": digest(json.dumps(entries)), "tiles": entries}
    with suppress(OSError):
        cache.write_atomically(_file(device, context), json.dumps(stored).encode())


def search(
    compiler_with: Callable[[Mapping[str, Tile]], Compiler], shapes: Shapes, device: Device, seconds: float
) -> dict[str, list[Trial]]:
    """Try tiles for about `seconds`. Each round gives every contraction its next candidate, and runs the whole program.

    A round counts only if its results agree with those of the present tiles. No variable changes.
    """
    deadline, rng, present = time.monotonic() + seconds, np.random.default_rng(0), compiler_with({})
    types = [x.dtype for x in present.graph.inputs]
    arrays = [(rng.standard_normal(shape) * is_float(dtype)).astype(dtype) for shape, dtype in zip(shapes, types)]
    nests = {_signature(k): LoopNest(k.groups[0].anchor) for k in present.compilation.kernels if _signature(k)}  # type: ignore[arg-type]
    waiting = {name: _varied(candidates(nest, present.context), nest.op.tile) for name, nest in nests.items()}
    trials: dict[str, list[Trial]] = defaultdict(list)
    if not nests:
        return trials
    expected = _run(present, arrays, device, trials)
    rounds = max(map(len, waiting.values()))
    for turn in tqdm(range(rounds), desc="Tuning", unit="round", disable=None, leave=False):
        if time.monotonic() > deadline:
            break
        tried: dict[str, list[Trial]] = defaultdict(list)
        tiles = {name: tiles[turn] for name, tiles in waiting.items() if turn < len(tiles)}
        with suppress(Error, cl.Error):  # a tile may need more of the device than it has
            results = _run(compiler_with(tiles), arrays, device, tried)
            if all(_agree(result, wanted, present.compilation) for result, wanted in zip(results, expected)):
                for name in tiles:
                    trials[name] += tried[name]
    return trials


def winners(trials: Mapping[str, Sequence[Trial]]) -> dict[str, Trial]:
    best = {name: min(each, key=lambda trial: trial.seconds) for name, each in trials.items()}
    return {
        name: best[name] if best[name].seconds < _MARGIN * each[0].seconds else each[0] for name, each in trials.items()
    }


def _varied(ranked: Sequence[Tile], present: Tile) -> list[Tile]:
    """The best of each shape first, since the model that ranks them errs by shape."""
    seen: dict[object, int] = defaultdict(int)
    turns = {}
    for place, tile in enumerate(ranked):
        shape = tuple(value for field, value in asdict(tile).items() if field != "parts")
        turns[tile] = place + 12 * seen[shape]
        seen[shape] += 1
    return [tile for tile in sorted(turns, key=turns.__getitem__) if tile != present][:_MOST_CANDIDATES]


def _signature(kernel: GroupKernel) -> str:
    anchor = kernel.groups[0].anchor
    return anchor.op.signature if anchor is not None and isinstance(anchor.op, Contract) else ""


def _run(
    compiler: Compiler, arrays: Sequence[np.ndarray], device: Device, trials: dict[str, list[Trial]]
) -> list[np.ndarray]:
    """Add a trial for each contraction, and return every output and update."""
    replay = warmed_up(compiler, arrays, device)
    results = [replay.read(compiler.assembly.numbers[root]) for root in compiler.compilation.roots]
    lengths = [min(end - start for start, end in spans) + _LAUNCH_SECONDS for spans in zip(*time_launches(replay, 5))]
    spent: dict[Tensor, float] = {}
    for (_, kernel), length in zip(launched_kernels(compiler, replay), lengths):
        anchor = kernel.groups[0].anchor
        if anchor is not None and _signature(kernel):
            spent[anchor] = length
        for parts in (x for x in kernel.arguments if x is not anchor and x in spent and getattr(x.op, "parts", 1) > 1):
            spent[parts] += length / len(kernel.groups)
    alike: dict[tuple[str, Tile], list[float]] = defaultdict(list)
    for node, length in spent.items():
        assert isinstance(node.op, Contract)
        alike[node.op.signature, node.op.tile].append(length)
    for (name, tile), each in alike.items():
        trials[name].append(Trial(tile, statistics.fmean(each)))
    return results


def _agree(result: np.ndarray, wanted: np.ndarray, compilation: Compilation) -> bool:
    if not is_float(wanted.dtype):
        return bool(np.mean(result != wanted) < 0.05) if wanted.size else True  # a near tie may fall either way
    halves = any(x.dtype in HALVES for kernel in compilation.kernels for x in kernel.arguments)
    rounded = compilation.context.precision != "fp32" or halves
    result, wanted = result.astype(np.float64), wanted.astype(np.float64)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return bool(np.allclose(result, wanted, rtol=0, atol=scale * (5e-2 if rounded else 2e-3), equal_nan=True))
