"""Lay every value out as `Layouts` chose, and copy only where a contraction needs an order that cannot be had.

Afterwards each node's axes are in memory order, so that every buffer is simply row-major.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache

from axfuse.graph.axes import Axes, numbered
from axfuse.graph.index import Guard, Index, Var, assign, counter, counters, flatten, unflatten
from axfuse.graph.lengths import ceil_div, product, typical
from axfuse.graph.primitives.accumulation import Accumulate
from axfuse.graph.primitives.contraction import BiasGradient, Contract
from axfuse.graph.primitives.indexing import Gather, Scatter
from axfuse.graph.primitives.joining import Concat
from axfuse.graph.primitives.leaves import Fill, Iota
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor, is_open, sizes, typical_count, with_inputs
from axfuse.graph.walk import in_order, rewrite
from axfuse.passes.analysis.access import Access, Contiguous, access, contiguous, covering, own_loops, permute, reindex
from axfuse.passes.analysis.inverse import typical_extent, variables
from axfuse.passes.analysis.loop_nest import LoopNest, renumber, swap_operands
from axfuse.passes.context import Context
from axfuse.passes.layout.layouts import WORTH_A_COPY, Layouts, Order, Roles, mask_lanes, masks_of, spacing
from axfuse.passes.lowered.attention import Attention
from axfuse.passes.lowered.attention_gradient import AttentionGradient
from axfuse.passes.lowered.transform import Transform
from axfuse.passes.rewrites.sparse_updates import ScatterInPlace
from axfuse.passes.tiling.choice import CpuTile, TensorTile, Tile, choose_tile

_MOST_COPIED_ONCE = 2**22  # elements of a fixed value, whose copy costs only memory


def insert_contiguous(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    arranger = _Arranger(roots, context)
    return rewrite(roots, arranger.rule)[0], len(arranger.copies)


class _Arranger:
    def __init__(self, roots: list[Tensor], context: Context) -> None:
        nodes = in_order(roots)
        self.context = context
        self.fixed, self._decoded = context.fixed_and_decoded(nodes)
        self.layouts = Layouts(nodes, roots, self.fixed, self._decoded, context)
        self._stored_first = {x for node in nodes if isinstance(node.op, ScatterInPlace) for x in node.inputs}
        self.copies: dict[Hashable, Tensor] = {}
        self.rebuilt: dict[Tensor, Tensor] = {}

    def rule(self, node: Tensor, original: Tensor) -> Tensor:
        self.rebuilt[original] = self._arranged(node, original)
        return self.rebuilt[original]

    def _arranged(self, node: Tensor, original: Tensor) -> Tensor:
        op, order = node.op, self.layouts.orders[original]
        if original in self._decoded:
            return node
        if isinstance(op, BiasGradient):
            return self._bias_gradient(node, original)
        if isinstance(op, Contiguous):
            ordered = permute(node.inputs[0], range(len(order)))
            return (
                self._copy(ordered, op.purpose)
                if isinstance(ordered.op, View) or original in self._stored_first
                else ordered
            )
        if isinstance(op, Contract):
            stored = self._contraction(original, node.inputs[2:], order)
        elif isinstance(op, Reduce):
            stored = _ordered_reduce(node, op, order, self.layouts.operand_orders[original])
        elif isinstance(op, (Map, Concat, Accumulate)):
            op = op if isinstance(op, Map) else replace(op, axis=order.index(op.axis))
            operands = [
                permute(x, order) if was in self._decoded else self._streaming(permute(x, order), was)
                for x, was in zip(node.inputs, original.inputs)
            ]
            stored = Tensor(op, operands, _taken(node.axes, order), node.dtype)
        elif isinstance(op, Gather | Scatter) and order != tuple(sorted(order)):
            stored = _ordered_lookup(node, op, order)
        elif isinstance(op, Attention | AttentionGradient):
            masks = list(map(self._along_lanes, masks_of(node), masks_of(original)))
            return with_inputs(node, [*node.inputs[: len(node.inputs) - len(masks)], *masks])
        else:
            return node
        return permute(stored, _undo(order))

    def _contraction(self, original: Tensor, bias: tuple[Tensor, ...], order: Order) -> Tensor:
        roles = self.layouts.roles[original]
        nest = LoopNest(swap_operands(original) if roles.swap else original)
        tile = choose_tile(nest, self.context)
        left, right = nest.operand(0), nest.operand(1)
        moved = [Access(self.rebuilt[read.base], read.index, read.guards) for read in (left, right)]
        if roles.padded or roles.left != self.layouts.orders[left.base]:
            moved[0] = self._reordered(moved[0], roles.left, roles.padded)
        loops = [*order, *roles.summed]
        if isinstance(tile, TensorTile) and self._is_scattered(nest, left, roles):
            own = nest.at(loop for loop in loops if loop in nest.op.left)
            moved[0] = Access(self._copy(moved[0].as_node(own)), own)
        if packed := self._should_pack(original, nest, right, tile):
            moved[1] = self._packed(moved[1], nest, loops, tile)
        operands = [read.as_node(nest.at(own)) for read, own in zip(moved, (nest.op.left, nest.op.right))]
        op = renumber(nest.op, loops, tile=tile, packed=packed, signature=nest.signature)
        return Tensor(op, [*operands, *(permute(x, order) for x in bias)], _taken(original.axes, order), original.dtype)

    def _is_scattered(self, nest: LoopNest, left: Access, roles: Roles) -> bool:
        """Whether tensor cores would gather it element by element, as after flattening or shuffling channels."""
        repeats = typical_count(nest.node.inputs[0]) > typical_count(left.base)
        if repeats or left.guards or left.base in self._decoded or nest.op.filter_gradient or nest.work < WORTH_A_COPY:
            return False
        offset = self.layouts.offset(left, roles.left)
        return all(_first_step(offset, loop) != 1 for loop in variables(nest.at([*nest.rows, *roles.summed])))

    def _bias_gradient(self, node: Tensor, original: Tensor) -> Tensor:
        before, contraction = LoopNest(original.inputs[0]), access(node.inputs[0]).base
        kept = sorted(loop for loop in before.op.right if loop < before.rank)
        order = tuple(kept.index(loop) for loop in self.layouts.orders[before.node] if loop in kept)
        stored = Tensor(node.op, [contraction, contraction.inputs[1]], _taken(node.axes, order), node.dtype)
        return permute(stored, _undo(order))

    def _copy(self, x: Tensor, purpose: str = "") -> Tensor:
        read = access(x)
        key = (read.base, read.index, read.guards, sizes(x), purpose)
        return self.copies.setdefault(key, contiguous(x, purpose))

    def _along_lanes(self, mask: Tensor, original: Tensor) -> Tensor:
        lanes = mask_lanes(mask, self.context.target)
        order = (*(axis for axis in range(len(mask.axes)) if axis != lanes), lanes)
        turned = permute(mask, order)
        return mask if (copy := self._streaming(turned, original)) is turned else permute(copy, _undo(order))

    def _streaming(self, x: Tensor, original: Tensor) -> Tensor:
        """`x`, from a reordered copy if it reads a value against the grain that is fixed, or that it repeats.

        A depthwise filter does, and so do a table of rotary angles and a flattened image that meets a matrix. On a
        CPU, a value that repeats only along a short last axis, as a group's mean does, is spread over it, so that
        vectors can span the groups.
        """
        if typical_count(x) < max(WORTH_A_COPY // 64, 2):
            return x
        read = access(x)
        is_free = access(original).base in self.fixed and typical_count(read.base) <= _MOST_COPIED_ONCE
        repeats = 4 if self.context.target.has.caches else 32
        if is_free or isinstance(read.base.op, Gather):  # a lookup that is repeated would be stored anyway
            repeats = 1 if is_free else 2
        if (
            typical_count(x) < repeats * typical_count(read.base)
            or read.guards
            or isinstance(read.base.op, Fill | Iota)
        ):
            return x
        loops = variables(own_loops(x))
        used = [loop for loop in loops if loop in read.variables]
        offset = flatten(read.index, sizes(read.base))
        against = loops[-1] in used and _first_step(offset, loops[-1]) > 1
        copied = typical_extent(used)
        short = loops[-1].typical < 64 and loops[-1].size % 16 and self.context.target.has.caches
        if short and tuple(used[-1:]) == loops[-2:-1] and 32 * copied * loops[-1].typical <= typical_count(x):
            used.append(loops[-1])
        elif not against or copied > typical_count(read.base):
            return x
        return Access(self._copy(read.as_node(used)), tuple(used)).as_node(own_loops(x), x.axes)

    def _reordered(self, read: Access, order: Order, padded: bool) -> Access:
        """`read` from a copy of its base in `order`. With `padded`, the copy also covers what lay out of bounds."""
        base = read.base
        spans = [covering(form, n) if padded else (0, n) for form, n in zip(read.index, sizes(base))]
        starts, lengths = [start for start, _ in spans], dict(zip(base.axes.names, (n for _, n in spans)))
        axes = _taken(base.axes.resized(lengths), order)
        at = counters(axes.extents)
        copy = self._copy(reindex(base, axes, [at[order.index(axis)] + starts[axis] for axis in range(len(order))]))
        bounds = set(map(Guard, read.index, sizes(base))) if padded else set()
        guards = tuple(guard for guard in read.guards if guard not in bounds)
        return Access(copy, tuple(read.index[axis] - starts[axis] for axis in order), guards)

    def _should_pack(self, original: Tensor, nest: LoopNest, right: Access, tile: Tile) -> bool:
        """Fixed weights are packed, once. Others are if many tiles would each gather them from a poor order."""
        if right.base in self._decoded:
            return False
        if nest.op.sums_right or typical_count(nest.node.inputs[1]) > 4 * typical_count(right.base):
            return False
        if right.base in self.fixed and original not in self.fixed:
            return not is_open(nest.node.inputs[1])  # or else it would be packed in every call
        if right.base in self.layouts.filters and right.guards:
            return True  # a kernel that skips a stride's empty taps stores narrow vectors unless the terms lie together
        if isinstance(tile, CpuTile) and isinstance(right.base.op, Transform) and not nest.op.filter_gradient:
            return nest.extent(nest.columns) % tile.columns == 0  # the transform then writes the panels itself
        offset, rows = self.layouts.offset(right), nest.size(nest.rows)
        along = nest.columns if isinstance(tile, CpuTile) else [*nest.columns, self.layouts.roles[original].summed[-1]]
        if isinstance(tile, TensorTile) and right.base.dtype.itemsize == 4 and not self._may_turn(original, nest):
            along = along[-1:]  # TF32 operands lie along the sum
        if any(spacing(offset, nest.loops[loop]) == 1 and nest.size([loop]) >= 4 for loop in along):
            return False
        reread = rows > 2 * (tile.block_rows if isinstance(tile, CpuTile) else tile.rows)
        return reread and not nest.op.filter_gradient and nest.work >= WORTH_A_COPY

    def _may_turn(self, original: Tensor, nest: LoopNest) -> bool:
        """Whether bulk copies can probably read both operands of a plain product, the left one along the sum."""
        left, roles = nest.operand(0), self.layouts.roles[original]
        plain = len(nest.summed) == len(nest.columns) == 1 and not left.guards and not nest.operand(1).guards
        aligned = all(isinstance(n, int) and n % 4 == 0 for n in map(nest.extent, (nest.summed, nest.columns)))
        along_sum = spacing(self.layouts.offset(left, roles.left), nest.loops[roles.summed[-1]]) == 1
        return self.context.target.tensor_cores == "bulk" and plain and aligned and along_sum

    def _packed(self, read: Access, nest: LoopNest, order: list[int], tile: Tile) -> Access:
        """`read` from a copy in the order in which the kernel wants it, with zeros up to a whole vector.

        That is a panel of columns at a time, or for tensor cores each column's terms together.
        """
        kinds = (nest.batch, nest.columns, nest.summed)
        batch, columns, summed = (nest.at(loop for loop in order if loop in kind) for kind in kinds)
        by_terms = isinstance(tile, TensorTile)
        joined, width = (variables(summed), 8) if by_terms else (variables(columns), tile.columns)
        lengths = [loop.size for loop in joined]
        steps, flat = ceil_div(product(lengths), width), flatten(joined, lengths)
        if by_terms:
            position = counter("term", steps * width)
            loops, index = [*batch, *columns, position], (*batch, *columns, flat)
        else:
            panel, lane = counter("panel", steps), counter("lane", width)
            position = panel * width + lane
            loops, index = [*batch, panel, *summed, lane], (*batch, flat // width, *summed, flat % width)
        source = read.substitute(assign(joined, unflatten(position, lengths)))
        source = replace(source, guards=(*source.guards, Guard(position, product(lengths))))
        # Masks that hold for every column stay visible, so that the kernel can skip those terms.
        guards = tuple(guard for guard in read.guards if guard.position.variables.isdisjoint(columns))
        return Access(self._copy(source.as_node(loops)), index, guards)


def _ordered_reduce(node: Tensor, op: Reduce, order: Order, operand_order: Order) -> Tensor:
    kept = [axis for axis in range(len(operand_order)) if axis not in op.over]
    in_result_order = (kept[axis] for axis in order)
    operand_order = tuple(axis if axis in op.over else next(in_result_order) for axis in operand_order)
    over = tuple(place for place, axis in enumerate(operand_order) if axis in op.over)
    operand = permute(node.inputs[0], operand_order)
    return Tensor(replace(op, over=over), [operand], _taken(node.axes, order), node.dtype)


def _ordered_lookup(node: Tensor, op: Gather | Scatter, order: Order) -> Tensor:
    """The axes that lie outside the picks become batch axes, along which the indices repeat."""
    table, indices, *updates = node.inputs
    batch = order.index(op.batch)
    axes = _taken(node.axes, order)
    outer = numbered([*axes.extents[:batch], sizes(indices)[-1]])
    *at, pick = counters(outer.extents)
    inputs = [permute(table, order), reindex(indices, outer, [*at[: op.batch], pick])]
    return Tensor(replace(op, batch=batch), [*inputs, *(permute(x, order) for x in updates)], axes, node.dtype)


def _first_step(offset: Index, loop: Var) -> int:
    start: dict[Index, int] = dict.fromkeys(offset.variables, 0)
    return abs(typical(offset.substitute({**start, loop: 1}).constant - offset.substitute(start).constant))


def _taken(axes: Axes, order: Order) -> Axes:
    return axes if order == tuple(range(len(axes))) else Axes(axes[axis] for axis in order)


@lru_cache(maxsize=1024)
def _undo(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))
