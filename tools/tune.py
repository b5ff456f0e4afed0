"""`axfuse tune`: search for the fastest tiles of a program on this device, and keep them."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict

from axfuse.runtime.diagnostics.report_text import table, time_text
from axfuse.runtime.tuning import winners
from axfuse.tools.programs import add_program_arguments, from_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program_arguments(parser)
    parser.add_argument("--seconds", type=float, default=60, help="start no new round after this long (default: 60)")
    parser.add_argument("--json", action="store_true", help="print every trial as JSON")


def run(args: argparse.Namespace) -> int:
    executor, arrays, _ = from_arguments(args)
    trials = executor._search(tuple(array.shape for array in arrays), args.seconds)
    if args.json:
        print(
            json.dumps(
                {name: [{**asdict(t.tile), "seconds": t.seconds} for t in each] for name, each in trials.items()}
            )
        )
        return 0
    rows = [["loops", "tried", "before", "after", "tile"]]
    for name, best in winners(trials).items():
        times = [time_text(trials[name][0].seconds), time_text(best.seconds)]
        rows.append([name[: name.index("]") + 1], str(len(trials[name])), *times, repr(best.tile)])
    print("\n".join(table(rows, right=(1, 2, 3))) if trials else "There is no contraction to tune.")
    return 0
