"""Showing the OpenCL loader the drivers that it would miss: the embedded CPU runtime, conda's, and NVIDIA's."""

from __future__ import annotations

import ctypes
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_NVIDIA = "libnvidia-opencl.so.1"
_SYSTEM_VENDORS = "/etc/OpenCL/vendors"

# The folder and the name of Intel's runtime, under the prefix that its wheel was installed to.
_EMBEDDED = {"linux": ("lib", "libintelocl.so"), "win32": ("Library/bin", "intelocl64.dll")}
_ADVICE = {
    "linux": "Install your GPU vendor's OpenCL driver, or a CPU runtime: PoCL (`apt install pocl-opencl-icd`), or on "
    "x86-64 Intel's (`pip install intel-opencl-rt intel-cmplr-lib-rt`).",
    "win32": "Update your graphics driver, which brings OpenCL with it, or install Intel's CPU runtime "
    "(`pip install intel-opencl-rt intel-cmplr-lib-rt`). Windows hides that one from a process run as administrator.",
    "darwin": "macOS offers its GPU through OpenCL, but not in every virtual machine. For the CPU, use conda-forge's "
    "pyopencl with PoCL (`conda install -c conda-forge pyopencl pocl`).",
}


def advice() -> str:
    """How to get a driver on this system."""
    return _ADVICE.get(sys.platform, "Install your GPU vendor's OpenCL driver, or PoCL.")


def embedded_runtime() -> Path | None:
    """Intel's CPU runtime, if it was installed beside axfuse. Its own .icd file holds a dead path."""
    if sys.platform not in _EMBEDDED:
        return None
    to_prefix = "../.." if sys.platform == "win32" else "../../.."
    for folder in filter(os.path.isabs, sys.path):
        prefix = os.path.join(folder, to_prefix) if folder.endswith("-packages") else folder  # or `pip --target`
        if os.path.isfile(library := os.path.join(prefix, *_EMBEDDED[sys.platform])):
            return Path(os.path.realpath(library))
    return None


def system_drivers() -> list[str]:
    """The libraries that a loader would use by itself, on Linux."""
    vendors = Path(os.environ.get("OPENCL_VENDOR_PATH") or _SYSTEM_VENDORS)
    chosen = os.environ.get("OCL_ICD_VENDORS")
    if not chosen:
        return _listed_in(vendors) + ([] if os.environ.get("OPENCL_VENDOR_PATH") else _python_drivers())
    if os.path.isdir(chosen):
        return _listed_in(Path(chosen))
    if not chosen.endswith(".icd"):
        return [chosen]
    in_vendors = [] if os.sep in chosen else _named_in(vendors / chosen)
    return in_vendors or _named_in(Path(chosen))


def _python_drivers() -> list[str]:
    """conda's loader reads a vendors folder inside the environment. Wheels leave dead paths in the same place."""
    folders = [Path(prefix, "etc/OpenCL/vendors") for prefix in dict.fromkeys([sys.prefix, sys.base_prefix])]
    libraries = [library for folder in folders for library in _listed_in(folder)]
    return [library for library in libraries if os.sep not in library or os.path.exists(library)]


def _listed_in(folder: Path) -> list[str]:
    return [library for file in sorted(folder.glob("*.icd")) for library in _named_in(file)]


def _named_in(file: Path) -> list[str]:
    try:
        return file.read_text().strip().splitlines()[:1]
    except (OSError, UnicodeDecodeError):
        return []


def _has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL(_NVIDIA)
    except OSError:
        return False
    return True


@contextmanager
def all_drivers_visible() -> Iterator[None]:
    """Lets the loader see the system's drivers and ours. It looks only once, at the first query for platforms."""
    with ExitStack() as undo:
        if sys.platform == "linux":
            with suppress(OSError):  # with nowhere to write, the loader still sees the system's drivers
                folder = undo.enter_context(tempfile.TemporaryDirectory(prefix="axfuse-icd-"))
                for number, library in enumerate(_linux_drivers()):
                    Path(folder, f"{number}.icd").write_text(library + "\n")
                undo.enter_context(_setting("OCL_ICD_VENDORS", folder))
        elif embedded := embedded_runtime():
            # On Windows this list adds to the drivers in the registry, and their own libraries are found on the path.
            for name, entry in (("OCL_ICD_FILENAMES", embedded), ("PATH", embedded.parent)):
                undo.enter_context(_setting(name, ";".join(filter(None, [os.environ.get(name), str(entry)]))))
        yield


def _linux_drivers() -> list[str]:
    libraries = system_drivers()
    if not any("nvidia" in library for library in libraries) and _has_nvidia_driver():
        libraries.append(_NVIDIA)
    embedded = embedded_runtime()
    if embedded and not any("libintelocl" in library and os.path.exists(library) for library in libraries):
        libraries.append(str(embedded))
    return list(dict.fromkeys(libraries))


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
