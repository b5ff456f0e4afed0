"""A result takes the memory of an operand that nothing reads afterwards, as the logits' gradient does."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from axfuse.graph.primitives.leaves import Donated
from axfuse.graph.primitives.loops import Handover, Result
from axfuse.graph.tensor import Tensor, is_open, sizes, typical_bytes
from axfuse.graph.walk import post_order
from axfuse.passes.fusion.groups import Group
from axfuse.passes.fusion.in_place import keeps_vectors_in_place
from axfuse.passes.lowered.values import Store, is_conditional, reads, walk

_WORTH_REUSING = 2**25  # bytes. A kernel that may not reorder its loads and stores is not worth less


def mark_reuses(groups: Sequence[Group], roots: Sequence[Tensor]) -> None:
    """Every other reader has to be one that the kernel depends on, so that no order of launches can spoil it."""
    made_by = {x: group for group in groups if not group.hoisted and not group.scope for x in group.outputs}
    large = {x for x in made_by.keys() - set(roots) if _is_plain(x) and typical_bytes(x) >= _WORTH_REUSING}
    read_by: dict[Tensor, set[Group]] = defaultdict(set)
    for group in groups if large else ():
        for x in large.intersection(group.inputs):
            read_by[x].add(group)

    def sources(group: Group) -> list[Group]:
        return [made_by[x] for x in group.inputs if x in made_by]

    for group in filter(_visits_each_once, groups if large else ()):
        pairs = ((x, store) for store in group.stores if store.tensor in large for x in group.inputs if x in large)
        for x, store in pairs:
            if _is_read_where_written(x, store, group) and read_by[x].issubset(post_order([group], sources)):
                group.reuses = {x: store.tensor}
                break


def mark_donations(groups: Sequence[Group], roots: Sequence[Tensor]) -> None:
    """An output takes the memory of the input that was given up for it, if only its own kernel reads that."""
    readers = Counter(x for group in groups for x in group.inputs if isinstance(x.op, Donated))
    for group in filter(_visits_each_once, groups if readers else ()):
        stores = {store.tensor: store for store in group.stores}
        for x in group.inputs if not group.inner and not group.scope else ():
            store = stores.get(roots[x.op.output]) if isinstance(x.op, Donated) and readers[x] == 1 else None
            if store and keeps_vectors_in_place(x) and _is_read_where_written(x, store, group):
                group.reuses[x] = store.tensor


def _is_plain(x: Tensor) -> bool:
    return not is_open(x) and not isinstance(x.op, (Handover, Result))


def _visits_each_once(group: Group) -> bool:
    return group.anchor is None and not (group.stencil or group.unrolled or group.late)


def _is_read_where_written(x: Tensor, store: Store, group: Group) -> bool:
    if (x.dtype, sizes(x)) != (store.tensor.dtype, sizes(store.tensor)) or store.guards:
        return False
    in_branches = reads(value for value in walk(group.values) if is_conditional(value))
    own = [read for read in reads(group.values) if read.tensor is x]
    everywhere = frozenset().union(*(form.variables for form in store.index)).issuperset([*group.outer, *group.inner])
    return everywhere and all(read.index == store.index and read not in in_branches for read in own)
