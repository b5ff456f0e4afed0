"""PyTorch programs on any OpenCL device. Importing this gives PyTorch the device "axfuse"."""

from axfuse._torch.options import FallbackWarning
from axfuse.torch._device import register as _register
from axfuse.torch._eager import configure
from axfuse.torch._exported import Imported, load

__all__ = ["FallbackWarning", "Imported", "configure", "load"]

_register()
