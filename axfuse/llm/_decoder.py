"""From ids to logits and to the next token, on the device."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

import axfuse as af
from axfuse.llm._cache import FEWEST_TOKENS, Cache, Wanted
from axfuse.llm._network import Network

_MOST_TOKENS = 512  # in one call, which bounds the memory for temporaries
_FIRST_CAPACITY = 512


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
        self._row = af.placeholder({"C": network.weights.design.width})
        self._samplers: dict[bool, af.Executor] = {}

    def logits(self, ids: list[int]) -> np.ndarray:
        logits, done = np.empty((len(ids), self.network.weights.vocabulary), np.float32), 0
        with self._lock:
            for hidden in self._read(ids, 0, "all"):
                padded = np.pad(hidden, [(0, max(FEWEST_TOKENS - len(hidden), 0)), (0, 0)])
                logits[done : done + len(hidden)] = self._all_logits(padded)[: len(hidden)]
                done += len(hidden)
        return logits

    def next_token(self, ids: list[int], reuse: bool, sampling: Sampling, random: np.random.Generator) -> int:
        """With `reuse`, the ids that the cache already starts with are not read again."""
        with self._lock:
            first = min(self._shared(ids), len(ids) - 1) if reuse else 0
            if not sampling.temperature or sampling.top_k == 1:
                *_, token = self._read(ids, first, "likeliest")
                return int(token[0])
            *_, hidden = self._read(ids, first, "last")
            is_limited = sampling.top_k is not None or sampling.top_p < 1
            if is_limited not in self._samplers:
                self._samplers[is_limited] = self._sampler(is_limited)
            top_k = min(sampling.top_k or 2**31, self.network.weights.vocabulary)
            return int(
                self._samplers[is_limited](hidden[-1], sampling.temperature, top_k, sampling.top_p, random.random())
            )

    def _shared(self, ids: list[int]) -> int:
        if ids[: len(self._cached)] == self._cached:
            return len(self._cached)
        return next((place for place, (a, b) in enumerate(zip(ids, self._cached)) if a != b), len(ids))

    def _read(self, ids: list[int], first: int, wanted: Wanted) -> Iterator[np.ndarray]:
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
        """`chance` is uniform in [0, 1), and picks a token by where it falls among the summed probabilities."""
        temperature, top_p, chance = (af.placeholder({}) for _ in range(3))
        top_k, logits = af.placeholder({}, "int32"), self.network.logits(self._row)
        tokens = af.iota(logits.axes, "V")
        if is_limited:
            logits, tokens = af.top_k(logits, self.network.weights.vocabulary, "V")
        shares = af.exp((logits - af.max(logits, "V")) / temperature)
        if is_limited:
            shares = af.where(af.iota(shares.axes, "V") < top_k, shares, 0)
            shares = af.where(af.cumsum(shares, "V", exclusive=True) < top_p * af.sum(shares, "V"), shares, 0)
        before = af.cumsum(shares, "V", exclusive=True)
        reached = (before <= chance * af.sum(shares, "V")) & (shares > 0)
        place = af.max(af.where(reached, af.iota(shares.axes, "V"), 0), "V")
        return self._compile(af.take(tokens, place, "V"), self._row, temperature, top_k, top_p, chance)
