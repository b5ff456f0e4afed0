"""A gradient for each sample, from one backward pass.

The ordinary backward graph is built first, and then followed from its seed. While the samples stay apart along an axis
of a node, that node already holds each sample's own value, and is kept. An op that sums or mixes along that axis is
built again with a further axis for the samples, and so is every op after it. In most networks that is only the last
product before each weight.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from axfuse.graph.axes import Axes, Axis
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.index import counters
from axfuse.graph.lengths import Size
from axfuse.graph.origin import inheriting
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.accumulation import Accumulate
from axfuse.graph.primitives.contraction import Contract, dot
from axfuse.graph.primitives.elementwise import where
from axfuse.graph.primitives.gradient import StopGradient, backpropagate, seed
from axfuse.graph.primitives.indexing import Gather, Scatter, scatter_with, take
from axfuse.graph.primitives.joining import Concat, stack
from axfuse.graph.primitives.leaves import Fill, iota, ones_like
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map, applies
from axfuse.graph.primitives.views import Fold, IndexMap, View, align, order, positions, view, view_by_name
from axfuse.graph.tensor import Tensor
from axfuse.graph.walk import in_order

# The axis of the samples. It comes last, so that the other axes keep their counters.
_SAMPLE = "each sample"

# The scalar ops that are linear, each with the sets of operands in which it is.
_LINEAR_IN = {
    scalar.ADD: [{0, 1}],
    scalar.SUBTRACT: [{0, 1}],
    scalar.MULTIPLY: [{0}, {1}],
    scalar.DIVIDE: [{0}],
    scalar.NEGATIVE: [{0}],
    scalar.CAST: [{0}],
    scalar.KEEP: [{1}],
    scalar.WHERE: [{1, 2}],
}

Loops = Sequence[Hashable]  # a label for each axis; axes with one label run together


class _NoRule(Exception):
    """An op that cannot be given an axis for the samples."""


class _Signature(NamedTuple):
    inputs: Sequence[Loops]
    result: Loops


def per_sample_gradients(losses: Tensor, targets: Sequence[Tensor], upstream: Tensor | None, per: str) -> list[Tensor]:
    """For each target, the gradient of each position of `losses` on `per`. That axis comes first if it is new."""
    if not isinstance(per, str):
        raise AxisError(f'per names one axis, as in per="N", but got {per!r}.')
    samples = losses.axes[losses.axes.position(per, "take a gradient for each position of")]
    if upstream is None and len(losses.axes) > 1:
        others = losses.axes.without(per).names
        raise AxisError(f'cannot differentiate {losses.axes} per "{per}": reduce {others} first, or give upstream=.')
    weights = seed(losses, ones_like(losses) if upstream is None else upstream)
    start = view_by_name(weights, weights.axes, {})  # a node of its own, which only the backward pass reads
    totals = backpropagate({losses: start}, targets)
    try:
        follower = _Follower(start, losses.axes.position(per), samples.extent)
        follower.follow(in_order(totals, known=in_order([losses, start])))
        return [follower.result(total, per) for total in totals]
    except _NoRule as reason:
        if not samples.length:
            raise Error(f'a gradient per "{per}" through {reason} needs a known length from 1 up on "{per}".') from None
    one_at_a_time = [
        backpropagate({losses: where(iota([samples], per) == number, weights, 0)}, targets)
        for number in range(samples.length)
    ]
    return [_named(stack(parts, _SAMPLE), per) for parts in zip(*one_at_a_time)]


class _Follower:
    """Knows, for each node that reads the seed, where each sample's value of it is."""

    def __init__(self, start: Tensor, place: int, count: Size) -> None:
        self.samples = Axis(_SAMPLE, count)
        self.apart = {start: place}  # the axis along which sample n has only position n, and zeros elsewhere
        self.widened: dict[Tensor, Tensor] = {}  # the node with the further axis

    def follow(self, nodes: Sequence[Tensor]) -> None:
        for node in nodes:
            sources = node.inputs[:1] if node.op.transparent or applies(node, scalar.AFTER) else node.inputs
            if any(map(self._varies, sources)):
                with inheriting(node.origin):
                    self._visit(node)

    def result(self, total: Tensor, per: str) -> Tensor:
        if per in total.axes and self.apart.get(total) == total.axes.position(per):
            return total
        return _named(self._with_samples(total), per)

    def _varies(self, node: Tensor) -> bool:
        return node in self.apart or node in self.widened

    def _visit(self, node: Tensor) -> None:
        signature = _signature(node)
        loop = self._samples_loop(node, signature)
        if loop is None:
            self.widened[node] = self._rebuilt(node, signature)
        elif loop in signature.result:
            self.apart[node] = signature.result.index(loop)
        elif isinstance(node.op, (View, Gather, Concat, Accumulate)):  # these move the samples, and do not sum them
            self.widened[node] = self._rebuilt(node, signature)
        else:
            self.widened[node] = self._unsummed(node, signature, loop)

    def _samples_loop(self, node: Tensor, signature: _Signature) -> Hashable | None:
        """The one loop along which the inputs keep the samples apart, if the op is linear in those inputs."""
        varying = {number for number, source in enumerate(node.inputs) if self._varies(source)}
        if any(node.inputs[number] in self.widened for number in varying) or not _is_linear(node, varying):
            return None
        loops = {signature.inputs[number][self.apart[node.inputs[number]]] for number in varying}
        return loops.pop() if len(loops) == 1 else None

    def _with_samples(self, node: Tensor) -> Tensor:
        """Each sample's value of any node, along a further axis."""
        if node in self.widened:
            return self.widened[node]
        axes = Axes([*node.axes, self.samples])
        repeated = align(node, axes, "repeat")
        if node not in self.apart:
            return repeated
        return where(iota(axes, _SAMPLE) == iota(axes, axes[self.apart[node]].name), repeated, 0)

    def _rebuilt(self, node: Tensor, signature: _Signature) -> Tensor:
        """The op, on inputs that have the further axis."""
        op, axes = node.op, Axes([*node.axes, self.samples])
        if isinstance(op, (Contract, Gather, Scatter)):
            operands = [self._with_samples(each) if self._varies(each) else each for each in node.inputs]
            return self._by_name(node, operands, signature, _SAMPLE)
        if isinstance(op, (View, Fold)):
            counted = axes if isinstance(op, View) else Axes([*node.inputs[0].axes, self.samples])
            op = replace(op, index=(*op.index, positions(counted)[_SAMPLE]))
        return Tensor(op, map(self._with_samples, node.inputs), axes, node.dtype)

    def _unsummed(self, node: Tensor, signature: _Signature, loop: Hashable) -> Tensor:
        """The op without its sum along `loop`, which becomes the further axis."""
        op, axes, source = node.op, Axes([*node.axes, self.samples]), node.inputs[0]
        if isinstance(op, Fold):
            own = counters(source.axes.extents)[self.apart[source]]
            return Tensor(replace(op, index=(*op.index, own)), [source], axes, node.dtype)
        if isinstance(op, Reduce):
            name = source.axes[self.apart[source]].name
            rest = tuple(place for place in op.over if place != self.apart[source])
            kept = source.axes.without([source.axes[place].name for place in rest])
            total = Tensor(replace(op, over=rest), [source], kept, node.dtype) if rest else source
            return view(order(total, [*kept.without(name).names, name]), axes, counters(axes.extents))
        return self._by_name(node, node.inputs, signature, loop)

    def _by_name(self, node: Tensor, operands: Sequence[Tensor], signature: _Signature, samples: Hashable) -> Tensor:
        """The op through its public function, for which the loop `samples` is one more batch axis."""

        def names(loops: Loops) -> list[str]:
            return [_SAMPLE if loop == samples else str(loop) for loop in loops]

        first, second, *others = (
            operand.rename(dict(zip(operand.axes.names, names(loops))))
            for operand, loops in zip(operands, signature.inputs)
        )
        if isinstance(node.op, Contract):
            summed = [name for name in names(node.op.left) if name not in (*names(signature.result), _SAMPLE)]
            result = dot(first, second, summed)
        elif isinstance(node.op, Scatter):
            base = align(first, Axes([*first.axes.without(_SAMPLE), self.samples]), "repeat")
            result = scatter_with(node.op.combine, base, second, others[0], "rows")
        else:
            result = take(first, second, "rows")
        axes = Axes([*node.axes, self.samples])
        return view(order(result, [*names(signature.result), _SAMPLE]), axes, counters(axes.extents))


