"""An ONNX file and its inputs on the command line, for every command that takes one."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import axfuse as af
from axfuse.graph.dtypes import convert, is_float

if TYPE_CHECKING:
    from axfuse.onnx import ValueInfo


def user_path(text: str) -> Path:
    """A shell leaves the ~ alone in `--output=~/o.npy`."""
    return Path(os.path.expanduser(text))


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="a .npy or .pb file for one input, or a .npz file with arrays by input name; inputs left out are random",
    )
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="NAME=LENGTHS",
        help="the shape of a random input, as in x=8,3,224,224, or a length that the model names, as in batch=8; "
        "other open lengths are 1",
    )


def onnx_graph(
    path: str | Path | bytes, inputs: Sequence[str] = (), shapes: Sequence[str] = (), device: af.Device | None = None
) -> tuple[list[af.Tensor], list[af.Tensor], list[np.ndarray], dict[str, af.Tensor]]:
    """The model's outputs and placeholders, specialised on some arrays; those arrays; and its tensors by name.

    `inputs` and `shapes` are the values of --input and --shape.
    """
    from axfuse.onnx.interface import check_feeds, flatten
    from axfuse.onnx.model import parse_model
    from axfuse.onnx.route import Draws, Request
    from axfuse.onnx.source import ModelFiles
    from axfuse.onnx.stored import Store
    from axfuse.onnx.support import check_support
    from axfuse.onnx.tiny import codes_of
    from axfuse.onnx.trace import Options, Trace

    model = parse_model(files := ModelFiles(path))
    check_support(model)
    feeds = check_feeds(model.interface, make_feeds(model.interface.required_inputs, inputs, shapes))
    arrays = flatten(feeds.values())
    request = Request(arrays, tuple(array.shape for array in arrays), Draws(), seed=0, number=0)
    trace = Trace(model, feeds, request, (), Options(device, "fp32", (), Store(files).weight), measures=False)
    outputs = flatten(codes_of(trace.values[info.name]) for info in model.graph.outputs)
    names = {name: value for name, value in trace.values.items() if isinstance(value, af.Tensor)}
    return outputs, trace.placeholders, arrays, names


def make_feeds(
    declared: Sequence[ValueInfo],
    inputs: Sequence[str],
    shapes: Sequence[str],
    seed: int = 0,
    overridable: Sequence[ValueInfo] = (),
) -> dict[str, np.ndarray]:
    """The arrays in the files, converted as an executor would, and random ones for the other `declared` inputs."""
    feeds = read_inputs(declared, inputs)
    for info in (*declared, *overridable):
        if info.name in feeds and info.dtype is not None:
            feeds[info.name] = convert(feeds[info.name], info.dtype, f'input "{info.name}"')
    given = dict(map(parse_shape, shapes))
    names = {info.name for info in declared}
    open_lengths = {length for info in declared for length in info.shape if isinstance(length, str)}
    for name, shape in given.items():
        if name in feeds:
            raise af.Error(f'"{name}" has both a file and a --shape.')
        if name not in names and (name not in open_lengths or len(shape) != 1):
            choices = ", ".join(f'"{each}"' for each in (*sorted(names), *sorted(open_lengths)))
            raise af.Error(f"--shape takes an input and its lengths, or a named length and one number: {choices}.")
    lengths = {name: shape[0] for name, shape in given.items() if name not in names}
    for info in declared:
        shape = feeds[info.name].shape if info.name in feeds else given.get(info.name, ())
        lengths |= {name: length for name, length in zip(info.shape, shape) if isinstance(name, str)}
    rng = np.random.default_rng(seed)
    for info in declared:
        if info.name not in feeds and not info.type.startswith("optional"):
            if info.dtype is None or not info.type.startswith("tensor") or not (info.ranked or info.name in given):
                raise af.Error(
                    f'cannot make up the input "{info.name}". Give it a file, or a --shape if it is a tensor.'
                )
            usual = tuple(n if isinstance(n, int) else lengths.get(n or "", 1) for n in info.shape)
            feeds[info.name] = _random(rng, given.get(info.name, usual), info.dtype, info.name)
    return feeds


def _random(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype, name: str) -> np.ndarray:
    try:
        if is_float(dtype):
            return np.asarray(rng.standard_normal(shape, np.float32), dtype)
        if dtype == np.uint8:
            return np.asarray(rng.integers(256, size=shape, dtype=np.uint8))
        return np.ones(shape, dtype)  # valid as a token, a mask and a length alike
    except (MemoryError, ValueError):
        raise af.Error(f'the input "{name}" of shape {shape} does not fit in memory.') from None


def parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, equals, lengths = text.rpartition("=")
    parts = [part.strip() for part in lengths.replace("x", ",").split(",")] if lengths else []
    if not equals or not all(part.isdecimal() for part in parts):
        raise af.Error(f'--shape is written as in x=8,3,224,224 or batch=8, but got "{text}".')
    return name, tuple(map(int, parts))


def read_inputs(declared: Sequence[ValueInfo], inputs: Sequence[str]) -> dict[str, np.ndarray]:
    """An array without a name goes to the first input that has none."""
    names = [info.name for info in declared]
    feeds: dict[str, np.ndarray] = {}
    unnamed = []
    for text in inputs:
        given = max((name for name in names if text.startswith(name + "=")), key=len, default=None)
        if given is None and "=" in text and not os.path.exists(user_path(text)):
            given = text.partition("=")[0]
        found = _read_arrays(user_path(text if given is None else text[len(given) + 1 :]), names)
        if given is not None and len(found) != 1:
            raise af.Error(f'a .npz file of {len(found)} arrays names them itself, so leave "{given}=" out.')
        for own, array in found:
            name = own if given is None else given
            if name is None:
                unnamed.append(array)
            else:
                feeds[name] = array
    free = [name for name in names if name not in feeds]
    if len(unnamed) > len(free):
        raise af.Error(f"there are more input files than the model's {len(declared)} inputs.")
    return feeds | dict(zip(free, unnamed))


def _read_arrays(path: Path, names: Sequence[str]) -> list[tuple[str | None, np.ndarray]]:
    """The arrays in a file, each with its name, or with None if it has only one that a program made up."""
    try:
        if path.suffix.lower() == ".pb":
            name, array = _read_onnx_tensor(path)
            return [(name if name in names else None, array)]
        with open(path, "rb") as file:
            found = np.load(file)
            if isinstance(found, np.ndarray):
                return [(None, found)]
            arrays = dict(found)
    except af.Error:
        raise
    except OSError as error:
        raise af.Error(f"cannot read {path}: {error.strerror or error}.") from None
    except Exception:  # damage shows as an error of zlib, zipfile, protobuf, or Python's parser of the header
        arrays = {}
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise af.Error(f"{path} is not a whole .npy or .npz file of numbers, or a .pb file of one ONNX tensor.")
    return [(None if key not in names and re.fullmatch(r"arr_\d+", key) else key, arrays[key]) for key in arrays]


def _read_onnx_tensor(path: Path) -> tuple[str, np.ndarray]:
    import onnx

    from axfuse.onnx.reading import read_array
    from axfuse.onnx.source import ModelFiles

    tensor = onnx.load_tensor_from_string(path.read_bytes())
    try:
        return tensor.name, read_array(tensor, ModelFiles(path))
    except af.Error as error:
        raise af.Error(f"cannot read {path} as one ONNX tensor: {error}") from None
