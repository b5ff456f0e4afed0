"""`axfuse bench streams --model FILE --vary AXIS=LOW:HIGH`: calls whose shapes were never seen before."""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np

import axfuse as af
from axfuse.runtime.diagnostics.report_text import time_text
from axfuse.tools.bench.timing import relative_error, wait_for_idle_threads

Feeds = Mapping[str, np.ndarray]

_ROUNDS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="FILE", help="for streams: an ONNX model with open lengths")
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="AXIS=LOW:HIGH[:STEP]",
        help="for streams: the range of an open length, by the model's name for it or by its position",
    )
    parser.add_argument("--stream-length", type=int, default=30, help="for streams: how many shapes")


def run(args: argparse.Namespace) -> int:
    """From an empty cache. The first pass over the stream compiles, and another stream is then timed."""
    import onnxruntime

    from axfuse.onnx import Session

    if not args.model:
        raise af.Error("streams needs --model FILE.onnx, and --vary for each of its open lengths.")
    device, ranges, random = af.device(args.device), dict(map(_range, args.vary)), np.random.default_rng(0)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = device.target.units
    peer = onnxruntime.InferenceSession(args.model, options)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, AXFUSE_CACHE_DIR=folder):
        ours = Session(args.model, device=device)
        first, fresh = (
            [_feeds(ours.get_inputs(), ranges, random) for _ in range(args.stream_length)] for _ in range(2)
        )
        cold = _seconds(ours.run, first)
        rounds = [[_seconds(each.run, fresh) for each in (ours, peer)] for _ in range(_ROUNDS)]
        error = max(relative_error(ours.run(None, feeds)[0], peer.run(None, feeds)[0]) for feeds in fresh[:3])
        exact = Session(args.model, device=device, specialize=True)
        few = fresh[:3]
        _seconds(exact.run, few)
        beside = [[_seconds(each.run, few) for each in (ours, exact)] for _ in range(3 * _ROUNDS)]
    (own, theirs), (general, special) = ([statistics.median(x) for x in zip(*each)] for each in (rounds, beside))
    print(
        f"{args.stream_length} shapes from an empty cache: {time_text(cold)}; {ours.compilations} compilations in all"
    )
    print(f"as many more: {time_text(own)}; ONNX Runtime {time_text(theirs)} ({theirs / own:.2f}); error {error:.0e}")
    print(f"3 of them: {time_text(general)}; with specialize=True {time_text(special)} ({special / general:.2f})")
    return 0


def _range(text: str) -> tuple[str, range]:
    name, _, numbers = text.partition("=")
    try:
        low, high, *step = map(int, numbers.split(":"))
        return name, range(low, high + 1, *step)
    except (ValueError, TypeError):
        raise af.Error(f'--vary takes AXIS=LOW:HIGH or AXIS=LOW:HIGH:STEP, but got "{text}".') from None


def _feeds(inputs: Sequence[Any], ranges: Mapping[str, range], random: np.random.Generator) -> Feeds:
    """An open length that has no range is 1. Integers are 1, which suits both tokens and masks."""
    drawn, feeds = {name: int(random.choice(own)) for name, own in ranges.items()}, {}
    for info in inputs:
        shape = [
            n if isinstance(n, int) else drawn.get(n, drawn.get(str(axis), 1)) for axis, n in enumerate(info.shape)
        ]
        feeds[info.name] = (random.standard_normal(shape) if info.dtype.kind == "f" else np.ones(shape)).astype(
            info.dtype
        )
    return feeds


def _seconds(call: Callable[[None, Feeds], object], stream: Sequence[Feeds]) -> float:
    wait_for_idle_threads()
    start = time.perf_counter()
    for feeds in stream:
        call(None, feeds)
    return time.perf_counter() - start
