"""Twelve of torchvision's networks with random weights, which axfuse gets as ONNX files."""

from __future__ import annotations

import copy
from typing import Any

import torch

import axfuse as af
from axfuse.tools.bench import peers
from axfuse.tools.bench.networks import seeded
from axfuse.tools.bench.timing import Contest, our_runner
from axfuse.tools.bench.workloads import Setting
from axfuse.tools.onnx_input import onnx_graph

NAMES = (
    *("convnext_tiny", "densenet121", "efficientnet_v2_s", "googlenet", "mnasnet1_0", "mobilenet_v3_large"),
    *("regnet_y_1_6gf", "resnext50_32x4d", "shufflenet_v2_x1_0", "squeezenet1_1", "swin_t", "vgg16"),
)


def torchvision_network(setting: Setting, name: str, batch: int) -> Contest:
    device, data = setting.torch_device, seeded("x", (batch, 3, 224, 224)).astype(setting.dtype)
    model = _calibrated(name, device).to(peers.to_torch(data, device).dtype)
    outputs, inputs, *_ = onnx_graph(peers.export(model, data))
    executor, plain = setting.executor(outputs, *inputs), []
    for layout in peers.FORMATS:
        given, placed = peers.to_torch(data, device, layout), copy.deepcopy(model).to(memory_format=layout)
        plain.append(peers.graphed(lambda placed=placed, given=given: [placed(given)], device, "cuDNN and cuBLAS"))  # type: ignore[misc]
    rivals = setting.rivals(plain, lambda: peers.compiled(placed, given))
    notes = {"kernels": len(executor.plan.kernels)}
    return Contest(our_runner(executor, [data]), rivals, setting.tolerance, notes=notes)


def _calibrated(name: str, device: str) -> Any:
    """Its batch norms have seen some data, so that values stay in half's range.

    They also have a bias. Without one, a deep random network magnifies rounding until no check means much.
    """
    try:
        import torchvision
    except ImportError:
        raise af.Error("this benchmark needs its networks: pip install torchvision") from None
    torch.manual_seed(0)
    options = {"aux_logits": False, "init_weights": False} if name == "googlenet" else {}
    model = torchvision.models.get_model(name, **options).requires_grad_(False).to(device)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
            module.bias.fill_(1)
    model.train()(peers.to_torch(seeded("sample", (16, 3, 224, 224)), device))
    return model.eval()
