"""ONNX Runtime's `OrtValue`: a run's result that stays on the device, and that a later run may take."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from axfuse.graph.errors import AxisError, Error
from axfuse.onnx.element_types import CODES, NAMES
from axfuse.onnx.resident import Resident


class OrtValue:
    """A result of a run. It lies on the device until `numpy()` asks for a copy."""

    def __init__(self, contents: Any) -> None:
        self._contents = contents  # an array, on the host or resident, a list of those, or None

    def has_value(self) -> bool:
        return self._contents is not None

    def is_tensor(self) -> bool:
        return isinstance(self._contents, np.ndarray | Resident)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._contents, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def device_name(self) -> str:
        return "opencl" if isinstance(self._contents, Resident) else "cpu"

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def element_type(self) -> int:
        """As a number of `onnx.TensorProto.DataType`."""
        return CODES[self._tensor().dtype]

    def data_type(self) -> str:
        return f"tensor({NAMES[self._tensor().dtype]})"

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self.shape()) * self._tensor().dtype.itemsize

    def numpy(self) -> np.ndarray:
        return np.asarray(self._tensor())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def update_inplace(self, data: Any) -> None:
        """Take the values of an array, or of another value, of the same shape and type."""
        data = unwrapped(data)
        check_alike(self._tensor(), data, "the value")
        self._contents = data if isinstance(data, Resident) else np.array(data, order="C")

    def _tensor(self) -> np.ndarray | Resident:
        if not self.is_tensor():
            raise Error("this value is a sequence or is absent, and not a tensor. Use copy_outputs_to_cpu().")
        tensor: np.ndarray | Resident = self._contents
        return tensor


def unwrapped(value: Any) -> Any:
    """What a value of axfuse's or of ONNX Runtime's holds. Anything else is left as it is."""
    if isinstance(value, OrtValue):
        return value._contents
    return value.numpy() if type(value).__name__ == "OrtValue" else value


def check_alike(target: Any, data: Any, what: str) -> None:
    if not isinstance(data, np.ndarray | Resident):
        raise Error(f"{what} takes an array, but got {type(data).__name__}.")
    if target.dtype != data.dtype:
        raise Error(f"{what} holds {target.dtype}, but got {data.dtype}.")
    if target.shape != data.shape:
        raise AxisError(f"{what} has the shape {list(target.shape)}, but got {list(data.shape)}.")
