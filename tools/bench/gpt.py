"""GPT-2's architecture, in axfuse and in PyTorch, with the same names for the same weights."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import axfuse as af
from axfuse import nn


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    length: int
    vocabulary: int


class _Block(nn.Module):
    def __init__(self, shape: Shape, rng: np.random.Generator) -> None:
        narrow, wide = {"C": shape.width}, {"F": 4 * shape.width}
        self.first_norm, self.second_norm = nn.LayerNorm(narrow), nn.LayerNorm(narrow)
        self.attention = nn.MultiHeadAttention(shape.width, shape.heads, causal=True, rng=rng)
        self.up, self.down = nn.Linear(narrow, wide, rng=rng), nn.Linear(wide, narrow, rng=rng)

    def forward(self, x: af.Tensor, dtype: str) -> af.Tensor:
        x = x + self.attention(self.first_norm(x).astype(dtype))
        return x + self.down(af.gelu(self.up(self.second_norm(x).astype(dtype))))


class OurModel(nn.Module):
    """Products are taken in `dtype`. The residual stream and the norms stay in float32, as under PyTorch's autocast."""

    def __init__(self, shape: Shape, dtype: str = "float32", recomputes: bool = False) -> None:
        rng, features = np.random.default_rng(0), {"C": shape.width}
        self._dtype, self._recomputes = dtype, recomputes
        self.tokens = nn.Embedding(shape.vocabulary, features, nn.normal(0.02), rng)
        self.positions = af.variable(rng.normal(0, 0.02, (shape.length, shape.width)), ("T", "C"))
        self.blocks = [_Block(shape, rng) for _ in range(shape.layers)]
        self.norm = nn.LayerNorm(features)

    def forward(self, tokens: af.Tensor, following: af.Tensor) -> af.Tensor:
        x = self.tokens(tokens) + self.positions
        for block in self.blocks:
            x = (af.recompute(block) if self._recomputes else block)(x, self._dtype)
        logits = af.dot(self.norm(x).astype(self._dtype), self.tokens.weight.astype(self._dtype), "C")
        return af.mean(af.cross_entropy(logits.astype("float32"), following, "row"), ("N", "T"))


class _TheirAttention(torch.nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self._heads = shape.heads
        self.in_proj_weight = torch.nn.Parameter(torch.randn(3 * shape.width, shape.width) * 0.02)
        self.in_proj_bias = torch.nn.Parameter(torch.zeros(3 * shape.width))
        self.out_proj = torch.nn.Linear(shape.width, shape.width)

    def forward(self, x: Any) -> Any:
        joined = F.linear(x, self.in_proj_weight, self.in_proj_bias)
        q, k, v = (part.unflatten(-1, (self._heads, -1)).transpose(1, 2) for part in joined.chunk(3, -1))
        return self.out_proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class _TheirBlock(torch.nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.first_norm, self.second_norm = torch.nn.LayerNorm(shape.width), torch.nn.LayerNorm(shape.width)
        self.attention = _TheirAttention(shape)
        self.up = torch.nn.Linear(shape.width, 4 * shape.width)
        self.down = torch.nn.Linear(4 * shape.width, shape.width)

    def forward(self, x: Any) -> Any:
        x = x + self.attention(self.first_norm(x))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


class TheirModel(torch.nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.tokens = torch.nn.Embedding(shape.vocabulary, shape.width)
        torch.nn.init.normal_(self.tokens.weight, std=0.02)
        self.positions = torch.nn.Parameter(torch.randn(shape.length, shape.width) * 0.02)
        self.blocks = torch.nn.ModuleList(_TheirBlock(shape) for _ in range(shape.layers))
        self.norm = torch.nn.LayerNorm(shape.width)

    def forward(self, tokens: Any, following: Any) -> Any:
        x = self.tokens(tokens) + self.positions
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(F.linear(self.norm(x), self.tokens.weight).flatten(0, 1), following.flatten())
