"""Following a cut through each op.

A rank has a node in one of three forms: the whole value, a piece along one axis, or a partial sum. A reader that needs
another form gets it by a slice, an all-gather or an all-reduce.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from axfuse.graph.axes import Axes, Axis
from axfuse.graph.dtypes import carried, is_float
from axfuse.graph.errors import AxisError
from axfuse.graph.index import Guard, as_index, counters
from axfuse.graph.origin import inheriting
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.accumulation import Accumulate
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.indexing import Gather, Scatter
from axfuse.graph.primitives.joining import Concat
from axfuse.graph.primitives.leaves import Constant, Leaf, Placeholder, Variable, zeros_like
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map, applies
from axfuse.graph.primitives.sorting import Lowest, MergeRuns
from axfuse.graph.primitives.suppression import Suppress
from axfuse.graph.primitives.views import Fold, View, align, order, view
from axfuse.graph.tensor import Op, Tensor, count, typical_count, with_inputs, with_op
from axfuse.passes.sharding.collectives import AllGather, AllReduce, Collective, ReduceScatter
from axfuse.passes.sharding.splits import Partition, Split, local_map, split_of_source, split_of_view

PieceOfVariable = Callable[[Variable], Variable]


class _Loops(NamedTuple):
    """An op as an einsum: a loop's number for each axis, or None where an input's axis is needed whole."""

    result: Sequence[int | None]
    inputs: Sequence[Sequence[int | None]]


def _loops(node: Tensor) -> _Loops:
    op, own = node.op, range(len(node.axes))
    if isinstance(op, Map):
        return _Loops(own, [own] * len(node.inputs))
    if isinstance(op, Contract):
        return _Loops(own, [op.left, op.right])
    if isinstance(op, Reduce):
        every = range(len(node.inputs[0].axes))
        return _Loops([loop for loop in every if loop not in op.over], [every])
    if isinstance(op, Concat | Accumulate):
        return _Loops(own, [[None if loop == op.axis else loop for loop in own]] * len(node.inputs))
    if isinstance(op, MergeRuns | Lowest):
        return _Loops(own, [[*own[:-1], None]])
    if isinstance(op, Suppress):
        return _Loops(own, [[0, 1, None], *[[0, None]] * 4, [], []])
    assert isinstance(op, (Gather, Scatter)), op
    indexed = len(node.inputs[1].axes)
    picked = range(len((node if isinstance(op, Gather) else node.inputs[2]).axes))
    table = [*picked[: op.batch], None, *picked[indexed:]]
    if isinstance(op, Gather):
        return _Loops(picked, [table, picked[:indexed]])
    # Which overwrite is the last cannot be told from a piece of them.
    updates = [loop if op.adds or loop in table else None for loop in picked]
    return _Loops(table, [table, updates[:indexed], updates])


class Sharder:
    """A node may be in both `_wholes` and `_pieces`, if it takes no exchange to have either."""

    def __init__(
        self,
        partition: Partition,
        piece_of_variable: PieceOfVariable,
        uses: Counter[Tensor],
        enough: Mapping[Tensor, Split],
    ) -> None:
        """`enough` has the nodes of which no reader needs more than that piece."""
        self._enough = enough
        self._partition, self._rank = partition, partition.rank
        self._piece_of_variable, self._uses = piece_of_variable, uses
        self._wholes: dict[Tensor, Tensor] = {}
        self._pieces: dict[Tensor, tuple[Split, Tensor]] = {}
        self._partials: dict[Tensor, Tensor] = {}  # in the type that carries sums
        self._exchanged: dict[Tensor, Tensor] = {}
        self._depths: dict[Tensor, int] = {}
        self._serial = itertools.count()
        self.fed: dict[Tensor, Tensor] = {}  # the local placeholders

    def add(self, node: Tensor) -> None:
        self._depths[node] = 1 + max((self._depths[x] for x in node.inputs), default=0)
        self._add(node)

    def _add(self, node: Tensor) -> None:
        if isinstance(node.op, Placeholder):
            self._add_placeholder(node)
        elif not count(node):
            self._wholes[node] = zeros_like(node)
        elif isinstance(node.op, Leaf):
            self._add_stored(node)
        elif self._keeps_partial(node):
            parts = [self._partials[x] for x in node.inputs]
            casts = applies(node, scalar.CAST)
            self._partials[node] = parts[0] if casts else Tensor(node.op, parts, node.axes, parts[0].dtype)
        else:
            self._add_computed(node)

    def _add_computed(self, node: Tensor) -> None:
        for x in node.inputs:
            if x in self._partials and x in self._enough and x not in self._pieces:
                self._pieces[x] = self._enough[x], self._scattered_sum(x, self._enough[x])
        if not any(x in self._pieces for x in node.inputs):
            self._add_whole(node)
        elif isinstance(node.op, View):
            self._add_view(node, node.op)
        elif isinstance(node.op, Fold):
            self._add_fold(node, node.op)
        else:
            self._add_by_loops(node)

    def form(self, node: Tensor, split: Split | None) -> Tensor:
        """This rank's piece of `node` under `split`, or the whole value for None."""
        if node in self._pieces and self._pieces[node][0] == split:
            return self._pieces[node][1]
        with inheriting(node.origin):
            whole = self._whole(node)
            if split is None:
                return whole
            return view(whole, split.axes(node.axes, self._rank), split.positions(node.axes, self._rank))

    def _whole(self, node: Tensor) -> Tensor:
        if node in self._wholes:
            return self._wholes[node]
        if node not in self._exchanged:
            if node in self._partials:
                total = self._exchange(AllReduce(), self._partials[node], node)
                self._exchanged[node] = cast(total, node.dtype)
            else:
                self._exchanged[node] = self._gather(*self._pieces[node], node.axes, node)
        return self._exchanged[node]

    def _exchange(self, op: Collective, value: Tensor, node: Tensor) -> Tensor:
        exchanged = Tensor(op, [value], value.axes, value.dtype)
        return with_op(exchanged, turn=(self._depths[node], next(self._serial)))

    def _gather(self, split: Split, piece: Tensor, axes: Axes, node: Tensor) -> Tensor:
        outermost = Axes([axes[split.axis], *axes[: split.axis], *axes[split.axis + 1 :]])
        along, *index = counters(outermost.extents)
        index.insert(split.axis, along - split.cuts[self._rank])
        return order(self._exchange(AllGather(cuts=split.cuts), view(piece, outermost, index), node), axes.names)

    def _scattered_sum(self, node: Tensor, split: Split) -> Tensor:
        name = node.axes[split.axis].name
        outermost = order(self._partials[node], [name, *node.axes.without(name).names])
        total = order(self._exchange(ReduceScatter(cuts=split.cuts), outermost, node), node.axes.names)
        return cast(view(total, split.axes(node.axes, self._rank), split.positions(node.axes, self._rank)), node.dtype)

    def _local(self, node: Tensor, op: Op, inputs: Sequence[Tensor], split: Split) -> Tensor:
        return Tensor(op, inputs, split.axes(node.axes, self._rank), node.dtype)

    def _add_placeholder(self, node: Tensor) -> None:
        split = self._partition.by_name(node.axes)
        self.fed[node] = self._local(node, node.op, (), split) if split else node
        if not split or not count(node):
            self._wholes[node] = zeros_like(node) if split else node
        elif self._partition.held(node.axes):
            self._pieces[node] = split, self.fed[node]
        else:
            self._wholes[node] = self._gather(split, self.fed[node], node.axes, node)

    def _add_stored(self, node: Tensor) -> None:
        split = self._partition.of_variable(node)
        if split and isinstance(node, Variable):
            self._pieces[node] = split, self._piece_of_variable(node)
            return
        self._wholes[node] = node
        if split and isinstance(node.op, Constant):
            part = Constant(node.op.name, node.op.array[split.key(self._rank)].copy())
            self._pieces[node] = split, self._local(node, part, (), split)

    def _add_whole(self, node: Tensor) -> None:
        """A value that takes the axis's name is offered as a piece too, so that the work after it is shared."""
        self._wholes[node] = with_inputs(node, [self._whole(x) for x in node.inputs])
        if split := self._partition.held(node.axes):
            self._pieces[node] = split, self.form(node, split)

    def _keeps_partial(self, node: Tensor) -> bool:
        """Whether the all-reduce can wait until after `node`, so that a weight used many times needs only one."""
        op = node.op
        if not node.inputs or not all(x in self._partials and self._uses[x] == 1 for x in node.inputs):
            return False
        if isinstance(op, Fold) or (isinstance(op, View) and op.fill is None):
            return typical_count(node) <= typical_count(node.inputs[0])
        if applies(node, scalar.CAST):
            return is_float(node.dtype) and node.dtype == self._partials[node.inputs[0]].dtype
        return applies(node, scalar.ADD) and node.dtype != bool

    def _add_view(self, node: Tensor, op: View) -> None:
        (source,) = node.inputs
        source_split, piece = self._pieces[source]
        split = split_of_view(op, node.axes, source_split)
        if source in self._wholes:
            self._add_whole(node)
        elif split is None:
            raise self._refusal(node, source, "is windowed, sliced, padded, reversed or reshaped along it")
        if split:
            local = local_map(op, node.axes, split, source_split, self._rank)
            self._pieces[node] = split, self._local(node, local, [piece], split)

    def _add_fold(self, node: Tensor, op: Fold) -> None:
        (source,) = node.inputs
        source_split, piece = self._pieces[source]
        split = split_of_source(op, source.axes, source_split, node.axes)
        local = local_map(op, source.axes, source_split, split, self._rank)
        if split:
            self._pieces[node] = split, self._local(node, local, [piece], split)
        else:
            wide = carried(node.dtype)
            self._partials[node] = Tensor(local, [cast(piece, wide)], node.axes, wide)

    def _add_by_loops(self, node: Tensor) -> None:
        op, loops = node.op, _loops(node)
        chosen = self._loop_to_split(node, loops)
        if chosen is None or (isinstance(op, (Map, Concat)) and all(x in self._wholes for x in node.inputs)):
            self._add_whole(node)
        if chosen is None:
            return
        own, *splits = (
            Split(each.index(chosen.axis), chosen.cuts) if chosen.axis in each else None
            for each in (loops.result, *loops.inputs)
        )
        inputs = [self.form(x, split) for x, split in zip(node.inputs, splits)]
        if own:
            self._pieces[node] = own, self._local(node, op, inputs, own)
        elif isinstance(op, Reduce) and op.combine is not scalar.ADD:
            self._wholes[node] = self._combined(node, op, inputs[0])
        else:
            wide = carried(node.dtype)
            if isinstance(op, Scatter):
                base, indices, updates = inputs
                inputs = [cast(self._on_first_rank(base), wide), indices, cast(updates, wide)]
            self._partials[node] = Tensor(op, inputs, node.axes, wide)

    def _on_first_rank(self, x: Tensor) -> Tensor:
        """A whole value as a partial sum."""
        return view(x, x.axes, counters(x.axes.extents), guards=[Guard(as_index(self._rank), 1)])

    def _loop_to_split(self, node: Tensor, loops: _Loops) -> Split | None:
        """Operands may be cut along different loops, as queries and keys are. The others are then gathered."""
        offers = []
        for x, own in zip(node.inputs, loops.inputs):
            if x not in self._pieces:
                continue
            axis, cuts = self._pieces[x][0]
            if (loop := own[axis]) is not None:
                renamed = x.axes[axis].name != self._partition.name
                offers.append(((x in self._wholes, renamed, -typical_count(x)), Split(loop, cuts)))
            elif isinstance(node.op, Concat) and x not in self._wholes:
                raise self._refusal(node, x, "is concatenated along it")
        return min(offers)[1] if offers else None

    def _combined(self, node: Tensor, op: Reduce, piece: Tensor) -> Tensor:
        """A kernel combines the ranks' results, because MPI's maximum and minimum may lose a NaN."""
        ranks = self._partition.ranks
        axes = Axes([Axis(node.axes.fresh_name("rank"), ranks), *node.axes])
        split = Split(0, tuple(range(ranks + 1)))
        own = align(Tensor(op, [piece], node.axes, node.dtype), split.axes(axes, self._rank), "gather")
        return Tensor(Reduce(op.combine, (0,)), [self._gather(split, own, axes, node)], node.axes, node.dtype)

    def _refusal(self, node: Tensor, source: Tensor, reason: str) -> AxisError:
        name, found = self._partition.name, source.axes[self._pieces[source][0].axis].name
        alias = f', there called "{found}"' * (found != name)
        return AxisError(
            f'cannot shard "{name}"{alias}: {source.axes} {reason} by the op made at {node.origin}, so one rank would '
            "need another's elements. Shard another axis."
        )
