"""A kernel that reads a value and also what that was made from makes it again, if that is cheaper than loading it.

The gradient of a batch norm does so for the mask of the ReLU that followed it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from axfuse.graph.primitives.scalar import Map
from axfuse.graph.tensor import Tensor, typical_count
from axfuse.passes.context import BEYOND_CACHE
from axfuse.passes.fusion.groups import Group
from axfuse.passes.fusion.stencils import at_own_loops, inlined
from axfuse.passes.lowered.values import Apply, Literal, Read, Store, Value, reads, transform, walk

_WORK_FOR_A_BYTE = 5  # additions
_SLIGHT = 64  # times smaller than the value
_WORTH_SPARING = BEYOND_CACHE  # elements


def read_fewer(groups: Sequence[Group]) -> None:
    maps = {
        store.tensor: (store, group)
        for group in groups
        if group.anchor is None and not (group.stencil or group.unrolled or group.hoisted or group.scope or group.late)
        for store in group.stores
        if isinstance(store.tensor.op, Map) and typical_count(store.tensor) >= _WORTH_SPARING and _is_cheap(store)
    }
    for group in (x for x in groups if x.anchor is None and not (x.scope or x.late or x.unrolled)):
        for tensor in (x for x in group.inputs if x in maps):
            if (value := at_own_loops(*maps[tensor])) is None:
                continue
            values = transform(group.values, partial(inlined, tensor=tensor, value=value))
            if _large_reads(values, tensor) < _large_reads(group.values, tensor):
                group.stores = [replace(store, value=new) for store, new in zip(group.stores, values)]


def _is_cheap(store: Store) -> bool:
    values = walk([store.value])
    work = sum(value.op.cost for value in values if isinstance(value, Apply))
    plain = all(isinstance(value, (Apply, Read, Literal)) for value in values) and not store.guards
    return plain and work <= _WORK_FOR_A_BYTE * store.tensor.dtype.itemsize


def _large_reads(values: Sequence[Value], like: Tensor) -> set[tuple[object, ...]]:
    large = (read for read in reads(values) if _SLIGHT * typical_count(read.tensor) > typical_count(like))
    return {(id(read.tensor), *read.index) for read in large}
