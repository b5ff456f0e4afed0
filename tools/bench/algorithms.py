"""`axfuse bench conv`: each convolution algorithm's time and workspace, for the forward pass and both gradients."""

from __future__ import annotations

import argparse
import json
from typing import Any

import axfuse as af
from axfuse.codegen.memory_plan import byte_size
from axfuse.runtime.diagnostics.report_text import byte_text, table, time_text
from axfuse.tools.bench.networks import seeded
from axfuse.tools.bench.timing import Contest, compete, our_runner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options = parser.add_argument_group("for `axfuse bench conv`")
    options.add_argument(
        "--data", default="16x64x56x56", help="batch, channels and 1 to 3 lengths (default: %(default)s)"
    )
    options.add_argument("--filters", default="64x3x3", help="output channels and the window (default: %(default)s)")
    options.add_argument("--stride", type=int, default=1)
    options.add_argument("--pad", type=int, default=0)
    options.add_argument("--transposed", action="store_true")


def run(args: argparse.Namespace) -> int:
    (batch, channels, *lengths), (filters, *taps) = _lengths(args.data, 3), _lengths(args.filters, 2)
    if len(lengths) != len(taps) or len(taps) > 3:
        raise af.Error(f"--data {args.data} and --filters {args.filters} need 1 to 3 sliding axes, the same for both.")
    window = dict(zip("DHW"[-len(taps) :], "TRS"[-len(taps) :]))
    x = af.placeholder({"N": batch, **dict(zip(window, lengths)), "C": channels})
    w = af.variable(seeded("w", (filters, channels, *taps)), ("K", "C", *window.values()))
    y = (af.conv_transpose if args.transposed else af.conv)(x, w, "C", window, args.stride, args.pad)
    delta = af.placeholder(y.axes)
    arrays = [seeded(name, each.shape) for name, each in (("x", x), ("delta", delta))]  # type: ignore[arg-type]
    passes = {"forward": y, "data gradient": af.grad(y, x, delta), "filter gradient": af.grad(y, w, delta)}
    device, records = af.device(args.device), []
    for name, result in passes.items():
        made = {
            way: af.executor([result], x, delta, device=device, convolution=way)
            for way in ("direct", "winograd", "auto")
        }
        automatic = "winograd" if made.pop("auto").plan.rewrites["winograd"] else "direct"
        if not made["winograd"].plan.rewrites["winograd"]:
            del made["winograd"]
        direct, *others = (our_runner(executor, arrays) for executor in made.values())
        outcome = compete(Contest(direct, {"winograd": others} if others else {}, 1e-3), settle=False)
        for way, seconds in {"direct": outcome.seconds, **outcome.peers}.items():
            plan = made[way].plan
            compilation = plan.compilation
            workspace = sum(slot.size for slot in compilation.slots) + sum(map(byte_size, compilation.prepared))
            records.append(
                {
                    "pass": name,
                    "algorithm": way,
                    "seconds": seconds,
                    "workspace": workspace,
                    "default": way == automatic,
                }
            )
    print(json.dumps(records) if args.json else "\n".join(table([_HEADER, *map(_row, records)], right=(2, 3))))
    return 0


_HEADER = ["pass", "algorithm", "time", "workspace", ""]


def _row(record: dict[str, Any]) -> list[str]:
    figures = [time_text(record["seconds"]), byte_text(record["workspace"]), "default" * record["default"]]
    return [record["pass"], record["algorithm"], *figures]


def _lengths(text: str, fewest: int) -> list[int]:
    parts = text.split("x")
    if len(parts) < fewest or not all(part.isdecimal() and int(part) for part in parts):
        raise af.Error(f'"{text}" should be at least {fewest} lengths from 1 up, joined by "x".')
    return [int(part) for part in parts]
