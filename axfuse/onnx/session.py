"""Running a model as ONNX Runtime's InferenceSession does."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from numbers import Integral
from types import NoneType
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from axfuse.graph.errors import Error
from axfuse.onnx.feeds import Feed, check_feeds, check_names, required_inputs
from axfuse.onnx.model import ValueInfo, parse_model
from axfuse.onnx.reading import Source
from axfuse.onnx.registry import choose
from axfuse.onnx.support import check_support
from axfuse.onnx.trace import Program, Reader, Trace, flatten
from axfuse.runtime.device.devices import device as find_device
from axfuse.runtime.options import PRECISIONS

_Key: TypeAlias = tuple[Hashable, ...]  # the signature of a call, then what each probe so far gave

_MEMORY_SHARE = 0.25  # of the device's, for the cached programs; each may hold its own packed copy of the weights


class _Step(NamedTuple):
    program: Program | Reader
    layout: list[int | type] | None = None  # each output's type, or a sequence's length; None for a probe


class Session:
    """An ONNX model, compiled for each set of input shapes that it meets.

    `model` is a path, bytes or a ModelProto. `device`, `precision` and `disable` are those of `af.executor`. The
    programs of the last `cache_size` sets of shapes are kept, as far as they fit a quarter of the device's memory.
    `seed` decides the draws of random ops. `sess_options` and `providers` are ONNX Runtime's, and have no effect.
    """

    def __init__(
        self,
        model: Source,
        sess_options: object = None,
        providers: object = None,
        *,
        device: Any = None,
        precision: str = "fp32",
        disable: Sequence[str] = (),
        cache_size: int = 32,
        seed: int = 0,
    ) -> None:
        for name, number, least in (("cache_size", cache_size, 1), ("seed", seed, 0)):
            if not isinstance(number, Integral) or number < least:
                raise Error(f"{name} is an integer from {least} up, but got {number!r}.")
        choose(dict.fromkeys(PRECISIONS), precision, "the precision")
        self._model = parse_model(model)
        check_support(self._model)
        self._device = find_device(device)
        self._options = {"device": self._device, "precision": precision, "disable": disable}
        self._draws = np.random.default_rng(seed)
        self._cache_size = cache_size
        self._steps: dict[_Key, _Step] = {}
        self._recent: OrderedDict[_Key, None] = OrderedDict()  # the keys of the steps that give outputs
        self._lock = threading.Lock()

    def get_inputs(self) -> list[ValueInfo]:
        """The inputs that `run` needs, each with `.name`, `.shape` and `.type`."""
        return required_inputs(self._model.graph)

    def get_outputs(self) -> list[ValueInfo]:
        """The outputs, each with `.name`, `.shape` and `.type`."""
        return list(self._model.graph.outputs)

    def get_overridable_initializers(self) -> list[ValueInfo]:
        """The inputs that have a default in the model."""
        return [info for info in self._model.graph.inputs if info.name in self._model.graph.weights]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """The named outputs, or all for None, for a dict of arrays by input name."""
        graph = self._model.graph
        if isinstance(output_names, str | Mapping):
            raise Error('run takes a list of output names or None, then the feeds: run(None, {"x": array}).')
        names = tuple(output_names or (info.name for info in graph.outputs))
        check_names(names, graph.outputs, "output")
        feeds = check_feeds(graph, input_feed)
        arrays = flatten(feeds.values())
        with self._lock:
            state = self._draws.integers(2**32, size=2, dtype=np.uint32)
            key: _Key = ((names, *((name, _signature(feed)) for name, feed in feeds.items())),)
            probed: list[np.ndarray] = []
            while (step := self._steps.get(key)) and step.layout is None:
                probed += step.program(arrays, state)
                key += (probed[-1].tobytes(),)
            if step is None:
                key = self._add(key[0], names, Trace(self._model, feeds, self._options, state, probed))
                step = self._steps[key]
            self._recent.move_to_end(key)
            results = iter(step.program(arrays, state))
        return [_take(results, kind) for kind in step.layout or ()]

    def close(self) -> None:
        """Free the compiled programs and their device memory. A later `run` compiles again."""
        with self._lock:
            self._steps.clear()
            self._recent.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _add(self, signature: Hashable, names: Sequence[str], trace: Trace) -> _Key:
        outputs = [trace.values[name] for name in names]
        last = _Step(trace.compile(flatten(outputs)), [len(x) if isinstance(x, list) else type(x) for x in outputs])
        key: _Key = (signature,)
        for value, probe in zip(trace.probed, trace.probes):
            if probe is not None:
                self._steps[key] = _Step(probe)
            key += (value.tobytes(),)
        self._steps[key], self._recent[key] = last, None
        while len(self._recent) > 1 and self._is_full():
            self._recent.popitem(last=False)
            needed = {kept[: depth + 1] for kept in self._recent for depth in range(len(kept))}
            self._steps = {path: step for path, step in self._steps.items() if path in needed}
        return key

    def _is_full(self) -> bool:
        held = sum(step.program.own_bytes for step in self._steps.values())
        return len(self._recent) > self._cache_size or held > self._device.memory * _MEMORY_SHARE


def _signature(feed: Feed) -> Hashable:
    if isinstance(feed, list):
        return tuple(map(_signature, feed))
    return None if feed is None else (feed.shape, feed.dtype)


def _take(results: Iterator[np.ndarray], kind: int | type) -> Any:
    if isinstance(kind, int):
        return [next(results) for _ in range(kind)]
    return None if kind is NoneType else next(results)
