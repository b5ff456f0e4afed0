"""Reading a Hugging Face model: its settings, its safetensors files and its tokenizer."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import huggingface_hub
from tokenizers import Tokenizer

from axfuse import Error
from axfuse.llm import _source
from axfuse.llm._progress import Progress
from axfuse.llm._source import Design, Source, Stored, count
from axfuse.llm._text import Text

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_MOST_HEADER_BYTES = 10**8


def downloaded(name: str) -> Path:
    """The settings come first, so that a model which axfuse cannot run is refused before its weights are fetched."""
    fetch = partial(huggingface_hub.snapshot_download, name, tqdm_class=Progress)
    try:
        folder = Path(fetch(allow_patterns=["*.json", "*.jinja"]))
        _settings(folder)
        return Path(fetch(allow_patterns=_weight_files(folder)))
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise Error(f'"{name}" is no file or folder here, and Hugging Face did not give it: {reason}') from None


def read_folder(folder: Path) -> Source:
    settings = _settings(folder)
    design = _design(settings)
    found = {name: stored for file in _weight_files(folder) for name, stored in _tensors(folder / file).items()}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, len(design.windows))  # which has the others' names too
    tensors = {names.get_name(name, (".weight", ".bias")) or name: stored for name, stored in found.items()}
    if settings.get("tie_word_embeddings"):
        tensors.pop("output.weight", None)
    elif "output.weight" not in tensors:
        raise Error(f"{folder} has no lm_head.weight, and does not tie it to the embedding.")
    ends = [each.get("eos_token_id") for each in (settings, _json(folder / "generation_config.json"))]
    stops = [token for end in ends if end is not None for token in (end if isinstance(end, list) else [end])]
    return Source(design, tensors, frozenset(stops), partial(_read_text, folder))


def _json(path: Path) -> dict[str, Any]:
    """A file that is missing counts as empty."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise Error(f"{path} is cut off or damaged: {error}") from None


def _settings(folder: Path) -> dict[str, Any]:
    if not (settings := _json(folder / "config.json")):
        raise Error(f"{folder} has no config.json. If it holds GGUF files, give the path of one.")
    _source.check_family(folder, settings.get("model_type"))
    if "quantization_config" in settings:
        raise Error(f"{folder} is quantised in a format that axfuse cannot read. Use its float weights or a GGUF file.")
    if settings.get("hidden_act", "silu") != "silu":
        raise Error(f"{folder} has the activation {settings['hidden_act']!r}, but axfuse runs only models with silu.")
    return settings


def _weight_files(folder: Path) -> list[str]:
    files = sorted(set(_json(folder / _INDEX).get("weight_map", {}).values()))
    if any(Path(file).name != file for file in files):
        raise Error(f"{folder / _INDEX} names a file outside its folder.")
    return [_SINGLE] if not files or (folder / _SINGLE).exists() else files


def _tensors(path: Path) -> dict[str, Stored]:
    """The safetensors package would copy each tensor. These stay in the file."""
    if not path.exists():
        raise Error(f"{path} is missing. axfuse reads weights from safetensors and GGUF files.")
    file = _source.mapped(path)
    start = 8 + int.from_bytes(file[:8], "little")
    if start > _MOST_HEADER_BYTES:
        raise Error(f"{path} is not a safetensors file. If it came from git, fetch it with: git lfs pull")
    if start > len(file):
        raise _source.cut_off(path)
    return {
        name: _source.stored_at(
            path, file, start + entry["data_offsets"][0], name, tuple(entry["shape"]), entry["dtype"].lower()
        )
        for name, entry in json.loads(file[8:start]).items()
        if name != "__metadata__" and not name.endswith("rotary_emb.inv_freq")
    }


def _design(settings: dict[str, Any]) -> Design:
    width, heads = count(settings, "hidden_size"), count(settings, "num_attention_heads")
    head_width = count(settings, "head_dim", width // heads, _source.MOST_HEAD_WIDTH)
    rope = settings | (settings.get("rope_scaling") or settings.get("rope_parameters") or {})
    kind = rope.get("rope_type") or rope.get("type") or "default"
    return Design(
        width=width,
        heads=heads,
        key_heads=count(settings, "num_key_value_heads", heads),
        head_width=head_width,
        context=count(settings, "max_position_embeddings"),
        eps=float(settings.get("rms_norm_eps", 1e-6)),
        rates=_source.rotation_rates(head_width, rope.get("rope_theta", 10000), kind, rope),
        windows=_windows(settings),
    )


def _windows(settings: dict[str, Any]) -> tuple[int | None, ...]:
    layers, is_mistral = (
        count(settings, "num_hidden_layers", most=_source.MOST_LAYERS),
        settings["model_type"] == "mistral",
    )
    if not settings.get("sliding_window") or not (is_mistral or settings.get("use_sliding_window")):
        return (None,) * layers
    first, kinds = 0 if is_mistral else settings.get("max_window_layers", 0), settings.get("layer_types")
    slides = [kinds[layer] == "sliding_attention" if kinds else layer >= first for layer in range(layers)]
    return tuple(count(settings, "sliding_window") if each else None for each in slides)


def _read_text(folder: Path) -> Text:
    path, settings = folder / "tokenizer.json", _json(folder / "tokenizer_config.json")
    if not path.exists():
        raise Error(f"{path} is missing, so this model takes ids and no text.")
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # the package has no class of its own
        raise Error(f"{path} is cut off or damaged: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    template = settings.get("chat_template")
    if (own_file := folder / "chat_template.jinja").exists():
        template = own_file.read_text("utf-8-sig")
    elif isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    marks = {name: settings[name] for name in ("bos_token", "eos_token") if settings.get(name)}
    return Text(tokenizer, template, {name: x["content"] if isinstance(x, dict) else x for name, x in marks.items()})
