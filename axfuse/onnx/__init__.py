"""Run and fine-tune ONNX models."""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING as _TYPE_CHECKING

from axfuse.graph.collector import collector_paused as _collector_paused
from axfuse.graph.errors import Error as _Error

if _find_spec("onnx") is None:

    class _MissingExtra(_Error, ImportError):
        pass

    raise _MissingExtra('ONNX models need the onnx package. Install it with: pip install "axfuse[onnx]"')

with _collector_paused():
    from axfuse.onnx.interface import ValueInfo
    from axfuse.onnx.session import Session

if _TYPE_CHECKING:
    from axfuse.onnx import backend
    from axfuse.onnx.loading import Imported, load

__all__ = ["Imported", "Session", "ValueInfo", "backend", "load"]


def __getattr__(name: str) -> object:
    """These import onnx, which a session does without when it finds its programs in the cache."""
    if name == "backend":
        return _import_module("axfuse.onnx.backend")
    if name in __all__:
        return getattr(_import_module("axfuse.onnx.loading"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
