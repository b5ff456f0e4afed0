"""One side of `axfuse bench llm`: a script that takes a task, a GGUF file and settings, and prints its figures."""

from __future__ import annotations

import itertools
import json
import re
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

CONTEXT, _SHORT_PROMPT, _LONG_PROMPT, _WRITTEN = 512, 16, 256, 128
_REPEATS, _PASSAGES = 3, 4


class Ours:
    def __init__(self, device: int) -> None:
        import axfuse
        import axfuse.llm

        self._load, self._device = axfuse.llm.load, axfuse.device(device)

    def load(self, path: str, all_logits: bool) -> None:
        model = self._load(path, device=self._device)
        self.encode, self.logits, self._generate = model.encode, model.logits, model.generate

    def tokens(self, prompt: list[int]) -> Iterator[int]:
        return self._generate(prompt, ignore_eos=True)


class LlamaCpp:
    def __init__(self, threads: int | None, flash: bool) -> None:
        import llama_cpp

        self._api = llama_cpp
        self._settings: dict[str, Any] = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash}

    def load(self, path: str, all_logits: bool) -> None:
        sizes: dict[str, Any] = {"n_ctx": CONTEXT, "n_batch": CONTEXT, "n_ubatch": CONTEXT}
        self._model = self._api.Llama(path, logits_all=all_logits, verbose=False, **sizes, **self._settings)

    def encode(self, text: str) -> list[int]:
        return self._model.tokenize(text.encode())

    def logits(self, ids: list[int]) -> np.ndarray:
        self._model.reset()
        self._model.eval(ids)
        return self._model.scores[: len(ids)]

    def tokens(self, prompt: list[int]) -> Iterator[int]:
        """The likeliest token is taken straight from the logits, which is faster than the package's samplers."""
        model, ids = self._model, prompt
        model.reset()
        while True:
            model.eval(ids)
            logits = np.ctypeslib.as_array(self._api.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
            ids = [int(logits.argmax())]
            yield ids[0]


def speed(rival: Ours | LlamaCpp, path: str) -> dict[str, float]:
    before = _memory("VmRSS")
    rival.load(path, all_logits=False)
    random, reading, writing = np.random.default_rng(0), [], []
    for _ in range(1 + _REPEATS):  # the first warms up
        start = time.perf_counter()
        next(rival.tokens(random.integers(1000, size=_LONG_PROMPT).tolist()))
        reading.append(_LONG_PROMPT / (time.perf_counter() - start))
        tokens = rival.tokens(random.integers(1000, size=_SHORT_PROMPT).tolist())
        next(tokens)
        start = time.perf_counter()
        written = list(itertools.islice(tokens, _WRITTEN))
        writing.append(len(written) / (time.perf_counter() - start))
    rates = {"reading": statistics.median(reading[1:]), "writing": statistics.median(writing[1:])}
    return rates | {"resident": _memory("VmRSS") - before, "peak": _memory("VmHWM") - before}


def perplexity(rival: Ours | LlamaCpp, path: str) -> dict[str, float]:
    """Of passages from the reference manual that comes with Python. Each rival uses its own tokenizer."""
    from pydoc_data.topics import topics

    rival.load(path, all_logits=True)
    ids, losses = rival.encode(" ".join(topics["types"].split())), []
    for start in range(0, _PASSAGES * CONTEXT, CONTEXT):
        passage = ids[start : start + CONTEXT]
        logits = rival.logits(passage)[:-1].astype(np.float64)
        losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), passage[1:]])
    return {"perplexity": float(np.exp(np.mean(losses)))}


def _memory(field: str) -> int:
    """In bytes, as Linux reports it."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


if __name__ == "__main__":
    task, settings = {"speed": speed, "perplexity": perplexity}[sys.argv[1]], json.loads(sys.argv[3])
    print(json.dumps(task(Ours(**settings) if "device" in settings else LlamaCpp(**settings), sys.argv[2])))
