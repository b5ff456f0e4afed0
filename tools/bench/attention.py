"""The contests in attention alone, beside the faster of cuDNN and FlashAttention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import axfuse as af
from axfuse.tools.bench import peers
from axfuse.tools.bench.networks import seeded
from axfuse.tools.bench.timing import Contest, Runner, our_runner
from axfuse.tools.bench.workloads import Setting


def causal_attention(
    setting: Setting, batch: int, heads: int, length: int, features: int, is_open: bool = False
) -> Contest:
    arrays = [seeded(name, (batch, heads, length, features)).astype(setting.dtype) for name in "qkv"]
    known = (None, None) if is_open else (batch, length)
    q, k, v = (
        af.placeholder({"N": known[0], "H": heads, time: known[1], "D": features}, setting.dtype) for time in "TSS"
    )
    plane = [q.axes["T"], k.axes["S"]]
    y = af.attention(q, k, v, "D", "S", mask=af.iota(plane, "S") <= af.iota(plane, "T"))
    return _contest(setting, setting.executor([y], q, k, v), arrays, is_causal=True)


def decoding(setting: Setting, batch: int, key_heads: int, group: int, length: int, features: int) -> Contest:
    """One query for each head, of which `group` share their keys. The length of the cache is open."""
    shapes = [(batch, key_heads * group, 1, features), *[(batch, key_heads, length, features)] * 2]
    arrays = [seeded(name, shape).astype(setting.dtype) for name, shape in zip("qkv", shapes)]
    q = af.placeholder(dict(zip("NHTD", shapes[0])), setting.dtype)
    k, v = (af.placeholder({"N": batch, "K": key_heads, "S": None, "D": features}, setting.dtype) for _ in "kv")
    y = af.attention(af.split(q, "H", {"K": key_heads, "G": group}), k, v, "D", "S")
    return _contest(setting, setting.executor([af.merge(y, ("K", "G"), "H")], q, k, v), arrays, enable_gqa=group > 1)


def _contest(setting: Setting, executor: af.Executor, arrays: Sequence[np.ndarray], **how: Any) -> Contest:
    q, k, v = (peers.to_torch(array, setting.torch_device) for array in arrays)

    def variant(backend: Any, label: str) -> Runner:
        with sdpa_kernel(backend):
            return peers.graphed(lambda: [F.scaled_dot_product_attention(q, k, v, **how)], setting.torch_device, label)

    variants = [variant(SDPBackend.CUDNN_ATTENTION, "cuDNN"), variant(SDPBackend.FLASH_ATTENTION, "FlashAttention")]
    return Contest(our_runner(executor, arrays), {"PyTorch": variants}, setting.tolerance)
