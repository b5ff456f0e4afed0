"""Converters for normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence

import axfuse as af
from axfuse._positional import along, axis_at, named, position, reshape, unreshaped, with_units
from axfuse.graph.lengths import product
from axfuse.graph.primitives.elementwise import narrow, widen
from axfuse.graph.primitives.reductions import norm, root
from axfuse.graph.tensor import Tensor
from axfuse.onnx.reading import element_type
from axfuse.onnx.registry import Call, converts


@converts("BatchNormalization")
def _batch_norm(
    call: Call,
    x: Tensor,
    *parameters: Tensor,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
) -> tuple[Tensor, ...]:
    # With spatial=0 each position has statistics of its own, though MXNet wrote that for ordinary ones too.
    kept = x.axes[1 : 2 if spatial or len(parameters[0].axes) == 1 else None]
    over = x.axes.without(kept.names).names
    scale, bias, mean, variance = (reshape(each, kept.extents, kept.names) for each in parameters)
    if not training_mode:
        return (af.batch_norm(x, over, mean, variance, scale, bias, eps=epsilon),)
    statistics = zip((mean, variance), af.moments(widen(x), over))
    running = (narrow(widen(old) * momentum + seen * (1 - momentum), old) for old, seen in statistics)
    return af.normalize(x, over, epsilon, scale, bias), *running


@converts("InstanceNormalization")
def _instance_norm(call: Call, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    # PyTorch writes a group norm as this op on a reshaped image. Left so, it would keep the channels outermost.
    image, groups = unreshaped(x), x.shape[1]
    if image is not x and len(image.axes) > 2 and image.axes[0].extent == x.axes[0].extent:
        channels = image.shape[1]
        if channels and groups and channels % groups == 0 and scale.shape == bias.shape == (groups,):
            result = _group_norm(call, image, scale, bias, epsilon=epsilon, num_groups=groups)
            return reshape(result, x.axes.extents, x.axes.names)
    return af.normalize(x, x.axes[2:].names, epsilon, along(scale, x.axes[1]), along(bias, x.axes[1]))


@converts("GroupNormalization")
def _group_norm(
    call: Call, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int, stash_type: int = 1
) -> Tensor:
    channels = x.axes[1]

    def per_channel(parameter: Tensor) -> Tensor:
        if product(parameter.axes.extents) != num_groups:
            return along(parameter, channels)
        groups = named(parameter, "G")  # before opset 21 there is one value for each group
        return af.merge(af.broadcast(groups, {"C": channels.extent // num_groups}), ("G", "C"), channels.name)

    return af.group_norm(x, channels.name, num_groups, x.axes[2:].names, per_channel(scale), per_channel(bias), epsilon)


@converts("LayerNormalization")
def layer_norm(
    call: Call,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    over = x.axes.names[position(axis, len(x.axes)) :]
    result = af.normalize(x, over, epsilon, _trailing(scale, x), None if bias is None else _trailing(bias, x))
    if not call.wants(1) and not call.wants(2):
        return (result,)
    mean, variance = af.moments(widen(x), over)
    statistics = (with_units(each, x.axes) for each in (mean, af.rsqrt(variance + epsilon)))
    return result, *(each.astype(element_type(stash_type)) for each in statistics)


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    call: Call, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    wide, over = widen(x), x.axes.names[position(axis, len(x.axes)) :]
    inverse = af.rsqrt(af.mean(wide * wide, over) + epsilon)
    statistic = with_units(inverse, x.axes).astype(element_type(stash_type))
    return narrow(wide * inverse * _trailing(scale, x), scale), statistic


def _trailing(parameter: Tensor, x: Tensor) -> Tensor:
    """A parameter under the names of the last axes of `x`, without those along which it is broadcast."""
    parameter = named(parameter, x.axes.names[len(x.axes) - len(parameter.axes) :])
    units = {axis.name: 0 for axis in parameter.axes if axis.extent == 1}
    return parameter[units] if units else parameter


@converts("LRN")
def _lrn(call: Call, x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    return af.lrn(x, {x.axes[1].name: size}, alpha, beta, bias)


@converts("LpNormalization")
def _lp_normalization(call: Call, x: Tensor, *, axis: int, p: int) -> Tensor:
    length = norm(x, axis_at(x, axis).name, p)
    return narrow(af.where(length == 0, 0, widen(x) / af.where(length == 0, 1, length)), x)


@converts("MeanVarianceNormalization")
def _mean_variance_norm(
    call: Call,
    x: Tensor,
    *,
    axes: Sequence[int] = (0, 2, 3),
    epsilon: float = 1e-9,
    across_channels: int = 0,
    normalize_variance: int = 1,
) -> Tensor:
    """The standard's own body subtracts the squared mean from the mean square, which cancels."""
    over = [axis.name for axis in call.axes(x, None if across_channels or not axes else axes)]
    mean, variance = af.moments(widen(x), over)
    centred = widen(x) - mean
    return narrow(centred / (root(variance) + epsilon) if normalize_variance else centred, x)
