"""`axfuse bench decoding`: how near a Llama of 8 billion random weights in Q4_0 comes to the memory's bandwidth."""

from __future__ import annotations

import argparse
import itertools
import json
import math
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import axfuse as af
from axfuse.graph.ops.block_formats import FORMATS
from axfuse.runtime.diagnostics.roofline import limits
from axfuse.tools.bench.language_models import LLAMA_1B, tensor_shapes

if TYPE_CHECKING:
    from axfuse.llm import Model

_CONTEXT = 8192
LLAMA_8B = LLAMA_1B | {  # the shapes of Llama 3 8B
    "max_position_embeddings": _CONTEXT,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}
_SHORT_PROMPT, _LONG_PROMPT, _WRITTEN, _REPEATS = 16, 256, 128, 3
_FORMAT = FORMATS["q4_0"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--past", type=int, default=_SHORT_PROMPT, help="for decoding: tokens in the cache when writing starts"
    )


def run(args: argparse.Namespace) -> int:
    if not 1 <= args.past <= (most := _CONTEXT - _WRITTEN - 1):
        raise af.Error(f"--past is from 1 to {most}, but got {args.past}.")
    device = af.device(args.device)
    model = random_model(LLAMA_8B, device)
    rates(model, args.past, repeats=1)  # compiles
    found = rates(model, args.past) | {"copy": limits(device).bytes_per_second, "bytes": streamed_bytes(LLAMA_8B)}
    share = found["writing"] * found["bytes"] / found["copy"]
    text = (
        f"{device.name}: reads {_LONG_PROMPT} tokens at {found['reading']:,.0f} a second, and writes {_WRITTEN} at "
        f"{found['writing']:,.1f}. That is {share:.0%} of a copy's {found['copy'] / 1e9:,.0f} GB/s."
    )
    print(json.dumps({"device": device.name, **found, "share": share}) if args.json else text)
    return 0


def random_model(config: dict[str, Any], device: af.Device) -> Model:
    from axfuse import llm
    from axfuse.tools.bench.gguf_files import write_gguf

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_gguf(path := Path(folder) / "random.gguf", config, _random_blocks(config), "q4_0")
        return llm.load(path, device=device)


def _random_blocks(config: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """Drawing billions of numbers takes minutes, so the matrices start at different places in one pool."""
    random, shapes = np.random.default_rng(0), tensor_shapes(config)
    most = max(map(math.prod, shapes.values())) // _FORMAT.length
    pool = np.resize(random.integers(256, size=(2**20 + 7, _FORMAT.size), dtype="u1"), (most + 1000, _FORMAT.size))
    pool[:, :2] = np.resize(np.array([0.004, -0.004, 0.003, -0.003, 0.001], np.float16), (len(pool), 1)).view(np.uint8)
    for name, shape in shapes.items():
        blocks = pool[random.integers(1000) :][: math.prod(shape) // _FORMAT.length]
        yield name, np.ones(shape) if len(shape) == 1 else blocks.reshape(shape[0], -1)


def streamed_bytes(config: dict[str, Any]) -> int:
    """Of the matrices that each token reads in full. The cache is not counted."""
    matrices = [shape for name, shape in tensor_shapes(config).items() if len(shape) == 2 and "embed" not in name]
    return sum(map(math.prod, matrices)) // _FORMAT.length * _FORMAT.size


def rates(model: Model, past: int, repeats: int = _REPEATS) -> dict[str, float]:
    """Tokens a second, by the host's clock."""
    random, reading, writing = np.random.default_rng(0), [], []
    for _ in range(repeats):
        start = time.perf_counter()
        next(model.generate(random.integers(1000, size=_LONG_PROMPT).tolist(), ignore_eos=True))
        reading.append(_LONG_PROMPT / (time.perf_counter() - start))
        tokens = model.generate(random.integers(1000, size=past).tolist(), ignore_eos=True)
        next(tokens)
        start = time.perf_counter()
        written = list(itertools.islice(tokens, _WRITTEN))
        writing.append(len(written) / (time.perf_counter() - start))
    return {"reading": statistics.median(reading), "writing": statistics.median(writing)}