def _signature(node: Tensor) -> _Signature:
    op, own = node.op, list(range(len(node.axes)))
    if isinstance(op, (Map, StopGradient)):
        return _Signature([own] * len(node.inputs), own)
    if isinstance(op, Contract):
        return _Signature([op.left, op.right], own)
    if isinstance(op, Reduce):
        loops = range(len(node.inputs[0].axes))
        return _Signature([loops], [loop for loop in loops if loop not in op.over])
    if isinstance(op, Concat | Accumulate):
        return _Signature([["part" if loop == op.axis else loop for loop in own]] * len(node.inputs), own)
    if isinstance(op, View):
        return _Signature([_mapped_loops(op, node.inputs[0].axes, node.axes)], own)
    if isinstance(op, Fold):
        source = node.inputs[0].axes
        return _Signature([range(len(source))], _mapped_loops(op, node.axes, source))
    if isinstance(op, (Gather, Scatter)):
        table, indices = node.inputs[:2]
        picks = list(range(len(indices.axes)))
        features = [f"feature {number}" for number in range(len(table.axes) - op.batch - 1)]
        rows, picked = [*picks[: op.batch], "rows", *features], [*picks, *features]
        return _Signature([rows, picks], picked) if isinstance(op, Gather) else _Signature([rows, picks, picked], rows)
    raise _NoRule(f"{op.label} at {node.origin}")


