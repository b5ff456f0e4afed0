"""`axfuse bench streams --model FILE --vary AXIS=LOW:HIGH`: calls whose shapes were never seen before."""

from __future__ import annotations

import argparse
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count, islice
from typing import Any
from unittest import mock

import numpy as np

import axfuse as af
from axfuse.runtime.diagnostics.report_text import time_text
from axfuse.runtime.launch.transfer import Transfer
from axfuse.tools.bench.scaling import resident_bytes
from axfuse.tools.bench.timing import empty_caches, in_new_process, relative_error, wait_for_idle_threads
from axfuse.tools.onnx_input import read_inputs

Feeds = Mapping[str, np.ndarray]

_ROUNDS = 3
_SAMPLES = 5
_LEAST_TURNS, _LEAST_SECONDS = 9, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="FILE", help="for streams: an ONNX model with open lengths")
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="AXIS=LOW:HIGH[:STEP]",
        help="for streams: the range of an open length, by the model's name for it or by its position. "
        "AXIS=OTHER+N follows an earlier one, and an integer input in place of AXIS gets that number as its values",
    )
    parser.add_argument("--stream-length", type=int, default=30, help="for streams: how many shapes")
    parser.add_argument("--memory", type=int, default=0, metavar="N", help="for streams: watch memory over N shapes")


def run(args: argparse.Namespace) -> int:
    """From an empty cache. The first pass over the stream compiles, and each timed round has new shapes."""
    if not args.model:
        raise af.Error("streams needs --model FILE.onnx, and --vary for each of its open lengths.")
    device = af.device(args.device)
    units = device.target.units if device.is_cpu else 0  # which leaves the choice to ONNX Runtime
    with empty_caches():
        ours, peer = _ours(args), _peer(args, units)
        stream = _stream(args, ours.get_inputs())
        parts = (list(islice(stream, args.stream_length)) for _ in count())
        cold = _seconds(ours.run, next(parts))
        _seconds(peer.run, fresh := next(parts))
        rounds = [[_seconds(each.run, part) for each in (ours, peer)] for part in islice(parts, _ROUNDS)]
        host = statistics.median(_until_the_first_launch(ours.run, feeds) for feeds in next(parts))
        error = max(relative_error(ours.run(None, feeds)[0], peer.run(None, feeds)[0]) for feeds in fresh[:3])
        general, special = _in_turns([ours.run, _ours(args, specialize=True).run], fresh[:3])
    own, theirs = sorted(rounds, key=lambda pair: pair[1] / pair[0])[_ROUNDS // 2]
    print(
        f"{args.stream_length} shapes from an empty cache: {time_text(cold)}; {ours.compilations} compilations in all"
    )
    print(f"as many more: {time_text(own)}; ONNX Runtime {time_text(theirs)} ({theirs / own:.2f}); error {error:.0e}")
    print(f"3 of them: {time_text(general)}; with specialize=True {time_text(special)} ({special / general:.2f})")
    print(f"the host's time for a new shape: {time_text(host)}")
    for name, threads in (("axfuse", None), ("ONNX Runtime", units)) if args.memory else ():
        with empty_caches():
            sizes = in_new_process(_megabytes, args, ours.get_inputs(), threads)
        print(f"MB that {name} adds to a process, after each of {_SAMPLES} parts of {args.memory} shapes:", *sizes)
    return 0


def _ours(args: argparse.Namespace, specialize: bool = False) -> Any:
    from axfuse.onnx import Session

    return Session(args.model, device=args.device, specialize=specialize)


def _peer(args: argparse.Namespace, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(args.model, options)


def _megabytes(args: argparse.Namespace, inputs: Sequence[Any], peer_threads: int | None) -> list[int]:
    before, stream, sizes = resident_bytes(), _stream(args, inputs), []
    session = _ours(args) if peer_threads is None else _peer(args, peer_threads)
    for _ in range(_SAMPLES):
        for feeds in islice(stream, -(-args.memory // _SAMPLES)):
            session.run(None, feeds)
        sizes.append((resident_bytes() - before) // 10**6)
    return sizes


def _stream(args: argparse.Namespace, inputs: Sequence[Any]) -> Iterator[Feeds]:
    """An open length that has no range is 1. So are integers, which suits both tokens and masks."""
    random, given = np.random.default_rng(0), read_inputs(inputs, args.input)
    while True:
        drawn: dict[str, int] = {}
        for name, _, rule in (text.partition("=") for text in args.vary):
            drawn[name] = _drawn(rule, drawn, random)
        feeds = {}
        for info in inputs:
            shape = [
                n if isinstance(n, int) else drawn.get(n, drawn.get(str(axis), 1)) for axis, n in enumerate(info.shape)
            ]
            made = random.standard_normal(shape) if info.dtype.kind == "f" else np.full(shape, drawn.get(info.name, 1))
            feeds[info.name] = given.get(info.name, made).astype(info.dtype)
        yield feeds


def _drawn(rule: str, earlier: Mapping[str, int], random: np.random.Generator) -> int:
    if (follows := re.fullmatch(r"(.+)\+(\d+)", rule)) and follows[1] in earlier:
        return earlier[follows[1]] + int(follows[2])
    try:
        low, high, *step = map(int, rule.split(":"))
        return int(random.choice(range(low, high + 1, *step)))
    except (ValueError, TypeError):
        raise af.Error(f'--vary takes AXIS=LOW:HIGH, AXIS=LOW:HIGH:STEP or AXIS=OTHER+N, but got "{rule}".') from None


def _until_the_first_launch(call: Callable[[None, Feeds], object], feeds: Feeds) -> float:
    """The call ends once its program has been found, and has got its lengths and its memory."""
    ends = []

    def end(*_: object) -> None:
        ends.append(time.perf_counter())
        raise InterruptedError

    with mock.patch.object(Transfer, "call", end), suppress(InterruptedError):
        start = time.perf_counter()
        call(None, feeds)
    return ends[0] - start


def _in_turns(calls: Sequence[Callable[[None, Feeds], object]], stream: Sequence[Feeds]) -> list[float]:
    """The median seconds of each, once it has seen these shapes."""
    for call in calls:
        _seconds(call, stream)
    turns: list[list[float]] = []
    end = time.perf_counter() + _LEAST_SECONDS
    while len(turns) < _LEAST_TURNS or time.perf_counter() < end:
        turns.append([_seconds(call, stream) for call in calls])
    return [statistics.median(own) for own in zip(*turns)]


def _seconds(call: Callable[[None, Feeds], object], stream: Sequence[Feeds]) -> float:
    wait_for_idle_threads()
    start = time.perf_counter()
    for feeds in stream:
        call(None, feeds)
    return time.perf_counter() - start
