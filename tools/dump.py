"""Show a graph before and after each pass, and its kernels."""

from __future__ import annotations

import argparse

from axfuse._dump import FORMATS, check_format, write
from axfuse._dump.naming import with_names
from axfuse._dump.records import record_plan
from axfuse.runtime.distributed.sharding import preview
from axfuse.tools.programs import add_program_arguments, from_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program_arguments(parser)
    parser.add_argument("-o", "--output", help=f"a file, whose suffix gives the format: {' '.join(FORMATS.values())}")
    parser.add_argument("--format", choices=FORMATS, help="html is the viewer, and source is OpenCL (default: text)")
    parser.add_argument("--json", dest="format", action="store_const", const="json", help="the same as --format json")
    parser.add_argument("--stage", help='only "input", the graph after this pass, or "kernels"')
    parser.add_argument("--diff", metavar="PASS", help="only what this pass changed")
    parser.add_argument("--shard", metavar="AXIS", help="show the first rank's share, with its collectives")
    parser.add_argument("--ranks", type=int, default=2, help="how many ranks share that axis (default: 2)")


def run(args: argparse.Namespace) -> int:
    format = check_format(args.format, args.output, args.stage, args.diff)
    executor, arrays, names = from_arguments(args)
    axis, shapes = args.shard or executor.shard, [array.shape for array in arrays]
    plan = preview(executor, axis, args.ranks, shapes) if axis else executor.plan_for(*shapes)
    records = with_names(record_plan(plan), names, executor._computation.outputs)
    text = write(records, args.output, format, args.stage, args.diff)
    print(f"wrote {args.output}\n" if args.output else text, end="")
    return 0
