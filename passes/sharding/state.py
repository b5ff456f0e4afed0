"""Sharing an optimiser's state and its update among the ranks, along an axis of each variable's own.

State is any large variable that only updates read, element by element. A gradient that is read in that way too is
summed only where its piece is needed, and the pieces of the new weights are gathered.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from axfuse.graph.index import counters
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor, count, fixed_shape, typical_count
from axfuse.graph.walk import in_order, readers
from axfuse.passes.sharding.splits import Partition, Split

_WORTH_A_MESSAGE = 1024  # elements


def split_state(roots: Sequence[Tensor], updated: Collection[Tensor], partition: Partition) -> dict[Tensor, Split]:
    """`roots` end in the next values of `updated`. An even split is preferred, and of those the outermost."""
    splits = {}
    pieceable = _read_by_element(roots, len(updated)) if partition.ranks > 1 else set()
    for variable in updated:
        if variable in pieceable and typical_count(variable) >= _WORTH_A_MESSAGE and not partition.held(variable.axes):
            shape = fixed_shape(variable)
            even = (axis for axis, length in enumerate(shape) if length % partition.ranks == 0)
            axis = next(even, shape.index(max(shape)))
            splits[variable] = Split(axis, partition.cuts(shape[axis]))
    return splits


def wanted_pieces(roots: Sequence[Tensor], of_updates: Sequence[Split | None]) -> dict[Tensor, Split]:
    """The nodes of which a piece is enough, given the splits of the state among the last roots."""
    if not any(of_updates):
        return {}
    pieceable = _read_by_element(roots, len(of_updates))
    wanted = {root: split for root, split in zip(roots[-len(of_updates) :], of_updates) if split}
    for node in reversed(in_order(roots)):
        if node in wanted and isinstance(node.op, Map):
            wanted |= dict.fromkeys(node.inputs, wanted[node])
        elif node in wanted and isinstance(node.op, View) and _transposes(node):
            axis, cuts = wanted[node]
            wanted[node.inputs[0]] = Split(node.op.index.index(counters(node.axes.extents)[axis]), cuts)
    return {node: split for node, split in wanted.items() if node in pieceable}


def _read_by_element(roots: Sequence[Tensor], updates: int) -> set[Tensor]:
    """Those that lead only to updates, and to totals such as a norm, by steps that a cut passes through."""
    nodes, outputs = in_order(roots), set(roots[: len(roots) - updates])
    read_by, found = readers(nodes), set[Tensor]()

    def takes_pieces(reader: Tensor) -> bool:
        if isinstance(reader.op, Reduce):
            return not reader.axes
        return reader in found and (isinstance(reader.op, Map) or _transposes(reader))

    for node in reversed(nodes):
        if node not in outputs and all(map(takes_pieces, read_by[node])):
            found.add(node)
    return found


def _transposes(node: Tensor) -> bool:
    if not isinstance(node.op, View) or count(node) != count(node.inputs[0]) or node.op.conditions(node.inputs[0].axes):
        return False
    return {form for form in node.op.index if form.terms} == {x for x in counters(node.axes.extents) if x.terms}
