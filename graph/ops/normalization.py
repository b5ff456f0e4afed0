"""Batch, instance, layer, RMS, group and local response normalisation."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from axfuse.graph.axes import Axes, AxisNames, as_names
from axfuse.graph.computation import updating
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.ops.pooling import pool_windows
from axfuse.graph.ops.windows import positive, windowed
from axfuse.graph.primitives.elementwise import cast, maximum, narrow, rsqrt, sqrt, where, widen
from axfuse.graph.primitives.leaves import Variable, full
from axfuse.graph.primitives.reductions import mean, moments, size, sum
from axfuse.graph.primitives.views import align, merge, split, within
from axfuse.graph.tensor import Op, Operand, Tensor, check_tensors

_X, _SCALE, _BIAS = 1, 2, 3  # positions among the inputs of Normalized


@dataclass(frozen=True)
class Normalized(Op):
    """Its first input, computed from the others: x, scale, bias, mean and inverse deviation. It is here for its
    gradients, which all come from the same two sums.
    """

    over: tuple[str, ...]
    centred: bool = True  # or else the mean is a plain 0, as in an RMS norm
    transparent = True

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor | None:
        if position not in (_X, _SCALE, _BIAS):
            return None
        _, x, scale, bias, centre, inverse = node.inputs
        unit = (x - centre if self.centred else x) * inverse
        uniform = [name for name in self.over if name not in scale.axes and name not in bias.axes]
        plain, weighted = sum(upstream, uniform), sum(upstream * unit, uniform)
        if position != _X:
            total = weighted if position == _SCALE else plain
            return sum(total, total.axes.without(node.inputs[position].axes.names).names)
        varying = [name for name in self.over if name not in uniform]
        count = size(x, self.over, x.dtype)
        scaled = upstream * scale
        # Where `weighted` is as large as `x`, sharing it with the scale's gradient would mean storing it.
        terms = (plain * scale, weighted * scale) if uniform else (scaled, scaled * unit)
        drift, spread = (sum(each, varying) / count for each in terms)
        across = scaled - unit * spread
        return (across - drift if self.centred else across) * inverse


def normalize(
    x: Tensor, over: AxisNames, eps: float = 1e-5, scale: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """`x` brought to mean 0 and variance 1 along `over`, then times `scale` plus `bias`.

    Batch, instance and layer norm differ only in `over`. The result has the type of `x`.
    """
    return _normalize(x, as_names(over), eps, scale, bias)[0]


def _normalize(
    x: Tensor, over: tuple[str, ...], eps: float, scale: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, the mean, the variance and the inverse deviation."""
    wide = widen(x)
    x.axes.positions(over, "normalize over")
    factor, shift = _parameter(scale, wide, "the scale", 1), _parameter(bias, wide, "the bias", 0)
    centre, variance = moments(wide, over)
    inverse = rsqrt(variance + eps)
    result = wide - centre
    if scale is None:
        result = result * inverse
    elif factor.axes.without(inverse.axes.names):
        result = result * inverse * factor
    else:
        result = result * (inverse * factor)
    result = result if bias is None else result + shift
    node = Tensor(Normalized(over), [result, wide, factor, shift, centre, inverse], result.axes, wide.dtype)
    return narrow(node, x), centre, variance, inverse


