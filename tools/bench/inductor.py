"""`torch.compile` with axfuse beside Inductor, on architectures from transformers with random weights."""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import axfuse as af
from axfuse.runtime.diagnostics.report_text import time_text
from axfuse.tools.bench.timing import Contest, Runner, compete, empty_caches, in_new_process

_TEXT, _IMAGES = {"input_ids": (4, 128)}, {"pixel_values": (4, 3, 224, 224)}
_SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
_BACKENDS = {"axfuse": {"backend": "axfuse", "options": {"fallback": False}}, "Inductor": {}}
_TOLERANCE = 2e-3


class _Model(NamedTuple):
    architecture: str
    settings: dict[str, Any]  # beyond the defaults, which give the base model, or the smallest
    inputs: Mapping[str, tuple[int, ...]]
    labels: tuple[int, ...]


MODELS = {
    "resnet50": _Model("ResNetForImageClassification", {"num_labels": 1000}, _IMAGES, (4,)),
    "vit": _Model("ViTForImageClassification", {"num_labels": 1000}, _IMAGES, (4,)),
    "bert": _Model("BertForMaskedLM", {}, _TEXT, (4, 128)),
    "gpt2": _Model("GPT2LMHeadModel", {"use_cache": False}, _TEXT, (4, 128)),
    "t5": _Model("T5ForConditionalGeneration", {"use_cache": False, "decoder_start_token_id": 0}, _TEXT, (4, 128)),
    "whisper": _Model(
        "WhisperForConditionalGeneration", {"use_cache": False}, {"input_features": (1, 80, 3000)}, (1, 64)
    ),
    "smollm2": _Model("LlamaForCausalLM", {**_SMOLLM2, "use_cache": False}, _TEXT, (4, 128)),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS), help="models to torch.compile")


def run(args: argparse.Namespace) -> int:
    print("A ratio is Inductor's time over ours: above 1, axfuse is faster. The first call starts from empty caches.")
    for trains in (False, True):
        speeds, starts = [], []
        for name in args.models:
            with empty_caches():
                first = {each: in_new_process(_first_call, name, trains, each, args.device) for each in _BACKENDS}
                ours, theirs = in_new_process(_steady_calls, name, trains, args.device)
            speeds.append(theirs / ours)
            starts.append(first["Inductor"] / first["axfuse"])
            print(
                f"{name:9} {'training' if trains else 'inference':9} {time_text(ours):>9} ({speeds[-1]:.2f})   "
                f"first call {time_text(first['axfuse']):>9} ({starts[-1]:.2f})",
                flush=True,
            )
        print(f"geometric means: {statistics.geometric_mean(speeds):.2f}, and {statistics.geometric_mean(starts):.2f}")
    return 0


def _first_call(name: str, trains: bool, backend: str, device: str | None) -> float:
    runner = _runner(*_make(MODELS[name]), trains, backend, device)
    started = time.perf_counter()
    runner.call()
    return time.perf_counter() - started


def _steady_calls(name: str, trains: bool, device: str | None) -> tuple[float, float]:
    model, inputs = _make(MODELS[name])
    ours, theirs = (_runner(copy.deepcopy(model), inputs, trains, backend, device) for backend in _BACKENDS)
    outcome = compete(Contest(ours, {"Inductor": [theirs]}, _TOLERANCE), settle=True)
    return outcome.seconds, outcome.peers["Inductor"]


def _make(model: _Model) -> tuple[Any, dict[str, Any]]:
    try:
        import torch
        import transformers
    except ImportError as error:
        raise af.Error(f"this study needs its peers ({error}): pip install torch transformers") from None
    torch.manual_seed(0)
    architecture = getattr(transformers, model.architecture)
    inputs = {
        name: torch.randint(1000, shape) if name in ("input_ids", "labels") else torch.randn(shape)
        for name, shape in {**model.inputs, "labels": model.labels}.items()
    }
    return architecture(architecture.config_class(**model.settings)), inputs


def _runner(model: Any, inputs: dict[str, Any], trains: bool, backend: str, device: str | None) -> Runner:
    """Dropout is off in training too, so that the results can be compared. Batch norms do train."""
    import torch

    model.eval()
    for module in model.modules():
        module.training = trains and isinstance(module, torch.nn.BatchNorm2d)
    settings: dict[str, Any] = copy.deepcopy(_BACKENDS[backend])
    if backend == "axfuse":
        settings["options"]["device"] = device
    elif not trains:  # it then folds and packs the weights, as we do
        settings["options"] = {"freezing": True}
    compiled, optimizer = torch.compile(model, **settings), torch.optim.SGD(model.parameters(), 1e-4)

    def call() -> Any:
        with torch.set_grad_enabled(trains):
            result = compiled(**inputs)
        if trains:
            result.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return result.logits.detach()

    return Runner(call, to_numpy=lambda logits: [logits.numpy()])
