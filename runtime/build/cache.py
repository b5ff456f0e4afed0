"""The cache on disk. Any fault in it costs only a rebuild, and processes may share it."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import platformdirs

from axfuse.graph.digest import digest

_MOST_BYTES = 2**32
_DIGEST = len(digest())
_BLOCK = 4096  # what even the smallest file takes
_SETTLED_NS = 2 * 10**9  # a file that is younger could change again within one tick of its file system's clock


def cache_folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("AXFUSE_CACHE_DIR") or platformdirs.user_cache_dir("axfuse")))


@cache
def source_digest() -> str:
    """Any edit to axfuse outdates what it compiled. Without its source, nothing from another process is trusted."""
    package = os.path.dirname(os.path.abspath(sys.modules["axfuse"].__file__ or "."))
    layers = [find_spec(f"axfuse.{name}") for name in ("graph", "passes", "codegen", "runtime")]
    folders = [package, *(folder for layer in layers if layer for folder in layer.submodule_search_locations or ())]
    walked = {os.path.realpath(parent): names for folder in folders for parent, _, names in sorted(os.walk(folder))}
    paths = [
        folder + os.sep + x for folder, names in walked.items() for x in sorted(names) if x.endswith((".py", ".j2"))
    ]
    if not paths:
        return os.urandom(20).hex()
    marks = [marks_of(os.stat(path)) for path in paths]
    memo = digest(repr([*paths, *marks])) + ".digest"
    if known := load(memo):
        return known.decode()
    found = digest(*(Path(path).read_bytes() for path in paths))
    if all(marks):
        save(memo, found.encode())
    return found


def marks_of(status: os.stat_result) -> tuple[int, ...] | None:
    """They change whenever the file does. One that has only just changed has none yet."""
    if time.time_ns() - max(status.st_ctime_ns, status.st_mtime_ns) < _SETTLED_NS:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def load(name: str) -> bytes | None:
    """The entry, if it is there and whole."""
    path = cache_folder() / "programs" / name
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    if digest(memoryview(stored)[_DIGEST:]).encode() != stored[:_DIGEST]:
        return None
    with suppress(OSError):
        os.utime(path)
    return stored[_DIGEST:]


def save(name: str, contents: bytes) -> None:
    with suppress(OSError):
        write_atomically(cache_folder() / "programs" / name, digest(contents).encode() + contents)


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


def tuned_path(*identity: str) -> Path:
    """Where the tuned tiles for one device and precision are kept."""
    return cache_folder() / "tuned" / f"{digest(*identity)}.json"