def rms_norm(x: Tensor, over: AxisNames, eps: float = 1e-6, scale: Tensor | None = None) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * scale`, with the mean along `over`. The result has the type of `x`."""
    wide = widen(x)
    inverse = rsqrt(mean(wide * wide, over) + eps)
    factor, zero = _parameter(scale, wide, "the scale", 1), full({}, 0, wide.dtype)
    result = wide * inverse if scale is None else wide * inverse * factor
    op = Normalized(as_names(over), centred=False)
    return narrow(Tensor(op, [result, wide, factor, zero, zero, inverse], result.axes, result.dtype), x)


def batch_norm(
    x: Tensor,
    over: AxisNames,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: Operand = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`x` normalised by the running statistics, or in training by its own along `over`.

    In training, the running statistics are variables (or None), and each call that computes the result moves them
    `momentum` of the way to the batch's mean and unbiased variance.
    """
    return batch_norm_with_statistics(x, over, running_mean, running_var, scale, bias, training, momentum, eps)[0]


def batch_norm_with_statistics(
    x: Tensor,
    over: AxisNames,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: Operand = 0.1,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor, Tensor]:
    """`batch_norm`, with the mean and the inverse deviation that it used. Those are at least float32."""
    over, wide = as_names(over), widen(x)
    x.axes.positions(over, "normalize over")
    kept = x.axes.without(over)
    old_mean = _statistic(running_mean, kept, wide, "running_mean", training)
    old_var = _statistic(running_var, kept, wide, "running_var", training)
    if not training:
        inverse = rsqrt(old_var + eps)
        factor, shift = _parameter(scale, wide, "the scale", 1), _parameter(bias, wide, "the bias", 0)
        if any(name in over for name in (*factor.axes.names, *shift.axes.names)):
            return narrow((wide - old_mean) * inverse * factor + shift, x), old_mean, inverse
        factor = inverse * factor  # one factor and one shift, which fold into a preceding convolution
        return narrow(wide * factor + (shift - old_mean * factor), x), old_mean, inverse

    result, centre, variance, inverse = _normalize(x, over, eps, scale, bias)
    count = size(x, over, wide.dtype)
    unbiased = variance * (count / maximum(count - 1, 1))
    for running, old, seen in ((running_mean, old_mean, centre), (running_var, old_var, unbiased)):
        if isinstance(running, Variable):
            result = updating(result, running, where(count > 0, old * (1 - momentum) + seen * momentum, old))
    return result, centre, inverse


def group_norm(
    x: Tensor,
    channels: str,
    groups: int,
    over: AxisNames,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`normalize` along the axes `over` and within each of `groups` contiguous blocks of `channels`."""
    check_tensors("normalize", x)
    x.axes.position(channels, "group the channels on")
    x.axes.positions(over, "normalize over")
    group = x.axes.fresh_name("group")
    blocks = {group: positive(groups, "groups"), channels: None}

    def grouped(value: Tensor | None, what: str) -> Tensor | None:
        if value is None:
            return None
        value = _parameter(value, widen(x), what, 0)
        return split(value, channels, blocks) if channels in value.axes else value

    spanned = dict.fromkeys([channels, *as_names(over)])
    result = normalize(split(x, channels, blocks), spanned, eps, grouped(scale, "the scale"), grouped(bias, "the bias"))
    return align(merge(result, (group, channels), channels), x.axes, "normalize")


@dataclass(frozen=True)
class InversePower(Op):
    """Its first input, which is its second to the power `-exponent`. The third is the second's inverse root, with
    which the gradient needs no division.
    """

    exponent: float
    transparent = True

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor | None:
        root = node.inputs[2]
        return upstream * node * (root * root * -self.exponent) if position == 1 else None


def lrn(x: Tensor, window: Mapping[str, int], alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """`x / (k + alpha * m) ** beta`, where `m` is the mean of the squares in a window around each element.

    Positions outside count as zeros. An even window reaches one further forwards than backwards.
    """
    pool_windows(x, window, 1, 0, 1)
    if 0 in x.shape:
        return x
    wide = widen(x)
    around = {name: ((taps - 1) // 2, taps // 2) for name, taps in window.items()}
    squares, taps = windowed(wide * wide, pool_windows(x, window, 1, around, 1), 0, False)
    base = sum(squares, taps) * (alpha / math.prod(window.values())) + k
    if beta in (0.5, 0.75):  # the usual exponents, at a fraction of the cost of pow
        root = rsqrt(base)
        steps = [root if beta == 0.5 else root * sqrt(root), base, root]
        return narrow(wide * Tensor(InversePower(beta), steps, base.axes, base.dtype), x)
    return narrow(wide / base if beta == 1 else wide * base**-beta, x)


def _parameter(value: Tensor | None, like: Tensor, what: str, default: float) -> Tensor:
    """`value` with the type of `like`, and with its lengths on the axes that `value` has."""
    if value is None:
        return full({}, default, like.dtype)
    return cast(within(value, like.axes, what), like.dtype)


def _statistic(value: Tensor | None, kept: Axes, like: Tensor, what: str, training: bool) -> Tensor:
    if value is None and not training:
        raise Error(f"batch_norm needs {what} unless training=True.")
    checked = _parameter(value, like, what, 0)
    if value is not None and set(value.axes.names) != set(kept.names):
        raise AxisError(f"{what} needs the axes that are not normalised over, {kept}, but has {value.axes}.")
    if value is not None and training and not isinstance(value, Variable):
        raise Error(f"training updates {what}, so it must be a variable or None, but is {value!r}.")
    return checked
