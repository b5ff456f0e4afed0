"""Kernels that only call other ops, so that autograd sees their steps: cells, attention, upsampling and autocast."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._decomp import decomposition_table

from axfuse._torch.residence import is_resident
from axfuse._torch.tensors import DEVICE_TYPE

aten = torch.ops.aten

# Every other op keeps its operands' type. It computes and sums in float32 in any case.
_NARROWED = (
    "addbmm addmm addmv baddbmm bmm conv1d conv1d.padding conv2d conv2d.padding conv3d conv3d.padding conv_transpose1d "
    "conv_transpose2d.input conv_transpose3d.input convolution einsum linear matmul mm mv prelu "
    "scaled_dot_product_attention"
)
_WIDENED = (
    "binary_cross_entropy binary_cross_entropy_with_logits cdist cosine_similarity cross_entropy_loss cumsum exp "
    "group_norm huber_loss kl_div l1_loss layer_norm log log_softmax.int logsumexp mse_loss nll_loss_nd "
    "pow.Tensor_Scalar rsqrt smooth_l1_loss softmax.int softplus sum sum.dim_IntList"
)
_UPSAMPLINGS = "nearest1d nearest2d nearest3d linear1d bilinear2d trilinear3d bicubic2d"
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


def _lstm_cell(from_input: Any, from_state: Any, cell: Any, input_bias: Any = None, state_bias: Any = None) -> Any:
    enter, forget, fresh, leave = (_biased(from_input, input_bias) + _biased(from_state, state_bias)).chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * fresh.tanh()
    return leave.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(from_input: Any, from_state: Any, state: Any, input_bias: Any = None, state_bias: Any = None) -> Any:
    given, held = _biased(from_input, input_bias).chunk(3, 1), _biased(from_state, state_bias).chunk(3, 1)
    fresh = (given[2] + (given[0] + held[0]).sigmoid() * held[2]).tanh()
    return fresh + (given[1] + held[1]).sigmoid() * (state - fresh), state.new_empty(0)


def _biased(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return x if bias is None else x + bias


def _attention(
    q: Any, k: Any, v: Any, attn_mask: Any = None, dropout_p: float = 0, is_causal: bool = False, **named: Any
) -> Any:
    """Left alone, PyTorch would spell it out in float32, and save the scores for the backward pass."""
    usual = q.dim() == k.dim() == v.dim() == 4 and q.dtype == k.dtype == v.dtype and q.is_floating_point()
    usual = usual and q.shape[0] == k.shape[0] == v.shape[0] and k.shape[1] == v.shape[1] and q.shape[3] == v.shape[3]
    usual = usual and all(x.numel() > 0 for x in (q, k, v)) and q.shape[3] == k.shape[3] and k.shape[2] == v.shape[2]
    usual = usual and (q.shape[1] % k.shape[1] == 0 if named.get("enable_gqa") else q.shape[1] == k.shape[1])
    if attn_mask is not None:
        usual = usual and not is_causal and not attn_mask.requires_grad and attn_mask.dtype in (torch.bool, q.dtype)
    if not usual or dropout_p:
        return aten.scaled_dot_product_attention.default.decompose(q, k, v, attn_mask, dropout_p, is_causal, **named)
    whole = aten._scaled_dot_product_flash_attention_for_cpu.default
    return whole(q, k, v, 0.0, is_causal, attn_mask=attn_mask, scale=named.get("scale"))[0]


def _with_cast(op: Any, narrows: bool, *positional: Any, **named: Any) -> Any:
    dtype = torch.get_autocast_dtype(DEVICE_TYPE) if narrows else torch.float32

    def cast(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return list(map(cast, x))
        casts = isinstance(x, torch.Tensor) and is_resident(x) and x.is_floating_point() and x.dtype != torch.float64
        return x.to(dtype) if casts else x

    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return op(*cast(positional), **{name: cast(value) for name, value in named.items()})


def register(ops: torch.library.Library, others: torch.library.Library) -> None:
    """PyTorch expects every accelerator to have the two cells."""
    ops.impl(aten._thnn_fused_lstm_cell.default, _lstm_cell, "AutogradPrivateUse1")
    ops.impl(aten._thnn_fused_gru_cell.default, _gru_cell, "AutogradPrivateUse1")
    ops.impl(aten.scaled_dot_product_attention.default, _attention, "AutogradPrivateUse1")
    for op in (getattr(aten, f"upsample_{name}").default for name in _UPSAMPLINGS.split()):
        ops.impl(op, decomposition_table[op], "AutogradPrivateUse1")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, narrows in ((_NARROWED, True), (_WIDENED, False)):
        for packet, _, overload in (name.partition(".") for name in names.split()):
            op = getattr(getattr(aten, packet), overload or "default")
            ops.impl(op, torch.compiler.disable(functools.partial(_with_cast, op, narrows)), "AutocastPrivateUse1")
