"""ONNX Runtime's `IOBinding`, with which a run's results stay on the device for the next run."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from axfuse.graph.dtypes import as_dtype
from axfuse.graph.errors import Error
from axfuse.onnx.element_types import DTYPES
from axfuse.onnx.interface import Interface, check_names
from axfuse.onnx.values import OrtValue, check_alike, unwrapped
from axfuse.runtime.device.devices import Device
from axfuse.runtime.device.host_bytes import bytes_at


class IOBinding:
    """The inputs and outputs of `run_with_iobinding`. What is bound is read at each run, not when it is bound."""

    def __init__(self, interface: Interface, device: Device) -> None:
        self._interface, self._device = interface, device
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, Any] = {}  # None where a run makes a new value
        self._results: list[Any] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self.bind_ortvalue_input(name, arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        """Takes a result of an earlier run, or one of ONNX Runtime's own values in host memory."""
        check_names([name], self._interface.inputs, "input")
        self._inputs[name] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.bind_ortvalue_input(name, _array_at(buffer_ptr, device_type, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without an address, the result stays on the session's device, whichever `device_type` is named."""
        target = None if buffer_ptr is None else _array_at(buffer_ptr, device_type, element_type, shape)
        self.bind_ortvalue_output(name, target)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        check_names([name], self._interface.outputs, "output")
        self._targets[name] = ortvalue

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._targets, self._results = {}, None

    def synchronize_inputs(self) -> None:
        self._device.queue.finish()

    def synchronize_outputs(self) -> None:
        self._device.queue.finish()

    def get_outputs(self) -> list[Any]:
        """The values of the latest run, in the order in which the outputs were bound."""
        if self._results is None:
            raise Error("the binding has no outputs yet. Call run_with_iobinding first.")
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [_copied(unwrapped(value)) for value in self.get_outputs()]

    def _run(self, run: Callable[[Sequence[str], Mapping[str, Any]], list[Any]]) -> None:
        if not self._targets:
            raise Error("no output is bound. Call bind_output for each that you want.")
        results = run(list(self._targets), self._inputs)
        for (name, target), result in zip(self._targets.items(), results):
            if target is not None:
                check_alike(unwrapped(target), result, f'what is bound to the output "{name}"')
        self._results = [_delivered(result, target) for result, target in zip(results, self._targets.values())]


def _delivered(result: Any, target: Any) -> Any:
    if target is None:
        return OrtValue(result)
    if isinstance(target, np.ndarray):
        target[...] = np.asarray(result)
        return OrtValue(target)
    target.update_inplace(result if isinstance(target, OrtValue) else np.asarray(result))
    return target


def _copied(contents: Any) -> Any:
    if isinstance(contents, list):
        return [np.array(item) for item in contents]
    return None if contents is None else np.array(contents)


def _array_at(address: int, device_type: str, element_type: Any, shape: Sequence[int] | None) -> np.ndarray:
    """The caller's own memory, such as a PyTorch tensor's, as an array."""
    if device_type != "cpu":
        raise Error(f'an address can be bound only in "cpu" memory, not in "{device_type}". Bind an earlier result.')
    if element_type is None or shape is None or min(shape, default=0) < 0:
        raise Error(f"an address needs its element_type and its shape, but got {element_type} and {shape}.")
    dtype = DTYPES[element_type] if element_type in DTYPES else as_dtype(element_type)
    size = math.prod(shape) * dtype.itemsize
    if size and not address:
        raise Error("the address is null.")
    return np.frombuffer(bytes_at(address, size) if size else bytearray(), dtype).reshape(shape)
