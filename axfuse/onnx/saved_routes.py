"""The routes of a saved program, for a session. Nothing here compiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from axfuse._saved.bundle import Port, unique_names
from axfuse._saved.programs import Programs
from axfuse.graph.dtypes import BY_NAME
from axfuse.onnx.interface import Feed, Interface, ValueInfo
from axfuse.onnx.metadata import ModelMetadata
from axfuse.onnx.route import Answered, Draws, Request, Route

_ONNX_NAMES = {"float32": "float", "float64": "double"}


class SavedRoutes:
    def __init__(self, source: Any, device: Any) -> None:
        self._programs = Programs(bytes(source) if isinstance(source, bytearray | memoryview) else source, device)
        self.device, bundle = self._programs.device, self._programs.bundle
        self.interface = Interface(declared(bundle.inputs, "input"), declared(bundle.outputs, "output"), defaults=[])
        self.draws = Draws() if bundle.draws is None else bundle.leaves[bundle.draws]
        self._positions = {info.name: number for number, info in enumerate(self.interface.outputs)}

    @property
    def compilations(self) -> int:
        return self._programs.loaded

    def metadata(self) -> ModelMetadata:
        saved = self._programs.bundle.metadata
        return ModelMetadata(
            **{field.name: saved[field.name] for field in fields(ModelMetadata) if field.name in saved}
        )

    def answer(self, names: Sequence[str], feeds: Mapping[str, Feed], call: tuple[Any, ...]) -> Answered:
        request = Request(*call)
        variant, runnable = self._programs.choose(request.shapes, request.probe)
        results = Route((), runnable, variant.layout).outputs(request)
        plain = not variant.conditions and all(kind is True for kind in variant.layout)
        alone = plain and self._programs.bundle.draws is None and [*names] == [*self._positions]
        return Answered([results[self._positions[name]] for name in names], runnable if alone else None)

    def close(self) -> None:
        self._programs.close()


def declared(ports: Sequence[Port], stem: str) -> list[ValueInfo]:
    """As a model would declare them. Those without a name get `stem` and their number."""
    return [
        ValueInfo(
            name,
            list(port.shape or ()),
            port.onnx_type or f"tensor({_ONNX_NAMES.get(str(port.dtype), port.dtype)})",
            BY_NAME.get(str(port.dtype)),
            ranked=port.shape is not None,
        )
        for name, port in zip(unique_names(ports, stem), ports)
    ]
