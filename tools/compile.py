"""Compile a model ahead of time, to a saved program or to a C project."""

from __future__ import annotations

import argparse
import shlex
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

import axfuse as af
from axfuse._saved.bundle import Bundle, Port, unique_names
from axfuse._saved.c_project import check_folder, write_project
from axfuse._saved.examples import open_names
from axfuse._saved.executors import bundle_of, input_ports
from axfuse._saved.manifest import is_saved_program, write_bundle
from axfuse.graph.dtypes import convert
from axfuse.runtime.device.absent import described_device
from axfuse.runtime.diagnostics.report_text import byte_text
from axfuse.runtime.options import PRECISIONS
from axfuse.runtime.progress import Progress
from axfuse.tools.onnx_input import parse_shape, read_inputs, user_path
from axfuse.tools.programs import add_device_argument, names_python, python_executor

if TYPE_CHECKING:
    from axfuse.onnx import ValueInfo

Shapes = dict[str, list[tuple[int, ...]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="model.onnx, or file.py:name, where name is an executor or a tensor")
    parser.add_argument("-o", "--output", type=user_path, metavar="FILE", help="the saved program, such as net.axf")
    parser.add_argument("--c", type=user_path, metavar="FOLDER", help="write a C project there")
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="NAME=LENGTHS",
        help="compile only the size class of this length, as in batch=8, or of this shape, as in x=8,3,224,224; "
        "repeat it for several (default: every class)",
    )
    parser.add_argument(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="an example of an ONNX input whose values decide shapes or branches; repeat it for several",
    )
    parser.add_argument(
        "--target",
        type=user_path,
        metavar="FILE",
        help="compile for the machine on which `axfuse devices --json` wrote it",
    )
    add_device_argument(parser)
    parser.add_argument("--precision", choices=PRECISIONS, help="what contractions may round their operands to")
    parser.add_argument("--disable", action="append", default=[], metavar="PASS", help="turn an optional pass off")
    parser.add_argument("--no-binaries", action="store_true", help="leave out what the driver built")


def run(args: argparse.Namespace) -> int:
    _check_destinations(args)
    wanted = described_device(args.target, args.device) if args.target else args.device
    with warnings.catch_warnings(record=True) as caught, Progress("Compiling", args.model):
        bundle, device = (_from_python if names_python(args.model) else _from_onnx)(args, wanted)
    for warning in dict.fromkeys(str(each.message) for each in caught):
        print(f"axfuse: warning: {warning}", file=sys.stderr)
    count = len(bundle.variants)
    print(f"compiled {count} program{'s' * (count != 1)} for {device.name} ({device.platform})")
    if args.output:
        write_bundle(bundle, args.output)
        print(f"saved {args.output} ({byte_text(args.output.stat().st_size)})")
    if args.c:
        write_project(bundle, device, args.c)
        print(f"wrote a C project, which this builds: make -C {shlex.quote(str(args.c))}")
    return 0


def _check_destinations(args: argparse.Namespace) -> None:
    if not args.output and not args.c:
        raise af.Error("say where the result goes: -o net.axf for a saved program, or --c FOLDER for a C project.")
    if args.output and (not args.output.parent.is_dir() or args.output.is_dir()):
        raise af.Error(f"--output is a file in a folder that exists, but got {args.output}.")
    if args.output and args.output.is_file() and not is_saved_program(args.output) and args.output.stat().st_size:
        raise af.Error(f"{args.output} exists and is not a saved program, so it is left alone. Choose another name.")
    if args.c:
        check_folder(args.c)
    if is_saved_program(user_path(args.model)):
        raise af.Error(f"{args.model} is compiled already. Give the model that it was made from.")


def _from_onnx(args: argparse.Namespace, device: af.Device | str | None) -> tuple[Bundle, af.Device]:
    from axfuse._saved.models import bundle_of_model
    from axfuse.onnx.compiled_routes import CompiledRoutes

    model = CompiledRoutes(user_path(args.model), device, args.precision or "fp32", args.disable, specialize=False)
    declared = {info.name: info for info in model.interface.inputs}
    arrays = _examples(model.interface.inputs, args.input)
    named = [length for info in declared.values() for length in info.shape if isinstance(length, str)]
    lengths, shapes = _parsed_shapes(args.shape, list(declared), named)
    if both := arrays.keys() & shapes.keys():
        raise af.Error(f'"{min(both)}" has both a file and a --shape.')
    return bundle_of_model(model, lengths, shapes, arrays, binaries=not args.no_binaries), model.device


def _examples(declared: Sequence[ValueInfo], texts: Sequence[str]) -> dict[str, list[np.ndarray]]:
    """An input that is named several times has several arrays."""
    from axfuse.onnx.interface import check_names

    dtypes = {info.name: info.dtype for info in declared}
    named = [text for text in texts if any(text.startswith(f"{name}=") for name in dtypes)]
    groups = [read_inputs(declared, [text]) for text in named]
    others = [info for info in declared if not any(info.name in group for group in groups)]
    arrays: dict[str, list[np.ndarray]] = {}
    for group in [*groups, read_inputs(others, [text for text in texts if text not in named])]:
        check_names(group, declared, "input")
        for name, array in group.items():
            arrays.setdefault(name, []).append(convert(array, dtypes[name], f'input "{name}"'))
            if array.shape != arrays[name][0].shape:
                raise af.Error(f'the files for the input "{name}" hold arrays of different shapes.')
    return arrays


def _from_python(args: argparse.Namespace, device: af.Device | str | None) -> tuple[Bundle, af.Device]:
    if args.input:
        raise af.Error("an executor's programs do not depend on the values of its inputs, so leave --input out.")
    executor = python_executor(args.model, device, args.precision, args.disable)
    ports = input_ports(executor)
    by_name = dict(zip(unique_names(ports, "input"), ports))
    lengths, shapes = _parsed_shapes(args.shape, list(by_name), open_names(ports))
    return bundle_of(executor, _with_lengths_of(shapes, by_name, lengths), not args.no_binaries), executor.device


def _parsed_shapes(
    texts: Sequence[str], inputs: Sequence[str], named: Sequence[str]
) -> tuple[dict[str, list[int]], Shapes]:
    """The values of named lengths, and the shapes of inputs."""
    lengths: dict[str, list[int]] = {}
    shapes: Shapes = {}
    for name, shape in map(parse_shape, texts):
        if name in inputs:
            shapes.setdefault(name, []).append(shape)
        elif name in named and len(shape) == 1:
            lengths.setdefault(name, []).append(shape[0])
        else:
            choices = ", ".join(f'"{each}"' for each in dict.fromkeys([*inputs, *named]))
            raise af.Error(f"--shape takes an input and its lengths, or a named length and one number: {choices}.")
    return lengths, shapes


def _with_lengths_of(shapes: Shapes, ports: Mapping[str, Port], lengths: dict[str, list[int]]) -> dict[str, list[int]]:
    for name, given in shapes.items():
        declared = list(ports[name].shape or ())
        for shape in given:
            if len(shape) != len(declared) or any(type(x) is int and x != y for x, y in zip(declared, shape)):
                raise af.AxisError(f'input "{name}" has the shape {declared}, but --shape gives {list(shape)}.')
            for length, value in zip(declared, shape):
                if isinstance(length, str):
                    lengths.setdefault(length, []).append(value)
    return lengths
