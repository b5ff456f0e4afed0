"""Converters for random ops. All draw from the session's one source, so a node's own `seed` has no effect."""

from __future__ import annotations

import axfuse as af
from axfuse._positional import make_axes, named, scalar, usual_names
from axfuse.graph.dtypes import BOOL, carried
from axfuse.graph.primitives.elementwise import widen
from axfuse.graph.tensor import Tensor
from axfuse.onnx.reading import element_type
from axfuse.onnx.registry import Call, converts


def _target(like: Tensor | None, shape: list[int] | None, dtype: int | None) -> Tensor:
    """Zeros with the axes and type of the result."""
    zeros = af.full(make_axes(usual_names(len(shape or [])), shape or []), 0) if like is None else like
    return zeros.astype(element_type(dtype)) if dtype else zeros


@converts("RandomUniform", "RandomUniformLike")
def _uniform(
    call: Call,
    like: Tensor | None = None,
    *,
    low: float,
    high: float,
    shape: list[int] | None = None,
    dtype: int | None = None,
    seed: float = 0,
) -> Tensor:
    target = _target(like, shape, dtype)
    return af.random_uniform(target.axes, call.random, low, high, target.dtype)


@converts("RandomNormal", "RandomNormalLike")
def _normal(
    call: Call,
    like: Tensor | None = None,
    *,
    mean: float,
    scale: float,
    shape: list[int] | None = None,
    dtype: int | None = None,
    seed: float = 0,
) -> Tensor:
    target = _target(like, shape, dtype)
    return af.random_normal(target.axes, call.random, mean, scale, target.dtype)


@converts("Bernoulli")
def _bernoulli(call: Call, x: Tensor, *, dtype: int | None = None, seed: float = 0) -> Tensor:
    return (af.random_uniform(x.axes, call.random, dtype=carried(x.dtype)) < x).astype(_target(x, None, dtype).dtype)


@converts("Multinomial")
def _multinomial(call: Call, logits: Tensor, *, dtype: int, sample_size: int, seed: float = 0) -> Tensor:
    """The greatest logit under Gumbel noise is a fair draw."""
    logits = named(logits, "NC")
    noise = af.random_uniform([logits.axes[0], af.Axis("K", sample_size), logits.axes[1]], call.random, 1e-20)
    return af.argmax(logits - af.log(-af.log(noise)), "C").astype(element_type(dtype))


@converts("Dropout")
def _dropout(
    call: Call, x: Tensor, ratio: Tensor | float | None = None, training_mode: Tensor | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if training_mode is None or not call.integer(training_mode):
        return x, af.full(x.axes, True, BOOL if call.opset >= 10 else x.dtype)
    rate = widen(scalar(ratio)) if isinstance(ratio, Tensor) else 0.5
    kept = af.random_uniform(x.axes, call.random) >= rate
    return af.where(kept, widen(x) / (1 - rate), 0).astype(x.dtype), kept
