"""Finding OpenCL drivers that no .icd file points to: the embedded CPU runtime, and NVIDIA's in a container."""

from __future__ import annotations

import ctypes
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path

_NVIDIA = "libnvidia-opencl.so.1"


def embedded_runtime() -> Path | None:
    """Intel's CPU runtime, if it was installed beside axfuse. Its own .icd file holds a dead path."""
    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("intel-opencl-rt") or ():
            if file.name == "libintelocl.so" and Path(str(file.locate())).exists():
                return Path(str(file.locate())).resolve()
    return None


def system_drivers() -> list[str]:
    """The libraries that the loader would use by itself."""
    folder = Path(os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH") or "/etc/OpenCL/vendors")
    if not folder.is_dir() and "OCL_ICD_VENDORS" in os.environ and folder.suffix != ".icd":
        return [os.environ["OCL_ICD_VENDORS"]]  # the variable may also name one library
    libraries = []
    for file in sorted(folder.glob("*.icd")) if folder.is_dir() else [folder]:
        with suppress(OSError, UnicodeDecodeError):
            libraries.append(file.read_text().strip())
    return libraries


def _has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL(_NVIDIA)
    except OSError:
        return False
    return True


@contextmanager
def all_drivers_visible() -> Iterator[None]:
    """Lets the loader see the system's drivers and ours. It looks only once, at the first query for platforms."""
    if sys.platform != "linux":
        yield
        return
    libraries = system_drivers()
    if not any("nvidia" in library for library in libraries) and _has_nvidia_driver():
        libraries.append(_NVIDIA)
    embedded = embedded_runtime()
    if embedded and not any("libintelocl" in library and Path(library).exists() for library in libraries):
        libraries.append(str(embedded))
    with ExitStack() as undo:
        with suppress(OSError):  # with nowhere to write, the loader still sees the system's drivers
            folder = undo.enter_context(tempfile.TemporaryDirectory(prefix="axfuse-icd-"))
            for number, library in enumerate(dict.fromkeys(libraries)):
                Path(folder, f"{number}.icd").write_text(library + "\n")
            undo.enter_context(_setting("OCL_ICD_VENDORS", folder))
        yield


@contextmanager
def _setting(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
