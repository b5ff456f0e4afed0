"""The contests in training transformers: attention with its gradients, and whole steps of a GPT."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import axfuse as af
from axfuse import optim
from axfuse.tools.bench import peers
from axfuse.tools.bench.gpt import OurModel, Shape, TheirModel
from axfuse.tools.bench.networks import seeded
from axfuse.tools.bench.timing import Contest, Runner, our_runner
from axfuse.tools.bench.workloads import Setting

SMALL = Shape(layers=6, width=384, heads=6, length=256, vocabulary=8192)
GPT2 = Shape(layers=12, width=768, heads=12, length=1024, vocabulary=50304)
_RATE = 3e-4


def attention_gradients(setting: Setting, batch: int, heads: int, length: int, features: int) -> Contest:
    """Causal attention, and its gradients to the queries, keys and values."""
    arrays = [seeded(name, (batch, heads, length, features)).astype(setting.dtype) for name in "qkvg"]
    q, k, v, upstream = (
        af.placeholder({"N": batch, "H": heads, time: length, "D": features}, setting.dtype) for time in "TSST"
    )
    plane = [q.axes["T"], k.axes["S"]]
    y = af.attention(q, k, v, "D", "S", mask=af.iota(plane, "S") <= af.iota(plane, "T"))
    executor = setting.executor([y, *af.grad(y, [q, k, v], upstream)], q, k, v, upstream)
    *leaves, given = (peers.to_torch(array, setting.torch_device).requires_grad_() for array in arrays)

    def call() -> list[Any]:
        result = F.scaled_dot_product_attention(leaves[0], leaves[1], leaves[2], is_causal=True)
        return [result, *torch.autograd.grad(result, leaves, given)]

    variants = [peers.graphed(call, setting.torch_device)]
    if not setting.device.is_cpu:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            variants.append(peers.graphed(call, setting.torch_device, "cuDNN"))
    notes = {"MB": executor.plan.peak_bytes // 10**6}
    return Contest(our_runner(executor, arrays), {"PyTorch": variants}, setting.tolerance, notes=notes)


def gpt_step(setting: Setting, shape: Shape, batch: int) -> Contest:
    """A step of AdamW, beside the faster of eager PyTorch and `torch.compile`. The first three losses are checked."""
    device, mixed = setting.torch_device, setting.precision == "mixed"
    text = np.random.default_rng(0).integers(shape.vocabulary, size=(batch, shape.length + 1), dtype="int32")
    arrays = [text[:, :-1].copy(), text[:, 1:].copy()]
    model, start = OurModel(shape, "bfloat16" if mixed else "float32"), TheirModel(shape).state_dict()
    model.load_state_dict(start)
    inputs = [af.placeholder({"N": batch, "T": shape.length}, "int32") for _ in arrays]
    loss = model(*inputs)
    executor = setting.executor([loss], *inputs, updates=optim.AdamW(model.parameters(), _RATE).minimize(loss))

    def variant(label: str) -> Runner:
        peer = TheirModel(shape).to(device)
        optimiser = torch.optim.AdamW(peer.parameters(), _RATE, fused=True, capturable=device == "cuda")
        given = [peers.to_torch(array, device).long() for array in arrays]

        def forward() -> Any:
            with torch.autocast(device, torch.bfloat16, enabled=mixed, cache_enabled=False):
                return peer(*given)

        loss_of_batch = torch.compile(forward) if label == "torch.compile" else forward
        call = peers.training_step(loss_of_batch, optimiser)

        runner = peers.graphed(call, device, label)
        peer.load_state_dict(start)  # capturing a graph takes a few steps first
        for state in optimiser.state.values():
            for value in state.values():
                value.zero_()
        return Runner(runner.call, runner.wait, runner.to_numpy, label)

    notes = {"kernels": len(executor.plan.kernels), "MB": executor.plan.peak_bytes // 10**6}
    rivals = {"PyTorch": [variant("eager"), variant("torch.compile")]}
    return Contest(our_runner(executor, arrays), rivals, setting.tolerance, notes=notes, checked_calls=3)
