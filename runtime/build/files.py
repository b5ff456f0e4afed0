"""Files that are read without a copy in memory, and stay as they were read whatever happens to the originals.

A large file is copied into the cache once, under its digest, and that copy is mapped. A file's digest is remembered by
its size and its times, so a later process reads neither the file nor the copy as a whole.
"""

from __future__ import annotations

import mmap
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from axfuse.graph.digest import digest
from axfuse.runtime.build import cache

_WORTH_MAPPING = 2**20  # bytes


class Contents(NamedTuple):
    digest: str
    data: bytes | mmap.mmap


def read_stable(path: Path) -> Contents:
    with path.open("rb") as file:
        memo = _memo_name(file)
        if memo and (known := cache.load(memo)) and (copy := _mapped_copy(known.decode())):
            return copy
        data = file.read()
        contents = Contents(digest(data), data)
        if len(data) < _WORTH_MAPPING:
            return contents
        if memo and memo == _memo_name(file):
            cache.save(memo, contents.digest.encode())
    if (copy := _mapped_copy(contents.digest)) is None:
        with suppress(OSError):
            cache.write_atomically(_copy_path(contents.digest), data)
        copy = _mapped_copy(contents.digest)
    return copy or contents


def _memo_name(file: BinaryIO) -> str | None:
    status = os.fstat(file.fileno())
    if status.st_size < _WORTH_MAPPING or not (marks := cache.marks_of(status)):
        return None
    return digest(os.path.realpath(file.name), repr(marks)) + ".digest"


def _copy_path(name: str) -> Path:
    return cache.cache_folder() / "programs" / f"{name}.file"


def _mapped_copy(name: str) -> Contents | None:
    """None if the copy is missing or damaged."""
    try:
        with _copy_path(name).open("rb") as file:
            data, memo = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), _memo_name(file)
    except (OSError, ValueError):
        return None
    if memo and cache.load(memo) == name.encode():
        return Contents(name, data)
    if digest(memoryview(data)) != name:
        return None
    if memo:
        cache.save(memo, name.encode())
    if hasattr(mmap, "MADV_DONTNEED"):
        data.madvise(mmap.MADV_DONTNEED)
    return Contents(name, data)
