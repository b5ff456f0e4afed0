"""Ops that memory traffic limits, each forward and backward, beside PyTorch and beside a plain copy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import axfuse as af
from axfuse.codegen.memory_plan import byte_size
from axfuse.graph.lengths import typical
from axfuse.runtime.diagnostics.roofline import limits
from axfuse.tools.bench import peers
from axfuse.tools.bench.networks import seeded
from axfuse.tools.bench.timing import Contest, Runner, our_runner
from axfuse.tools.bench.workloads import Setting


class Op(NamedTuple):
    ours: Callable[..., af.Tensor]
    theirs: Callable[..., Any]
    operands: tuple[str, ...] = ("NCHW",)  # the axes of each; an operand in lower case holds integer indices
    random: bool = False  # then only the results' mean magnitudes can agree


_LENGTHS = {"C": 64, "H": 56, "W": 56, "V": 4096, "D": 1024}
_HW, _POOL = ("H", "W"), {"H": 3, "W": 3}

OPS = {
    "lrn": Op(lambda x: af.lrn(x, {"C": 5}, 1e-2, 0.75, 2.0), lambda x: F.local_response_norm(x, 5, 1e-2, 0.75, 2.0)),
    "instance-norm-prelu": Op(
        lambda x, s: af.prelu(af.normalize(x, _HW), s), lambda x, s: F.prelu(F.instance_norm(x), s), ("NCHW", "C")
    ),
    "upsample": Op(lambda x: af.upsample(x, {"H": 2, "W": 2}), lambda x: F.interpolate(x, scale_factor=2)),
    "upsample-linear": Op(
        lambda x: af.upsample(x, {"H": 2, "W": 2}, "linear"),
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
    ),
    "cross-entropy": Op(
        lambda x, y: af.cross_entropy(x, y, "V"), lambda x, y: F.cross_entropy(x, y, reduction="none"), ("BV", "b")
    ),
    "softmax": Op(lambda x: af.softmax(x, "V"), lambda x: F.softmax(x, 1), ("BV",)),
    "svm-loss": Op(
        lambda x, y: af.svm_loss(x, y, "V"),
        lambda x, y: F.relu(1 + x.scatter(1, y[:, None], -x.gather(1, y[:, None]))).mean(1),
        ("BV", "b"),
    ),
    "mse": Op(af.mse_loss, F.mse_loss, ("NCHW", "NCHW")),
    "max-pool": Op(lambda x: af.max_pool(x, _POOL, 2, 1), lambda x: F.max_pool2d(x, 3, 2, 1)),
    "avg-pool": Op(lambda x: af.avg_pool(x, _POOL, 2, 1), lambda x: F.avg_pool2d(x, 3, 2, 1)),
    "batch-norm": Op(
        lambda x, s, b: af.normalize(x, ("N", *_HW), scale=s, bias=b),
        lambda x, s, b: F.batch_norm(x, None, None, s, b, training=True),
        ("NCHW", "C", "C"),
    ),
    "layer-norm": Op(
        lambda x, s, b: af.normalize(x, "V", scale=s, bias=b),
        lambda x, s, b: F.layer_norm(x, s.shape, s, b),
        ("BV", "V", "V"),
    ),
    "group-norm": Op(lambda x: af.group_norm(x, "C", 8, _HW), lambda x: F.group_norm(x, 8)),
    "relu": Op(af.relu, F.relu),
    "gelu": Op(af.gelu, F.gelu),
    "silu": Op(af.silu, F.silu),
    "embedding": Op(lambda t, i: af.take(t, i, "V"), lambda t, i: F.embedding(i, t), ("VD", "b")),
    "graph-sum": Op(
        lambda x, start, end: af.scatter(af.zeros_like(x), end, af.take(x, start, "V"), "V", add=True),
        lambda x, start, end: torch.zeros_like(x).index_add(0, end, x.index_select(0, start)),
        ("VC", "e", "e"),
    ),
    "scaled-add": Op(
        lambda v, m, old: 0.5 * v + 2 * m + 3 * old, lambda v, m, old: 0.5 * v + 2 * m + 3 * old, ("V", "BV", "BV")
    ),
    "pad-flip-concat": Op(
        lambda x: af.concat([af.pad(x, {"H": 1}), af.flip(x, "H")[{"H": slice(1, None, 2)}]], "H"),
        lambda x: torch.cat([F.pad(x, (0, 0, 1, 1)), x.flip(2)[:, :, 1::2]], 2),
    ),
    "dropout": Op(lambda x: af.dropout(x, 0.25, 0), lambda x: F.dropout(x, 0.25), random=True),
    "max-unpool": Op(
        lambda x: af.max_unpool(*af.max_pool_with_indices(x, {"H": 2, "W": 2}), out_size={"H": 56, "W": 56}),
        lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    ),
    "where": Op(lambda a, b: af.where(a > 0, a, b), lambda a, b: torch.where(a > 0, a, b), ("NCHW", "NCHW")),
    "cumsum": Op(lambda x: af.cumsum(x, "V"), lambda x: x.cumsum(1), ("BV",)),
}


def memory_bound(setting: Setting, name: str) -> Contest:
    """The copy moves each input and each result once, at the bandwidth measured on this device."""
    op, device, scale = OPS[name], setting.torch_device, 1 if setting.device.is_cpu else 8
    lengths = _LENGTHS | {"N": 16 * scale, "B": 1024 * scale, "E": 65536 * scale}
    inputs, arrays = [], []
    for number, axes in enumerate(op.operands):
        shape = {axis: lengths[axis] for axis in axes.upper()}
        indices = (
            np.random.default_rng(number).integers(0, lengths["V"], list(shape.values()), np.int32)
            if axes.islower()
            else None
        )
        arrays.append(seeded(str(number), list(shape.values())) if indices is None else indices)
        inputs.append(af.placeholder(shape, arrays[-1].dtype))
    y = op.ours(*inputs)
    delta, upstream = af.placeholder(y.axes), seeded("delta", y.shape)  # type: ignore[arg-type]
    outputs = [y, *af.grad(y, [x for x in inputs if x.dtype == "float32"], delta)]
    ours = our_runner(setting.executor(outputs, *inputs, delta), [*arrays, np.asarray(upstream)])

    given = [peers.to_torch(array, device) for array in arrays]
    given = [x.requires_grad_() if x.is_floating_point() else x.long() for x in given]
    their_delta = torch.as_tensor(upstream, device=device)

    def call() -> list[Any]:
        result = op.theirs(*given)
        return [result, *torch.autograd.grad(result, [x for x in given if x.requires_grad], their_delta)]

    moved = sum(typical(byte_size(x)) for x in (*inputs, delta, *outputs))
    copy = {"a copy": moved / limits(setting.device).bytes_per_second}
    theirs = peers.eager(call, device)
    if op.random:
        return Contest(_by_magnitude(ours), {"PyTorch": [_by_magnitude(theirs)]}, 1e-2, copy)
    return Contest(ours, {"PyTorch": [theirs]}, setting.tolerance, copy)


def _by_magnitude(runner: Runner) -> Runner:
    return replace(runner, to_numpy=lambda results: [np.abs(each).mean() for each in runner.to_numpy(results)])
