"""Contests for loops, sorting and Fourier transforms."""

from __future__ import annotations

import numpy as np
import onnx
import torch

import axfuse as af
from axfuse.onnx import Session
from axfuse.tools.bench import peers
from axfuse.tools.bench.networks import seeded
from axfuse.tools.bench.timing import Contest, Runner, our_runner
from axfuse.tools.bench.workloads import Setting
from axfuse.tools.onnx_input import onnx_graph


def argsort(setting: Setting, length: int) -> Contest:
    data, x = seeded("x", (length,)), af.placeholder({"T": length})
    theirs = peers.to_torch(data, setting.torch_device)
    peer = peers.graphed(lambda: [torch.argsort(theirs, stable=True)], setting.torch_device)
    return Contest(our_runner(setting.executor([af.argsort(x, "T")], x), [data]), {"PyTorch": [peer]}, 0)


def top_k(setting: Setting, k: int, length: int) -> Contest:
    data, x = seeded("x", (length,)), af.placeholder({"T": length})
    theirs = peers.to_torch(data, setting.torch_device)
    peer = peers.graphed(lambda: list(torch.topk(theirs, k)), setting.torch_device)
    return Contest(our_runner(setting.executor(list(af.top_k(x, k, "T")), x), [data]), {"PyTorch": [peer]}, 0)


def spectrogram(setting: Setting, window: int) -> Contest:
    data = seeded("x", (2**20 // window, window))
    x = af.placeholder({"N": len(data), "T": window})
    real, imag = af.rfft(x, "T")
    ours = our_runner(setting.executor([af.sqrt(real * real + imag * imag)], x), [data])
    return Contest(ours, {"NumPy": [Runner(lambda: [np.abs(np.fft.rfft(data))])]}, setting.tolerance)


def histogram(setting: Setting, length: int, bins: int) -> Contest:
    data, x = np.random.default_rng(0).integers(bins, size=length), af.placeholder({"T": length}, "int64")
    ours = our_runner(setting.executor([af.bincount(x, "T", bins)], x), [data])
    return Contest(ours, {"NumPy": [Runner(lambda: [np.bincount(data, minlength=bins)])]}, 0)


class _Outputs(torch.nn.LSTM):
    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        outputs: torch.Tensor = super().forward(x)[0]
        return outputs


def lstm(setting: Setting, layers: int, width: int, steps: int, batch: int) -> Contest:
    torch.manual_seed(0)
    x, model = seeded("x", (steps, batch, width)), _Outputs(width, width, layers).eval().requires_grad_(False)
    exported = peers.export(model, x)
    if setting.device.is_cpu:
        return _beside_onnx_runtime(setting, exported, {"x": x})
    outputs, inputs, *_ = onnx_graph(exported)
    model, given = model.to(setting.torch_device), peers.to_torch(x, setting.torch_device)
    peer = peers.graphed(lambda: [model(given)], setting.torch_device)
    return Contest(our_runner(setting.executor(outputs, *inputs), [x]), {"cuDNN": [peer]}, setting.tolerance)


def suppression(setting: Setting, count: int) -> Contest:
    random = np.random.default_rng(0)
    boxes = np.concatenate([random.uniform(0, 640, (1, count, 2)), random.uniform(20, 200, (1, count, 2))], 2)
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[1, {count}, 4] b, float[1, 1, {count}] s) => (int64[?, 3] y)
        <int64[1] most = {{100}}, float[1] overlap = {{0.5}}, float[1] least = {{0.25}}>
        {{ y = NonMaxSuppression <center_point_box = 1> (b, s, most, overlap, least) }}"""
    )
    feeds = {"b": boxes.astype("float32"), "s": random.random((1, 1, count), "float32")}
    return _beside_onnx_runtime(setting, model.SerializeToString(), feeds)


def _beside_onnx_runtime(setting: Setting, model: bytes, feeds: dict[str, np.ndarray]) -> Contest:
    session, peer = Session(model, device=setting.device), peers.onnx_runtime(model, feeds, setting.device.target.units)
    return Contest(Runner(lambda: session.run(None, feeds)), {"ONNX Runtime": [peer]}, setting.tolerance)
