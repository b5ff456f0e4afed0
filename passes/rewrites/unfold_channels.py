"""A GPU cannot load vectors from an image with 3 channels. So one window's taps join the channels, in a padded copy.

That repeats the data by the window over the stride along one axis only, and leaves an ordinary wide convolution. The
copy holds the padding of the last axis, so that a whole window lies in one run.
"""

from __future__ import annotations

from dataclasses import replace

from axfuse.graph.axes import numbered
from axfuse.graph.index import Guard, Index, IndexLike, Var, counter
from axfuse.graph.lengths import Size, ceil_div
from axfuse.graph.primitives.contraction import contract
from axfuse.graph.tensor import Tensor, sizes, with_op
from axfuse.passes.analysis.access import Access, contiguous, covering
from axfuse.passes.analysis.inverse import variables
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.context import Context
from axfuse.passes.layout.layouts import WORTH_A_COPY
from axfuse.passes.rewrites.thin_contractions import rewrite_contractions

_WORTH_A_LAUNCH = 2**28  # multiply-adds


def unfold_channels(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    def rule(node: Tensor, _: Tensor) -> Tensor | None:
        nest = LoopNest(node)
        suits = nest.work >= (_WORTH_A_LAUNCH if nest.op.sums_right else WORTH_A_COPY) and nest.size(nest.batch) == 1
        return _unfolded(nest) if suits else None

    return rewrite_contractions(roots, rule) if context.target.has.aligned_vectors else (roots, 0)


def _unfolded(nest: LoopNest) -> Tensor | None:
    op, node = nest.op, nest.node
    data, other = nest.operand(1 - op.weight), nest.operand(op.weight)
    with_taps = variables(nest.at((nest.rows if op.weight else nest.columns) if op.filter_gradient else nest.summed))
    channels = [loop for loop in with_taps if loop in data.index]
    windows = [
        form for form in data.index if len(form.variables) == 2 and len(form.variables.difference(with_taps)) == 1
    ]
    width = 16 // data.base.dtype.itemsize
    if len(channels) != 1 or not windows or channels[0].size % width == 0 or channels[0].typical > 16:
        return None
    if data.index[-1] == channels[0] and nest.work < _WORTH_A_LAUNCH:
        return None  # an image that lies otherwise would be copied anyway
    channel, unfolded = channels[0], windows[-2:][0]
    (tap,), (position,) = unfolded.variables & {*with_taps}, unfolded.variables - {*with_taps}
    joined = {channel, tap, position}
    rest = [axis for axis, form in enumerate(data.index) if form.variables.isdisjoint(joined)]
    inside = [guard for guard in data.guards if not guard.position.variables.isdisjoint(joined)]
    if len(rest) != len(data.index) - 2 or any(not guard.position.variables <= joined for guard in inside):
        return None

    if not isinstance(length := channel.size * tap.size, int):
        return None
    run = Var("run", ceil_div(length, width) * width)
    apart: dict[Index, IndexLike] = {channel: run // tap.size, tap: run % tap.size}
    last = [axis for axis in rest if data.index[axis] == windows[-1]]
    before = [axis for axis in rest if axis not in last]
    spans: dict[int, tuple[Size, Size]] = {axis: (0, sizes(data.base)[axis]) for axis in before}
    spans |= {axis: covering(data.index[axis], sizes(data.base)[axis]) for axis in last}
    coordinates = {axis: counter(f"coordinate{axis}", size) for axis, (_, size) in spans.items()}
    index = tuple(coordinates[axis] + spans[axis][0] if axis in rest else x for axis, x in enumerate(data.index))
    source = Access(data.base, index, (*inside, Guard(run, length))).substitute(apart)
    loops = [*(coordinates[axis] for axis in before), position, *(coordinates[axis] for axis in last), run]
    copy = contiguous(source.as_node(loops), "filter gradient" * op.filter_gradient)
    held = [*inside, *(Guard(data.index[axis], sizes(data.base)[axis]) for axis in last)]
    at = (*(data.index[axis] for axis in before), position, *(data.index[axis] - spans[axis][0] for axis in last), run)
    data = Access(copy, at, tuple(guard for guard in data.guards if guard not in held))

    def with_run(loops: tuple[int, ...] | range) -> list[Index]:
        own = variables(nest.at(loops))
        return [*(loop for loop in own if loop not in (channel, tap)), *[run] * (channel in own)]

    data_loops, other_loops = (with_run((op.left, op.right)[side]) for side in (1 - op.weight, op.weight))
    kept = with_run(range(nest.rank))
    filters = other.as_node(other_loops) if op.filter_gradient else None
    if filters is None:
        other_loops = sorted(other_loops, key=lambda loop: loop not in kept)
        padded = replace(other, guards=(*other.guards, Guard(run, length))).substitute(apart)
        filters = contiguous(padded.as_node(other_loops))
    axes = numbered(loop.size for loop in variables(kept))
    product = contract(data.as_node(data_loops), data_loops, filters, other_loops, axes, kept)
    product = Tensor(with_op(product, filter_gradient=op.filter_gradient).op, product.inputs, axes, node.dtype)
    at = tuple(channel * tap.size + tap if loop == run else loop for loop in kept)
    return nest.with_bias(Access(product, at).as_node(nest.loops[: nest.rank], node.axes))
