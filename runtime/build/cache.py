"""The cache on disk. Any fault in it costs only a rebuild, and processes may share it."""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

_MOST_BYTES = 2**30
_DIGEST = hashlib.sha256().digest_size
_BLOCK = 4096  # what even the smallest file takes


def cache_folder() -> Path:
    return Path(os.environ.get("AXFUSE_CACHE_DIR") or platformdirs.user_cache_dir("axfuse"))


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:40]


def load(name: str) -> bytes | None:
    """The entry, if it is there and whole."""
    path = cache_folder() / "programs" / name
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    if hashlib.sha256(stored[_DIGEST:]).digest() != stored[:_DIGEST]:
        return None
    with suppress(OSError):
        os.utime(path)
    return stored[_DIGEST:]


def save(name: str, contents: bytes) -> None:
    with suppress(OSError):
        write_atomically(cache_folder() / "programs" / name, hashlib.sha256(contents).digest() + contents)


def write_atomically(path: Path, contents: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(dir=path.parent, prefix=".writing-")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(contents)
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise


def trim(most_bytes: int = _MOST_BYTES) -> None:
    """Drop the entries that were used longest ago, until the rest fit."""
    entries = []
    with suppress(OSError):
        for entry in os.scandir(cache_folder() / "programs"):
            with suppress(OSError):
                status = entry.stat()
                entries.append((status.st_mtime, max(status.st_size, _BLOCK), entry.path))
    excess = sum(size for _, size, _ in entries) - most_bytes
    for _, size, path in sorted(entries) if excess > 0 else ():
        with suppress(OSError):
            os.unlink(path)
        if (excess := excess - size) <= 0:
            break
