"""From `model.onnx` or `file.py:name` on the command line to an executor, and arrays to call it with."""

from __future__ import annotations

import argparse
import contextlib
import runpy
import sys
import traceback
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import axfuse as af
from axfuse.graph.axes import suggestion
from axfuse.graph.primitives.leaves import Placeholder
from axfuse.graph.walk import in_order
from axfuse.runtime.options import PRECISIONS
from axfuse.tools.onnx_input import add_input_arguments, make_feeds, onnx_graph, user_path


class Program(NamedTuple):
    executor: af.Executor
    arrays: list[np.ndarray]
    names: Mapping[str, af.Tensor]  # what a model file calls its tensors


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="an index or part of a name from `axfuse devices` (default: the best)")


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    """The arguments that `from_arguments` reads."""
    parser.add_argument(
        "program",
        nargs="?",
        help="model.onnx, or file.py:name, where name is an executor, a tensor, a list of tensors, or a function "
        "that returns one of them (default: a small example)",
    )
    add_input_arguments(parser)
    add_device_argument(parser)
    parser.add_argument("--precision", choices=PRECISIONS, help="what contractions may round their operands to")
    parser.add_argument("--disable", action="append", default=[], metavar="PASS", help="turn an optional pass off")


def from_arguments(args: argparse.Namespace) -> Program:
    return load(args.program, args.input, args.shape, args.device, args.precision, args.disable)


def load(
    spec: str | None,
    inputs: Sequence[str] = (),
    shapes: Sequence[str] = (),
    device: af.Device | str | int | None = None,
    precision: str | None = None,
    disable: Collection[str] = (),
) -> Program:
    """The program that `spec` names, or a small example for None.

    `inputs` and `shapes` are the values of --input and --shape; inputs without a file are random. An executor from a
    Python file keeps the options that are not given here.
    """
    if spec is not None and not names_python(spec):
        chosen = af.device(device)
        outputs, placeholders, arrays, names = onnx_graph(user_path(spec), inputs, shapes, chosen)
        compiled = af.executor(outputs, *placeholders, device=chosen, precision=precision or "fp32", disable=disable)
        return Program(compiled, list(arrays), names)

    compiled = python_executor(spec, device, precision, disable)
    return Program(compiled, _arrays(compiled._computation.inputs, inputs, shapes), {})


def names_python(spec: str) -> bool:
    """Whether it has the form file.py:name."""
    if spec.lower().endswith(".py"):
        raise af.Error(f"say what to take from the file, as in {spec}:name.")
    return spec.rpartition(":")[0].lower().endswith(".py")


def python_executor(
    spec: str | None, device: af.Device | str | int | None, precision: str | None, disable: Collection[str]
) -> af.Executor:
    file, _, name = (spec or "").rpartition(":")
    found = example() if spec is None else _from_python(user_path(file), name)
    if isinstance(found, af.Executor):
        return _with_options(found, device, precision, disable)
    outputs = _as_tensors(found, spec)
    placeholders = [node for node in in_order(outputs) if isinstance(node.op, Placeholder)]
    return af.executor(outputs, *placeholders, device=device, precision=precision or "fp32", disable=disable)


def _with_options(
    old: af.Executor, device: af.Device | str | int | None, precision: str | None, disable: Collection[str]
) -> af.Executor:
    if device is None and precision is None and not disable:
        return old
    computation, context = old._computation, old._settings.context
    return af.executor(
        computation.request,
        *computation.inputs,
        updates=computation.updates,
        device=old.device if device is None else device,
        precision=precision or context.precision,
        disable={*disable, *old._settings.disabled},
        shard=old.shard,
        local_slices=getattr(old, "_local_slices", False),
        shard_state=getattr(old, "_shard_state", False),
        convolution=context.convolution,
    )


def example() -> list[af.Tensor]:
    """A convolution with a bias, its loss and its gradients."""
    rng = np.random.default_rng(0)
    x = af.placeholder({"N": 8, "C": 16, "H": 16, "W": 16}, name="x")
    w = af.variable(rng.normal(0, 0.1, (32, 16, 3, 3)), ("K", "C", "R", "S"), name="w")
    b = af.variable(np.zeros(32), "K", name="b")
    y = af.relu(af.conv(x, w, over="C", window={"H": "R", "W": "S"}, pad=1) + b)
    loss = af.sum(y * y, over=("N", "K", "H", "W"))
    return [loss, *af.grad(loss, [w, b])]


def _from_python(file: Path, name: str) -> Any:
    """Runs the file as an import would. What it prints goes to stderr, out of the way of the command's output."""
    if not file.is_file():
        raise af.Error(f"there is no file {file}.")
    arguments, path = sys.argv, list(sys.path)
    sys.argv, sys.path[:0] = [str(file)], [str(file.resolve().parent)]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            names = runpy.run_path(str(file), run_name="__program__")
            found = names.get(name)
            if callable(found) and not isinstance(found, af.Executor):
                found = found()
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        where = f"{file}:{lines[-1]}" if lines else f"{file}:{name}"
        raise af.Error(f"{where}: {type(error).__name__}: {' '.join(str(error).split())}") from error
    finally:
        sys.argv, sys.path[:] = arguments, path
    if name not in names:
        raise af.Error(f'{file} has no "{name}".{suggestion([name], list(names))}')
    return found


def _as_tensors(found: Any, spec: str | None) -> list[af.Tensor]:
    tensors = list(found) if isinstance(found, list | tuple) else [found]
    if not tensors or not all(isinstance(each, af.Tensor) for each in tensors):
        raise af.Error(f"{spec} must give an executor, a tensor or a list of tensors, but gave {type(found).__name__}.")
    return tensors


def _arrays(placeholders: Sequence[af.Tensor], inputs: Sequence[str], shapes: Sequence[str]) -> list[np.ndarray]:
    """Placeholders are declared as an ONNX model's inputs are, with an unknown length going by its axis's name."""
    names = [getattr(node.op, "name", None) for node in placeholders]
    names = [name if name and names.count(name) == 1 else f"input{number}" for number, name in enumerate(names)]
    declared: list[Any] = [
        SimpleNamespace(
            name=name,
            shape=[axis.name if axis.length is None else axis.length for axis in node.axes],
            dtype=node.dtype,
            type="tensor",
            ranked=True,
        )
        for name, node in zip(names, placeholders)
    ]
    feeds = make_feeds(declared, inputs, shapes)
    if unknown := [name for name in feeds if name not in names]:
        raise af.Error(f'there is no input "{unknown[0]}". There are: {", ".join(map(str, names))}.')
    return [feeds[str(name)] for name in names]
