"""What a session keeps in the cache, so that a later process neither parses the model nor runs a pass."""

from __future__ import annotations

import base64
import json
import os
import weakref
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from axfuse.codegen.program import from_json, to_json
from axfuse.graph.digest import digest
from axfuse.graph.dtypes import as_dtype
from axfuse.graph.errors import Error
from axfuse.onnx.interface import Interface, ValueInfo
from axfuse.onnx.route import Draws, Probe, Route
from axfuse.onnx.source import MAIN, ModelFiles
from axfuse.runtime.build import cache
from axfuse.runtime.device.devices import Device
from axfuse.runtime.launch.runnable import Runnable

_MOST_ROUTES = 16  # for one kind of call
_MOST_INLINE_BYTES = 2**26  # of constants that lie in no file as they are


@dataclass(eq=False)
class Weight:
    """A constant. Programs that hold the same one share its packed copies."""

    array: np.ndarray
    place: tuple[str, int] | None  # in which of the model's files, and where


class Store:
    """An entry's name has a digest of the compiler, of onnx and of every file of the model."""

    def __init__(self, files: ModelFiles) -> None:
        self._files, self.draws = files, Draws()
        self._weights: weakref.WeakValueDictionary[Hashable, Weight] = weakref.WeakValueDictionary()
        self._name = ""
        if MAIN in files.read:
            onnx = os.stat(getattr(find_spec("onnx"), "origin", None) or ".")
            self._name = digest(cache.source_digest(), str(onnx.st_mtime_ns), files.read[MAIN].digest, files.suffix)

    def interface(self) -> Interface | None:
        """Of a model that was parsed and checked before, with the same weights files."""
        if not self._name or (stored := cache.load(self._name)) is None:
            return None
        inputs, outputs, defaults, digests = json.loads(stored)
        with suppress(Error):
            if all(self._files.beside(name, "").digest == known for name, known in digests.items()):
                return Interface(list(map(_info, inputs)), list(map(_info, outputs)), defaults)
        return None

    def save_interface(self, interface: Interface) -> None:
        if self._name:
            ends = [
                [[x.name, x.shape, x.type, getattr(x.dtype, "name", None), x.ranked] for x in own]
                for own in interface[:2]
            ]
            digests = {name: contents.digest for name, contents in self._files.read.items() if name != MAIN}
            with suppress(TypeError):  # a name that is not text
                cache.save(self._name, json.dumps([*ends, interface.defaults, digests]).encode())

    def routes(self, key: object, device: Device) -> Iterator[Route]:
        for probes, last, layout, stepped in self._entries(key):
            known = [Probe(self._restored(source, device), bytes.fromhex(value)) for source, value in probes]
            yield Route(known, self._restored(last, device), layout, stepped)

    def save_route(self, key: object, route: Route) -> None:
        weights = {leaf for each in route.runnables for leaf in each.leaves if isinstance(leaf, Weight)}
        if self._name and sum(each.array.nbytes for each in weights if each.place is None) <= _MOST_INLINE_BYTES:
            probes = [[self._plain(source), value.hex()] for source, value in route.probes]
            entries = [[probes, self._plain(route.last), route.layout, route.stepped], *self._entries(key)]
            cache.save(self._entry_name(key), to_json(entries[:_MOST_ROUTES]).encode())

    def weight(self, array: np.ndarray) -> Weight:
        place = self._place_of(array)
        key = place or digest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data), array.dtype, array.shape
        return self._weights.setdefault(key, Weight(array, place))

    def _place_of(self, array: np.ndarray) -> tuple[str, int] | None:
        for name, contents in self._files.read.items() if array.flags.c_contiguous else ():
            offset = array.ctypes.data - np.frombuffer(contents.data, np.uint8).ctypes.data
            if 0 <= offset <= len(contents.data) - array.nbytes:
                return name, offset
        return None

    def _entry_name(self, key: object) -> str:
        return digest(self._name, repr(key), *sorted(name + each.digest for name, each in self._files.read.items()))

    def _entries(self, key: object) -> list[Any]:
        stored = cache.load(self._entry_name(key)) if self._name else None
        return from_json(stored) if stored else []

    def _plain(self, source: Runnable | int | None) -> Any:
        if not isinstance(source, Runnable):
            return source
        return [source.program, [None if leaf is self.draws else _plain_weight(leaf) for leaf in source.leaves]]

    def _restored(self, plain: Any, device: Device) -> Any:
        if not isinstance(plain, list):
            return plain
        program, leaves = plain
        return Runnable(program, [self.weight(self._array(*leaf)) if leaf else self.draws for leaf in leaves], device)

    def _array(self, dtype: str, shape: list[int], place: Any) -> np.ndarray:
        data, offset = (
            (base64.b64decode(place), 0) if isinstance(place, str) else (self._files.read[place[0]].data, place[1])
        )
        return np.frombuffer(data, as_dtype(dtype), int(np.prod(shape)), offset).reshape(shape)


def _plain_weight(weight: Weight) -> list[Any]:
    array = weight.array
    return [array.dtype.name, array.shape, weight.place or base64.b64encode(array.tobytes()).decode()]


def _info(plain: list[Any]) -> ValueInfo:
    name, shape, spelling, dtype, ranked = plain
    return ValueInfo(name, shape, spelling, dtype and as_dtype(dtype), ranked)
