"""Time each kernel of a model on the device."""

from __future__ import annotations

import argparse
import json

import axfuse as af
from axfuse.tools.programs import add_program_arguments, from_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program_arguments(parser)
    parser.add_argument("--repeats", type=int, default=10, help="calls to take the median of (default: 10)")
    parser.add_argument("--top", type=int, default=20, help="how many kernels to list; 0 lists all (default: 20)")
    parser.add_argument("--trace", metavar="FILE.json", help="write a timeline for Perfetto")
    parser.add_argument("--roofline", metavar="FILE.svg", help="write a roofline plot")
    parser.add_argument("--json", action="store_true", help="print every figure as JSON")


def run(args: argparse.Namespace) -> int:
    if args.top < 0:
        raise af.Error(f"--top is from 0 up, but got {args.top}.")
    executor, arrays, _ = from_arguments(args)
    profile = executor.profile(*arrays, repeats=args.repeats)
    print(json.dumps(profile.as_dict(), indent=2) if args.json else profile.table(args.top or None))
    if args.trace:
        profile.save_trace(args.trace)
    if args.roofline:
        profile.save_roofline(args.roofline)
    return 0
