"""Tiny random models of each family, and SmolLM2, give what transformers gives."""

import copy
import json
import shutil

import numpy as np
import pytest
from marks import slow

import axfuse as af
from axfuse import llm
from axfuse.graph.size_classes import Given, classed
from axfuse.llm._cache import _HEAD_START
from axfuse.testing import assert_close

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def error_of(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize(
    "kind", ["llama", "llama3", "linear", "mistral", *map(slow, ["qwen2", "qwen3", "biases"])], ids=str
)
def test_both_kinds_of_file(tiny, kind, ids, tmp_path):
    peer = tiny(kind)
    for source in (peer.folder, peer.as_gguf(tmp_path / "model.gguf")):
        model = llm.load(source)
        logits = model.logits(ids[:40])
        assert logits.dtype == np.float32 and error_of(logits, peer.logits(ids[:40])) < 1e-5
        peer.check_greedy(ids[:3], list(model.generate(ids[:3], 20, ignore_eos=True)))


@pytest.mark.slow
def test_a_window_in_some_layers(tiny, ids):
    peer = tiny("qwen2-window")
    model = llm.load(peer.folder)
    assert error_of(model.logits(ids[:600]), peer.logits(ids[:600])) < 1e-4
    peer.check_greedy(ids[:2], list(model.generate(ids[:2], 20, ignore_eos=True)))


@pytest.mark.slow
def test_a_further_layer_takes_few_launches_and_no_new_kernels(tiny, ids):
    def launches(kind):
        model = llm.load(tiny(kind).folder, "q8_0")
        next(model.generate(ids[:1], ignore_eos=True))
        return [
            kernel.name
            for kernel in model._decoder._cache._programs[True, "likeliest"].plan_for((1,), (8192, 0)).kernels
        ]

    deep, shallow = launches("deep"), launches("llama")
    assert len(deep) - len(shallow) <= 12 and len(set(deep)) <= len(set(shallow)) + 1


@pytest.mark.parametrize("position", [0, 1, 15, 1024, 2**20])
def test_every_position_has_the_kernels_for_a_short_past(position):
    (length,) = classed([Given(_HEAD_START + position, 1, 0)])
    assert length.typical - _HEAD_START == 256


def test_one_token_and_a_few(tiny, llama, ids):
    for length in (1, 2, 15, 17):
        assert error_of(llama.logits(ids[:length]), tiny().logits(ids[:length])) < 1e-5


@pytest.mark.slow
def test_the_cache_grows_and_generation_ends_with_the_context(tiny, ids):
    peer, model = tiny(), llm.load(tiny().folder)
    peer.check_greedy(ids[:490], list(model.generate(ids[:490], 40, ignore_eos=True)))
    assert error_of(model.logits(ids[:1025]), peer.logits(ids[:1025])) < 1e-4
    written = list(model.generate(ids, ignore_eos=True))
    assert len(ids + written) == model.context
    peer.check_greedy(ids, written)


def test_settings_as_older_releases_of_transformers_wrote_them(tiny, ids, tmp_path):
    path = shutil.copytree(tiny("llama3").folder, tmp_path / "model") / "config.json"
    config = json.loads(path.read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    del config["head_dim"]
    path.write_text(json.dumps(config), encoding="utf-8-sig")
    assert error_of(llm.load(path.parent).logits(ids[:40]), tiny("llama3").logits(ids[:40])) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_weights_in_shards(tiny, dtype, ids, tmp_path):
    import torch

    narrow = copy.deepcopy(tiny().peer)
    for parameter in narrow.parameters():
        parameter.data = parameter.data.to(getattr(torch, dtype))
    narrow.save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    peer, model = tiny()._replace(peer=narrow.float()), llm.load(tmp_path)
    assert error_of(model.logits(ids[:20]), peer.logits(ids[:20])) < 1e-5
    peer.check_greedy(ids[:3], list(model.generate(ids[:3], 5, ignore_eos=True)))
    with pytest.raises(af.Error, match="takes ids and no text"):
        model.generate("Hello", 1)


@pytest.mark.slow
def test_the_kernels_for_gpus(tiny, gpu_skeleton, ids):
    peer, model = tiny("qwen3"), llm.load(tiny("qwen3").folder, device=gpu_skeleton)
    assert error_of(model.logits(ids[:40]), peer.logits(ids[:40])) < 1e-5
    peer.check_greedy(ids[:3], list(model.generate(ids[:3], 10, ignore_eos=True)))


@pytest.mark.slow
def test_the_graph_of_a_batch(tiny, ids):
    batch, given = np.reshape(ids[:40], (2, 20)), af.placeholder({"N": 2, "T": 20}, "int32")
    logits = llm.load(tiny("mistral").folder).forward(given).order("N", "T", "V")
    assert_close(af.executor(logits, given)(batch), np.stack([tiny("mistral").logits(row) for row in batch]))


@pytest.mark.slow
def test_smollm2():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    peer = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).requires_grad_(False)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(SMOL), llm.load(SMOL)
    chat = model.chat()
    for question in ("What is the capital of France?", "And of Japan? Write it in Japanese too: 東京"):
        messages = [*chat.messages, {"role": "user", "content": question}]
        given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        expected = peer.generate(given, max_new_tokens=20, do_sample=False)[0, given.shape[1] :]
        assert "".join(chat.ask(question, 20)) == tokenizer.decode(expected, skip_special_tokens=True)
    assert "Paris" in chat.messages[1]["content"]
    assert error_of(model.logits(given[0].tolist()), peer(given).logits[0].numpy()) < 1e-4
