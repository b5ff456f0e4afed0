"""Running a model as ONNX Runtime's InferenceSession does."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Self

from axfuse._saved.manifest import is_saved_program
from axfuse.graph.errors import Error
from axfuse.onnx.compiled_routes import CompiledRoutes
from axfuse.onnx.inference_api import InferenceApi
from axfuse.onnx.interface import check_feeds, check_names, flatten
from axfuse.onnx.metadata import ModelMetadata
from axfuse.onnx.repeats import Repeat, kind_of
from axfuse.onnx.saved_routes import SavedRoutes
from axfuse.onnx.source import Source
from axfuse.runtime.device.heap import return_freed_memory
from axfuse.runtime.launch.early_upload import with_early_upload
from axfuse.runtime.options import PRECISIONS


class Session(InferenceApi):
    """An ONNX model. A few programs serve all the lengths that it leaves open.

    `model` is a path, bytes or a ModelProto, or a program that `axfuse compile` saved. `device`, `precision`, `disable`
    and `specialize` are those of `af.executor`. The programs of the last `cache_size` kinds of call are kept, as far as
    they fit a quarter of the device's memory. `seed` decides the draws of random ops. The other arguments are ONNX
    Runtime's: `path_or_bytes` is its name for `model`, and the rest have no effect.
    """

    def __init__(
        self,
        model: Source | None = None,
        sess_options: object = None,
        providers: object = None,
        provider_options: object = None,
        *,
        device: Any = None,
        precision: str = "fp32",
        disable: Sequence[str] = (),
        cache_size: int = 32,
        seed: int = 0,
        specialize: bool = False,
        path_or_bytes: Source | None = None,
        **others: object,
    ) -> None:
        super().__init__(sess_options, others)
        if model is not None and path_or_bytes is not None:
            raise Error("give the model once, as model or as path_or_bytes.")
        for name, number, least in (("cache_size", cache_size, 1), ("seed", seed, 0)):
            if not isinstance(number, Integral) or number < least:
                raise Error(f"{name} is an integer from {least} up, but got {number!r}.")
        if precision not in PRECISIONS:
            raise Error(f'the precision "{precision}" is not supported. These are: {", ".join(PRECISIONS)}.')
        source: Any = path_or_bytes if model is None else model
        self._routes: SavedRoutes | CompiledRoutes
        if not is_saved_program(source):
            self._routes = CompiledRoutes(source, device, precision, disable, specialize, cache_size)
        elif precision != "fp32" or disable or specialize:
            raise Error("a saved program is compiled already. Give precision, disable and specialize to the compiler.")
        else:
            self._routes = SavedRoutes(source, device)
        self._interface, self._device = self._routes.interface, self._routes.device
        self._seed, self._calls = int(seed), itertools.count()
        self._repeat: Repeat | None = None

    @property
    def compilations(self) -> int:
        """How many programs have been compiled or loaded so far."""
        return self._routes.compilations

    def get_modelmeta(self) -> ModelMetadata:
        """The model's producer, version and descriptions, and its own `custom_metadata_map`."""
        return self._routes.metadata()

    def _run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], resident: bool) -> list[Any]:
        kind = None if resident else kind_of(output_names, input_feed)
        if (repeat := self._repeat) and repeat.kind == kind:
            try:
                outputs = repeat.outputs(input_feed)
            except Error:
                outputs = None  # another program may serve it, or else the long way says what is wrong
            if outputs is not None:
                next(self._calls)
                return outputs
        self._repeat = repeat = None  # its program may have to make room
        if isinstance(output_names, str | Mapping):
            raise Error('run takes a list of output names or None, then the feeds: run(None, {"x": array}).')
        names = tuple(output_names or [info.name for info in self._interface.outputs])
        if output_names:
            check_names(names, self._interface.outputs, "output")
        feeds = check_feeds(self._interface, input_feed, resident)
        arrays = flatten(feeds.values()) if resident else with_early_upload(flatten(feeds.values()), self._device)
        shapes = tuple([array.shape for array in arrays])
        call = arrays, shapes, self._routes.draws, self._seed, next(self._calls), resident
        outputs, sole, lengths = self._routes.answer(names, feeds, call)
        if kind and sole and all(array is input_feed.get(name, False) for name, array in feeds.items()):
            self._repeat = Repeat(kind, list(feeds), shapes, lengths, sole)
        return outputs

    def close(self) -> None:
        """Free the compiled programs and their device memory. A later `run` compiles again."""
        self._repeat = None
        self._routes.close()
        return_freed_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
