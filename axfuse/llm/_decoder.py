"""From ids to logits and to the next token, on the device."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

import axfuse as af
from axfuse.llm._cache import FEWEST_TOKENS, Cache, Wanted, uploaded
from axfuse.llm._network import Network

_MOST_TOKENS = 512  # in one call, which bounds the memory for temporaries
_FIRST_CAPACITY = 512
_CHANCES = 256  # random numbers that are uploaded together, since an upload holds a GPU up


class Sampling(NamedTuple):
    temperature: float
    top_k: int | None
    top_p: float


class Decoder:
    """Owns the cache. Each call says which ids it wants there, so several texts can take turns."""

    def __init__(self, network: Network, device: af.Device, precision: str) -> None:
        self.network, self.device, self.precision = network, device, precision
        self._compile = partial(af.executor, device=device, precision=precision)
        self._cache: Cache | None = None
        self._cached: list[int] = []
        self._lock = threading.Lock()
        self._samplers: dict[bool, af.Executor] = {}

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
        wanted, choose = self._chooser(sampling, seed)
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

    def _chooser(self, sampling: Sampling, seed: int | None) -> tuple[Wanted, Callable[[Array], Array]]:
        """What to ask the cache's programs for, and the way from that to a token."""
        if not sampling.temperature or sampling.top_k == 1:
            return "likeliest", lambda token: token
        is_limited = sampling.top_k is not None or sampling.top_p < 1
        if is_limited not in self._samplers:
            self._samplers[is_limited] = self._sampler(is_limited)
        sampler, upload = self._samplers[is_limited], partial(uploaded, self.device, np.float32)
        top_k = uploaded(self.device, np.int32, min(sampling.top_k or 2**31, self.network.weights.vocabulary))
        settings, random = (upload(sampling.temperature), top_k, upload(sampling.top_p)), np.random.default_rng(seed)
        draws, chances, turn = itertools.count(), None, None

        def draw(row: Array) -> Array:
            nonlocal chances, turn
            if next(draws) % _CHANCES == 0:
                chances, turn = upload(random.random(_CHANCES)), uploaded(self.device, np.int32, 0)
            token, turn = sampler.enqueue(row, *settings, chances, turn)
            return token

        return "last", draw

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
        return self._compile(self.network.logits(rows), rows)

    def _sampler(self, is_limited: bool) -> af.Executor:
        """Each turn has a chance in [0, 1), which picks a token by where it falls among the summed probabilities."""
        temperature, top_p, turn = af.placeholder({}), af.placeholder({}), af.placeholder({}, "int32")
        chances = af.placeholder({"turn": _CHANCES})
        row = af.placeholder({"T": 1, "C": self.network.weights.design.width})
        top_k, logits = af.placeholder({}, "int32"), self.network.logits(row[{"T": 0}])
        tokens = af.iota(logits.axes, "V")
        if is_limited:
            logits, tokens = af.top_k(logits, self.network.weights.vocabulary, "V")
        shares = af.exp((logits - af.max(logits, "V")) / temperature)
        if is_limited:
            shares = af.where(af.iota(shares.axes, "V") < top_k, shares, 0)
            shares = af.where(af.cumsum(shares, "V", exclusive=True) < top_p * af.sum(shares, "V"), shares, 0)
        before = af.cumsum(shares, "V", exclusive=True)
        reached = (before <= af.take(chances, turn, "turn") * af.sum(shares, "V")) & (shares > 0)
        place = af.max(af.where(reached, af.iota(shares.axes, "V"), 0), "V")
        token = af.broadcast(af.take(tokens, place, "V"), {"T": 1})
        return self._compile([token, turn + 1], row, temperature, top_k, top_p, chances, turn)
