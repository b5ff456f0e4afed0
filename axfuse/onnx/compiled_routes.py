"""The routes of an ONNX model: each is found in memory or in the cache, or else compiled for the call at hand."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from axfuse.graph.errors import AxisError, DeviceError, Error
from axfuse.graph.size_classes import Given, class_key, classed
from axfuse.onnx.interface import Feed, flatten
from axfuse.onnx.metadata import ModelMetadata, remembered_metadata
from axfuse.onnx.route import Answered, Request, Route
from axfuse.onnx.source import ModelFiles, Source
from axfuse.onnx.stored import Store
from axfuse.runtime.build import cache
from axfuse.runtime.device.devices import device as find_device
from axfuse.runtime.fallbacks import RECOVERABLE, Concessions
from axfuse.runtime.launch.quantities import Shapes
from axfuse.runtime.launch.runnable import KEPT_SHAPES
from axfuse.runtime.progress import Progress
from axfuse.runtime.recent import Recent

if TYPE_CHECKING:
    from axfuse.onnx.model import Model
    from axfuse.onnx.stepping import FedPart

_MEMORY_SHARE = 0.25  # of the device's, for the kept programs; each may hold its own packed copy of the weights
_MOST_PARTS = 256  # programs, of a model that runs in parts


class CompiledRoutes:
    def __init__(
        self,
        source: Source | None,
        device: Any,
        precision: str,
        disable: Sequence[str],
        specialize: bool,
        cache_size: int = 1,
    ) -> None:
        self._files, self._parsing = ModelFiles(source), threading.Lock()
        self._store = Store(self._files)
        self._parsed: Model | None = None
        self.interface = self._store.interface() or self._model().interface
        self.device, self.draws, self.compilations = find_device(device), self._store.draws, 0
        self._precision, self._disable, self._specialize = precision, disable, specialize
        self._concessions = Concessions(self.device.target.max_group)
        room = self.device.memory * _MEMORY_SHARE

        def at_most(count: int) -> Recent[Route]:
            return Recent(lambda kept: len(kept) > count or sum(x.own_bytes for x in kept) > room)

        self._routes, self._of_parts = at_most(cache_size), at_most(_MOST_PARTS)
        self._latest: tuple[Hashable, Route] | None = None
        self._classes: dict[Hashable, tuple[Sequence[Given], Hashable]] = {}  # of the latest calls
        self._stages: dict[Hashable, Any] = {}

    def metadata(self) -> ModelMetadata:
        return remembered_metadata(self._files, lambda: self._model().metadata)

    def answer(self, names: Sequence[str], feeds: Mapping[str, Feed], call: tuple[Any, ...]) -> Answered:
        """`call` has the arguments of a `Request`."""
        while True:
            tried = self._concessions
            try:
                route, outputs = self._answer(names, feeds, call)
                if route.stepped is not None:
                    return Answered(self._step(names, feeds, Request(*call), route.stepped))
                return Answered(outputs, route.sole, route.lengths)
            except RECOVERABLE as error:
                self._concessions = tried.after(error)
                self.close()

    def close(self) -> None:
        self._latest = None
        self._routes.clear()
        self._of_parts.clear()
        self._stages = {}

    def _answer(
        self, names: Sequence[str], feeds: Mapping[str, Feed], call: tuple[Any, ...], part: FedPart | None = None
    ) -> tuple[Route, list[Any]]:
        # A general program counts on some things, such as that a computed length is not 1 where it meets another.
        with suppress(AxisError):
            route = self._route(names, feeds, request := Request(*call), True, part)
            if route.stepped is not None:
                return route, []
            if route.last is not None:
                return route, route.outputs(request)
        route = self._route(names, feeds, request := Request(*call), False, part)
        return route, route.outputs(request)

    def _step(self, names: Sequence[str], feeds: Mapping[str, Feed], request: Request, stepped: int) -> list[Any]:
        from axfuse.onnx.stepping import Stepper

        stepper = Stepper(self._answer, request, self._stages, gpu=None if self.device.is_cpu else self.device)
        opened = [] if self._specialize else self.lengths(feeds, general=False)
        return stepper.answer(self._model().graph, names, feeds, opened, stepped)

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

    def _route(
        self, names: Sequence[str], feeds: Mapping[str, Feed], request: Request, general: bool, part: FedPart | None
    ) -> Route:
        signature = (names, general, part and part.key, *[(name, _signature(feed)) for name, feed in feeds.items()])
        call = signature, request.shapes
        if (latest := self._latest) and latest[0] == call and latest[1].serving(request):
            return latest[1]
        if (known := self._classes.get(call)) is None:
            if len(self._classes) >= KEPT_SHAPES:
                self._classes.clear()
            known = self._classes[call] = _with_key(self.lengths(feeds, general, part), *call)
        lengths, key = known

        def make() -> Route:
            entry = key, self._setting()
            route = next((x for x in self._store.routes(entry, self.device) if x.serving(request)), None)
            if route is None:
                with Progress("Compiling", "optimising the graph") as progress:
                    route = self.traced(names, feeds, request, lengths, general, may_step=True, part=part)
                    self._store.save_route(entry, route)
                    if route.last is not None:
                        progress.stage = f"building {len(route.last.program.kernels)} kernels"
                        request.build(route.last)
            self.compilations += len(route.runnables)
            route.lengths = lengths if any(given.typical for given in lengths) else ()
            return route

        found = (self._of_parts if part else self._routes).find(key, lambda route: route.serving(request), make)
        self._latest = call, found
        return found

    def lengths(self, feeds: Mapping[str, Feed], general: bool, part: FedPart | None = None) -> list[Given]:
        """Those that the model leaves open. In a general program they stay so, and have typical values."""
        declared, lengths, number = {info.name: info for info in (part or self.interface).inputs}, [], 0
        for name, feed in feeds.items():
            if feed is not None and not isinstance(feed, list):
                spelt = declared[name].shape if declared[name].ranked else [None] * feed.ndim
                lengths += [Given(n, number, axis) for axis, n in enumerate(feed.shape) if type(spelt[axis]) is not int]
            number += len(flatten([feed]))
        return classed(lengths, self.device.target.is_wide) if general and (part or not self._specialize) else lengths

    def _setting(self) -> list[object]:
        """All that decides a program, beside the model and the call."""
        identity, tuned = (self.device.identity, repr(self.device.target), self._precision), b""
        with suppress(OSError):
            tuned = cache.tuned_path(*identity).read_bytes()
        disabled = self._disable if isinstance(self._disable, str) else sorted(self._disable)
        return [identity, tuned, disabled, self._concessions.max_group, sorted(self._concessions.disabled)]

    def traced(
        self,
        names: Sequence[str],
        feeds: Mapping[str, Feed],
        request: Request,
        lengths: Sequence[Given],
        general: bool,
        may_step: bool = False,
        part: FedPart | None = None,
    ) -> Route:
        from axfuse.onnx.trace import Options, Trace

        options = Options(self.device, self._precision, self._disable, self._store.weight, self._concessions, may_step)
        model = replace(self._model(), graph=part.graph(), is_part=True) if part else self._model()
        try:
            return Trace(model, feeds, request, lengths, options, measures=general).route(names)
        except Error as error:
            if not general or isinstance(error, AxisError | DeviceError):
                raise
            return Route()  # some op cannot take an open length


def _with_key(lengths: Sequence[Given], signature: Hashable, shapes: Shapes) -> tuple[Sequence[Given], Hashable]:
    fixed = list(map(list, shapes))
    for given in lengths:
        fixed[given.input][given.axis] = -1
    return lengths, (signature, tuple(map(tuple, fixed)), class_key(lengths))


def _signature(feed: Feed) -> Hashable:
    if isinstance(feed, list):
        return tuple(map(_signature, feed))
    return None if feed is None else feed.dtype
