"""The bytes behind a model: its file, and the weights files beside it. Nothing here needs the onnx package."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from axfuse.graph.digest import digest
from axfuse.graph.errors import Error
from axfuse.runtime.build.files import Contents, read_stable

if TYPE_CHECKING:
    import onnx

Source: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"

MAIN = ""  # stands for the model's own file, among the locations of its weights files


class ModelFiles:
    """Each file is read once, so that a model stays as it was when it was opened."""

    def __init__(self, source: Source | None) -> None:
        self.read: dict[str, Contents] = {}
        self.path: Path | None = None
        self.proto: onnx.ModelProto | None = None
        self.label = "the data"
        if isinstance(source, bytes | bytearray | memoryview):
            self.read[MAIN] = Contents(digest(data := bytes(source)), data)
        elif isinstance(source, str | os.PathLike):
            self.label = str(source)
            try:
                self.path, self.read[MAIN] = Path(source).absolute(), read_stable(Path(source))
            except (OSError, ValueError) as error:
                raise Error(f"cannot read {source}: {getattr(error, 'strerror', None) or error}.") from None
        elif type(source).__name__ == "ModelProto":
            self.proto, self.label = source, "the model"
        else:
            raise Error(f"an ONNX model is given as a path, bytes or a ModelProto, but got {type(source).__name__}.")

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower() if self.path else ""

    def beside(self, location: str, subject: str) -> Contents:
        """A weights file. `subject` names it in errors."""
        if self.path is None:
            raise Error(f"{subject} lies beside the model, so give the model as a path.")
        if location not in self.read or location == MAIN:
            folder = self.path.parent
            path = Path(os.path.normpath(folder / location))
            if not path.is_relative_to(os.path.normpath(folder)) or not _stays_with_model(path, folder):
                raise Error(f"{subject} is outside the model's folder {folder}, so it is not read.")
            if not path.is_file():
                raise Error(f"{subject} is missing from {folder}. Copy it there with the model.")
            try:
                self.read[location] = read_stable(path)
            except OSError as error:
                raise Error(f"{subject} cannot be read: {error.strerror}.") from None
        return self.read[location]


def _stays_with_model(path: Path, folder: Path) -> bool:
    """Whether following links keeps `path` in the folder, or in the blobs of the Hugging Face cache that holds it."""
    target, home = Path(os.path.realpath(path)), Path(os.path.realpath(folder))
    blobs = [parent.parent / "blobs" for parent in home.parents if parent.name == "snapshots"]
    return any(target.is_relative_to(allowed) for allowed in (home, *blobs))
