"""The loss of connectionist temporal classification."""

from __future__ import annotations

from axfuse.graph.dtypes import INT32, carried
from axfuse.graph.errors import AxisError
from axfuse.graph.ops.control import scan
from axfuse.graph.primitives.elementwise import cast, exp, log, maximum, where
from axfuse.graph.primitives.gradient import stop_gradient
from axfuse.graph.primitives.indexing import take
from axfuse.graph.primitives.leaves import formula, iota
from axfuse.graph.primitives.views import broadcast, positions, view_by_name
from axfuse.graph.tensor import Tensor, check_tensors

_NEVER = -1e30  # stands for the logarithm of 0, whose gradients would be NaN


def ctc_loss(
    log_probs: Tensor,
    labels: Tensor,
    over: str,
    time: str = "T",
    lengths: Tensor | None = None,
    label_lengths: Tensor | None = None,
    blank: int = 0,
) -> Tensor:
    """For each sequence, minus the logarithm of the probability of its labels, summed over all alignments.

    `log_probs` has the classes along `over`. `labels` has its other axes, without `time`, and one axis of its own.
    `lengths` and `label_lengths` say how much of each counts. Labels that no alignment can give have an infinite loss.
    """
    check_tensors("take the CTC loss of", log_probs, labels)
    log_probs.axes.positions([over, time], "take the CTC loss along")
    batch = log_probs.axes.without([over, time])
    if len(own := labels.axes.without(batch.names)) != 1:
        raise AxisError(f"labels {labels.axes} need exactly one axis beside the batch axes {batch}.")
    (axis,), state = own, log_probs.axes.fresh_name("state", labels.axes.names)
    count = formula(axis.extent, (), INT32) if label_lengths is None else cast(label_lengths, INT32)

    # The states are the labels with a blank before, between and after them.
    axes = labels.rename({axis.name: state}).axes.resized({state: 2 * axis.extent + 1})
    spread = view_by_name(labels, axes, {axis.name: positions(axes)[state] // 2})
    place = iota([*batch, axes[state]], state)
    symbols = broadcast(where((place % 2 == 1) & (place < 2 * count), spread, blank), [*batch, axes[state]])
    skips = (place % 2 == 1) & (place > 1) & (symbols != _shifted(symbols, state, 2, 0))
    emitted = maximum(cast(take(log_probs, symbols, over), carried(log_probs.dtype)), _NEVER)

    def step(alpha: Tensor, given: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        skipped = where(skips, _shifted(alpha, state, 2, _NEVER), _NEVER)
        new = maximum(_log_of_sum(alpha, _shifted(alpha, state, 1, _NEVER), skipped) + given[0], _NEVER)
        return new if lengths is None else where(given[1] < lengths, new, alpha), None

    first = broadcast(cast(where(place == 0, 0.0, _NEVER), emitted.dtype), symbols.axes)
    alpha, _ = scan(step, first, (emitted, iota([log_probs.axes[time]], time)), time)
    ends = (take(each, 2 * count, state) for each in (alpha, _shifted(alpha, state, 1, _NEVER)))
    total = _log_of_sum(*ends)
    return cast(where(total < _NEVER / 2, float("inf"), -total), log_probs.dtype)


def _shifted(x: Tensor, along: str, by: int, fill: float) -> Tensor:
    return view_by_name(x, x.axes, {along: positions(x.axes)[along] - by}, fill)


def _log_of_sum(first: Tensor, *others: Tensor) -> Tensor:
    top = first
    for other in others:
        top = maximum(top, other)
    top = stop_gradient(top)
    return top + log(sum((exp(other - top) for other in others), exp(first - top)))
