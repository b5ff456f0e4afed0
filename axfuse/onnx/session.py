"""Running a model as ONNX Runtime's InferenceSession does."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

from axfuse.graph.errors import AxisError, DeviceError, Error
from axfuse.graph.size_classes import Given, class_key, classed
from axfuse.onnx.inference_api import InferenceApi
from axfuse.onnx.interface import Feed, check_feeds, check_names, flatten
from axfuse.onnx.metadata import ModelMetadata, remembered_metadata
from axfuse.onnx.route import Request, Route
from axfuse.onnx.source import ModelFiles, Source
from axfuse.onnx.stored import Store
from axfuse.runtime.build import cache
from axfuse.runtime.device.devices import device as find_device
from axfuse.runtime.fallbacks import RECOVERABLE, Concessions
from axfuse.runtime.options import PRECISIONS
from axfuse.runtime.progress import Progress
from axfuse.runtime.recent import Recent

if TYPE_CHECKING:
    from axfuse.onnx.model import Model

_MEMORY_SHARE = 0.25  # of the device's, for the kept programs; each may hold its own packed copy of the weights


class Session(InferenceApi):
    """An ONNX model. A few programs serve all the lengths that it leaves open.

    `model` is a path, bytes or a ModelProto. `device`, `precision`, `disable` and `specialize` are those of
    `af.executor`. The programs of the last `cache_size` kinds of call are kept, as far as they fit a quarter of the
    device's memory, and `compilations` counts those that were compiled or loaded. `seed` decides the draws of random
    ops. The other arguments are ONNX Runtime's: `path_or_bytes` is its name for `model`, and the rest have no effect.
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
        self._files, self._parsing = ModelFiles(path_or_bytes if model is None else model), threading.Lock()
        self._store = Store(self._files)
        self._parsed: Model | None = None
        self._interface = self._store.interface() or self._model().interface
        self._device = chosen = find_device(device)
        self._precision, self._disable, self._seed, self._specialize = precision, disable, int(seed), specialize
        self._calls, self.compilations = itertools.count(), 0
        self._concessions = Concessions(chosen.target.max_group)
        room = chosen.memory * _MEMORY_SHARE
        self._routes: Recent[Route] = Recent(
            lambda kept: len(kept) > cache_size or sum(x.own_bytes for x in kept) > room
        )
        self._latest: tuple[Hashable, Route] | None = None

    def get_modelmeta(self) -> ModelMetadata:
        """The model's producer, version and descriptions, and its own `custom_metadata_map`."""
        return remembered_metadata(self._files, lambda: self._model().metadata)

    def _run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], resident: bool) -> list[Any]:
        if isinstance(output_names, str | Mapping):
            raise Error('run takes a list of output names or None, then the feeds: run(None, {"x": array}).')
        names = tuple(output_names or [info.name for info in self._interface.outputs])
        if output_names:
            check_names(names, self._interface.outputs, "output")
        feeds = check_feeds(self._interface, input_feed, resident)
        arrays = flatten(feeds.values())
        shapes = tuple([array.shape for array in arrays])
        call = arrays, shapes, self._store.draws, self._seed, next(self._calls), resident
        while True:
            tried = self._concessions
            try:
                return self._answer(names, feeds, call)
            except RECOVERABLE as error:
                self._concessions = tried.after(error)
                self.close()

    def close(self) -> None:
        """Free the compiled programs and their device memory. A later `run` compiles again."""
        self._latest = None
        self._routes.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _answer(self, names: Sequence[str], feeds: Mapping[str, Feed], call: tuple[Any, ...]) -> list[Any]:
        # A general program counts on some things, such as that a computed length is not 1 where it meets another.
        with suppress(AxisError):
            if (route := self._route(names, feeds, request := Request(*call), general=True)).last is not None:
                return route.outputs(request)
        return self._route(names, feeds, request := Request(*call), general=False).outputs(request)

    def _model(self) -> Model:
        from axfuse.onnx.model import parse_model  # a warm start does without onnx
        from axfuse.onnx.support import check_support

        with self._parsing:
            if self._parsed is None:
                check_support(parsed := parse_model(self._files))
                parsed.infer_outputs()
                self._store.save_interface(parsed.interface)
                self._parsed, self._files.proto = parsed, None
            return self._parsed

    def _route(self, names: Sequence[str], feeds: Mapping[str, Feed], request: Request, general: bool) -> Route:
        signature = (names, general, *[(name, _signature(feed)) for name, feed in feeds.items()])
        if (latest := self._latest) and latest[0] == (signature, request.shapes) and latest[1].serving(request):
            return latest[1]
        lengths = self._open_lengths(feeds)
        lengths = classed(lengths) if general and not self._specialize else lengths
        shapes = [list(shape) for shape in request.shapes]
        for given in lengths:
            shapes[given.input][given.axis] = -1
        key = signature, tuple(map(tuple, shapes)), class_key(lengths)

        def make() -> Route:
            entry = key, self._setting()
            route = next((x for x in self._store.routes(entry, self._device) if x.serving(request)), None)
            if route is None:
                with Progress("Compiling", "optimising the graph") as progress:
                    self._store.save_route(entry, route := self._traced(names, feeds, request, lengths, general))
                    if route.last is not None:
                        progress.stage = f"building {len(route.last.program.kernels)} kernels"
                        request.build(route.last)
            self.compilations += len(route.runnables)
            return route

        found = self._routes.find(key, lambda route: route.serving(request), make)
        self._latest = (signature, request.shapes), found
        return found

    def _open_lengths(self, feeds: Mapping[str, Feed]) -> list[Given]:
        declared, lengths, number = {info.name: info for info in self._interface.inputs}, [], 0
        for name, feed in feeds.items():
            if feed is not None and not isinstance(feed, list):
                spelt = declared[name].shape if declared[name].ranked else [None] * feed.ndim
                lengths += [Given(n, number, axis) for axis, n in enumerate(feed.shape) if type(spelt[axis]) is not int]
            number += len(flatten([feed]))
        return lengths

    def _setting(self) -> list[object]:
        """All that decides a program, beside the model and the call."""
        identity, tuned = (self._device.identity, repr(self._device.target), self._precision), b""
        with suppress(OSError):
            tuned = cache.tuned_path(*identity).read_bytes()
        disabled = self._disable if isinstance(self._disable, str) else sorted(self._disable)
        return [identity, tuned, disabled, self._concessions.max_group, sorted(self._concessions.disabled)]

    def _traced(
        self, names: Sequence[str], feeds: Mapping[str, Feed], request: Request, lengths: Sequence[Given], general: bool
    ) -> Route:
        from axfuse.onnx.trace import Options, Trace

        options = Options(self._device, self._precision, self._disable, self._store.weight, self._concessions)
        try:
            return Trace(self._model(), feeds, request, lengths, options, measures=general).route(names)
        except Error as error:
            if not general or isinstance(error, AxisError | DeviceError):
                raise
            return Route()  # some op cannot take an open length


def _signature(feed: Feed) -> Hashable:
    if isinstance(feed, list):
        return tuple(map(_signature, feed))
    return None if feed is None else feed.dtype
