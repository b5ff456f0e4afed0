"""Small configurations of well-known architectures, with random weights, and with no fallback."""

import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_dynamo")]

ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WHISPER = {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
}


def text():
    return {"input_ids": torch.randint(3, 50, (2, 9)), "attention_mask": torch.tensor([[1] * 9, [0] * 3 + [1] * 6])}


def images():
    return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.tensor([0, 1, 1, 0])}


def labelled(inputs):
    return {**inputs, "labels": torch.randint(3, 50, (2, 9))}


MODELS = {
    "ResNetForImageClassification": (
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1], "layer_type": "bottleneck"},
        images,
    ),
    "ViTForImageClassification": ({**ENCODER, "image_size": 32, "patch_size": 8}, images),
    "BertForMaskedLM": ({**ENCODER, **TOKENS}, lambda: labelled(text())),
    "GPT2LMHeadModel": ({"n_embd": 32, "n_layer": 2, "n_head": 4, **TOKENS}, lambda: labelled(text())),
    "T5ForConditionalGeneration": (
        {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0, **TOKENS},
        lambda: labelled(text()),
    ),
    "WhisperForConditionalGeneration": (
        {
            "d_model": 32,
            "num_mel_bins": 8,
            "max_source_positions": 10,
            "decoder_start_token_id": 1,
            **WHISPER,
            **TOKENS,
        },
        lambda: labelled({"input_features": torch.randn(2, 8, 20)}),
    ),
    "LlamaForCausalLM": (  # the architecture of SmolLM2
        {**ENCODER, **TOKENS, "num_key_value_heads": 2, "tie_word_embeddings": True},
        lambda: labelled(text()),
    ),
}


def make(name):
    import transformers

    architecture, (settings, inputs) = getattr(transformers, name), MODELS[name]
    return architecture(architecture.config_class(**settings)).eval(), inputs()


def compiled(function):
    return torch.compile(function, backend="axfuse", options={"fallback": False})


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_agree(name):
    model, inputs = make(name)
    ours, parameters = compiled(model), {key: value for key, value in model.named_parameters() if value.requires_grad}
    with torch.no_grad():
        torch.testing.assert_close(ours(**inputs).logits, model(**inputs).logits, rtol=1e-4, atol=1e-4)
    model.train(name.startswith("ResNet"))  # for its batch norms. Dropout would draw other numbers than PyTorch's
    actual, expected = (torch.autograd.grad(each(**inputs).loss, parameters) for each in (ours, model))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM", "T5ForConditionalGeneration"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_scores_every_step_as_pytorch_does(name, cache):
    model, _ = make(name)
    how = {"min_new_tokens": 4, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    how |= {"cache_implementation": cache, **text()}
    expected = model.generate(**how)
    model.forward = compiled(model.forward)
    actual = model.generate(**how)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)
