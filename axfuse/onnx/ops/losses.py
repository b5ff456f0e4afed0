"""Converters for losses. The standard's own bodies keep their counts and sums in a half type, which overflows."""

from __future__ import annotations

import axfuse as af
from axfuse._positional import named
from axfuse.graph.primitives.elementwise import narrow, widen
from axfuse.graph.tensor import Tensor
from axfuse.onnx.ops.activations import log_softmax
from axfuse.onnx.registry import Call, choose, converts


@converts("NegativeLogLikelihoodLoss")
def _negative_log_likelihood(
    call: Call,
    x: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> Tensor:
    choose(dict.fromkeys(("none", "sum", "mean")), reduction, "the reduction")
    classes, wide = x.axes[1].name, widen(x)
    labels = named(labels, x.axes.without(classes).names).astype("int64")
    counted = af.full(labels.axes, True, "bool") if ignore_index is None else labels != ignore_index
    labels = af.where(counted, af.where(labels < 0, labels + af.size(x, classes, "int64"), labels), 0)
    share = af.full((), 1, wide.dtype) if weights is None else af.take(named(weights, [classes]), labels, classes)
    losses = af.where(counted, -af.take(wide, labels, classes) * share, 0)
    if reduction == "none":
        return narrow(losses, x)
    total = af.sum(losses, losses.axes.names)
    if reduction == "mean":
        total = total / af.sum(af.where(counted, share.astype(wide.dtype), 0), losses.axes.names)
    return narrow(total, x)


@converts("SoftmaxCrossEntropyLoss")
def _cross_entropy(
    call: Call,
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> tuple[Tensor, Tensor]:
    logarithms = log_softmax(widen(scores), (scores.axes[1].name,))
    loss = _negative_log_likelihood(call, logarithms, labels, weights, reduction=reduction, ignore_index=ignore_index)
    return narrow(loss, scores), narrow(logarithms, scores)
