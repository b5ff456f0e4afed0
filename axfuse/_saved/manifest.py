"""A bundle as a file, and back."""

from __future__ import annotations

import mmap
import os
from collections import namedtuple
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import NoneType
from typing import Any

import numpy as np

from axfuse._saved.bundle import Binary, Bundle, Condition, Needs, Port, SavedVariable, Variant
from axfuse._saved.tensor_file import (
    Damaged,
    Data,
    TensorFile,
    is_tensor_file,
    read_metadata,
    read_tensors,
    write_tensors,
)
from axfuse._saved.validation import validate
from axfuse.codegen.program import from_json, to_json
from axfuse.graph.errors import Error
from axfuse.graph.size_classes import Limit
from axfuse.graph.trees import Structure
from axfuse.runtime.background import in_background
from axfuse.runtime.device.memory import Mapped

FORMAT_VERSION = 1

Source = str | os.PathLike[str] | bytes

_VERSION, _MANIFEST = "axfuse.program_version", "axfuse.program"
_KINDS: dict[str, type | None] = {"array": None, "none": NoneType, "list": list, "tuple": tuple, "dict": dict}
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def write_bundle(bundle: Bundle, path: str | os.PathLike[str]) -> None:
    """Afterwards `path` holds either the whole new file or the old one."""
    from axfuse._files import replacing  # loading does without it

    tensors = {
        f"leaf.{number}": leaf.numpy() if isinstance(leaf, SavedVariable) else leaf.array
        for number, leaf in enumerate(bundle.leaves)
    }
    tensors |= {f"binary.{number}": binary.data for number, binary in enumerate(bundle.binaries)}
    manifest = {
        "inputs": bundle.inputs,
        "outputs": bundle.outputs,
        "structure": _plain_structure(bundle.structure),
        "variants": bundle.variants,
        "leaves": [leaf.name if isinstance(leaf, SavedVariable) else None for leaf in bundle.leaves],
        "draws": bundle.draws,
        "needs": bundle.needs._asdict(),
        "device": bundle.device,
        "binaries": [binary.kernels for binary in bundle.binaries],
        "metadata": [
            [key, [*value.items()] if type(value) is dict else value] for key, value in bundle.metadata.items()
        ],
        "programs": bundle.programs,
    }
    try:
        with replacing(path) as file:
            write_tensors(file, {_VERSION: str(FORMAT_VERSION), _MANIFEST: to_json(manifest)}, tensors)
    except OSError as error:
        raise Error(f"cannot save {path}: {error.strerror or error}.") from None


def is_saved_program(source: object) -> bool:
    """By its first bytes or its suffix. A file that cannot be read is left to another reader to complain of."""
    if isinstance(source, bytes | bytearray | memoryview):
        return is_tensor_file(bytes(source[:64]))
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(source):
        return False
    try:
        with open(source, "rb") as file:
            return str(os.fspath(source)).lower().endswith(".axf") or is_tensor_file(file.read(64))
    except OSError:
        return False


@contextmanager
def reading(source: Source) -> Iterator[tuple[Bundle, TensorFile]]:
    """The checksum is worked out while the block runs, so the block must not use the weights or the binaries."""
    label = "the data" if isinstance(source, bytes) else str(source)
    data = source if isinstance(source, bytes) else _mapped(source)
    if not is_tensor_file(data[:64]):
        raise Error(f"{label} is not a saved program, or its start is damaged. `axfuse compile` and f.save write one.")
    try:
        file, bundle = _parsed(data, label)
        verified = in_background(file.verify)
        try:
            yield bundle, file
        finally:
            verified.result()
    except Damaged as error:
        raise Error(f"{label} is damaged: {error}. Copy or save it again.") from None


def _mapped(path: str | os.PathLike[str]) -> Data:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"a saved program is given as a path or as bytes, but got {type(path).__name__}.")
    try:
        with open(path, "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(file.fileno()).st_size else b""
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _parsed(data: Data, label: str) -> tuple[TensorFile, Bundle]:
    try:
        metadata, entries = read_metadata(data)
        if (version := int(metadata[_VERSION])) > FORMAT_VERSION:
            raise Error(
                f"{label} has version {version} of the format, and this axfuse reads up to version {FORMAT_VERSION}. "
                "Install a newer axfuse."
            )
        file = read_tensors(data, metadata, entries)
        validate(bundle := _bundle(from_json(metadata[_MANIFEST]), file.tensors))
    except _MALFORMED:
        raise Damaged("its description of the program is malformed") from None
    return file, bundle


def _bundle(manifest: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> Bundle:
    arrays = [tensors[f"leaf.{number}"] for number in range(len(manifest["leaves"]))]
    return Bundle(
        inputs=[Port(*port) for port in manifest["inputs"]],
        outputs=[Port(*port) for port in manifest["outputs"]],
        structure=_structure(manifest["structure"]),
        programs=manifest["programs"],
        variants=[
            Variant(program, [Limit(*x) for x in limits], [Condition(*x) for x in conditions], layout)
            for program, limits, conditions, layout in manifest["variants"]
        ],
        leaves=[Mapped(x) if name is None else SavedVariable(name, x) for name, x in zip(manifest["leaves"], arrays)],
        needs=Needs(**manifest["needs"]),
        device=manifest["device"],
        binaries=[Binary(names, tensors[f"binary.{number}"]) for number, names in enumerate(manifest["binaries"])],
        draws=manifest["draws"],
        metadata={key: dict(value) if type(value) is list else value for key, value in manifest["metadata"]},
    )


def _plain_structure(structure: Structure) -> list[Any]:
    for key in structure.keys:
        if key is not None and type(key) not in (str, int, bool):
            raise Error(f"the outputs' keys must be strings or integers to be saved, but one is {key!r}.")
    kinds = {kind: name for name, kind in _KINDS.items()}
    kind = kinds.get(structure.kind) or f"namedtuple {getattr(structure.kind, '__name__', '')}"
    return [kind, structure.keys, list(map(_plain_structure, structure.children))]


def _structure(plain: list[Any]) -> Structure:
    """A named tuple gets a new class of its name, since finding the old one would mean importing what a file says."""
    name, keys, children = plain
    if len(set(keys)) != len(children):
        raise Damaged("the structure of its outputs has the wrong number of keys")
    kind = _KINDS[name] if name in _KINDS else namedtuple(name.removeprefix("namedtuple "), keys)
    return Structure(kind, tuple(keys), tuple(map(_structure, children)))
