"""FlexAttention, spelt out in plain ops before PyTorch traces them. The passes then find the attention in those."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.fx import GraphModule


def spell_out_flex_attention(module: GraphModule) -> None:
    """In one of Dynamo's graphs."""
    for node in module.graph.nodes:
        if isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() == "flex_attention":
            node.target = _attend
            module.recompile()


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: object,
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's log-sum-exp and greatest score, both divided by ln 2."""
    wide = torch.promote_types(q.dtype, torch.float32)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.to(wide) @ k.to(wide).mT * scale
    places = [torch.arange(length, dtype=torch.int32, device=q.device) for length in scores.shape]

    def change(score: Tensor, *place: Tensor) -> Tensor:
        changed = score_mod(score, *place, *score_captures).to(wide)
        return torch.where(block_mask[-1](*place, *mask_captures), changed, -math.inf)

    for dim in reversed(range(4)):
        change = torch.vmap(change, (0, *(0 if each == dim else None for each in range(4))))
    with TransformGetItemToIndex():
        scores = change(scores, *places)
    result = torch._safe_softmax(scores, -1).to(v.dtype) @ v
    return result, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)
