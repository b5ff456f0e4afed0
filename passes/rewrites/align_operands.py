"""Tensor cores are fed boxes of plain arrays, 16 bytes at a time. A large product reads any other operand from a copy.

Those are channels that are not whole vectors, and images that are only a view, as after upsampling or a pixel shuffle.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from axfuse.graph.axes import numbered
from axfuse.graph.index import Index, Var, counters
from axfuse.graph.lengths import ceil_div
from axfuse.graph.tensor import Tensor, sizes, typical_count, with_inputs
from axfuse.passes.analysis.access import Access, contiguous, reindex
from axfuse.passes.analysis.inverse import divisions, typical_extent, variables
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.context import Context
from axfuse.passes.rewrites.thin_contractions import rewrite_contractions
from axfuse.passes.tiling.choice import uses_tensor_cores

_WORTH_A_LAUNCH = 2**21  # multiply-adds on each unit
_WORTH_BOXES = 2**26  # the same, where the channels could be read as vectors anyway
_WORTH_A_COPY = 256  # multiply-adds with each element


def align_operands(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    def rule(node: Tensor, _: Tensor) -> Tensor | None:
        nest = LoopNest(node)
        launches = 4 if nest.op.filter_gradient else 1  # both sides are copied, and the result is cut and summed apart
        if not uses_tensor_cores(nest, context) or nest.work < launches * _WORTH_A_LAUNCH * context.target.units:
            return None
        if nest.size(nest.batch) > 1 or (nest.op.sums_right and not nest.op.filter_gradient):
            return None
        nest = LoopNest(_with_stored_image(nest, context.target.units))
        return _padded(nest, wider) if (wider := _wider_loops(nest)) else nest.node

    return rewrite_contractions(roots, rule) if context.target.tensor_cores else (roots, 0)


def _with_stored_image(nest: LoopNest, units: int) -> Tensor:
    """Each padded window's position becomes an axis of the copy."""
    side = 1 - nest.op.weight
    read, own = nest.operand(side), nest.at((nest.op.left, nest.op.right)[side])
    windows = [guard for guard in read.guards if all(isinstance(x, Var) for x, _ in guard.position.terms)]
    if not windows or not any(divisions(read.index)):
        return nest.node
    places = {Var(f"place{number}", guard.length): guard.position for number, guard in enumerate(windows)}
    image = Access(read.base, read.index, tuple(guard for guard in read.guards if guard not in windows))
    for place, position in places.items():
        if not (steps := [(loop, step) for loop, step in position.terms if step in (1, -1)]):
            return nest.node
        loop, step = steps[0]
        image = image.substitute({loop: loop + (place - position) * step})
    rest = [loop for loop in variables(own) if loop in image.variables]
    outer = [loop for loop in rest if (loop in nest.at(nest.summed)) == nest.op.filter_gradient]
    loops = [*outer, *places, *(loop for loop in rest if loop not in outer)]
    slides = any(not position.variables.isdisjoint(rest) for position in places.values())
    least = _WORTH_BOXES * units if set(rest) <= set(read.index) else 0
    if slides or nest.work < max(_WORTH_A_COPY * typical_extent(loops), least):
        return nest.node
    stored = Access(contiguous(image.as_node(loops)), tuple(places.get(loop, loop) for loop in loops))
    inputs = list(nest.node.inputs)
    inputs[side] = stored.as_node(own)
    return with_inputs(nest.node, inputs)


def _wider_loops(nest: LoopNest) -> dict[Index, Var]:
    """The sum's channels, or the channels and the filters of a filter's gradient, where they are not whole vectors."""
    op, width = nest.op, 16 // nest.node.inputs[0].dtype.itemsize
    reads = [nest.operand(0), nest.operand(1)]
    wider: dict[Index, Var] = {}
    for side in (nest.rows, nest.columns) if op.filter_gradient else (nest.summed,):
        own = variables(nest.at(side))
        plain = [loop for loop in own if all(_is_plain(read, loop) for read in reads)]
        if len(plain) == 1 and isinstance(length := plain[0].size, int) and length % width:
            wider[plain[0]] = Var(f"wide_{plain[0].name}", ceil_div(length, width) * width)
    copied = [read for read in reads if not read.variables.isdisjoint(wider)]
    return wider if all(nest.work >= _WORTH_A_COPY * typical_count(read.base) for read in copied) else {}


def _is_plain(read: Access, loop: Var) -> bool:
    """Whether `loop` runs along one whole axis, if it matters at all."""
    forms = [form for form in (*read.index, *(guard.position for guard in read.guards)) if loop in form.variables]
    return not forms or (
        forms == [loop] and loop in read.index and sizes(read.base)[read.index.index(loop)] == loop.size
    )


def _padded(nest: LoopNest, wider: dict[Index, Var]) -> Tensor:
    def widened(loops: Iterable[int]) -> list[Index]:
        return [wider.get(loop, loop) for loop in nest.at(loops)]

    op, node, kept = nest.op, nest.node, nest.loops[: nest.rank]
    operands = [_from_copy(nest.operand(n), wider).as_node(widened(own)) for n, own in enumerate((op.left, op.right))]
    if not op.filter_gradient:
        return with_inputs(node, [*operands, *node.inputs[2:]])
    axes = numbered(wider[loop].size if loop in wider else length for loop, length in zip(kept, sizes(node)))
    product = Tensor(replace(op, sums_right=False, biased=False), operands, axes, node.dtype)
    return nest.with_bias(Access(product, kept).as_node(kept, node.axes))


def _from_copy(read: Access, wider: dict[Index, Var]) -> Access:
    """The padded axis lies innermost. Zeros meet only zeros, or give results that are cut off."""
    padded = [axis for axis, form in enumerate(read.index) if form in wider]
    if not padded:
        return read
    order = sorted(range(len(read.index)), key=padded.__contains__)
    axes = numbered(wider[read.index[n]].size if n in padded else sizes(read.base)[n] for n in order)
    at = counters(axes.extents)
    copy = contiguous(reindex(read.base, axes, [at[order.index(axis)] for axis in range(len(order))]))
    return Access(copy, tuple(wider.get(read.index[axis], read.index[axis]) for axis in order), read.guards)
