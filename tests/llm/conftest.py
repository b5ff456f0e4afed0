import functools
import json
from typing import Any, NamedTuple

import numpy as np
import pytest

SIZES = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1200,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
KINDS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "mistral": ("mistral", {"sliding_window": 7, "num_key_value_heads": 1}),
    "qwen2": ("qwen2", {}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "deep": ("llama", {"tie_word_embeddings": True, "num_hidden_layers": 3}),
    "wide": ("llama", {"hidden_size": 256, "intermediate_size": 288, "num_hidden_layers": 1}),
}
TEMPLATE = (
    "{% for message in messages %}{{ bos_token + message.role + '\n' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token + 'assistant\n' }}{% endif %}"
)


class Tiny(NamedTuple):
    """A random model of transformers, and the folder to which it was saved."""

    peer: Any
    folder: Any

    def logits(self, ids):
        import torch

        return self.peer(torch.tensor([list(ids)])).logits[0].numpy()

    def check_greedy(self, prompt, written, within=1e-3):
        scores = self.logits(prompt + written)[len(prompt) - 1 : -1]
        assert written and np.allclose(scores[np.arange(len(written)), written], scores.max(axis=1), atol=within)

    def as_gguf(self, path, format="f32"):
        from axfuse.tools.bench.gguf_files import write_gguf

        tensors = [(name, tensor.numpy()) for name, tensor in self.peer.state_dict().items()]
        write_gguf(path, self.peer.config.to_dict(), tensors, format, self.folder)
        return path


def save_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer, to_bytes = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    options = {"special_tokens": ["<s>", "</s>"], "initial_alphabet": to_bytes.alphabet(), "show_progress": False}
    tokenizer.train_from_iterator([json.__doc__], trainers.BpeTrainer(vocab_size=SIZES["vocab_size"], **options))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

    @functools.cache
    def make(kind="llama"):
        family, settings = KINDS[kind]
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SIZES | settings)
        peer = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        for name, parameter in peer.named_parameters():  # so that every scale and bias matters
            parameter.normal_(float("norm" in name), 1.5 * parameter.shape[-1] ** -0.5)
        folder = tmp_path_factory.mktemp(kind)
        peer.save_pretrained(folder)
        save_tokenizer(folder)
        return Tiny(peer, folder)

    return make


@pytest.fixture(scope="session")
def llama(tiny):
    from axfuse import llm

    return llm.load(tiny().folder)


@pytest.fixture
def ids():
    return np.random.default_rng(0).integers(2, SIZES["vocab_size"], size=1100).tolist()
