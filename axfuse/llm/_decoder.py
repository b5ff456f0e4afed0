"""From ids to logits and to the next token, on the device."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

import axfuse as af
from axfuse.llm._cache import FEWEST_TOKENS, Cache, Wanted
from axfuse.llm._network import Network
from axfuse.llm._sampling import Sampler, Sampling

_MOST_TOKENS = 512  # in one call, which bounds the memory for temporaries
_FIRST_CAPACITY = 512


class Decoder:
    """Owns the cache. Each call says which ids it wants there, so several texts can take turns."""

    def __init__(self, network: Network, device: af.Device, precision: str) -> None:
        self.network, self.device, self.precision = network, device, precision
        self._cache: Cache | None = None
        self._cached: list[int] = []
        self._lock = threading.Lock()
        self._sampler = Sampler(network, device, precision)

    def logits(self, ids: list[int]) -> np.ndarray:
        logits, done = np.empty((len(ids), self.network.weights.vocabulary), np.float32), 0
        with self._lock:
            for rows in self._read(ids, 0, "all"):
                hidden = rows.get()[: len(ids) - done]
                padded = np.pad(hidden, [(0, max(FEWEST_TOKENS - len(hidden), 0)), (0, 0)])
                logits[done : done + len(hidden)] = self._all_logits(padded)[: len(hidden)]
                done += len(hidden)
        return logits

    def tokens(self, prompt: list[int], count: int, reuse: bool, sampling: Sampling, seed: int | None) -> Iterator[int]:
        """With `reuse`, the ids that the cache already starts with are not read again.

        From the second token on, a GPU starts on the next one before the host has seen this one.
        """
        ids, coming = list(prompt), None
        wanted: Wanted = "likeliest" if sampling.is_greedy else "last"
        choose = (lambda token: token) if sampling.is_greedy else self._sampler.drawing(sampling, seed)
        for number in range(count):
            with self._lock:
                token, coming = coming, None
                if token is None:
                    first = min(self._shared(ids), len(ids) - 1) if reuse or number else 0
                    *_, result = self._read(ids, first, wanted)
                    token = choose(result)
                if 0 < number < count - 1 and (cache := self._cache_to_go_on(ids)):
                    token.add_event(cl.enqueue_marker(self.device.queue))
                    coming = choose(cache.step(token, len(ids), wanted))
                    self.device.queue.flush()
                    ids += token.get(self._side_queue).tolist()
                    self._cached.append(ids[-1])
                else:
                    ids += token.get().tolist()
            yield ids[-1]

    def _cache_to_go_on(self, ids: list[int]) -> Cache | None:
        """A CPU does not run ahead, since the thread that waits for it does a share of the work."""
        cache = self._cache
        return cache if cache and self.device.target.gpu and self._cached == ids and len(ids) < cache.capacity else None

    @cached_property
    def _side_queue(self) -> cl.CommandQueue:
        """A read on it does not wait for the next token."""
        return cl.CommandQueue(self.device.context)

    def _shared(self, ids: list[int]) -> int:
        if ids[: len(self._cached)] == self._cached:
            return len(self._cached)
        return next((place for place, (a, b) in enumerate(zip(ids, self._cached)) if a != b), len(ids))

    def _read(self, ids: list[int], first: int, wanted: Wanted) -> Iterator[Array]:
        del self._cached[first:]
        smaller = self._cache  # its programs keep the packed weights alive until those of the larger one have them
        needed = len(ids) + (FEWEST_TOKENS if len(ids) - first > 1 else 0)
        if self._cache is None or self._cache.capacity < needed:
            most = self.network.weights.design.context + FEWEST_TOKENS
            capacity = min(max(_FIRST_CAPACITY, 1 << (needed - 1).bit_length()), most)
            self._cache = Cache(self.network, self.device, self.precision, capacity, smaller if first else None)
        for start in range(first, len(ids), _MOST_TOKENS):
            run = ids[start : start + _MOST_TOKENS]
            hidden = self._cache.read(run, start, wanted)
            self._cached += run
            yield hidden

    @cached_property
    def _all_logits(self) -> af.Executor:
        rows = af.placeholder({"T": None, "C": self.network.weights.design.width})
        return af.executor(self.network.logits(rows), rows, device=self.device, precision=self.precision)
