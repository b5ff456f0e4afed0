"""axfuse: a graph compiler from named-axis tensors to fused OpenCL kernels."""

import importlib as _importlib
import os as _os
import typing as _typing

# In a checkout without symbolic links, as on Windows, a small file stands for each link to a folder beside this one.
if _os.path.isfile(_os.path.join(__path__[0], "runtime")):
    __path__.append(_os.path.dirname(__path__[0]))

from axfuse.graph.collector import collector_paused as _collector_paused
from axfuse.runtime.distributed.mpi_job import guard_if_launched as _guard_if_launched

__version__ = "0.1.0"

if _typing.TYPE_CHECKING:
    from axfuse._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """The compiler is imported with the first name that is used, since a cached ONNX model runs without it."""
        with _collector_paused():
            if name == "load":  # and so does a saved program
                return _importlib.import_module("axfuse._saved.loaded").load
            api = _importlib.import_module("axfuse._api")
        globals().update({each: getattr(api, each) for each in ("__all__", *api.__all__)})
        if name not in globals():
            raise AttributeError(f"module 'axfuse' has no attribute '{name}'")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})


_guard_if_launched()
