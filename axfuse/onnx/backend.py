"""The standard ONNX backend interface: `prepare(model).run(inputs)`, `run_model`, `run_node` and `supports_device`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from axfuse.graph.errors import Error
from axfuse.onnx.model import parse_model
from axfuse.onnx.session import Session
from axfuse.onnx.source import ModelFiles
from axfuse.onnx.support import check_support

__all__ = ["Backend", "Prepared", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_SESSION_OPTIONS = ("precision", "disable", "cache_size", "seed")


class Prepared(base.BackendRep):
    """A model that is ready to run."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name, for a list of inputs in order, a dict of them, or one array."""
        if not isinstance(inputs, Mapping):
            inputs = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            names = [info.name for info in self.session.get_inputs()]
            if len(inputs) > len(names):
                raise Error(f"the model has {len(names)} inputs, but got {len(inputs)}.")
            inputs = dict(zip(names, inputs))
        outputs = base.namedtupledict("Outputs", [info.name for info in self.session.get_outputs()])
        return outputs(*self.session.run(None, inputs))


class Backend(base.Backend):
    """ONNX knows the devices "CPU" and "CUDA". Its default, "CPU", means the default OpenCL device here, and any
    other name goes to `af.device`.
    """

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            check_support(parse_model(ModelFiles(model)))
        except Error:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        options = {name: kwargs[name] for name in _SESSION_OPTIONS if name in kwargs}
        return Prepared(Session(model, device=None if device == "CPU" else device, **options))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        feeds = inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs))
        untyped = onnx.helper.make_empty_tensor_value_info
        graph = onnx.helper.make_graph(
            [node], "node", [*map(untyped, feeds)], [*map(untyped, filter(None, node.output))]
        )
        opset = onnx.helper.make_opsetid(node.domain, kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        return cls.prepare(onnx.helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU"


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
