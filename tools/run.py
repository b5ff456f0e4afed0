"""Run an ONNX model or a saved program on given or random inputs, and save its outputs."""

from __future__ import annotations

import argparse
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

import axfuse as af
from axfuse._files import replacing
from axfuse.graph.dtypes import BFLOAT16
from axfuse.tools.onnx_input import add_input_arguments, make_feeds, user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=user_path, help="an ONNX file, or a saved program")
    parser.add_argument("files", nargs="*", default=[], metavar="FILE", help="the same as --input")
    add_input_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=user_path, help="save the outputs in a .npz file, or the only one in a .npy"
    )
    parser.add_argument("--seed", type=int, default=0, help="decides the random inputs and the model's random ops")
    parser.add_argument("--precision", default="fp32", choices=("fp32", "tf32", "fp16", "bf16"))
    parser.add_argument("--device", help="an index or part of a name from `axfuse devices` (default: the best)")


def run(args: argparse.Namespace) -> int:
    from axfuse.onnx import Session

    if args.output and (args.output.suffix.lower() not in (".npy", ".npz") or not args.output.parent.is_dir()):
        raise af.Error(f"--output is a .npz or .npy file in a folder that exists, but got {args.output}.")
    with Session(args.model, device=args.device, precision=args.precision, seed=args.seed) as session:
        names = [info.name for info in session.get_outputs()]
        if args.output and _holds_one_array(args.output) and len(names) > 1:
            raise af.Error(f"a .npy file holds one array, but the model has {len(names)} outputs. Use .npz.")
        feeds = make_feeds(
            session.get_inputs(),
            [*args.files, *args.input],
            args.shape,
            args.seed,
            session.get_overridable_initializers(),
        )
        outputs = _by_name(names, session.run(None, feeds))
    for role, arrays in (("input ", feeds), ("output", outputs)):
        for name, array in arrays.items():
            print(f"{role} {name}: {_summary(array)}")
    if args.output:
        _save(args.output, outputs)
        print(f"saved {args.output}")
    return 0


def _by_name(names: list[str], results: list[Any]) -> dict[str, np.ndarray]:
    """The items of a sequence are numbered, and bfloat16, which NumPy's files lack, becomes float32."""
    arrays: dict[str, np.ndarray] = {}
    for name, result in zip(names, results):
        if isinstance(result, list):
            arrays |= {f"{name}.{number}": item for number, item in enumerate(result)}
        elif result is not None:
            arrays[name] = result
    return {name: array.astype(np.float32) if array.dtype == BFLOAT16 else array for name, array in arrays.items()}


def _summary(array: np.ndarray) -> str:
    spread = f", from {float(array.min()):.6g} to {float(array.max()):.6g}" if array.size else ""
    return f"{array.dtype} {array.shape}{spread}"


def _holds_one_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _save(path: Path, arrays: dict[str, np.ndarray]) -> None:
    if _holds_one_array(path) and len(arrays) != 1:
        raise af.Error(f"a .npy file holds one array, but the model gave {len(arrays)}. Use .npz.")
    try:
        with replacing(path) as file:
            if _holds_one_array(path):
                np.save(file, next(iter(arrays.values())))
                return
            with zipfile.ZipFile(file, "w") as archive:  # np.savez would take an output called "file" for its own
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
    except OSError as error:
        raise af.Error(f"cannot write {path}: {error.strerror}.") from None
