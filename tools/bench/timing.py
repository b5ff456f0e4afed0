"""Timing rivals side by side: results checked first, then warm, interleaved rounds."""

from __future__ import annotations

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import numpy as np
import pyopencl.array

import axfuse as af

_FEWEST_ROUNDS, _MOST_ROUNDS, _CONTEST_SECONDS = 5, 25, 8
_ROUND_SECONDS = 0.05
_NAP_SECONDS, _MOST_NAPS = 0.02, 50


@dataclass(frozen=True)
class Runner:
    call: Callable[[], Any]
    wait: Callable[[], Any] = lambda: None
    to_numpy: Callable[[Any], Sequence[np.ndarray]] = list
    label: str = ""  # reported if this is the fastest variant of a peer


@dataclass(frozen=True)
class Contest:
    """A peer may have several variants, such as memory formats. It is credited with the fastest."""

    ours: Runner
    peers: Mapping[str, Sequence[Runner]]
    tolerance: float  # as a share of the largest value of each result
    bounds: Mapping[str, float] = field(default_factory=dict)  # other times to compare with
    notes: Mapping[str, Any] = field(default_factory=dict)
    checked_calls: int = 1


@dataclass(frozen=True)
class Outcome:
    seconds: float
    peers: dict[str, float]
    error: float
    notes: Mapping[str, Any]


Entry = Callable[[], Contest | Outcome]  # sets a contest up


def our_runner(executor: af.Executor, arrays: Sequence[np.ndarray]) -> Runner:
    """NumPy in and out on a CPU; on a GPU the arrays stay there. The executor has a list of outputs."""
    if executor.device.is_cpu:
        return Runner(lambda: executor(*arrays), executor.device.queue.finish)  # updates in place outlast a call
    given = [pyopencl.array.to_device(executor.device.queue, np.asarray(array, order="C")) for array in arrays]
    out: list[Any] = []

    def call() -> list[Any]:
        out[:] = executor.enqueue(*given, out=out or None)
        return out

    return Runner(call, executor.device.queue.finish, lambda results: [result.get() for result in results])


def joined(first: Entry, second: Entry, name: str) -> Contest | Outcome:
    """The first contest, with our side of the second as one more peer."""
    contest, other = first(), second()
    if isinstance(contest, Contest) and isinstance(other, Contest):
        return replace(contest, peers={**contest.peers, name: [other.ours]})
    assert isinstance(contest, Outcome) and isinstance(other, Outcome)
    return replace(contest, peers={**contest.peers, name: other.seconds})


def compete(contest: Contest | Outcome, settle: bool) -> Outcome:
    if isinstance(contest, Outcome):  # it kept its own time
        return contest
    runners = [contest.ours, *(runner for variants in contest.peers.values() for runner in variants)]
    ours, *theirs = (_results(runner, contest.checked_calls) for runner in runners)
    errors = [relative_error(mine, other) for results in theirs for mine, other in zip(ours, results, strict=True)]
    if not all(error <= contest.tolerance for error in errors):
        raise af.Error(f"the results differ from a peer's by {np.max(errors):.2g}, above {contest.tolerance:.2g}.")
    calls = [max(round(_ROUND_SECONDS / _warm_time(runner)), 1) for runner in runners]
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _CONTEST_SECONDS * settle
    while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.perf_counter() < deadline):
        rounds.append([])
        for runner, count in zip(runners, calls):
            if settle:
                wait_for_idle_threads()
                if count > 1:  # waking up would show in a short call
                    runner.call()
            rounds[-1].append(_time(runner, count))
    medians = iter([statistics.median(times) for times in zip(*rounds)])
    seconds = next(medians)
    best = {name: min([(next(medians), each.label) for each in variants]) for name, variants in contest.peers.items()}
    peers = {name: time for name, (time, _) in best.items()}
    notes = {**contest.notes, **{f"for {name}": label for name, (_, label) in best.items() if label}}
    return Outcome(seconds, {**peers, **contest.bounds}, max(errors, default=0.0), notes)


def wait_for_idle_threads() -> None:
    """A rival's threads go on spinning after its call: OpenBLAS's for over 100 ms."""
    for _ in range(_MOST_NAPS):
        before = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - before < _NAP_SECONDS / 10:
            return


def _warm_time(runner: Runner) -> float:
    first = _time(runner, 1)
    return first if first > 4 * _ROUND_SECONDS else _time(runner, 3)


def _results(runner: Runner, calls: int) -> list[np.ndarray]:
    return [np.array(each, np.float32) for _ in range(calls) for each in runner.to_numpy(runner.call())]


def relative_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(np.abs(ours - theirs).max() / np.abs(theirs).max()) if ours.shape == theirs.shape else np.inf


def _time(runner: Runner, calls: int) -> float:
    runner.wait()
    start = time.perf_counter()
    for _ in range(calls):
        runner.call()
    runner.wait()
    return (time.perf_counter() - start) / calls


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


@contextmanager
def empty_caches() -> Iterator[None]:
    """Ours and Inductor's, for this process and those that it starts meanwhile."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {"AXFUSE_CACHE_DIR": f"{folder}/axfuse", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        with mock.patch.dict(os.environ, caches):
            yield
