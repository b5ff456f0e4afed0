"""A loaded model, and a conversation with it."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

import axfuse as af
from axfuse.llm._decoder import Decoder
from axfuse.llm._network import Adapter
from axfuse.llm._sampling import Sampling
from axfuse.llm._text import Text


class Answer:
    """An iterator over what a model writes, which counts the tokens and times them."""

    def __init__(self, ids: Iterator[int], shown: Callable[[Iterator[int]], Iterator[Any]] = iter) -> None:
        self._seconds: list[float] = []
        self._items = shown(_timed(ids, self._seconds))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._items)

    @property
    def tokens(self) -> int:
        return len(self._seconds)

    @property
    def tokens_per_second(self) -> float:
        """By the median token, so that neither reading the prompt nor compiling counts."""
        return 1 / statistics.median_low(self._seconds) if self._seconds else 0.0


def _timed(ids: Iterator[int], seconds: list[float]) -> Iterator[int]:
    start = time.perf_counter()
    for token in ids:
        seconds.append(time.perf_counter() - start)
        yield token
        start = time.perf_counter()


class Model:
    """Made by `load`. `context` is the most tokens that a text can have, and `vocabulary` the number of ids."""

    def __init__(self, decoder: Decoder, text: Callable[[], Text], stops: frozenset[int]) -> None:
        self._decoder, self._text, self._stops = decoder, text, stops
        self.device, self.precision = decoder.device, decoder.precision
        self.context, self.vocabulary = decoder.network.weights.design.context, decoder.network.weights.vocabulary

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, after the token that starts a text if the model has one."""
        return self._text().encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without the tokens that only control the model."""
        return self._text().decode(self._known(ids))

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        """For each id, a float32 row that scores every token as the next one. It starts from an empty cache."""
        return self._decoder.logits(self._prompt(ids))

    def generate(
        self,
        prompt: str | Sequence[int],
        max_tokens: int | None = None,
        temperature: float = 0,
        ignore_eos: bool = False,
        *,
        top_k: int | None = None,
        top_p: float = 1,
        seed: int | None = None,
    ) -> Answer:
        """Continue `prompt`: with ids for a list of ids, and with pieces of text for a string.

        It stops after `max_tokens`, at the end of the context, or before a token that ends a text. A `temperature` of
        0 takes the likeliest token. Otherwise it draws from the `top_k` likeliest, and of those from the fewest that
        together have the probability `top_p`.
        """
        ids = self._prompt(self.encode(prompt) if isinstance(prompt, str) else prompt)
        _check_options(max_tokens, temperature, top_k, top_p, seed)
        stops = frozenset() if ignore_eos else self._stops
        tokens = self._tokens(ids, max_tokens, Sampling(temperature, top_k, top_p), seed, stops, reuse=False)
        return Answer(tokens, partial(self._text().pieces, after=ids) if isinstance(prompt, str) else iter)

    def chat(self, system: str | None = None) -> Chat:
        """A new conversation, in the model's chat template. `system` tells the model how to behave."""
        return Chat(self, system)

    def forward(self, ids: af.Tensor) -> af.Tensor:
        """The graph of the logits, for training. `ids` has the axis "T" and any batch axes, and the result adds "V"."""
        return self._decoder.network.forward(ids)

    def adapted(self, adapter: Adapter) -> Model:
        """A model with the same weights, in which `adapter(name, x, y)` replaces the result `y` of each product.

        `name` is the layer's number and one of qkv, out, gate_up and down, as in "3.qkv". The features of the
        product's input `x` are on "C", and those of `y` on "K".
        """
        network = replace(self._decoder.network, adapter=adapter)
        return Model(Decoder(network, self.device, self.precision), self._text, self._stops)

    def _tokens(
        self,
        prompt: list[int],
        most: int | None,
        sampling: Sampling,
        seed: int | None,
        stops: frozenset[int],
        reuse: bool,
    ) -> Iterator[int]:
        room = self.context - len(prompt)
        tokens = self._decoder.tokens(prompt, room if most is None else min(room, most), reuse, sampling, seed)
        return itertools.takewhile(lambda token: token not in stops, tokens)

    def _known(self, ids: Sequence[int]) -> list[int]:
        given = np.asarray(ids)
        if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
            raise af.Error(f"ids are a flat list of integers, but got {given.dtype} of shape {given.shape}.")
        if (unknown := given[(given < 0) | (given >= self.vocabulary)]).size:
            raise af.Error(f"the id {unknown[0]} is not in the model's vocabulary of {self.vocabulary:,} tokens.")
        return given.tolist()

    def _prompt(self, ids: Sequence[int]) -> list[int]:
        if not (known := self._known(ids)):
            raise af.Error("the prompt is empty. Give at least one token.")
        if len(known) > self.context:
            raise af.Error(f"the prompt has {len(known)} tokens, but the model's context holds only {self.context}.")
        return known


class Chat:
    """Made by `Model.chat`. `messages` lists what was said, as dicts with a role and a content."""

    def __init__(self, model: Model, system: str | None) -> None:
        self.messages = [] if system is None else [{"role": "system", "content": system}]
        self._model, self._has_asked = model, False

    def ask(
        self,
        text: str,
        max_tokens: int | None = None,
        temperature: float = 0,
        *,
        top_k: int | None = None,
        top_p: float = 1,
        seed: int | None = None,
    ) -> Answer:
        """The answer to `text`, in pieces. Both join `messages`, the answer as far as it is taken."""
        model, question = self._model, {"role": "user", "content": text}
        _check_options(max_tokens, temperature, top_k, top_p, seed)
        ids = model._prompt(model._text().conversation([*self.messages, question]))
        answer = {"role": "assistant", "content": ""}
        self.messages += [question, answer]
        reuse, self._has_asked = self._has_asked, True

        def recorded(tokens: Iterator[int]) -> Iterator[str]:
            for piece in model._text().pieces(tokens):
                answer["content"] += piece
                yield piece

        sampling = Sampling(temperature, top_k, top_p)
        return Answer(model._tokens(ids, max_tokens, sampling, seed, model._stops, reuse), recorded)


def _check_options(max_tokens: Any, temperature: Any, top_k: Any, top_p: Any, seed: Any) -> None:
    for name, value, least in (("max_tokens", max_tokens, 0), ("top_k", top_k, 1), ("seed", seed, 0)):
        if value is not None and not (isinstance(value, Integral) and int(value) >= least):
            raise af.Error(f"{name} is a whole number from {least} up, but got {value!r}.")
    if not isinstance(temperature, Real) or not 0 <= float(temperature) < math.inf:
        raise af.Error(f"the temperature is a number from 0 up, but got {temperature!r}.")
    if not isinstance(top_p, Real) or not 0 < float(top_p) <= 1:
        raise af.Error(f"top_p is a probability above 0 and up to 1, but got {top_p!r}.")
