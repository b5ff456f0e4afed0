"""Files as ONNX Runtime's own optimisers and quantisers write them, against ONNX Runtime."""

import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from marks import slow
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

STEPS = 0.02  # of the largest output: a value that rounds the other way is a whole step off


def ops_of(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def exported(module, feeds, open_axes, path, opset=17):
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": list(feeds), "dynamic_axes": dict.fromkeys(feeds, open_axes), "opset_version": opset}
        torch.onnx.export(module.eval(), tuple(map(torch.from_numpy, feeds.values())), path, dynamo=False, **options)
    return path


def optimised(path, folder):
    """As a session saves it, without the layouts that suit only one processor."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(path, options)
    return options.optimized_model_filepath


def images(batch, seed=0):
    return {"x": np.random.default_rng(seed).standard_normal((batch, 3, 12, 12), "float32")}


def text(batch, length):
    random, mask = np.random.default_rng(0), np.ones((batch, length), "int64")
    mask[1:, length // 2 + 1 :] = 0
    return {"ids": random.integers(64, size=mask.shape), "mask": mask, "types": random.integers(2, size=mask.shape)}


class Convolutional(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.Linear(16, 5)
        self.depthwise, self.gate = torch.nn.Conv2d(8, 8, 3, padding=1, groups=8), torch.nn.Conv2d(8, 8, 1)

    def forward(self, x):
        x = torch.nn.functional.max_pool2d(self.stem(x).relu(), 2)
        y = torch.cat([x + self.depthwise(x), x * self.gate(x).sigmoid()], 1)
        return self.head(torch.nn.functional.adaptive_avg_pool2d(y, 1).flatten(1))


class Encoder(torch.nn.Module):
    def __init__(self, transformers):
        super().__init__()
        sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 80, "max_position_embeddings": 16}
        config = transformers.BertConfig(
            **sizes, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.2, attn_implementation="eager"
        )
        self.bert = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, ids, mask, types):
        return self.bert(input_ids=ids, attention_mask=mask, token_type_ids=types)[0]


@pytest.fixture(scope="module")
def convolutional(tmp_path_factory):
    torch.manual_seed(0)
    return exported(Convolutional(), images(2), {0: "batch"}, str(tmp_path_factory.mktemp("cnn") / "model.onnx"))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    torch.manual_seed(0)
    path = str(tmp_path_factory.mktemp("bert") / "model.onnx")
    return exported(Encoder(pytest.importorskip("transformers")), text(2, 5), {0: "batch", 1: "sequence"}, path)


def fused(encoder, folder, **choices):
    from onnxruntime.transformers import fusion_options, optimizer

    options = fusion_options.FusionOptions("bert")
    vars(options).update(choices)
    optimizer.optimize_model(encoder, "bert", 2, 64, options, opt_level=0).save_model_to_file(folder / "fused.onnx")
    return str(folder / "fused.onnx")


# Weights have 7 bits at most, since ONNX Runtime's sums saturate on a processor without VNNI otherwise.
@pytest.mark.parametrize(
    ("form", "activations", "weights", "wanted"),
    [
        (QuantFormat.QDQ, QuantType.QUInt8, QuantType.QInt8, {"QuantizeLinear"}),
        slow(QuantFormat.QDQ, QuantType.QInt8, QuantType.QInt8, {"QuantizeLinear"}),
        slow(QuantFormat.QDQ, QuantType.QUInt16, QuantType.QInt4, {"QuantizeLinear"}),
        slow(QuantFormat.QDQ, QuantType.QUInt8, QuantType.QInt4, {"QuantizeLinear"}),
        slow(QuantFormat.QOperator, QuantType.QUInt8, QuantType.QInt8, {"QLinearConv", "QLinearAdd", "QGemm"}),
    ],
)
def test_static_quantisation(agrees, convolutional, tmp_path, form, activations, weights, wanted):
    reader = SimpleNamespace(get_next=partial(next, (images(4, seed) for seed in range(3)), None))
    options = {"per_channel": True, "reduce_range": True, "activation_type": activations, "weight_type": weights}
    quantization.quantize_static(convolutional, path := str(tmp_path / "int8.onnx"), reader, form, **options)
    assert wanted <= ops_of(path)
    agrees(path, images(3), tolerance=STEPS)


@pytest.mark.slow
def test_a_convolutional_network_optimised_and_quantised(agrees, convolutional, tmp_path):
    path = optimised(convolutional, tmp_path)
    assert "FusedConv" in ops_of(path)
    agrees(path, images(1), images(3))
    quantization.quantize_dynamic(convolutional, path, weight_type=QuantType.QUInt8)
    assert "ConvInteger" in ops_of(path)
    agrees(path, images(3), tolerance=STEPS)


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["Attention", "MultiHeadAttention"])
def test_the_optimiser_for_transformers(agrees, encoder, tmp_path, attention):
    path = fused(encoder, tmp_path, use_multi_head_attention=attention != "Attention")
    assert {attention, "EmbedLayerNormalization", "SkipLayerNormalization", "BiasGelu"} <= ops_of(path)
    assert agrees(path, text(3, 7), text(2, 9), text(1, 1), tolerance=1e-4).compilations <= 3


@pytest.mark.slow
@pytest.mark.parametrize("is_fused", [False, True])
def test_dynamic_quantisation(agrees, encoder, tmp_path, is_fused):
    source, path = fused(encoder, tmp_path) if is_fused else encoder, str(tmp_path / "int8.onnx")
    types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(source, path, per_channel=not is_fused, reduce_range=True, extra_options=types)
    assert {"MatMulInteger", *["QAttention"] * is_fused} <= ops_of(path)
    agrees(path, text(3, 7), text(1, 1), tolerance=STEPS)
    path = optimised(path, tmp_path)
    assert {"DynamicQuantizeMatMul", *["MatMulIntegerToFloat"] * (not is_fused)} <= ops_of(path)
    agrees(path, text(3, 7), tolerance=STEPS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "bits", "symmetric"),
    [
        (QuantFormat.QOperator, 4, True),
        (QuantFormat.QOperator, 4, False),
        (QuantFormat.QOperator, 8, False),
        (QuantFormat.QDQ, 4, True),
        (QuantFormat.QDQ, 4, False),
    ],
)
def test_weights_in_blocks(agrees, encoder, tmp_path, form, bits, symmetric):
    quantizers = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    ops = ("MatMul", "Gather") if (form, bits) == (QuantFormat.QOperator, 4) else ("MatMul",)
    quantizer = quantizers.MatMulNBitsQuantizer(
        onnx.load(encoder), bits, 32, symmetric, quant_format=form, op_types_to_quantize=ops
    )
    quantizer.process()
    quantizer.model.save_model_to_file(path := str(tmp_path / "blocks.onnx"))
    wanted = ["DequantizeLinear"] if form == QuantFormat.QDQ else ["MatMulNBits", "GatherBlockQuantized"][: len(ops)]
    assert set(wanted) <= ops_of(path)
    agrees(path, text(3, 7), text(1, 1), tolerance=1e-4)
