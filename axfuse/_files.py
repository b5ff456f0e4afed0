"""Writing a file so that it is either whole or as it was, however the writer ends."""

from __future__ import annotations

import glob
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_LONGEST_STEM = 50  # characters, so that a draft's name stays within the 255 bytes that file systems allow
_TAG_LENGTH = 12


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A draft beside `path`, which takes its place when the block ends without an error.

    A writer locks its draft. One that nobody holds was left by a process that was killed, and is removed.
    """
    target = Path(os.path.realpath(path))
    stem = f".{target.name[:_LONGEST_STEM]}"
    for stale in target.parent.glob(f"{glob.escape(stem)}.{'?' * _TAG_LENGTH}.partial"):
        with suppress(OSError):
            _remove_unless_held(stale)
    with _locked_draft(target.parent, stem) as file:
        if target.is_file():
            shutil.copymode(target, file.name)
        yield file
        file.flush()
        os.fsync(file.fileno())
        if sys.platform == "win32":
            file.close()
        os.replace(file.name, target)


def _remove_unless_held(draft: Path) -> None:
    if sys.platform == "win32":  # it neither removes nor renames a file that is open, so no lock is needed
        draft.unlink()
    else:
        with draft.open("rb") as abandoned:
            fcntl.flock(abandoned, fcntl.LOCK_SH | fcntl.LOCK_NB)
            draft.unlink()


@contextmanager
def _locked_draft(folder: Path, stem: str) -> Iterator[BinaryIO]:
    while True:
        draft = folder / f"{stem}.{uuid.uuid4().hex[:_TAG_LENGTH]}.partial"
        try:
            with open(draft, "xb") as file:
                if sys.platform != "win32":
                    with suppress(OSError):  # where a file system has no locks, no draft is taken for stale
                        fcntl.flock(file, fcntl.LOCK_EX)
                if draft.exists():  # another writer may have removed it before it was locked
                    yield file
                    return
        finally:
            draft.unlink(missing_ok=True)
