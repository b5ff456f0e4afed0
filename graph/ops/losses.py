"""Losses. Each gives one value for every position that it does not consume."""

from __future__ import annotations

from axfuse.graph.axes import AxisNames
from axfuse.graph.dtypes import is_float, promote
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.primitives.elementwise import cast, narrow, relu, where, widen
from axfuse.graph.primitives.indexing import one_hot
from axfuse.graph.primitives.reductions import mean
from axfuse.graph.tensor import Tensor, check_tensors


def svm_loss(scores: Tensor, labels: Tensor, over: str, power: int = 1) -> Tensor:
    """The one-against-all hinge loss, averaged over the classes. `power=2` is the squared hinge.

    The label's class costs `max(0, 1 - score)` and each other class `max(0, 1 + score)`.
    """
    check_labels(scores, labels, over)
    if power not in (1, 2):
        raise Error(f"svm_loss takes power=1 (hinge) or power=2 (squared hinge), but got {power!r}.")
    wide = widen(scores)
    hinge = relu(1 + where(one_hot(wide.axes, labels, over), -wide, wide))
    return narrow(mean(hinge if power == 1 else hinge * hinge, over), scores)


def mse_loss(a: Tensor, b: Tensor, over: AxisNames | None = None) -> Tensor:
    """The mean of `(a - b) ** 2` along `over`, which defaults to every axis."""
    check_tensors("take the squared error of", a, b)
    difference = widen(a) - widen(b)
    loss = mean(difference * difference, difference.axes.names if over is None else over)
    dtype = promote([a.dtype, b.dtype])
    return cast(loss, dtype) if is_float(dtype) else loss


def check_labels(scores: Tensor, labels: Tensor, over: str) -> None:
    check_tensors("score", scores, labels)
    scores.axes.position(over, "find the classes on")
    wanted = scores.axes.without(over)
    if set(labels.axes.names) != set(wanted.names):
        raise AxisError(f'labels for {scores.axes} over "{over}" need the axes {wanted}, but have {labels.axes}.')
