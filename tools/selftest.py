"""Check every kernel template against NumPy on a device, and give a report for a bug ticket."""

from __future__ import annotations

import argparse
import json
import platform
import re
import time
import timeit
from importlib import metadata
from pathlib import Path
from typing import Any

import axfuse as af
from axfuse.runtime.device.loop_limit import LoopsCutShort
from axfuse.runtime.device.ranking import GPU
from axfuse.testing import Mismatch, compare
from axfuse.tools.devices import describe, fact_lines
from axfuse.tools.programs import add_device_argument
from axfuse.tools.selftest_cases import CASES, Case, Inputs

_TIMED_CALLS = 3
_FOLDERS = re.compile(r"""(?<![\w.])(?:[A-Za-z]:)?[/\\](?:[^/\\\n":]+[/\\])+""")  # of an absolute path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--only", action="append", metavar="TEXT", help="run only the cases whose names contain TEXT")
    parser.add_argument("--report", type=Path, metavar="FILE", help="also write it to FILE, with timings")


def run(args: argparse.Namespace) -> int:
    def say(*lines: str, end: str = "\n") -> None:
        if not args.json:
            print(*lines, sep="\n", end=end, flush=True)

    def save() -> None:
        if args.report:
            args.report.write_text(json.dumps(report, indent=2) + "\n")

    for text in args.only or []:
        if not any(text in case.name for case in CASES):
            raise af.Error(f'no case has "{text}" in its name. There are: {"; ".join(case.name for case in CASES)}.')
    cases = [case for case in CASES if any(text in case.name for text in args.only or [""])]
    device, start = af.device(args.device), time.perf_counter()
    versions = {"axfuse": af.__version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in ("pyopencl", "numpy")}
    results: list[dict[str, Any]] = []
    report: dict[str, Any] = {"versions": versions, "system": platform.platform(), "device": describe(device)}
    report["cases"] = results
    say(", ".join(f"{name} {version}" for name, version in versions.items()), report["system"])
    say(device.name, *fact_lines(report["device"]), "")
    for case in cases:
        # First, so that the screen and the file both name a case that crashes the driver.
        results.append(result := {"name": case.name, "status": "did not end", "reason": ""})
        save()
        say(f"{case.name:<25} ", end="")
        result |= check(case, device, timed=bool(args.report))
        say(" ".join(filter(None, [result["status"], result["reason"]])))
    statuses, seconds = [result["status"] for result in results], time.perf_counter() - start
    passed, failed, skipped = map(statuses.count, ("ok", "FAILED", "skipped"))
    report |= {"device": describe(device), "failed": failed, "seconds": seconds}  # a fast path may have been given up
    save()
    say("", f"{passed} passed, {failed} failed, {skipped} skipped in {seconds:.1f} s")
    if args.json:
        print(json.dumps(report, indent=2))
    return int(failed > 0)


def check(case: Case, device: af.Device, timed: bool = False) -> dict[str, Any]:
    if case.needs_float64 and not device.target.fp64:
        return {"status": "skipped", "reason": "(the device has no float64)"}
    if case.large and device.kind != GPU:
        return {"status": "skipped", "reason": "(it is for GPUs)"}
    new, start = Inputs(), time.perf_counter()
    outputs = case.build(new)
    options: dict[str, Any] = {"updates": new.updates, "device": device}
    options |= {"precision": case.precision, "convolution": case.convolution}
    try:
        compare(outputs, new.feeds, **options)
        timings = {"check_seconds": time.perf_counter() - start}
        timings |= {"call_seconds": _call_seconds(outputs, new, options)} if timed else {}
    except LoopsCutShort:
        return {"status": "skipped", "reason": "(the driver cuts long loops short, and the call was rightly refused)"}
    except af.Error as error:
        reason = _culprit(outputs, new, options) if isinstance(error, Mismatch) else ""
        return {"status": "FAILED", "reason": _FOLDERS.sub("", reason or str(error))}  # they may name the user
    return {"status": "ok", "reason": "", **timings}


def _culprit(outputs: list[af.Tensor], new: Inputs, options: dict[str, Any]) -> str:
    try:
        compare(outputs, new.feeds, debug="compare", **options)
    except af.Error as error:
        return str(error)
    return ""


def _call_seconds(outputs: list[af.Tensor], new: Inputs, options: dict[str, Any]) -> float:
    arrays = [array.astype(node.dtype) for node, array in new.feeds.items()]
    with af.executor(outputs, *new.feeds, **options) as function:
        return min(timeit.repeat(lambda: function(*arrays), number=1, repeat=_TIMED_CALLS))