def _mapped_loops(op: IndexMap, indexed: Axes, counted: Axes) -> Loops:
    """For each indexed axis, the place of the counted axis that it simply follows, or else a label of its own."""
    places = {counter: place for place, counter in enumerate(counters(counted.extents))}
    equal = [{each.left, each.right} for each in op.requirements if not each.at_least]
    loops: list[Hashable] = []
    for axis, index in zip(indexed, op.index):
        lengths = {axis.extent, counted[places[index]].extent} if index in places else set()
        loops.append(places[index] if len(lengths) == 1 or lengths in equal else f"mapped {axis.name}")
    return loops


def _is_linear(node: Tensor, varying: set[int]) -> bool:
    """Whether the op is linear in the inputs at `varying`, so that it keeps the other samples' zeros."""
    op = node.op
    zeros = {number for number, source in enumerate(node.inputs) if _is_zero(source)}
    if isinstance(op, Map):
        linear_in = _LINEAR_IN.get(op.scalar, [])
    elif isinstance(op, Contract):
        linear_in = [{0}, {1}]
    elif isinstance(op, Scatter):
        linear_in = [{0, 2}] if op.adds else []  # one sample's zeros would overwrite another's values
    elif isinstance(op, Concat):
        linear_in = [set(range(len(node.inputs)))]
    elif (isinstance(op, Reduce | Accumulate) and op.combine is not scalar.ADD) or (isinstance(op, View) and op.fill):
        linear_in = []
    else:
        linear_in = [{0}]
    return any(varying <= operands <= varying | zeros for operands in linear_in)


def _is_zero(node: Tensor) -> bool:
    return isinstance(node.op, Fill) and node.op.value == 0


def _named(gradients: Tensor, per: str) -> Tensor:
    """The axis of the samples as `per`. Where the target has that axis too, each loss takes its own position."""
    own = gradients.axes.without(_SAMPLE)
    if per not in own:
        return order(gradients, [_SAMPLE, *own.names]).rename({_SAMPLE: per})
    gradients = align(gradients, gradients.axes.resized({_SAMPLE: own[per].extent}), "take a gradient per sample of")
    return view_by_name(gradients, own, {_SAMPLE: positions(own)[per]})
