"""A large carry of which a trip changes a few rows, such as a decoder's cache, is updated by scatters alone.

Those can then write into the carry's own memory: see fusion/carries.py.
"""

from __future__ import annotations

from dataclasses import replace

from axfuse.graph.primitives.indexing import Scatter
from axfuse.graph.primitives.loops import Carried, Handover, Repeat, Result, Role, handovers
from axfuse.graph.primitives.slicing import Patched
from axfuse.graph.tensor import Op, Tensor, count, sizes, typical_bytes
from axfuse.graph.walk import in_order, replace_nodes
from axfuse.passes.analysis.access import access, beneath_reshapes, own_loops
from axfuse.passes.context import Context
from axfuse.passes.rewrites.sparse_updates import ScatterOver

_WORTH_A_KERNEL = 2**15  # bytes that need not be copied


def sparse_carries(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    nodes, instead, found = in_order(roots), dict[Tensor, Tensor](), 0
    ends = {(x.op.trip, x.op.key): x for x in nodes if isinstance(x.op, Handover) and x.op.role is Role.NEXT}
    loops = {x.op.trip: x for x in nodes if isinstance(x.op, Repeat)}
    lasts = {(x.inputs[0], x.op.key): x for x in nodes if isinstance(x.op, Result) and not x.op.stacked}
    for carried in nodes if ends else ():
        if isinstance(op := carried.op, Carried) and (updates := _updates(ends[op.trip, op.key], carried)):
            loop, end = loops[op.trip], ends[op.trip, op.key]
            first, last = handovers(loop, Role.FIRST)[op.key], lasts.get((loop, op.key))
            instead |= _in_scatters_order(first, carried, updates, end, last)
            found += len(updates)
    return (replace_nodes(roots, instead), found) if instead else (roots, 0)


def _operands(update: Tensor) -> tuple[Tensor, ...]:
    """The base, the indices and the rows."""
    return update.inputs[1:] if isinstance(update.op, Patched) else update.inputs


def _updates(end: Tensor, carried: Tensor) -> list[Tensor]:
    """Those that lead from `carried` to its next value, if nothing else does and they all see it in one order."""
    updates, following = list[Tensor](), access(end.inputs[0])
    x = following.base
    while isinstance(x.op, Patched) or type(x.op) is Scatter:
        base, _, rows = _operands(x)
        if base.dtype != x.dtype or typical_bytes(x) - 4 * typical_bytes(rows) < _WORTH_A_KERNEL:
            return []
        if updates and sizes(x) != sizes(updates[0]):
            return []
        updates.insert(0, x)
        x = beneath_reshapes(base)
    if not updates or count(x) != count(carried):
        return []
    back = access(_operands(updates[0])[0], following.index)
    is_undone = back.base is carried and back.index == own_loops(carried)
    return updates if is_undone and not (back.guards or following.guards) else []


def _in_scatters_order(
    first: Tensor, carried: Tensor, updates: list[Tensor], end: Tensor, last: Tensor | None
) -> dict[Tensor, Tensor]:
    """The carry takes the axes that the scatters give it, and its readers get a view."""
    axes, outward, inward = updates[0].axes, access(end.inputs[0]), access(_operands(updates[0])[0])

    def rearranged(op: Op, *inputs: Tensor) -> Tensor:
        return Tensor(op, inputs, axes, carried.dtype, end.origin)

    def as_before(x: Tensor) -> Tensor:
        return replace(outward, base=x).as_node(own_loops(carried), carried.axes)

    start = replace(inward, base=first.inputs[0]).as_node(own_loops(updates[0]), axes)
    latest = rearranged(carried.op)
    instead = {first: rearranged(first.op, start), carried: as_before(latest)}
    for update in updates:
        assert isinstance(update.op, Patched | Scatter)
        op = ScatterOver(update.op.batch, update.op.rows, getattr(update.op, "combine", None))
        instead[update] = latest = Tensor(
            op, [latest, *_operands(update)[1:]], update.axes, update.dtype, update.origin
        )
    instead[end] = rearranged(end.op, latest)
    return instead | ({last: as_before(rearranged(last.op, *last.inputs))} if last is not None else {})
