"""Ops that PyTorch has no usable decomposition for, written in terms of other PyTorch ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten

RULES: dict[Any, Callable[..., Any]] = {}


def _rule(op: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A rule may return NotImplemented, which leaves the op whole."""
    return lambda function: RULES.setdefault(op, function)


@_rule(aten._native_multi_head_attention.default)
def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    """What `nn.MultiheadAttention` calls in inference. Its mask is true, or not zero, where a query may not attend."""
    parts = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    q, k, v = (functional.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        by_key = mask_type == 1 and mask.dim() == 2
        scores = scores.masked_fill((mask[:, None, None] if by_key else mask).bool(), -math.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, result.new_empty(0)
    return result, weights.mean(1) if average_attn_weights else weights


@_rule(aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """What `nn.TransformerEncoderLayer` calls in inference."""
    projections, (uses_gelu, norm_first, eps), norms, dense = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if uses_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *dense[:2])), *dense[2:])

    for block, (scale, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], scale, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, bias, eps)
    return x


@_rule(aten._trilinear.default)
def _trilinear(a: Tensor, b: Tensor, c: Tensor, *dims: Any) -> Tensor:
    operands = []
    for x, lacking in zip((a, b, c), dims):
        operands += [x, [dim for dim in range(x.dim() + len(lacking)) if dim not in lacking]]
    return torch.einsum(*operands, [dim for dim in range(a.dim() + len(dims[0])) if dim not in dims[3]]).contiguous()


@_rule(aten._cdist_backward.default)
def _distances_backward(upstream: Tensor, a: Tensor, b: Tensor, order: float, distances: Tensor) -> Tensor:
    differences, distances = a.unsqueeze(-2) - b.unsqueeze(-3), distances.unsqueeze(-1)
    if order == math.inf:
        slopes = (differences.abs() == differences.abs().amax(-1, keepdim=True)).to(a.dtype)
    else:
        slopes = (differences.abs() / distances) ** (order - 1) * (order != 0)
    return (torch.where(differences == 0, 0, slopes * differences.sign()) * upstream.unsqueeze(-1)).sum(-2)


@_rule(aten._pdist_backward.default)
def _pair_distances_backward(upstream: Tensor, x: Tensor, order: float, distances: Tensor) -> Tensor:
    if not upstream.numel():
        return torch.zeros_like(x)
    rows = torch.arange(x.shape[0], device=x.device)
    low, high = torch.minimum(rows, rows[:, None]), torch.maximum(rows, rows[:, None])
    pairs = torch.where(low == high, 0, low * (2 * x.shape[0] - 3 - low) // 2 + high - 1)
    return _distances_backward(upstream[pairs], x, x, order, distances[pairs])


@_rule(aten.masked_scatter_backward.default)
def _masked_scatter_backward(upstream: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    mask, size = mask.expand(upstream.shape).flatten(), math.prod(shape)
    places = torch.where(mask, mask.cumsum(0) - 1, size)  # what was not picked goes to one spare place
    return upstream.new_zeros(size + 1).scatter(0, places, upstream.flatten())[:size].reshape(shape).clone()


@_rule(aten.nonzero_static.default)
def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if not x.dim() or not x.numel():
        return torch.full((size, x.dim()), fill_value, device=x.device)
    picked, positions = x.flatten() != 0, torch.arange(x.numel(), device=x.device)
    places = torch.where(picked, picked.cumsum(0) - 1, size).clamp(max=size)
    flat = positions.new_full((size + 1,), -1).scatter(0, places, positions)[:size]
    coordinates = [flat // math.prod(x.shape[dim + 1 :]) % x.shape[dim] for dim in range(x.dim())]
    return torch.where(flat[:, None] < 0, fill_value, torch.stack(coordinates, 1))


@_rule(aten.take.default)
def _take(x: Tensor, indices: Tensor) -> Tensor:
    return aten.index(x.reshape(-1), [indices]) if indices.numel() else x.new_empty(indices.shape)


@_rule(aten.put.default)
def _put(x: Tensor, indices: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    written = x.reshape(-1).index_put([indices.reshape(-1)], source.reshape(-1), accumulate)
    return aten.copy(x, written.view(x.shape))


@_rule(aten.bucketize.Tensor)
def _bucketize(x: Tensor, boundaries: Tensor, **how: bool) -> Tensor:
    return torch.searchsorted(boundaries, x, **how)


@_rule(aten.isin.Tensor_Tensor)
def _is_in(x: Tensor, choices: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Any:
    if choices.numel() > 1024:  # sorting them is faster than comparing with each
        return NotImplemented
    return (x.unsqueeze(-1) == choices.flatten()).any(-1) ^ invert


@_rule(aten.histc.default)
def _histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    if not x.numel() or not x.is_floating_point():
        return NotImplemented
    low, high = (x.min(), x.max()) if min == max else (x.new_full((), min), x.new_full((), max))
    low, high = low - (low == high).int(), high + (low == high).int()
    x = x.flatten()
    inside, places = (x >= low) & (x <= high), ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
    return places.new_zeros(bins).scatter_add(0, places, inside.long()).to(x.dtype)


@_rule(aten.embedding_renorm.default)
def _renormalize_rows(table: Tensor, indices: Tensor, limit: float, order: float) -> Tensor:
    rows = aten.index(table, [indices.flatten()])
    norms = torch.linalg.vector_norm(rows, order, -1, keepdim=True)
    return table.index_put([indices.flatten()], torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows))


@_rule(aten._weight_norm_interface_backward.default)
def _weight_norm_backward(upstream: Tensor, direction: Tensor, scale: Tensor, norms: Tensor, dim: int) -> Any:
    terms = upstream.to(norms.dtype) * direction
    others = [axis for axis in range(direction.dim()) if axis != dim]
    to_scale = (terms.sum(others, keepdim=True) if others else terms) / norms
    to_direction = scale / norms * (upstream - direction * (to_scale / norms))
    return to_direction.to(direction.dtype), to_scale.to(scale.dtype)
