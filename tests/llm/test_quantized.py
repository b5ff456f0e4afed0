"""Quantised models give what transformers gives with the same weights, as the gguf package decodes them."""

import copy

import gguf
import numpy as np
import pytest

import axfuse as af
from axfuse import llm

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KINDS = gguf.GGMLQuantizationType


def error_of(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def with_decoded_weights(model, path):
    import torch

    peer, stored = copy.deepcopy(model.peer), {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, peer.config.num_hidden_layers)
    for name, parameter in peer.named_parameters():
        tensor = stored[names.get_name(name, (".weight", ".bias"))]
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        if peer.config.model_type in ("llama", "mistral") and name.split(".")[-2] in ("q_proj", "k_proj"):
            values = values.reshape(-1, peer.config.head_dim // 2, 2, values.shape[1]).swapaxes(1, 2)
        parameter.data = torch.tensor(values.reshape(parameter.shape))
    return model._replace(peer=peer)


def check(peer, path, ids):
    exact, rounding = llm.load(path, precision="fp32"), llm.load(path)
    assert error_of(exact.logits(ids[:40]), peer.logits(ids[:40])) < 1e-5
    peer.check_greedy(ids[:3], list(exact.generate(ids[:3], 10, ignore_eos=True)))
    assert rounding.precision == "int8" and error_of(rounding.logits(ids[:40]), peer.logits(ids[:40])) < 0.05
    peer.check_greedy(ids[:3], list(rounding.generate(ids[:3], 10, ignore_eos=True)), within=0.2)


def test_one_token(tiny, ids, tmp_path):
    path = tiny().as_gguf(tmp_path / "model.gguf", "q4_0")
    with_decoded_weights(tiny(), path).check_greedy(ids[:1], list(llm.load(path).generate(ids[:1], 10, 0, True)), 0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "format"),
    [("llama", "q4_0"), ("mistral", "q4_1"), ("qwen2", "q5_0"), ("qwen3", "q8_0"), ("llama3", "q5_1")],
)
def test_files(tiny, kind, format, ids, tmp_path):
    path = tiny(kind).as_gguf(tmp_path / "model.gguf", format)
    check(with_decoded_weights(tiny(kind), path), path, ids)


@pytest.mark.slow
def test_a_file_of_many_formats(tiny, ids, tmp_path, monkeypatch):
    """The gguf package cannot encode these formats, so their blocks are random bytes with small scales."""
    formats = {"attn_q": "Q4_K", "attn_k": "Q4_K", "attn_v": "Q6_K", "ffn_up": "Q5_K", "token_embd": "Q6_K"}
    random, add_tensor = np.random.default_rng(0), gguf.GGUFWriter.add_tensor

    def add_in_another_format(writer, name, data, raw_dtype):
        if format := formats.get(name.split(".")[-2]):
            raw_dtype = KINDS[format]
            data = random.integers(256, size=(len(data), gguf.GGML_QUANT_SIZES[raw_dtype][1]), dtype=np.uint8)
            halves = data.view(np.float16)
            if format == "Q6_K":
                halves[:, -1] = 6e-5
            else:
                halves[:, :2] = (2e-4, 15e-4) if format == "Q4_K" else (1e-4, 15e-4)
        add_tensor(writer, name, data, raw_dtype=raw_dtype)

    monkeypatch.setattr(gguf.GGUFWriter, "add_tensor", add_in_another_format)
    path = tiny("wide").as_gguf(tmp_path / "model.gguf", "q8_0")
    check(with_decoded_weights(tiny("wide"), path), path, ids)


@pytest.mark.slow
@pytest.mark.parametrize(("format", "least", "most"), [("q8_0", 1e-3, 0.04), ("q4_k", 0.05, 0.4), ("f16", 1e-5, 3e-3)])
def test_weights_are_converted_while_loading(tiny, format, least, most, ids, tmp_path):
    peer = tiny("wide")  # of which some rows are no whole number of long blocks
    ours = [
        llm.load(source, format).logits(ids[:20]) for source in (peer.folder, peer.as_gguf(tmp_path / "model.gguf"))
    ]
    assert least < error_of(ours[0], peer.logits(ids[:20])) < most and np.array_equal(*ours)


@pytest.mark.slow
def test_the_kernels_for_gpus(tiny, gpu_skeleton, ids, tmp_path):
    path = tiny().as_gguf(tmp_path / "model.gguf", "q4_0")
    peer, model = with_decoded_weights(tiny(), path), llm.load(path, device=gpu_skeleton, precision="fp32")
    assert error_of(model.logits(ids[:40]), peer.logits(ids[:40])) < 1e-5
    peer.check_greedy(ids[:3], list(model.generate(ids[:3], 10, ignore_eos=True)))


@pytest.mark.slow
def test_an_adapter_has_the_gradient_of_its_weight_and_takes_part_in_generating(tiny, ids, tmp_path):
    import torch

    path = tiny().as_gguf(tmp_path / "model.gguf", "q4_0")
    peer, change = with_decoded_weights(tiny(), path), af.variable(np.zeros((64, 64)), ("K", "C"))
    model = llm.load(path, precision="fp32")
    model = model.adapted(lambda name, x, y: y + af.dot(x, change, "C") if name == "0.out" else y)
    given, following = (af.constant(np.int32(some), "T") for some in (ids[:20], ids[1:21]))
    gradient = af.grad(af.mean(af.cross_entropy(model.forward(given), following, over="V"), "T"), change).eval()

    weight, text = peer.peer.model.layers[0].self_attn.o_proj.weight.requires_grad_(), torch.tensor([ids[:21]])
    peer.peer(text, labels=text).loss.backward()
    assert error_of(gradient, weight.grad.numpy()) < 1e-4
    before = list(model.generate(ids[:3], 10, ignore_eos=True))
    change.assign(-10 * gradient)
    weight.requires_grad_(False).sub_(10 * weight.grad)
    peer.check_greedy(ids[:3], after := list(model.generate(ids[:3], 10, ignore_eos=True)))
    assert after != before


@pytest.mark.slow
def test_smollm2():
    assert "Paris" in "".join(llm.load(SMOL, "q8_0").chat().ask("What is the capital of France?", 20))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["deep", "qwen3", "mistral"])
def test_a_gpu_takes_five_launches_for_a_layer(kind, tiny, ids, tmp_path, gpu_skeleton, monkeypatch):
    monkeypatch.setattr("axfuse.llm._decoder._FIRST_CAPACITY", 1200)
    path, device = tiny(kind).as_gguf(tmp_path / "model.gguf", "q4_0"), gpu_skeleton.imitating(byte_dots="dp4a")
    model, peer = llm.load(path, device=device), with_decoded_weights(tiny(kind), path)
    peer.check_greedy(ids[:30], list(model.generate(ids[:30], 10, ignore_eos=True)), within=0.2)
    launches = len(model._decoder._cache._programs[True, "likeliest"].plan_for((1,), (8192, 0)).kernels)
    assert launches <= (5 + (kind == "qwen3")) * peer.peer.config.num_hidden_layers + 11
