"""Finding the op that made a NaN, and the op that made the infinity behind it, by repeating kernels on the host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from axfuse.graph.binding import with_lengths
from axfuse.graph.dtypes import is_float
from axfuse.graph.lengths import value_of
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.leaves import Fill, Leaf, placeholder
from axfuse.graph.primitives.loops import Carried, Handover, Result, Role, Within, handovers
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor
from axfuse.graph.walk import in_order, replace_nodes, rewrite
from axfuse.runtime.reference import evaluate

Values = Mapping[Tensor, np.ndarray]
Lengths = Mapping[Any, int]
Place = tuple[int, ...]


class _Rerun:
    """One kernel, op by op. It rounds as the kernel does, so that overflows recur."""

    def __init__(self, inputs: Values, outputs: Sequence[Tensor], lengths: Lengths) -> None:
        roots, self._given = cut_out(outputs, inputs, lengths)
        self.roots = dict(zip(outputs, roots))
        self.inputs = dict(zip(self._given, inputs))  # the tensor for which each leaf stands

    @cached_property
    def values(self) -> Values:
        values = dict(self._given)
        for node in in_order(self.roots.values()):
            if node not in values:
                with np.errstate(all="ignore"):
                    values[node] = evaluate([node], values)[0].astype(node.dtype)
        return values


class NanSearch:
    """Is shown the kernels of one call in order, and keeps those that wrote an infinity."""

    def __init__(self) -> None:
        self._writers: dict[Tensor, _Rerun] = {}
        self._first_handed: dict[Tensor, _Rerun] = {}  # of a loop's carries and rows

    def report(self, inputs: Values, outputs: Values, lengths: Lengths) -> str | None:
        """Where the NaN that a kernel wrote comes from, or None if it wrote none."""
        if spoilt := [tensor for tensor, array in outputs.items() if _has_nan(array)]:
            return self._first_nan(_Rerun(inputs, spoilt, lengths))
        if infinite := [tensor for tensor, array in outputs.items() if is_float(array.dtype) and np.isinf(array).any()]:
            rerun = _Rerun(inputs, infinite, lengths)
            self._writers.update(dict.fromkeys(infinite, rerun))
            for handed in (x for x in infinite if isinstance(x.op, Handover)):
                self._first_handed.setdefault(handed, rerun)
        return None

    def _first_nan(self, rerun: _Rerun) -> str:
        values = rerun.values
        culprit = next((root for root in rerun.roots.values() if _has_nan(values[root])), None)
        if culprit is None:
            return (
                f"{described(next(iter(rerun.roots)))} gave a NaN where NumPy gives none. "
                'A sum may have overflowed on its way; debug="compare" tells more.'
            )
        while sources := [source for source in culprit.inputs if _has_nan(values[source])]:
            culprit = sources[0]
        nans = np.isnan(values[culprit])
        place = _first(nans)
        extent = f"{np.count_nonzero(nans)} of {nans.size} elements, the first at {position(culprit, place)}"
        if not culprit.inputs:
            holder = rerun.inputs.get(culprit, culprit)
            return f"{holder.op.label}, made at {holder.origin}, already holds NaN in {extent}."
        report = f"{described(culprit)} made a NaN in {extent}.{_operands(culprit, place, values)}"
        if infinity := _infinite_source(culprit, place, values):
            subject = " The infinity comes" if isinstance(culprit.op, Map) else " It read an infinity that comes"
            report += f"{subject} from {self._first_infinity(rerun, *infinity)}"
        return report

    def _first_infinity(self, rerun: _Rerun, node: Tensor, place: Place) -> str:
        """Follows an infinite element back, through earlier kernels too, to an op that read none."""
        # Each is followed once, as a loop's kernel may have written what it reads.
        writers = self._writers | self._first_handed
        while True:
            while source := _infinite_source(node, place, rerun.values):
                node, place = source
            value, holder = rerun.values[node][place], rerun.inputs.get(node, node)
            handed = next((x for x in self._first_handed if x in writers and _becomes(x, holder)), None)
            holder = holder if handed is None else handed
            if node not in rerun.inputs or holder not in writers:
                break
            rerun = writers.pop(holder)
            node = rerun.roots[holder]
            place = place if handed is None else _first(np.isinf(rerun.values[node]))
            if not np.isinf(rerun.values[node][place]):
                return f"{described(holder)}, where a sum overflowed on its way to {position(holder, place)}."
        if isinstance(holder.op, Fill):
            return f"the number {described(holder)}."
        if isinstance(holder.op, Leaf):
            return f"{holder.op.label}, made at {holder.origin}, which holds {value} at {position(holder, place)}."
        operands = _operands(node, place, rerun.values)
        return f"{described(holder)}, which made {value} in {holder.dtype} at {position(holder, place)}.{operands}"


def _becomes(handed: Tensor, read: Tensor) -> bool:
    """Whether a loop passes `handed` on as `read`."""
    assert isinstance(handed.op, Handover)
    if isinstance(read.op, Carried):
        return (handed.op.role, handed.op.key, handed.op.trip) == (Role.NEXT, read.op.key, read.op.trip)
    if not isinstance(read.op, Result):
        return False
    return handovers(read.inputs[0], Role.ROW if read.op.stacked else Role.NEXT).get(read.op.key) is handed


def _infinite_source(node: Tensor, place: Place, values: Values) -> tuple[Tensor, Place] | None:
    """An infinite element among those that `node` read for its own element at `place`."""
    sources = [source for source in node.inputs if is_float(source.dtype)]
    if not sources:
        return None
    if isinstance(node.op, Map):
        if node.op.scalar is scalar.WHERE:
            sources = [node.inputs[1 if values[node.inputs[0]][place] else 2]]
        return next(((source, place) for source in sources if np.isinf(values[source][place])), None)
    if isinstance(node.op, View):
        array = values[sources[0]]
        serials = np.arange(array.size, dtype=np.float64).reshape(array.shape)
        serial = evaluate(*cut_out([node], {sources[0]: serials}, {}))[0][place]  # the view's fill, if it shows that
        return None if np.isinf(serial) else (sources[0], tuple(map(int, np.unravel_index(int(serial), array.shape))))
    # A mask's -inf is seldom the cause, so +inf is preferred unless the element itself is -inf.
    for infinity in (-np.inf, np.inf) if values[node][place] == -np.inf else (np.inf, -np.inf):
        for source in sources:
            if (found := values[source] == infinity).any():
                return source, _first(found)
    return None


def _operands(node: Tensor, place: Place, values: Values) -> str:
    if not isinstance(node.op, Map):
        return ""
    return f" There it read {' and '.join(str(values[source][place]) for source in node.inputs)}."


def _first(mask: np.ndarray) -> Place:
    return tuple(map(int, np.unravel_index(np.argmax(mask), np.shape(mask))))


def _has_nan(array: np.ndarray) -> bool:
    return is_float(array.dtype) and bool(np.isnan(array).any())


def cut_out(
    outputs: Sequence[Tensor], inputs: Values, lengths: Lengths
) -> tuple[list[Tensor], dict[Tensor, np.ndarray]]:
    """The graph of `outputs` as far down as `inputs`, and the values of its leaves, in the order of `inputs`.

    It has the `lengths` of this moment, among which are the positions of the loops that are running.
    """
    stand_ins = {x: placeholder(x.axes, x.dtype) for x in inputs if not isinstance(x.op, Leaf)}
    roots = replace_nodes(outputs, stand_ins)
    roots = rewrite(roots, lambda node, _: node.inputs[0] if isinstance(node.op, Handover | Within) else None)[0]
    leaves = [stand_ins.get(x, x) for x in inputs]
    bound = with_lengths(in_order([*leaves, *roots]), partial(value_of, values=lengths))
    return [bound[x] for x in roots], {bound[x]: array for x, array in zip(leaves, inputs.values())}


def described(node: Tensor) -> str:
    return node.origin.describe(node.op.label)


def position(node: Tensor, place: Sequence[int | np.integer]) -> str:
    return f"({', '.join(f'{name}={at}' for name, at in zip(node.axes.names, place))})"
