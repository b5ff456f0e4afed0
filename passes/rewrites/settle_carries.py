"""A carry that never changes is read from outside its loop, and one that only counts follows from the trip.

Exporters carry both kinds, weights included, which could then be neither packed once nor used for all trips together.
"""

from __future__ import annotations

from axfuse.graph.dtypes import INT32, INT64
from axfuse.graph.lengths import Size
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.leaves import Fill, formula
from axfuse.graph.primitives.loops import Carried, Repeat, Result, Role, handovers
from axfuse.graph.primitives.scalar import Map, applies
from axfuse.graph.tensor import Op, Tensor
from axfuse.graph.walk import in_order, replace_nodes
from axfuse.passes.analysis.access import access, beneath_reshapes
from axfuse.passes.context import Context
from axfuse.passes.rewrites.trim_loops import trimmed


def settle_carries(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    nodes, settled = in_order(roots), dict[Tensor, Tensor]()
    loops = {node.op.trip: node for node in nodes if isinstance(node.op, Repeat)}
    for node in nodes if loops else ():
        if isinstance(node.op, Carried):
            value = _value(loops[node.op.trip], node.op.key, last=False)
        elif isinstance(node.op, Result) and not node.op.stacked:
            value = _value(node.inputs[0], node.op.key, last=True)
        else:
            continue
        if value is not None:
            settled[node] = value
    return (trimmed(replace_nodes(roots, settled))[0], len(settled)) if settled else (roots, 0)


def _value(loop: Tensor, key: int, last: bool) -> Tensor | None:
    """What a trip finds, or the loop ends with, if that is known from the first value."""
    op = loop.op
    assert isinstance(op, Repeat)
    first, following = (handovers(loop, role)[key].inputs[0] for role in (Role.FIRST, Role.NEXT))
    carried, trip = Carried(op.trip, key), op.trip
    if beneath_reshapes(following).op == carried:
        return None if op.guarded and key == 0 else first
    if op.guarded or trip.limit is None or (step := _step(following, carried)) is None:
        return None
    done: Size = trip.limit if last else trip.limit - 1 - trip if trip.reverse else trip
    factors = [formula(done, first.axes, first.dtype), Tensor(step, (), first.axes, first.dtype)]
    advance = Tensor(Map(scalar.MULTIPLY), factors, first.axes, first.dtype, following.origin)
    return Tensor(Map(scalar.ADD), [first, advance], first.axes, first.dtype, following.origin)


def _step(following: Tensor, carried: Op) -> Fill | None:
    """The number that each trip adds to an integer."""
    if following.dtype in (INT32, INT64) and applies(total := beneath_reshapes(following), scalar.ADD):
        for counter, step in (total.inputs, total.inputs[::-1]):
            seen = access(step)
            if beneath_reshapes(counter).op == carried and isinstance(seen.base.op, Fill) and not seen.guards:
                return seen.base.op
    return None
