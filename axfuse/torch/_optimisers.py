"""PyTorch's fused optimisers and its loss scaling, as ops on lists."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import axfuse as af
from axfuse.graph.tensor import Tensor
from axfuse.torch._lists import Formula, Lists, compute, with_flags

aten = torch.ops.aten

Tensors = Sequence[torch.Tensor]

_MISMATCH = "a fused optimiser needs a gradient and moments of each parameter's shape."


def _step(
    rule: Formula, state: Lists, gradients: Tensors, more: Lists, numbers: list[float], how: Mapping[str, Any]
) -> None:
    """`rule` gives the next `state`, from that, the slope, an element of each of `more`, and the `numbers`."""
    count, scale, overflowed = len(gradients), how.get("grad_scale"), how.get("found_inf")
    if any(len(each) != count for each in (*state, *more)):
        raise RuntimeError(_MISMATCH)
    if count:
        scaling = [[x.reshape(())] * count for x in (scale, overflowed) if x is not None]
        formula = with_flags(_scaled, rule, len(state), scale is not None, overflowed is not None, how["maximize"])
        written = len(state) + (scale is not None)
        compute(formula, [*state, gradients, *scaling, *more], [numbers], written)


def _scaled(rule: Formula, count: int, scaled: bool, guarded: bool, climbs: bool, *given: Tensor) -> list[Tensor]:
    """The gradient is unscaled too. Nothing changes in a step that has overflowed."""
    gradient, *rest = given[count:]
    if any(x.shape != gradient.shape for x in given[:count]):
        raise RuntimeError(_MISMATCH)
    gradient = gradient / rest.pop(0) if scaled else gradient
    overflowed = rest.pop(0) == 1 if guarded else None
    results = [*rule(given[:count], -gradient if climbs else gradient, *rest), *[gradient] * scaled]
    return results if overflowed is None else [af.where(overflowed, old, new) for old, new in zip(given, results)]


def _adam(decoupled: bool, decays: bool, state: Sequence[Tensor], slope: Tensor, *numbers: Tensor) -> list[Tensor]:
    (weight, mean, square, *greatest), (step, rate, rest1, rest2, decay, eps) = state, numbers
    slope = slope + decay * weight if decays and not decoupled else slope
    weight = weight - rate * decay * weight if decays and decoupled else weight
    mean, square = mean + rest1 * (slope - mean), square + rest2 * (slope * slope - square)
    squares = [square, *(af.maximum(x, square) for x in greatest)]
    first, second = (-af.expm1(step * af.log1p(-rest)) for rest in (rest1, rest2))
    return [weight - rate / first * mean / (af.sqrt(squares[-1]) / af.sqrt(second) + eps), mean, *squares]


def _fused_adam(decoupled: bool, weights: Tensors, gradients: Tensors, *lists: Tensors, **how: Any) -> None:
    means, squares, greatest, steps = lists
    numbers = [float(how["lr"]), 1 - how["beta1"], 1 - how["beta2"], how["weight_decay"], how["eps"]]
    rule = with_flags(_adam, decoupled, how["weight_decay"] != 0)
    _step(rule, [weights, means, squares, *[greatest] * how["amsgrad"]], gradients, [steps], numbers, how)


def _sgd(
    starts: bool, nesterov: bool, decays: bool, state: Sequence[Tensor], slope: Tensor, *numbers: Tensor
) -> list[Tensor]:
    (weight, *velocity), (rate, momentum, share, decay) = state, numbers
    slope = slope + decay * weight if decays else slope
    if not velocity:
        return [weight - rate * slope]
    moved = slope if starts else momentum * velocity[0] + share * slope
    return [weight - rate * (slope + momentum * moved if nesterov else moved), moved]


def _fused_sgd(weights: Tensors, gradients: Tensors, velocities: Tensors, **how: Any) -> None:
    numbers = [float(how["lr"]), how["momentum"], 1 - how["dampening"], how["weight_decay"]]
    rule = with_flags(_sgd, how["is_first_step"], how["nesterov"], how["weight_decay"] != 0)
    _step(rule, [weights, *[velocities] * bool(velocities)], gradients, [], numbers, how)


def _unscale(gradients: Tensors, overflowed: torch.Tensor, factor: torch.Tensor) -> None:
    if filled := [x for x in gradients if x.numel()]:
        overflowed.masked_fill_(~torch.stack(torch._foreach_norm(filled, math.inf)).isfinite().all(), 1)
        torch._foreach_mul_(filled, factor.reshape(()))


def _rescale(
    scale: torch.Tensor, streak: torch.Tensor, overflowed: torch.Tensor, growth: float, backoff: float, interval: int
) -> torch.Tensor:
    failed, grown = overflowed.reshape(()) != 0, scale * growth
    is_due = streak + 1 == interval
    streak.copy_(torch.where(failed | is_due, 0, streak + 1))
    return scale.copy_(torch.where(failed, scale * backoff, torch.where(is_due & grown.isfinite(), grown, scale)))


def kernels() -> dict[Any, Callable[..., Any]]:
    found: dict[Any, Callable[..., Any]] = {
        aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
        aten._amp_update_scale_.default: _rescale,
    }
    optimisers: dict[Any, Callable[..., Any]] = {
        aten._fused_adam_: functools.partial(_fused_adam, False),
        aten._fused_adamw_: functools.partial(_fused_adam, True),
        aten._fused_sgd_: _fused_sgd,
    }
    return found | {op: step for packet, step in optimisers.items() for op in (packet.default, packet.tensor_lr)}
