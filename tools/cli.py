"""The `axfuse` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

import axfuse
from axfuse.graph.errors import Error

# name: (summary, example)
COMMANDS = {
    "demo": ("train a small CNN on handwritten digits, and say what the compiler did", "axfuse demo"),
    "devices": ("list the OpenCL devices, their limits and their fast paths", "axfuse devices --json"),
    "selftest": ("check every kernel template against NumPy on a device", "axfuse selftest --device 0"),
    "dump": ("show a graph before and after each pass, and its kernels", "axfuse dump model.onnx -o graph.html"),
    "run": ("run an ONNX model or a saved program", "axfuse run model.onnx"),
    "compile": ("save a model as a program, or as a C project", "axfuse compile model.onnx -o net.axf"),
    "chat": ("talk with a language model", "axfuse chat HuggingFaceTB/SmolLM2-135M-Instruct --weights q8_0"),
    "profile": ("time each kernel of a model on the device", "axfuse profile model.onnx --trace trace.json"),
    "registers": ("compile networks for AMD's and Intel's GPUs, and report spills", "axfuse registers --family arc"),
    "bench": ("time workloads beside their peers", "axfuse bench resnet18"),
    "tune": ("search for the fastest tiles on this device, and keep them", "axfuse tune model.onnx"),
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may have letters that the terminal's encoding lacks
    try:
        args = _parse(list(sys.argv[1:] if argv is None else argv))
        return int(args.run(args))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except BaseException as error:
        if _comes_from_ctrl_c(error):
            return 130
        if not isinstance(error, Error | OSError):
            raise
        print(f"axfuse: {error}", file=sys.stderr)
        return 1


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="axfuse", description=axfuse.__doc__, epilog="example: axfuse demo")
    parser.add_argument("--version", action="version", version=f"axfuse {axfuse.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")
    for name, (summary, example) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, epilog=f"example: {example}")
        if argv[:1] == [name]:  # the others may need packages that are not installed
            module = importlib.import_module(f"axfuse.tools.{name}")
            module.add_arguments(command)
            command.set_defaults(command=name, run=module.run)
            return command.parse_intermixed_args(argv[1:])  # so that files may follow an option
    return parser.parse_args(argv)


def _comes_from_ctrl_c(error: BaseException | None) -> bool:
    """A compiled module that is interrupted while it is imported raises an error of its own."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__ or error.__context__
    return error is not None
