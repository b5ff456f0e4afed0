"""Converters for the norms. Each also gives the mean and the inverse deviation, for its backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import axfuse as af
from axfuse._assumptions import fixed
from axfuse._positional import named, reshape, with_units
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


@converts("native_layer_norm_backward")
def _layer_norm_gradients(
    call: Call, upstream: Tensor, x: Tensor, shape: Any, mean: Any, inverse: Any, scale: Any, bias: Any, wanted: Any
) -> list[Tensor | None]:
    """Whole, like the next one, since PyTorch takes long to trace their steps."""
    names, rank = x.axes.names, len(x.axes) - len(shape)
    rows, over = names[:rank], names[rank:]
    mean, inverse = (named(reshape(widen(each), x.axes.extents[:rank]), rows) for each in (mean, inverse))
    upstream, normed = widen(named(upstream, names)), (widen(x) - mean) * inverse
    scaled = upstream if scale is None else upstream * widen(named(scale, over))
    count = af.size(x, over, normed.dtype)
    to_x = (scaled * count - af.sum(scaled, over) - normed * af.sum(scaled * normed, over)) * (inverse / count)
    return _only(wanted, to_x, af.sum(upstream * normed, rows), af.sum(upstream, rows))


@converts("native_batch_norm_backward")
def _batch_norm_gradients(call: Call, upstream: Tensor, x: Tensor, scale: Any, *rest: Any) -> list[Tensor | None]:
    *statistics, training, eps, wanted = rest
    channel = x.axes.names[1:2]
    over = x.axes.without(channel).names
    mean, spread = (widen(named(each, channel)) for each in (statistics[2:] if training else statistics[:2]))
    inverse = spread if training else af.rsqrt(spread + eps)
    upstream, centred = widen(named(upstream, x.axes.names)), widen(x) - mean
    total, along = af.sum(upstream, over), af.sum(upstream * centred, over)
    count = af.size(x, over, centred.dtype)
    slope = upstream - centred * (along / count * (inverse * inverse)) - total / count if training else upstream
    factor = inverse if scale is None else inverse * widen(named(scale, channel))
    return _only(wanted, slope * factor, along * inverse, total)


def _only(wanted: Sequence[bool], *gradients: Tensor) -> list[Tensor | None]:
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted)]
