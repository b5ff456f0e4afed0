"""Converters for the norms. Each also gives the mean and the inverse deviation, for its backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import axfuse as af
from axfuse._assumptions import fixed
from axfuse._positional import named, with_units
from axfuse._torch.registry import Call, converts
from axfuse.graph.primitives.elementwise import widen
from axfuse.graph.tensor import Tensor


def _on(parameter: Tensor | None, names: Sequence[str]) -> Tensor | None:
    return None if parameter is None else named(parameter, names)


def _statistics(x: Tensor, over: Sequence[str], eps: float) -> list[Tensor]:
    """The same nodes as in `af.normalize`, so they are computed once."""
    mean, variance = af.moments(widen(x), over)
    return [mean, af.rsqrt(variance + eps)]


@converts("native_layer_norm")
def _layer_norm(call: Call, x: Tensor, shape: Sequence[Any], scale: Any, bias: Any, eps: float) -> list[Tensor]:
    over = x.axes.names[len(x.axes) - len(shape) :]
    result = af.normalize(x, over, eps, _on(scale, over), _on(bias, over))
    return [result, *(with_units(each, x.axes) for each in _statistics(x, over, eps))]


@converts("native_group_norm")
def _group_norm(
    call: Call, x: Tensor, scale: Any, bias: Any, batch: Any, channels: Any, area: Any, groups: int, eps: float
) -> list[Tensor]:
    x = named(x, ["N", "C", *"D" * (len(x.axes) - 2)])
    space = x.axes.names[2:]
    result = af.group_norm(x, "C", fixed(groups), space, _on(scale, "C"), _on(bias, "C"), eps)
    return [result, *_statistics(af.split(x, "C", {"group": groups, "C": None}), ["C", *space], eps)]


@converts("_native_batch_norm_legit_functional")
def _batch_norm(
    call: Call, x: Tensor, scale: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: Any, eps: float
) -> list[Tensor | None]:
    """The last two results are the new running statistics."""
    channel = x.axes.names[1:2]
    over = x.axes.without(channel).names
    scale, bias, mean, variance = (_on(each, channel) for each in (scale, bias, mean, variance))
    if not training:
        result, *used = af.batch_norm_with_statistics(x, over, mean, variance, scale, bias, eps=eps)
        return [result, *([None, None] if call.extents(1) == [0] else used), mean, variance]
    results: list[Tensor | None] = [af.normalize(x, over, eps, scale, bias), *_statistics(x, over, eps)]
    if mean is None:
        return results
    centre, biased = af.moments(widen(x), over)
    count = af.size(x, over, centre.dtype)
    for old, seen in ((mean, centre), (variance, biased * (count / (count - 1)))):
        results.append(af.where(count > 0, widen(old) * (1 - momentum) + seen * momentum, old))
    return results


@converts("_native_batch_norm_legit_no_training")
def _fixed_batch_norm(
    call: Call, x: Tensor, scale: Any, bias: Any, mean: Tensor, variance: Tensor, momentum: Any, eps: float
) -> list[Tensor | None]:
    return _batch_norm(call, x, scale, bias, mean, variance, False, momentum, eps)[:3]


@converts("_batch_norm_with_update_functional")
def _updating_batch_norm(
    call: Call, x: Tensor, scale: Any, bias: Any, mean: Tensor, variance: Tensor, momentum: Any, eps: float
) -> list[Tensor | None]:
    """Its fourth result is a workspace for cuDNN."""
    results = _batch_norm(call, x, scale, bias, mean, variance, True, momentum, eps)
    return [*results[:3], None, *results[3:]]


@converts("_native_batch_norm_legit.no_stats")
def _bare_batch_norm(
    call: Call, x: Tensor, scale: Any, bias: Any, training: bool, momentum: Any, eps: float
) -> list[Tensor | None]:
    return _batch_norm(call, x, scale, bias, None, None, training, momentum, eps)[:3]
