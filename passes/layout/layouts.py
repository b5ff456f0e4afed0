"""Choosing the order in which each value's axes lie in memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from axfuse.graph.dtypes import HALVES
from axfuse.graph.index import Index, Var, flatten
from axfuse.graph.lengths import Size, typical
from axfuse.graph.primitives.accumulation import Accumulate
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.indexing import Gather, Scatter
from axfuse.graph.primitives.joining import Concat
from axfuse.graph.primitives.leaves import Fill, Iota
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor, sizes, typical_count
from axfuse.passes.analysis.access import Access, Contiguous, Forms, access, own_loops
from axfuse.passes.analysis.inverse import variables
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.context import Context
from axfuse.passes.lowered.attention import Attention
from axfuse.passes.lowered.attention_gradient import AttentionGradient
from axfuse.passes.lowered.packed import PackedProduct
from axfuse.passes.lowered.transform import Transform
from axfuse.passes.lowered.winograd import Winograd
from axfuse.passes.rewrites.sparse_updates import ScatterOver
from axfuse.passes.target import Target
from axfuse.passes.tiling.choice import uses_tensor_cores

Order: TypeAlias = tuple[int, ...]  # axes, outermost first

# Below this many multiply-adds, a copy costs more to build and launch than a poor order does.
WORTH_A_COPY = 2**23
_LONG_LINE = 64  # elements


@dataclass(frozen=True)
class Roles:
    """What one contraction asks for."""

    swap: bool  # the operands change sides
    summed: Order  # its summed loops
    left: Order  # the axes of the left operand's buffer
    padded: bool  # that buffer holds its own padding


@lru_cache(maxsize=16384)
def spacing(offset: Index, loop: Index) -> float:
    """About how far apart the elements lie that `loop` visits; infinite if it visits only one."""
    return min((abs(typical(c)) for atom, c in offset.terms if loop in atom.variables), default=math.inf)


@lru_cache(maxsize=16384)
def _offset(index: Forms, extents: tuple[Size, ...], order: Order) -> Index:
    return flatten([index[axis] for axis in order], [extents[axis] for axis in order])


class Layouts:
    """Orders flow forward: a result follows its largest operand, and a contraction puts its columns innermost."""

    def __init__(
        self,
        nodes: Iterable[Tensor],
        roots: Iterable[Tensor],
        fixed: set[Tensor],
        decoded: set[Tensor],
        context: Context,
    ) -> None:
        self.context, self._fixed, self._decoded = context, fixed, decoded
        self.filters: set[Tensor] = set()  # those whose channels have been put innermost
        self.orders: dict[Tensor, Order] = {}
        self.operand_orders: dict[Tensor, Order] = {}  # of reductions
        self.roles: dict[Tensor, Roles] = {}
        self._pinned: set[Tensor] = set()  # values whose order a contraction counts on
        self._from_contraction: set[Tensor] = set()
        self._spread: set[Tensor] = set()  # values made from smaller ones alone, such as masks, whose order says little
        self._roots = set(roots)
        for node in nodes:
            self.orders[node] = self._order(node)

    def offset(self, read: Access, order: Order | None = None) -> Index:
        order = self.orders[read.base] if order is None else order
        return _offset(read.index, sizes(read.base), order)

    def _order(self, node: Tensor) -> Order:
        op, natural = node.op, tuple(range(len(node.axes)))
        if isinstance(op, Contract):
            self._from_contraction.add(node)
            return self._contraction(LoopNest(node))
        if isinstance(op, Reduce):
            order = self.operand_orders[node] = self._follow(node, node.inputs)
            kept = [axis for axis in range(len(order)) if axis not in op.over]
            return tuple(kept.index(axis) for axis in order if axis in kept)
        if node in self._decoded:
            return natural
        if isinstance(op, (Transform, PackedProduct, Winograd)):
            self._from_contraction.add(node)
        if isinstance(op, Gather | Scatter) and (source := self._resampled(node, op)) is not None:
            order = self._follow(node, [source])
            return (*range(op.batch), *(axis for axis in order if axis >= op.batch))
        if isinstance(op, Attention | AttentionGradient):
            self._order_masks(node)
        return self._follow(node, node.inputs) if isinstance(op, (Map, Concat, Accumulate)) else natural

    def _follow(self, node: Tensor, operands: Sequence[Tensor]) -> Order:
        """The order of the operand that matters most. Axes that it repeats along go by the next."""
        reads = [(access(x, through=_is_view), x) for x in operands]
        reads = [(read, x) for read, x in reads if not isinstance(read.base.op, (Fill, Iota))]
        reads.sort(
            key=lambda pair: (
                -min(typical_count(pair[0].base), typical_count(pair[1])),
                pair[0].base not in self._from_contraction,
                pair[0].base in self._spread,
            )
        )
        if reads and reads[0][0].base in self._from_contraction:
            self._from_contraction.add(node)
        axes = range(len(operands[0].axes))
        if all(read.base in self._spread or typical_count(read.base) < typical_count(node) for read, _ in reads):
            self._spread.add(node)
        if len(axes) < 2:
            return tuple(axes)
        if reads and reads[0][0].base is reads[0][1] and min(map(typical, sizes(reads[0][1]))) > 1:
            return self.orders[reads[0][1]]  # it has every axis, so the others have no say
        offsets = [(self.offset(read), own_loops(x)) for read, x in reads]
        return tuple(sorted(axes, key=lambda axis: [-spacing(offset, loops[axis]) for offset, loops in offsets]))

    def _resampled(self, node: Tensor, op: Gather | Scatter) -> Tensor | None:
        """What a lookup along one axis, as in resizing, has the order of. A table of weights says nothing."""
        if len(node.inputs[1].axes) != op.batch + 1 or isinstance(op, ScatterOver):
            return None
        if isinstance(op, Gather):
            return None if node.inputs[0] in self._fixed or node.inputs[0] in self._decoded else node.inputs[0]
        return node.inputs[2] if typical_count(node) <= typical_count(node.inputs[2]) else None

    def _order_masks(self, node: Tensor) -> None:
        """Any of the maps that a mask is made from may be the one that is stored, and so may a lookup's indices."""
        waiting = [(mask, mask_lanes(mask, self.context.target)) for mask in masks_of(node)]
        while waiting:
            x, lanes = waiting.pop()
            read, along = access(x, through=_is_view), own_loops(x)[lanes]
            if not along.terms or along not in read.index:
                continue
            base, innermost = read.base, read.index.index(along)
            if self._is_free(base):
                self.orders[base] = (*(axis for axis in self.orders[base] if axis != innermost), innermost)
                self._pinned.add(base)
                waiting += [(operand, innermost) for operand in base.inputs if isinstance(base.op, Map)]
            elif isinstance(base.op, Gather) and innermost < len(base.inputs[1].axes):
                waiting.append((base.inputs[1], innermost))

    def _contraction(self, nest: LoopNest) -> Order:
        swap = self._should_swap(nest)
        rows, columns = (nest.columns, nest.rows) if swap else (nest.rows, nest.columns)
        left, right = nest.operand(swap), nest.operand(not swap)
        order = self._left_order(nest, left, rows)
        self._order_filter(nest, right)
        offset, right_offset = self.offset(left, order), self.offset(right)

        def by_spacing(loops: Iterable[int], offset: Index) -> Order:
            return tuple(sorted(loops, key=lambda loop: -spacing(offset, nest.loops[loop])))

        summed = by_spacing(nest.summed, offset)
        if self.context.target.has.caches:  # its innermost loop steps a pointer, which a division would not let it
            summed = tuple(sorted(summed, key=lambda loop: offset.stride(nest.loops[loop]) is not None))
        self.roles[nest.node] = Roles(swap, summed, order, self._wants_padding(nest, left, rows, summed[-1]))
        # A phase hardly moves in the operand, but belongs just inside the loop whose steps it subdivides.
        outer = list(by_spacing([loop for loop in (*nest.batch, *rows) if not _is_phase(nest, left, loop)], offset))
        for phase in (loop for loop in nest.batch if _is_phase(nest, left, loop)):
            outer.insert(outer.index(phase - 1) + 1 if phase - 1 in outer else 0, phase)
        inner = by_spacing(columns, right_offset)
        if right.base in self._fixed and right.base not in self._decoded:  # packing them gives any order
            inner = tuple(sorted(inner, key=nest.op.channels.__contains__))
        return (*outer, *inner)

    def _should_swap(self, nest: LoopNest) -> bool:
        """The weights give the columns, except that a CPU runs its vectors along data that lies that way already."""
        left, right = (nest.operand(position).base in self._decoded for position in (0, 1))
        if (left or right) and not nest.op.sums_right:
            return not right
        if nest.op.filter_gradient and not nest.op.sums_right and uses_tensor_cores(nest, self.context):
            last, of_data = nest.rank - 1, nest.rows if nest.op.weight else nest.columns
            if last in of_data and nest.size([last]) >= _LONG_LINE:  # the gradient then lies as its weights do
                return nest.op.weight == 1
        if nest.op.sums_right or nest.op.filter_gradient or not self.context.target.has.caches:
            return nest.op.weight == 0
        data = nest.operand(1 - nest.op.weight)
        innermost = _innermost(data, self.orders[data.base])
        own = nest.at(nest.rows if nest.op.weight else nest.columns)
        lies_along = isinstance(innermost, Var) and innermost in own and innermost.size % 16 == 0
        return (lies_along and not self._is_free(data.base)) == bool(nest.op.weight)

    def _left_order(self, nest: LoopNest, left: Access, rows: Sequence[int]) -> Order:
        """Channels innermost. An order that is not free to choose changes only where that repays the copy."""
        order, free = self.orders[left.base], self._is_free(left.base)
        self._pinned.add(left.base)
        if self._repays_transposing(nest, left, rows):
            return tuple(sorted(order, key=lambda axis: left.index[axis] in nest.at(nest.summed)))
        if self.context.target.has.caches and isinstance(left.base.op, Attention) and not nest.op.filter_gradient:
            summed = variables(nest.at(nest.summed))  # its epilogue puts each row's heads together at no cost
            return tuple(sorted(order, key=lambda axis: not left.index[axis].variables.isdisjoint(summed)))
        channels = nest.at(rows if nest.op.filter_gradient else nest.summed)
        plain = [axis for axis in order if left.index[axis] in channels and left.index[axis].terms]
        innermost = _innermost(left, order)
        if not plain or innermost in channels or isinstance(left.base.op, Contiguous):
            return order
        channel = max(reversed(plain), key=lambda axis: typical(sizes(left.base)[axis]))
        wanted = (*(axis for axis in order if axis != channel), channel)
        serves = isinstance(innermost, Var) and innermost.typical >= 8
        if free and (not serves or left.guards):
            self.orders[left.base] = wanted
        elif serves or not self._is_worth_a_copy(nest, rows):
            return order
        return wanted

    def _order_filter(self, nest: LoopNest, right: Access) -> None:
        """A filter that each call converts gets its channels innermost, which suits a layer and its gradient alike."""
        base, order = right.base, self.orders[right.base]
        tiled = uses_tensor_cores(nest, self.context) and base.dtype in HALVES and not nest.op.filter_gradient
        if not tiled or base in self._fixed or not self._is_free(base):
            return
        taps = {loop for loop in variables(nest.at(nest.summed)) if loop.typical < 8}
        channels = [axis for axis in order if right.index[axis] in nest.at(nest.summed) and sizes(base)[axis] % 8 == 0]
        if channels and _innermost(right, order) in taps:
            self.orders[base] = (*(axis for axis in order if axis != channels[-1]), channels[-1])
            self._pinned.add(base)
            self.filters.add(base)

    def _repays_transposing(self, nest: LoopNest, left: Access, rows: Sequence[int]) -> bool:
        """A CPU packs rows that lie side by side again for each block of columns. With many, one copy is cheaper."""
        columns = nest.size(nest.rows) * nest.size(nest.columns) // nest.size(rows)
        if not self.context.target.has.caches or columns < 1000 or min(nest.size(nest.summed), nest.size(rows)) < 128:
            return False
        plain = all(not read.guards and set(read.index) <= set(nest.loops) for read in map(nest.operand, (0, 1)))
        return plain and _innermost(left, self.orders[left.base]) in variables(nest.at(rows))

    def _is_worth_a_copy(self, nest: LoopNest, rows: Sequence[int]) -> bool:
        """A CPU finds each element of the left operand once for a whole tile, so few columns save it nothing."""
        left_reads = nest.size([*nest.batch, *rows, *nest.summed])
        return max(nest.work, 256 * left_reads * self.context.target.has.caches) >= WORTH_A_COPY

    def _is_free(self, node: Tensor) -> bool:
        computed = isinstance(node.op, (Map, Reduce, Contract, Concat))
        return computed and node not in self._decoded and node not in self._pinned and node not in self._roots

    def _wants_padding(self, nest: LoopNest, left: Access, rows: Sequence[int], innermost: int) -> bool:
        """A CPU tests masks outside its innermost loop, so that loop must be long and free of them."""
        bounds = [guard for guard in left.guards if guard.position in left.index]
        if not self.context.target.has.caches or not bounds or not self._is_worth_a_copy(nest, rows):
            return False
        ranges = zip((form.typical_range for form in left.index), map(typical, sizes(left.base)))
        grown = math.prod(max(stop, n) - min(start, 0) for (start, stop), n in ranges)
        masked = any(nest.loops[innermost] in guard.position.variables for guard in bounds)
        return (masked or nest.size([innermost]) < 16) and grown <= 4 * typical_count(left.base)


def masks_of(attention: Tensor) -> Sequence[Tensor]:
    """What an attention or its gradient reads for each score."""
    return attention.inputs[3 if isinstance(attention.op, Attention) else 4 :]


def mask_lanes(mask: Tensor, target: Target) -> int:
    """The axis along which a kernel reads it: a CPU's vectors run along the queries, and a GPU's along the keys."""
    return len(mask.axes) - (1 if target.has.work_groups or len(mask.axes) < 2 else 2)


def _is_view(node: Tensor) -> bool:
    return isinstance(node.op, View)


def _innermost(read: Access, order: Order) -> Index | None:
    return next((read.index[axis] for axis in reversed(order) if typical(sizes(read.base)[axis]) > 1), None)


def _is_phase(nest: LoopNest, left: Access, loop: int) -> bool:
    return loop in nest.batch and not any(form.stride(nest.loops[loop]) for form in left.index)
