"""`axfuse bench llm`: language models beside llama.cpp, on the same GGUF files. Each rival has a process of its own."""

from __future__ import annotations

import argparse
import ctypes
import fnmatch
import importlib.util
import itertools
import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import axfuse as af
from axfuse.runtime.build.cache import cache_folder
from axfuse.tools.bench.language_model_rivals import CONTEXT

_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILES = ("smol-q4_0", "smol-q4_k_m", "smol-q8_0", "llama1b-q4_0")
LLAMA_1B = {  # the shapes of Llama 3.2 1B
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": True,
}
_ROUNDS = 3
_PEER_HELP = 'llm needs its peer, built for this CPU: CMAKE_ARGS="-DGGML_NATIVE=ON" pip install llama-cpp-python'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--files", default="*", metavar="PATTERN", help=f"for llm: which of {', '.join(_FILES)}")


def run(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("llama_cpp") is None:
        raise af.Error(_PEER_HELP)
    if not (names := fnmatch.filter(_FILES, args.files + "*")):
        raise af.Error(f'no file matches "{args.files}". There are {", ".join(_FILES)}.')
    device = af.device(args.device)
    if not args.json:
        print(f"{device.name}. Each pair is axfuse's figure and llama.cpp's, at the best of its settings.")
    found = {}
    for name in names:
        found[name] = _contest(gguf_file(name), device, has_text=name.startswith("smol"))
        if not args.json:
            print(_report(name, found[name]), flush=True)
    if args.json:
        print(json.dumps({"device": device.name, "files": found}))
    return 0


def gguf_file(name: str) -> Path:
    """It is made once, by llama.cpp's quantiser, and kept in the cache folder."""
    import llama_cpp

    path, (model, format) = cache_folder() / "models" / f"{name}.gguf", name.split("-")
    if not path.exists():
        print(f"Making {path}", file=sys.stderr, flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        floats, draft = path.with_suffix(".floats"), path.with_suffix(".partial")
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format.upper()}")
        importlib.import_module("llama_cpp._logger").set_verbose(False)
        try:
            _write_floats(model, floats)
            if llama_cpp.llama_model_quantize(bytes(floats), bytes(draft), ctypes.byref(options)):
                raise af.Error(f"llama.cpp could not quantise {floats}.")
        finally:
            floats.unlink(missing_ok=True)
        draft.replace(path)
    return path


def _write_floats(model: str, path: Path) -> None:
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file

    from axfuse.tools.bench.gguf_files import write_gguf

    if model == "smol":
        folder = Path(snapshot_download(_SMOL, allow_patterns=["*.json", "model.safetensors"]))
        config = json.loads((folder / "config.json").read_bytes())
        write_gguf(path, config, load_file(folder / "model.safetensors").items(), tokenizer=folder)
    else:
        write_gguf(path, LLAMA_1B, _random_tensors(LLAMA_1B))


def _random_tensors(config: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    random = np.random.default_rng(0)
    for name, shape in tensor_shapes(config).items():
        yield name, np.ones(shape) if len(shape) == 1 else 0.02 * random.standard_normal(shape, np.float32)


def tensor_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Of a Llama, by Hugging Face's names."""
    width, hidden = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    shapes = {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    shapes |= {f"layers.{n}.{name}": shape for n in range(config["num_hidden_layers"]) for name, shape in layer.items()}
    head = {} if config["tie_word_embeddings"] else {"lm_head.weight": shapes["embed_tokens"]}
    return {f"model.{name}.weight": shape for name, shape in shapes.items()} | head


def _contest(path: Path, device: af.Device, has_text: bool) -> dict[str, Any]:
    def measured(task: str, **settings: Any) -> dict[str, float]:
        script = Path(__file__).with_name("language_model_rivals.py")  # by its path, so the peer imports no axfuse
        command = [sys.executable, "-P", str(script), task, str(path), json.dumps(settings)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise af.Error(f"a timed process failed: {done.stderr.strip().rpartition(chr(10))[2]}")
        return dict(json.loads(done.stdout.splitlines()[-1]))

    ours = {"device": af.devices().index(device)}
    units = device.target.units if device.is_cpu else None
    threads = sorted({units, max(units // 2, 1)}) if units else [None]  # half of them may be second threads of a core
    variants = [{"threads": count, "flash": flash} for count, flash in itertools.product(threads, (False, True))]
    trials = [measured("speed", **variant) for variant in variants]
    tasks = ("writing", "reading")
    best = {task: variants[int(np.argmax([trial[task] for trial in trials]))] for task in tasks}
    measured("speed", **ours)  # which leaves the compiled programs in the cache
    rounds = []
    for _ in range(_ROUNDS):
        mine, theirs = measured("speed", **ours), measured("speed", **best["writing"])
        if best["reading"] != best["writing"]:
            theirs["reading"] = measured("speed", **best["reading"])["reading"]
        rounds.append((mine, theirs))
    found = {what: [statistics.median(each[side][what] for each in rounds) for side in (0, 1)] for what in rounds[0][0]}
    if has_text:
        found["perplexity"] = [measured("perplexity", **each)["perplexity"] for each in (ours, best["reading"])]
    return {**found, "file": path.stat().st_size, "cache": _cache_bytes(path), "settings": best}


def _cache_bytes(path: Path) -> int:
    """Both sides keep keys and values in float16."""
    from axfuse.llm._gguf import read_gguf

    design = read_gguf(path).design
    return 2 * 2 * CONTEXT * len(design.windows) * design.key_heads * design.head_width


def _report(name: str, found: dict[str, Any]) -> str:
    lines = [name]
    for task, what in (("writing", "writing 128 tokens"), ("reading", "reading 256 tokens")):
        (ours, theirs), settings = found[task], found["settings"][task]
        how = f"{settings['threads'] or 'default'} threads, flash attention {'on' if settings['flash'] else 'off'}"
        lines.append(f"  {what:20}{ours:9.1f}{theirs:9.1f} tokens a second ({ours / theirs:.2f} times; {how})")
    if "perplexity" in found:
        ours, theirs = found["perplexity"]
        lines.append(f"  {'perplexity':20}{ours:9.3f}{theirs:9.3f} ({ours / theirs - 1:+.2%})")
    for what in ("resident", "peak"):
        ours, theirs = (each / 1e6 for each in found[what])
        lines.append(f"  {what + ' memory':20}{ours:9.0f}{theirs:9.0f} MB beyond the imports")
    return "\n".join([*lines, f"  {'file and cache':20}{(found['file'] + found['cache']) / 1e6:9.0f} MB"])
