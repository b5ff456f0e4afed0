"""Drawing a token from the last layer's result, on the device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from pyopencl.array import Array

import axfuse as af
from axfuse.llm._network import Network
from axfuse.llm._upload import uploaded

_CHANCES = 256  # random numbers that are uploaded together, since an upload holds a GPU up


class Sampling(NamedTuple):
    temperature: float
    top_k: int | None
    top_p: float

    @property
    def is_greedy(self) -> bool:
        return not self.temperature or self.top_k == 1


class Sampler:
    def __init__(self, network: Network, device: af.Device, precision: str) -> None:
        self._network, self._device, self._precision = network, device, precision
        self._programs: dict[bool, af.Executor] = {}

    def drawing(self, sampling: Sampling, seed: int | None) -> Callable[[Array], Array]:
        """A function that enqueues one text's next draw."""
        is_limited = sampling.top_k is not None or sampling.top_p < 1
        if is_limited not in self._programs:
            self._programs[is_limited] = self._compile(is_limited)
        program, random = self._programs[is_limited], np.random.default_rng(seed)
        floats, integer = (partial(uploaded, self._device, dtype) for dtype in (np.float32, np.int32))
        top_k = min(sampling.top_k or 2**31, self._network.weights.vocabulary)
        settings = floats(sampling.temperature), integer(top_k), floats(sampling.top_p)
        count, chances, turn = 0, None, None

        def draw(row: Array) -> Array:
            nonlocal count, chances, turn
            if count % _CHANCES == 0:
                chances, turn = floats(random.random(_CHANCES)), integer(0)
            token, turn = program.enqueue(row, *settings, chances, turn)
            count += 1
            return token

        return draw

    def _compile(self, is_limited: bool) -> af.Executor:
        """Each turn has a chance in [0, 1), which picks a token by where it falls among the summed probabilities."""
        weights = self._network.weights
        row, chances = af.placeholder({"T": 1, "C": weights.design.width}), af.placeholder({"turn": _CHANCES})
        temperature, top_p = af.placeholder({}), af.placeholder({})
        top_k, turn = af.placeholder({}, "int32"), af.placeholder({}, "int32")
        logits = self._network.logits(row[{"T": 0}])
        tokens = af.iota(logits.axes, "V")
        if is_limited:
            logits, tokens = af.top_k(logits, weights.vocabulary, "V")
        shares = af.exp((logits - af.max(logits, "V")) / temperature)
        if is_limited:
            shares = af.where(af.iota(shares.axes, "V") < top_k, shares, 0)
            shares = af.where(af.cumsum(shares, "V", exclusive=True) < top_p * af.sum(shares, "V"), shares, 0)
        before = af.cumsum(shares, "V", exclusive=True)
        reached = (before <= af.take(chances, turn, "turn") * af.sum(shares, "V")) & (shares > 0)
        place = af.max(af.where(reached, af.iota(shares.axes, "V"), 0), "V")
        token = af.broadcast(af.take(tokens, place, "V"), {"T": 1})
        inputs = row, temperature, top_k, top_p, chances, turn
        return af.executor([token, turn + 1], *inputs, device=self._device, precision=self._precision)
