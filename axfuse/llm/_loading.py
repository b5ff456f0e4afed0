"""From a name or a path to a model."""

from __future__ import annotations

import os
from functools import cache
from pathlib import Path
from typing import Any

import axfuse as af
from axfuse.llm._decoder import Decoder
from axfuse.llm._gguf import read_gguf
from axfuse.llm._hugging_face import downloaded, read_folder
from axfuse.llm._model import Model
from axfuse.llm._network import Network
from axfuse.llm._source import FLOATS, QUANTIZED, Source
from axfuse.llm._weights import Weights


def load(
    source: str | os.PathLike[str], weights: str | None = None, device: Any = None, precision: str | None = None
) -> Model:
    """The model in a GGUF file, in a Hugging Face folder, or under a Hugging Face name.

    `weights` is a format, such as "q8_0", to which its matrices are converted. `precision` is the executor's. It is
    "int8" if a matrix is quantised, and otherwise "fp32".
    """
    if weights is not None and weights not in (*FLOATS, *QUANTIZED):
        raise af.Error(f"{weights!r} is an unknown format for weights. Choose from {', '.join([*FLOATS, *QUANTIZED])}.")
    device = af.device(device)
    described = _described(source)
    loaded = Weights(described, weights)
    decoder = Decoder(Network(loaded), device, precision or ("int8" if loaded.quantized else "fp32"))
    return Model(decoder, cache(described.text), described.stops)


def _described(source: str | os.PathLike[str]) -> Source:
    path = Path(source).expanduser().absolute()
    if not path.exists():
        if not isinstance(source, str) or source.endswith(".gguf") or source.startswith(("/", ".", "~")):
            raise af.Error(f"there is no file or folder {source}.")
        path = downloaded(source)
    try:
        return read_folder(path) if path.is_dir() else read_gguf(path)
    except af.Error:
        raise
    except KeyError as error:
        raise af.Error(f"{path} lacks the setting {error}.") from None
    except (ArithmeticError, AttributeError, IndexError, RecursionError, TypeError, ValueError) as error:
        raise af.Error(f"{path} is damaged, or in a format that axfuse cannot read: {error}") from None
