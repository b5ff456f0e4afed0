"""Saving and restoring variables as a safetensors file. docs/training.md has the format."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from axfuse._files import replacing
from axfuse.graph.axes import Axes, suggestion
from axfuse.graph.dtypes import as_dtype
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.ops.randomness import RandomState
from axfuse.graph.primitives.leaves import Variable
from axfuse.nn._module import Module, members

__all__ = ["FORMAT_VERSION", "load", "save"]

FORMAT_VERSION = 1

_LONGEST_HEADER = 100_000_000  # bytes: the limit of the safetensors format
_DTYPES = {"BOOL": "bool", "BF16": "bfloat16"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)
}


class _PlainFile(Error):
    """A safetensors file that something else wrote."""


class _Stored(NamedTuple):
    array: np.ndarray
    axes: Axes


def save(path: str | os.PathLike[str], state: Any, extra: Any = None) -> None:
    """Write the variables of `state` to `path`, which afterwards holds either the whole new file or the old one.

    `state` is a model, an optimiser, a random state, or a dict or list of them and of variables. `extra` is anything
    that JSON can hold, such as the epoch; `load` returns it.
    """
    variables = _variables_of(state)
    try:
        extra_text = json.dumps(extra)
    except (TypeError, ValueError, RecursionError) as error:
        raise Error(f"cannot save {path}: extra must be made of what JSON can hold. {error}.") from None
    arrays = {name: np.asarray(variable.numpy(), order="C") for name, variable in variables.items()}
    metadata = {
        "axfuse.version": str(FORMAT_VERSION),
        "axfuse.axes": json.dumps({name: variable.axes.names for name, variable in variables.items()}),
        "axfuse.extra": extra_text,
    }
    metadata["axfuse.crc32"] = _checksum(metadata, arrays)
    data = _serialized(arrays, metadata, path)
    try:
        with replacing(path) as file:
            file.write(data)
    except OSError as error:
        raise Error(f"cannot save {path}: {error.strerror or error}.") from error


def load(path: str | os.PathLike[str], state: Any, partial: bool = False) -> Any:
    """Give the variables of `state` their values from `path`, and return the `extra` that was saved with them.

    Everything is checked before any variable changes. With `partial`, the file may hold more than `state` does.
    A model also takes a plain safetensors file, as its `load_state_dict` does.
    """
    variables = _variables_of(state)
    try:
        stored, extra = _read(path)
    except _PlainFile as plain:
        if not isinstance(state, Module) or partial:
            raise Error(f"{plain} A model's load_state_dict reads such a file.") from None
        try:
            state.load_state_dict(path)
        except Error as error:
            raise type(error)(f"{plain} As plain weights it does not fit either: {error}") from None
        return None
    unused = [name for name in stored if name not in variables]
    if missing := [name for name in variables if name not in stored]:
        raise Error(f"cannot load {path}: it lacks {_listed(missing)}.{suggestion(missing[:1], unused)}")
    if unused and not partial:
        raise Error(f"cannot load {path}: there is no variable for {_listed(unused)}. partial=True leaves them out.")
    values = {
        variable: _fitted(stored[name], variable, f'cannot load {path}: "{name}"')
        for name, variable in variables.items()
    }
    for variable, array in values.items():
        variable.assign(array)
    return extra


def _variables_of(state: Any) -> dict[str, Variable]:
    found: dict[str, Variable] = {}
    stack: list[tuple[str, Any]] = [("", state)]
    while stack:
        path, part = stack.pop()
        if isinstance(part, Variable) and path:
            if path in found or path == "__metadata__":
                raise Error(f'the name "{path}" is taken. Give one of the variables another key.')
            found[path] = part
        elif callable(getattr(part, "variables", None)):
            stack.append((path, part.variables()))
        elif isinstance(part, Mapping | list | tuple | RandomState):
            stack.extend(reversed(members(path, part)))
        else:
            raise Error(
                f"a checkpoint holds models, optimisers, random states, and dicts or lists of them and of variables, "
                f"but {path or 'state'} is {part!r}. Plain values go in extra=."
            )
    if not found:
        raise Error("state holds no variables.")
    return found


def _checksum(metadata: Mapping[str, str], arrays: Mapping[str, np.ndarray]) -> str:
    crc = zlib.crc32((metadata["axfuse.axes"] + metadata["axfuse.extra"]).encode())
    for name in sorted(arrays):
        crc = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"


def _serialized(arrays: dict[str, np.ndarray], metadata: dict[str, str], path: str | os.PathLike[str]) -> bytes:
    """Old versions of safetensors write a header that is too long for any version to read."""
    advice = f"extra and the names may take {_LONGEST_HEADER:,} bytes together. Keep large data in variables."
    try:
        data: bytes = safetensors.numpy.save(arrays, metadata)
    except safetensors.SafetensorError as error:
        raise Error(f"cannot save {path}: {error}. Its {advice}") from None
    if _header_length(data) > _LONGEST_HEADER:
        raise Error(f"cannot save {path}: its {advice}")
    return data


def _header_length(data: bytes) -> int:
    return int.from_bytes(data[:8], "little")


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, _Stored], Any]:
    try:
        data = Path(path).read_bytes()
        tensors = dict(safetensors.deserialize(data))
    except OSError as error:
        raise Error(f"cannot load {path}: {error.strerror or error}.") from error
    except safetensors.SafetensorError as error:
        raise Error(f"cannot load {path}: it is cut off, or not a safetensors file ({error}).") from None
    # The library gives metadata only by opening the path again, and a save could replace the file in between.
    metadata = json.loads(data[8 : 8 + _header_length(data)]).get("__metadata__") or {}
    version = metadata.get("axfuse.version")
    if version is None:
        raise _PlainFile(f"cannot load {path}: it is a safetensors file, but not an axfuse checkpoint.")
    if version != str(FORMAT_VERSION):
        raise Error(f"cannot load {path}: its format is version {version}, and this axfuse reads {FORMAT_VERSION}.")
    try:
        arrays = {
            name: np.frombuffer(tensor["data"], as_dtype(_DTYPES[tensor["dtype"]])).reshape(tensor["shape"])
            for name, tensor in tensors.items()
        }
        if _checksum(metadata, arrays) != metadata["axfuse.crc32"]:
            raise ValueError("the checksum does not match")
        names = json.loads(metadata["axfuse.axes"])
        stored = {name: _Stored(a, Axes(dict(zip(names[name], a.shape, strict=True)))) for name, a in arrays.items()}
        return dict(sorted(stored.items())), json.loads(metadata["axfuse.extra"])
    except KeyError as error:
        raise Error(f"cannot load {path}: it is damaged (there is no entry for {error}).") from None
    except (TypeError, ValueError) as error:
        raise Error(f"cannot load {path}: it is damaged ({error}).") from None


def _fitted(stored: _Stored, variable: Variable, subject: str) -> np.ndarray:
    """The stored values in the variable's axis order."""
    if set(stored.axes) != set(variable.axes):
        raise AxisError(f"{subject} has the axes {stored.axes} in the file, but {variable.axes} here.")
    if stored.array.dtype != variable.dtype:
        raise Error(f"{subject} is {stored.array.dtype} in the file, but {variable.dtype} here.")
    return stored.array.transpose(stored.axes.positions(variable.axes.names, "load"))


def _listed(names: list[str]) -> str:
    shown = ", ".join(f'"{name}"' for name in names[:3])
    return shown + (f" and {len(names) - 3} more" if len(names) > 3 else "")
