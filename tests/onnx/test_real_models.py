"""Pretrained models against ONNX Runtime. They download over 1 GB, so they run only with AXFUSE_TEST_MODELS=1."""

import importlib.util
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

pytestmark = pytest.mark.skipif(not os.environ.get("AXFUSE_TEST_MODELS"), reason="set AXFUSE_TEST_MODELS=1")
exporters = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


class Logits(torch.nn.Module):
    def __init__(self, network, names, **options):
        super().__init__()
        self.network, self.names, self.options = network, names, options

    def forward(self, *inputs):
        return self.network(**dict(zip(self.names, inputs)), **self.options).logits


def export(network, example, open_axes, dynamo, folder, **options):
    if dynamo:
        pytest.importorskip("onnxscript")
        lengths = {axis: torch.export.Dim(name, max=512) for axis, name in open_axes.items()}
        dynamic = {"dynamic_shapes": ((lengths,) * len(example),)}
    else:
        dynamic = {"dynamic_axes": dict.fromkeys(example, open_axes), "opset_version": 17}
    module, path = Logits(network, list(example), **options).eval(), str(folder / "model.onnx")
    with warnings.catch_warnings(action="ignore"):
        inputs = tuple(map(torch.from_numpy, example.values()))
        torch.onnx.export(module, inputs, path, input_names=list(example), dynamo=dynamo, **dynamic)
    return path


def text(batch, length):
    mask = np.ones((batch, length), "int64")
    mask[1:, length // 2 :] = 0
    return {"input_ids": np.random.default_rng(0).integers(1000, 20000, mask.shape), "attention_mask": mask}


@exporters
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_image_classifiers(agrees, normal, tmp_path, name, dynamo):
    network = pytest.importorskip("transformers").AutoModelForImageClassification.from_pretrained(name)
    path = export(network, {"pixel_values": normal(2, 3, 224, 224)}, {0: "batch"}, dynamo, tmp_path)
    agrees(path, *({"pixel_values": normal(batch, 3, 224, 224)} for batch in (1, 3)), tolerance=1e-3)


@exporters
def test_distilgpt2(agrees, tmp_path, dynamo):
    network = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    path = export(network, text(2, 16), {0: "batch", 1: "sequence"}, dynamo, tmp_path, use_cache=False)
    agrees(path, text(1, 5), text(3, 33), tolerance=1e-3)


def test_minilm(agrees):
    path = pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    feeds = [
        text(*shape) | {"token_type_ids": np.zeros(shape, "int64")} for shape in ((1, 1), (1, 7), (4, 33), (2, 128))
    ]
    agrees(path, *feeds, tolerance=1e-3)


def test_minilm_in_8_bits(agrees):
    hub = pytest.importorskip("huggingface_hub")
    path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    agrees(path, text(2, 24) | {"token_type_ids": np.zeros((2, 24), "int64")}, tolerance=0.05)


def test_smollm2_in_4_bits(agrees, normal, tmp_path):
    """As the builder of ONNX Runtime GenAI writes it. That is run as a script, which needs none of its library."""
    if (package := importlib.util.find_spec("onnxruntime_genai")) is None:
        pytest.skip("needs onnxruntime-genai")
    hub, builder = pytest.importorskip("huggingface_hub"), Path(package.origin).parent / "models" / "builder.py"
    source = hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "model.*"])
    options = ["-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false"]
    subprocess.run([sys.executable, builder, "-i", source, "-o", tmp_path, *options], check=True, cwd=tmp_path)
    proto = onnx.load(tmp_path / "model.onnx")
    for attribute in (each for node in proto.graph.node for each in node.attribute if each.name == "accuracy_level"):
        attribute.i = 0  # or ONNX Runtime rounds the activations

    def step(new, past):
        caches = {x.name: normal(1, 3, past, 64) for x in proto.graph.input if x.name.startswith("past")}
        return text(1, new) | caches | {"attention_mask": np.ones((1, past + new), "int64")}

    assert agrees(proto, step(6, 0), step(1, 6), step(1, 7), tolerance=1e-3).compilations == 2


def test_the_fine_tuning_example_raises_held_out_accuracy():
    pytest.importorskip("transformers")
    spec = importlib.util.spec_from_file_location("example", Path(__file__).parents[2] / "examples/finetune_onnx.py")
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    before, after = example.main(["--count", "640"])
    assert before < 0.3 and after > 0.7
