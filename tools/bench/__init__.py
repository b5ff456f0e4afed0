"""`axfuse bench`: each workload beside its peer, in one run."""

from __future__ import annotations

import argparse
import fnmatch
import gc
import json
import statistics
import sys
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial

import axfuse as af
from axfuse.runtime.diagnostics.report_text import time_text
from axfuse.tools.bench import algorithms, decoding, inductor, language_models, resident, scaling, scaling_out, streams
from axfuse.tools.bench.timing import Entry, Outcome, compete, joined
from axfuse.tools.onnx_input import add_input_arguments
from axfuse.tools.programs import add_device_argument

_STUDIES = {
    "conv": algorithms,
    "scaling": scaling,
    "ranks": scaling_out,
    "torch": inductor,
    "torch-device": resident,
    "streams": streams,
    "llm": language_models,
    "decoding": decoding,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "workloads",
        nargs="*",
        help="the starts of names, patterns such as '*-half', or ONNX files (default: all). "
        "Or one study: conv (algorithms), scaling (graph size), ranks (MPI), torch (beside Inductor), "
        "torch-device (beside our own API), streams (new shapes), llm (beside llama.cpp), "
        "decoding (beside the bandwidth)",
    )
    add_device_argument(parser)
    parser.add_argument("--versus", metavar="DEVICE", help="also time axfuse on this device, as one more peer")
    parser.add_argument("--list", action="store_true", help="name the workloads for this device, and run none")
    parser.add_argument("--tune", type=float, default=0, metavar="SECONDS", help="tune each workload first")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, which is slow to start")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    add_input_arguments(parser)
    for module in _STUDIES.values():
        module.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if len(args.workloads) == 1 and args.workloads[0] in _STUDIES:
        return int(_STUDIES[args.workloads[0]].run(args))
    device = af.device(args.device)
    contests = _chosen(args, device)
    other = None if args.versus is None else af.device(args.versus)
    if other is not None:
        elsewhere = _chosen(args, other)
        if contests.keys() != elsewhere.keys():
            raise af.Error("--versus needs a device with the same workloads: two CPU runtimes, or two GPUs.")
        peer = f"axfuse on {other.platform}"
        contests = {name: partial(joined, make, elsewhere[name], peer) for name, make in contests.items()}
    if args.list:
        print("\n".join(contests))
        return 0
    if not args.json:
        print(f"{device.name} ({device.platform}). A ratio is the peer's time over ours: above 1, axfuse is faster.")
    outcomes: dict[str, Outcome] = {}
    for name, make in contests.items():
        try:
            outcomes[name] = compete(make(), settle=device.is_cpu)
        except af.Error as error:
            print(f"axfuse: {name}: {error}", file=sys.stderr, flush=True)
        gc.collect()
        if name in outcomes and not args.json:
            print(_row(name, outcomes[name]), flush=True)
    if args.json:
        print(json.dumps({"device": device.name, "workloads": {name: asdict(each) for name, each in outcomes.items()}}))
    else:
        _print_means(outcomes)
    return int(len(outcomes) < len(contests))


def _chosen(args: argparse.Namespace, device: af.Device) -> dict[str, Entry]:
    try:
        from axfuse.tools.bench.suite import suite
        from axfuse.tools.bench.workloads import Setting, onnx_file
    except ImportError as error:
        raise af.Error(f"the benchmark needs its peers ({error}): pip install torch onnx onnxruntime") from None
    setting = Setting(device, tune=args.tune, with_compile=args.compile)
    everything = dict(suite(setting))
    chosen: dict[str, Entry] = {}
    for pattern in args.workloads or ["*"]:
        if pattern.endswith(".onnx"):
            chosen[pattern] = partial(onnx_file, setting, pattern, args.input, args.shape)
            continue
        if not (names := fnmatch.filter(everything, pattern + "*")):
            raise af.Error(f'no workload matches "{pattern}". `axfuse bench --list` names them.')
        chosen |= {name: everything[name] for name in names}
    return chosen


def _row(name: str, outcome: Outcome) -> str:
    peers = [f"{peer} {time_text(time)} ({time / outcome.seconds:.2f})" for peer, time in outcome.peers.items()]
    notes = [f"error {outcome.error:.0e}", *(f"{value} {what}" for what, value in outcome.notes.items())]
    return f"{name:32} {time_text(outcome.seconds):>9}   {'; '.join(peers)}   [{', '.join(notes)}]"


def _print_means(outcomes: Mapping[str, Outcome]) -> None:
    for pattern in ("layer-*-fp32", "layer-*-half", "torchvision-*-b64-half", "torchvision-*-b1-half"):
        if rows := [outcomes[name] for name in fnmatch.filter(outcomes, pattern)]:
            ratio = statistics.geometric_mean(each.peers["PyTorch"] / each.seconds for each in rows)
            print(f"geometric mean of {len(rows)} rows of {pattern}: {ratio:.2f}")
