"""The methods of ONNX Runtime's `InferenceSession` beyond `run`, so that programs written for it work unchanged."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from axfuse.graph.errors import Error
from axfuse.onnx.binding import IOBinding
from axfuse.onnx.interface import Interface, ValueInfo, check_names
from axfuse.onnx.metadata import ModelMetadata
from axfuse.onnx.values import OrtValue
from axfuse.runtime.device.devices import Device

# Callers choose by this name where to put their arrays, and a session takes them from host memory on any device.
_PROVIDER = "CPUExecutionProvider"
# Further keywords of ONNX Runtime's constructor.
_WITHOUT_EFFECT = ("disabled_optimizers", "enable_fallback", "read_config_from_model")


@dataclass
class _DefaultOptions:
    """Stands for ONNX Runtime's `SessionOptions` where none were given."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    enable_profiling: bool = False
    enable_mem_pattern: bool = True
    enable_cpu_mem_arena: bool = True
    optimized_model_filepath: str = ""


class InferenceApi(ABC):
    _interface: Interface
    _device: Device

    def __init__(self, sess_options: object, others: Mapping[str, object]) -> None:
        if unknown := sorted(others.keys() - set(_WITHOUT_EFFECT)):
            raise TypeError(f"Session() got an unexpected keyword argument '{unknown[0]}'")
        self._sess_options = _DefaultOptions() if sess_options is None else sess_options

    @abstractmethod
    def _run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], resident: bool) -> list[Any]:
        """With `resident`, the results stay on the device."""

    @abstractmethod
    def get_modelmeta(self) -> ModelMetadata:
        """The model's producer, version and descriptions, and its own `custom_metadata_map`."""

    def get_inputs(self) -> list[ValueInfo]:
        """The inputs that `run` needs, each with `.name`, `.shape` and `.type`."""
        return self._interface.required_inputs

    def get_outputs(self) -> list[ValueInfo]:
        """The outputs, each with `.name`, `.shape` and `.type`. What the model does not declare is inferred."""
        return list(self._interface.outputs)

    def get_overridable_initializers(self) -> list[ValueInfo]:
        """The inputs that have a default in the model."""
        return [info for info in self._interface.inputs if info.name in self._interface.defaults]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """The named outputs, or all for None, for a dict of arrays by input name."""
        return self._run(output_names, input_feed, resident=False)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: object = None,
    ) -> None:
        """Run in another thread, which then calls `callback(outputs, user_data, error)`. The error is "" on success."""
        feeds = dict(input_feed)
        check_names(feeds, self._interface.inputs, "input")

        def work() -> None:
            try:
                outputs, problem = self.run(output_names, feeds), ""
            except Exception as error:  # the caller waits for the callback, whatever has gone wrong
                outputs, problem = [], str(error) or repr(error)
            callback(outputs, user_data, problem)

        threading.Thread(target=work).start()

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: object = None
    ) -> list[OrtValue]:
        """As `run`, but the results stay on the device, and may be fed to a later run."""
        return list(map(OrtValue, self._run(output_names, input_dict_ort_values, resident=True)))

    def io_binding(self) -> IOBinding:
        """An empty set of inputs and outputs for `run_with_iobinding`."""
        return IOBinding(self._interface, self._device)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        """Compute the bound outputs from the bound inputs."""
        if not isinstance(iobinding, IOBinding):
            raise Error(f"run_with_iobinding takes what io_binding() gave, but got {type(iobinding).__name__}.")
        iobinding._run(lambda names, feeds: self._run(names, feeds, resident=True))

    def get_session_options(self) -> Any:
        """The `sess_options` that were given. They have no effect."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        """The provider that a session behaves as. `device` decides where it runs."""
        return [_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_PROVIDER: {}}

    def set_providers(self, providers: object = None, provider_options: object = None) -> None:  # noqa: B027
        """Without effect: `device` decides where a session runs."""

    def disable_fallback(self) -> None:  # noqa: B027
        """Without effect: a session never falls back to another device."""

    def enable_fallback(self) -> None:  # noqa: B027
        """Without effect: a session never falls back to another device."""

    def end_profiling(self) -> str:
        """No profile is written, so the name of its file is empty. `axfuse profile` times a model's kernels."""
        return ""
