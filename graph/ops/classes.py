"""Class labels: as vectors, and scored against logits."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from axfuse.graph.axes import Axes, AxesLike
from axfuse.graph.dtypes import INT32, INTEGERS, is_float, limits
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.ops.losses import check_labels
from axfuse.graph.primitives import indexing
from axfuse.graph.primitives.elementwise import cast, exp, log, narrow, where, widen
from axfuse.graph.primitives.leaves import full, iota
from axfuse.graph.primitives.reductions import mean, peak, size, sum
from axfuse.graph.primitives.views import within
from axfuse.graph.tensor import Op, Tensor, check_tensors


@dataclass(frozen=True)
class LogTotal(Op):
    """Its first input, which is `log(sum(exp(logits - top)))` of the other two.

    Its gradient reads the logits again, so that their powers need not be kept in float32.
    """

    transparent = True

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor | None:
        _, logits, top = node.inputs
        return exp(logits - top - node) * upstream if position == 1 else None


def one_hot(indices: Tensor, classes: AxesLike, dtype: Any = "float32") -> Tensor:
    """1 at each index's position on a new last axis, and 0 elsewhere: `one_hot(labels, {"K": 10})`."""
    check_tensors("encode", indices)
    added = Axes(classes)
    if len(added) != 1 or added[0].name in indices.axes or (isinstance(classes, Mapping) and None in classes.values()):
        raise AxisError(f'one_hot adds one new axis to {indices.axes}, as in {{"K": 10}}, but got {classes!r}.')
    return cast(indexing.one_hot(Axes([*indices.axes, *added]), indices, added[0].name), dtype)


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    over: str,
    weights: Tensor | None = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`-log_softmax(logits)[label]`, times the label's entry in `weights`.

    `labels` are integers below the length of `over`, or floats that give each class's probability along `over`. A
    label equal to `ignore_index` costs 0. `label_smoothing` spreads that share of each label evenly over the classes.
    """
    check_tensors("score", logits, labels)
    if not isinstance(label_smoothing, Real) or not 0 <= label_smoothing <= 1:
        raise Error(f"label_smoothing is a number from 0 to 1, but got {label_smoothing!r}.")
    if ignore_index is not None and not (isinstance(ignore_index, Integral) and labels.dtype in INTEGERS):
        raise Error(f"ignore_index is an integer and needs integer labels, but got {ignore_index!r} and {labels!r}.")
    wide, share = widen(logits), float(label_smoothing)
    is_soft = is_float(labels.dtype) and over in labels.axes
    top, ignored = peak(wide, over), None
    log_total = log(sum(exp(wide - top), over))
    if not is_soft:
        check_labels(logits, labels, over)
        low, high = limits(labels.dtype)
        if ignore_index is not None and low <= ignore_index <= high:
            ignored = labels == int(ignore_index)
            labels = where(ignored, 0, labels)
        # Looking a label up checks its range, for the loss and for its gradient.
        log_total = log_total + indexing.take(full([wide.axes[over]], 0, wide.dtype), labels, over)
    log_total = Tensor(LogTotal(), [log_total, wide, top], log_total.axes, log_total.dtype)
    factors = None if weights is None else cast(within(weights, wide.axes, "weights"), wide.dtype)
    costs = -(wide - top - log_total)  # the loss that each class would have as the label
    costs = costs if factors is None else costs * factors
    if is_soft:
        return narrow(_soft_loss(costs, labels, over, share), logits)

    # A masked sum shares the sweep that finds the peak, so that only one kernel has to read the logits.
    loss = log_total - (sum(where(iota(wide.axes, over) == cast(labels, INT32), wide, 0), over) - top)
    if factors is not None:
        loss = loss * indexing.take(factors, labels, over)
    if share:
        loss = loss * (1 - share) + mean(costs, over) * share
    return narrow(loss if ignored is None else where(~ignored, loss, 0).order(loss.axes.names), logits)


def _soft_loss(costs: Tensor, labels: Tensor, over: str, share: float) -> Tensor:
    if set(labels.axes.names) != set(costs.axes.names):
        raise AxisError(f"probabilities for {costs.axes} need the same axes, but have {labels.axes}.")
    wanted = cast(labels, costs.dtype)
    if share:
        wanted = wanted * (1 - share) + share / size(costs, over, costs.dtype)
    ruled_out = (costs == math.inf) & (wanted == 0)  # a class that a logit of -inf masks costs 0, not NaN
    return sum(where(ruled_out, 0, costs) * wanted, over)
