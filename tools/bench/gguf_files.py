"""Writing GGUF files as llama.cpp's converter does, for the benchmark of language models."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np


def write_gguf(
    path: Path,
    config: Mapping[str, Any],
    tensors: Iterable[tuple[str, np.ndarray]],
    format: str = "f16",
    tokenizer: Path | None = None,
) -> None:
    """`config` and `tensors` are Hugging Face's, and `tokenizer` is the folder of one that is like SmolLM2's.

    A tensor of bytes is in the format already.
    """
    family = "llama" if config["model_type"] == "mistral" else config["model_type"]
    writer = gguf.GGUFWriter(path, family, use_temp_file=format == "f16")
    _add_settings(writer, config)
    if tokenizer is None:
        writer.add_tokenizer_model("none")
    else:
        _add_vocabulary(writer, tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    for name, array in tensors:
        if name == "lm_head.weight" and config["tie_word_embeddings"]:
            continue
        if family == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):  # each row goes beside its partner
            array = array.reshape(-1, 2, _head_width(config) // 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
        kind = gguf.GGMLQuantizationType[format.upper()] if array.ndim == 2 else gguf.GGMLQuantizationType.F32
        stored = array if array.dtype == np.uint8 else gguf.quantize(array.astype(np.float32, copy=False), kind)
        writer.add_tensor(str(names.get_name(name, (".weight", ".bias"))), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _head_width(config: Mapping[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _add_settings(writer: gguf.GGUFWriter, config: Mapping[str, Any]) -> None:
    width, rope = _head_width(config), {**config, **(config.get("rope_parameters") or {})}
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(rope["rope_theta"])
    if config.get("sliding_window"):
        writer.add_sliding_window(config["sliding_window"])
    if rope.get("rope_type") == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    if rope.get("rope_type") == "llama3":
        waves = math.tau * rope["rope_theta"] ** (np.arange(0, width, 2) / width)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((rope["original_max_position_embeddings"] / waves - low) / (high - low), 0, 1)
        writer.add_tensor("rope_freqs.weight", (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32))


def _add_vocabulary(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    numbers = tokenizer["model"]["vocab"] | {each["content"]: each["id"] for each in tokenizer["added_tokens"]}
    tokens, controls = sorted(numbers, key=numbers.__getitem__), {each["content"] for each in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in controls else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
